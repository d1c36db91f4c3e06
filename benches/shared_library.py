"""An edit to a function's body in a shared library that many programs link."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from generated import expecting
from measure import Timed, commit_everything
from race import Field, Race
from tools import Forge, Ninja, Tool

PROGRAMS = 100
FILES_OF_THE_LIBRARY = 20


def write_function(root: Path, file: int, terms: int) -> None:
    """The function's size depends on `terms`, so an edit moves all the code that follows it."""
    body = " + ".join(f"x * {term + 2}" for term in range(terms))
    (root / f"f{file}.c").write_text(f"int f{file}(int x) {{ return {body}; }}\n")


def generate(root: Path) -> Path:
    root.mkdir(parents=True)
    sources = " ".join(f"f{file}.c" for file in range(FILES_OF_THE_LIBRARY))
    lists = ["cmake_minimum_required(VERSION 3.20)", "project(programs C)", f"add_library(parts SHARED {sources})"]
    for file in range(FILES_OF_THE_LIBRARY):
        write_function(root, file, 1)
    for program in range(PROGRAMS):
        function = f"f{program % FILES_OF_THE_LIBRARY}"
        (root / f"p{program}.c").write_text(f"int {function}(int);\nint main(void) {{ return {function}(0); }}\n")
        lists += [f"add_executable(p{program} p{program}.c)", f"target_link_libraries(p{program} parts)"]
    (root / "CMakeLists.txt").write_text("\n".join(lists) + "\n")
    (root / "BUILD.forge").write_text('cmake_project(name = "p")\n')
    (root / "forge.toml").touch()
    commit_everything(root)
    return root


def compare(folder: Path, _: Field) -> Iterator[Race]:
    tools = [Ninja(generate(folder / "ninja"), "all"), Forge(generate(folder / "forge"), ":p", folder / "cache")]
    edits = {tool.name: itertools.count(2) for tool in tools}

    def edited(tool: Tool) -> Timed:
        number = next(edits[tool.name])
        write_function(tool.source, number * 7 % FILES_OF_THE_LIBRARY, number)
        return expecting(tool, "compile", "link")

    for tool in tools:
        tool.cold()
    yield Race(f"A function's body in a shared library of {PROGRAMS} programs").alternate(21, tools, edited)
