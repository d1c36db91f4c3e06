"""A Ninja file with 20,000 edges, from its reading until every edge is a node of the graph."""

from collections.abc import Iterator
from pathlib import Path

from measure import Checkout, Comparison, Timed, timed

LIBRARIES, FILES_PER_LIBRARY = 200, 99

RULE = """
def _imported(ctx):
    copy = "cp /forge/src/build.ninja ."
    step = ctx.actions.run_shell(command = copy, working_folder = "/forge/build", whole_workspace = True)
    ninja = ctx.actions.import_ninja(step, ctx.file.src)
    return [DefaultInfo(files = [ctx.actions.build_ninja(ninja, "all").file])]

imported = rule(_imported, attrs = {"src": attr.label(allow_single_file = True)})
"""
BUILD = 'load("//:rule.star", "imported")\nimported(name = "all_edges", src = "source.cpp")'


def ninja_file(source: Path | str) -> str:
    flags = " ".join(f"-I/forge/src/include/part{number} -DFEATURE_{number}=1" for number in range(10))
    lines = [
        "rule CXX_COMPILER__x\n  command = c++ $FLAGS -c $in -o $out",
        "rule CXX_STATIC_LIBRARY_LINKER__x\n  command = ar qc $out $in",
    ]
    for library in range(LIBRARIES):
        objects = [f"CMakeFiles/library{library}.dir/src/file{file}.cpp.o" for file in range(FILES_PER_LIBRARY)]
        lines += [f"build {name}: CXX_COMPILER__x {source}\n  FLAGS = {flags}" for name in objects]
        lines.append(f"build lib{library}.a: CXX_STATIC_LIBRARY_LINKER__x {' '.join(objects)}")
    return "\n".join([*lines, "build all: phony " + " ".join(f"lib{library}.a" for library in range(LIBRARIES)), ""])


def compare(folder: Path) -> Iterator[Comparison]:
    ours = Checkout(folder / "checkout", folder / "cache")
    ours.root.mkdir(parents=True)
    for name, text in [("forge.toml", ""), ("rule.star", RULE), ("BUILD.forge", BUILD), ("source.cpp", "#error")]:
        (ours.root / name).write_text(text)
    (ours.root / "build.ninja").write_text(ninja_file("/forge/src/source.cpp"))
    (folder / "build.ninja").write_text(ninja_file(ours.root / "source.cpp"))
    ours.forge("build", status=1)

    def forge() -> Timed:
        """It ends at the first action that is not in the cache."""
        result = ours.forge("build", "--no-build", status=1, watch_memory=True)
        assert ours.summary()["needed"] == LIBRARIES * (FILES_PER_LIBRARY + 1) + 1
        return result

    yield Comparison("Importing 20,000 edges, against `ninja -n`").alternate(
        7, lambda: timed(["ninja", "-n", "all"], folder), forge
    )
