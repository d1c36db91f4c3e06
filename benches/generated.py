"""Thousands of tiny C files, on which the build tool's own cost shows most."""

import itertools
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from measure import WRITE_THE_ROOT, Comparison, Figure, Timed, commit_everything
from race import Field, Race
from tools import Bazel, Ccache, Forge, ForgeWithDownloads, Ninja, Tool
from watching import watching

FILES_PER_LIBRARY = 100
AFTER_AN_EDIT = ["compile", "link", "link"]
BUILD = 'cmake_project(name = "p"{})\ncmake_target(name = "app", project = ":p")\n'
TOOLCHAIN = """debian_toolchain(name = "gcc", suite = "trixie", packages = ["cmake", "gcc", "libc6-dev", "ninja-build"])
genrule(name = "unpacked", outs = ["nothing"], cmd = "touch $@", toolchain = ":gcc")
"""

# Bazel's own C rules load repositories that it cannot download here. These run the commands that CMake's would.
BAZEL_RULES = """
def _object(ctx, source):
    made = ctx.actions.declare_file(source.path + ".o")
    arguments = ["-I.", "-o", made.path, "-c", source.path]
    ctx.actions.run(executable = "/usr/bin/cc", arguments = arguments, inputs = [source, ctx.file._header],
                    outputs = [made], use_default_shell_env = True)
    return made

def _joined(ctx):
    made = ctx.actions.declare_file(ctx.attr.out)
    parts = [_object(ctx, source) for source in ctx.files.srcs] + ctx.files.deps
    command = ctx.attr.command.format(out = made.path, parts = " ".join([part.path for part in parts]))
    ctx.actions.run_shell(command = command, inputs = parts, outputs = [made], use_default_shell_env = True)
    return [DefaultInfo(files = depset([made]))]

joined = rule(_joined, attrs = {
    "srcs": attr.label_list(allow_files = True),
    "deps": attr.label_list(),
    "out": attr.string(),
    "command": attr.string(),
    "_header": attr.label(default = "//:common.h", allow_single_file = True),
})
"""
BAZEL_BUILD = """load(":rules.bzl", "joined")
platform(name = "here")
NAMES = ["lib%d" % number for number in range(LIBRARIES)]
[joined(name = it + "_a", srcs = glob([it + "/*.c"]), out = it + ".a",
        command = "ar qc {out} {parts} && ranlib {out}") for it in NAMES]
joined(name = "app", srcs = ["main.c"], deps = [it + "_a" for it in NAMES], out = "program",
       command = "cc {parts} -o {out}")
"""


def write_function(root: Path, library: int, file: int, constant: int) -> None:
    text = f'#include "common.h"\nint f{library}_{file}(int x) {{ return x * SCALE + {constant}; }}\n'
    (root / f"lib{library}/f{file}.c").write_text(text)


