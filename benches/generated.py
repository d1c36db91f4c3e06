"""2,000 tiny C files, on which the build tool's own cost shows most."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from measure import JOBS, Checkout, Comparison, Timed, timed

LIBRARIES = 20
FILES_PER_LIBRARY = 100


def write_function(root: Path, library: int, file: int, constant: int) -> None:
    text = f'#include "common.h"\nint f{library}_{file}(int x) {{ return x * SCALE + {constant}; }}\n'
    (root / f"lib{library}/f{file}.c").write_text(text)


def generate(root: Path) -> None:
    lists = ["cmake_minimum_required(VERSION 3.20)", "project(generated C)", "include_directories(.)"]
    lists.append("add_executable(app main.c)")
    for library in range(LIBRARIES):
        (root / f"lib{library}").mkdir(parents=True)
        for file in range(FILES_PER_LIBRARY):
            write_function(root, library, file, file)
        sources = " ".join(f"lib{library}/f{file}.c" for file in range(FILES_PER_LIBRARY))
        lists += [f"add_library(lib{library} STATIC {sources})", f"target_link_libraries(app lib{library})"]
    (root / "CMakeLists.txt").write_text("\n".join(lists) + "\n")
    (root / "common.h").write_text("#include <stddef.h>\n#define SCALE 3\n")
    (root / "main.c").write_text("int f0_0(int);\nint main(void) { return f0_0(0); }\n")
    (root / "BUILD.forge").write_text('cmake_project(name = "p")\ncmake_target(name = "app", project = ":p")\n')
    (root / "forge.toml").touch()


def compare(folder: Path) -> Iterator[Comparison]:
    ours, theirs, build = Checkout(folder / "forge", folder / "cache"), folder / "peer", folder / "peer-build"
    generate(ours.root)
    generate(theirs)
    constants = itertools.count(FILES_PER_LIBRARY)

    def ninja() -> Timed:
        return timed(["ninja", "-j", JOBS, "app"], build)

    def cold_peer() -> Timed:
        shutil.rmtree(build, ignore_errors=True)
        return Timed(timed(["cmake", "-G", "Ninja", "-S", theirs, "-B", build], folder).seconds + ninja().seconds)

    def cold_forge() -> Timed:
        shutil.rmtree(ours.cache, ignore_errors=True)
        return ours.forge("build", ":app", watch_memory=True)

    def forge(*kinds: str) -> Timed:
        result = ours.forge("build", ":app")
        ours.expect_to_have_run(*kinds)
        return result

    def edited_peer() -> Timed:
        write_function(theirs, 0, 0, next(constants))
        return ninja()

    def edited_forge() -> Timed:
        write_function(ours.root, 0, 0, next(constants))
        return forge("compile", "link", "link")

    cold = Comparison("2,000 files: cold").alternate(1, cold_peer, cold_forge)
    yield cold
    yield Comparison("2,000 files: nothing changed").alternate(21, ninja, forge)
    yield Comparison("2,000 files: one edit").alternate(11, edited_peer, edited_forge)

    second = Checkout(folder / "second", ours.cache)
    generate(second.root)
    warm = second.forge("build", ":app", watch_memory=True)
    second.expect_to_have_run()
    yield Comparison("2,000 files: new checkout, warm cache", cold.peer, [warm])