def generate(root: Path, files: int = 2000) -> Path:
    lists = ["cmake_minimum_required(VERSION 3.20)", "project(generated C)", "include_directories(.)"]
    lists.append("add_executable(app main.c)")
    for library in range(files // FILES_PER_LIBRARY):
        (root / f"lib{library}").mkdir(parents=True)
        for file in range(FILES_PER_LIBRARY):
            write_function(root, library, file, file)
        sources = " ".join(f"lib{library}/f{file}.c" for file in range(FILES_PER_LIBRARY))
        lists += [f"add_library(lib{library} STATIC {sources})", f"target_link_libraries(app lib{library})"]
    texts = {
        "CMakeLists.txt": "\n".join(lists) + "\n",
        "common.h": "#include <stddef.h>\n#define SCALE 3\n",
        "main.c": "int f0_0(int);\nint main(void) { return f0_0(0); }\n",
        "BUILD.forge": BUILD.format(""),
        "forge.toml": "",
        "WORKSPACE": "",
        "rules.bzl": BAZEL_RULES,
        "BUILD": BAZEL_BUILD.replace("LIBRARIES", str(files // FILES_PER_LIBRARY)),
    }
    for name, text in texts.items():
        (root / name).write_text(text)
    commit_everything(root)
    return root


def expecting(tool: Tool, *kinds: str) -> Timed:
    result = tool.build()
    if isinstance(tool, Forge):
        tool.checkout.expect_to_have_run(*kinds)
    return result


def edit(tool: Tool, files: int, number: int) -> None:
    """Each round edits another library, and every tool the same file."""
    write_function(tool.source, number * 7 % (files // FILES_PER_LIBRARY), number * 37 % FILES_PER_LIBRARY, -number)


def after_an_edit(tool: Tool, files: int, number: int) -> Timed:
    edit(tool, files, number)
    return expecting(tool, *AFTER_AN_EDIT)


def bytes_beside_outputs(forge: Forge) -> int:
    """The index, the snapshot and the history, as the disk counts them."""
    said = subprocess.check_output(["du", "-s", "-B1", "--exclude=blobs", "--exclude=roots", forge.cache / "v1"])
    return int(said.split()[0])


def cache_of_an_action(name: str, forge: Forge, bytes_before: int = 0) -> Figure:
    size = (bytes_beside_outputs(forge) - bytes_before) / len(forge.checkout.summary()["ran"])
    return Figure(f"{name}: the cache, besides the outputs", f"{size:.0f} bytes an action")


def races(folder: Path, files: int, field: Field) -> Iterator[Race | Figure]:
    def copy(name: str) -> Path:
        return generate(folder / name / "source", files)

    ninja, forge = Ninja(copy("ninja"), "app"), Forge(copy("forge"), ":app", folder / "cache")
    others: list[Ccache | Bazel] = [Ccache.beside(ninja, copy("ccache"))] if field.has("ccache") else []
    others += [Bazel(copy("bazel"), ":app", folder / "bazel-home")] if field.has("bazel") else []
    name, checkouts = f"{files:,} files", itertools.count()
    edits = {tool.name: itertools.count(1) for tool in [ninja, forge, *others]}

    def edited(tool: Tool) -> Timed:
        return after_an_edit(tool, files, next(edits[tool.name]))

    def in_a_new_checkout(tool: Tool) -> Timed:
        assert isinstance(tool, Forge | Ccache | Bazel)
        other = replace(tool, source=copy(f"checkout{next(checkouts)}"))
        with ExitStack() as servers:
            if isinstance(other, Bazel):
                servers.callback(other.stop)
            return expecting(other)

    with ExitStack() as servers:
        for bazel in (tool for tool in others if isinstance(tool, Bazel)):
            servers.callback(bazel.stop)
        cold = Race(f"{name}: cold").alternate(1, [ninja, forge, *others], Tool.cold)
        yield cold.alternate(field.cold_rounds - 1, [ninja, forge], Tool.cold)
        yield cache_of_an_action(name, forge)
        yield Race(f"{name}: nothing changed").alternate(21, [ninja, forge, *others], expecting)
        yield Race(f"{name}: one edit").alternate(41, [ninja, forge, *others], edited)
    with watching(forge) as next_result:

        def saved(tool: Tool) -> Timed:
            if tool is not forge:
                return edited(tool)
            edit(forge, files, next(edits[forge.name]))
            result = next_result()
            forge.checkout.expect_to_have_run(*AFTER_AN_EDIT)
            return result

        yield Race(f"{name}: a save under `forge watch`").alternate(41, [ninja, forge], saved)
    warm = Race(f"{name}: new checkout, warm cache").alternate(1, [forge, *others], in_a_new_checkout)
    yield warm.alternate(2, [forge], in_a_new_checkout)


def compare(folder: Path, field: Field) -> Iterator[Race | Figure]:
    return races(folder, 2000, field)


def compare_large(folder: Path, field: Field) -> Iterator[Race | Figure]:
    return races(folder, 20_000, replace(field, cold_rounds=1))


def compare_growth(folder: Path) -> Iterator[Comparison]:
    """forge against itself. Rows of two other workloads are minutes apart, and a machine's speed drifts."""
    few, many, name, numbers = 2000, 20_000, "Ten times the files", itertools.count(1)

    def checkout(files: int) -> Forge:
        return Forge(generate(folder / str(next(numbers)), files), ":app", folder / f"cache{files}")

    def comparison(case: str, rounds: int, step: Callable[[int], Timed]) -> Comparison:
        return Comparison(f"{name}: {case}").alternate(rounds, lambda: step(few), lambda: step(many))

    forges = {files: checkout(files) for files in [few, many]}
    colds = [forges[files].cold() for files in [few] * 5 + [many] + [few] * 5]
    large = colds.pop(5)
    yield Comparison(f"{name}: cold", [Timed(statistics.mean(run.seconds for run in colds))], [large])
    yield comparison("nothing changed", 21, lambda files: expecting(forges[files]))
    yield comparison("one edit", 21, lambda files: after_an_edit(forges[files], files, next(numbers)))
    yield comparison("new checkout, warm cache", 3, lambda files: expecting(checkout(files)))


def compare_pinned(folder: Path, field: Field) -> Iterator[Race | Figure]:
    forge = ForgeWithDownloads(generate(folder / "forge"), ":app", folder / "cache")
    (forge.source / "BUILD.forge").write_text(TOOLCHAIN + BUILD.format(', toolchain = ":gcc"'))
    forge.checkout.forge("build", ":unpacked", *WRITE_THE_ROOT)
    ninja = forge.in_its_toolchain(Ninja(generate(folder / "ninja"), "app"))
    name, of_the_toolchain = "2,000 files in a pinned toolchain", bytes_beside_outputs(forge)
    yield Race(f"{name}: cold").alternate(field.cold_rounds, [ninja, forge], Tool.cold)
    yield cache_of_an_action(name, forge, of_the_toolchain)
