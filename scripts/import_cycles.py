#!/usr/bin/env python3
"""Fails if files in different folders of one crate import each other in a circle.

Rust allows such circles, but nobody can then read or change one folder without the other. A folder may still use the
`mod.rs` or `lib.rs` above it, and the files of one folder may use each other freely.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ModulePath = tuple[str, ...]

REPOSITORY = Path(__file__).resolve().parent.parent
USE = re.compile(r"^\s*(pub(?:\([^)]*\))? )?use ([^;]+);", re.MULTILINE)
INLINE_PATH = re.compile(r"\b\w+(?:::\w+)+")
DEFINITION = r"\b(?:struct|enum|trait|type|fn|const|static) {}\b"


def expand(tree: str) -> Iterator[tuple[ModulePath, str]]:
    """Gives each path of a `use` tree such as `a::{b, c as d}`, with the name that it gets."""
    prefixes: list[list[str]] = [[]]
    words: list[str] = []
    for token in [*re.findall(r"\w+|[{},]", tree), ","]:
        if token == "{":
            prefixes.append(prefixes[-1] + words)
        elif token in ",}":
            if words:
                path = prefixes[-1] + (words[:-2] if "as" in words else words)
                if path[-1] == "self":
                    path.pop()
                yield tuple(path), words[-1] if "as" in words else path[-1]
            if token == "}":
                prefixes.pop()
        else:
            words.append(token)
            continue
        words = []


class Crate:
    def __init__(self, source: Path) -> None:
        self.files: dict[ModulePath, Path] = {}
        self.code: dict[ModulePath, str] = {}
        for file in source.rglob("*.rs"):
            parts = file.relative_to(source).with_suffix("").parts
            module = parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts
            without_tests = file.read_text().split("#[cfg(test)]\nmod tests {")[0]
            self.files[module] = file
            self.code[module] = re.sub(r"//.*", "", without_tests)
        self.names = {
            module: {name: path for _, tree in USE.findall(code) for path, name in expand(tree)}
            for module, code in self.code.items()
        }

    def resolve(self, module: ModulePath, path: ModulePath) -> ModulePath | None:
        """The module that defines what `path` means in `module`, through re-exports. None for another crate's."""
        for position, name in enumerate(path):
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif (*module, name) in self.files:
                module = (*module, name)
            elif name in self.names[module] and self.names[module][name] != (name,):
                return self.resolve(module, self.names[module][name] + path[position + 1 :])
            elif name != "self":
                return module if re.search(DEFINITION.format(name), self.code[module]) else None
        return module

    def imports(self, module: ModulePath) -> set[ModulePath]:
        code = self.code[module]
        paths = [path for is_public, tree in USE.findall(code) if not is_public for path, _ in expand(tree)]
        paths += [tuple(path.split("::")) for path in INLINE_PATH.findall(USE.sub("", code))]
        found = {self.resolve(module, path) for path in paths}
        folder = self.files[module].parent

        def is_above(other: ModulePath) -> bool:
            return other == module[: len(other)] and self.files[other].parent != folder

        return {other for other in found if other is not None and not is_above(other)}

    def circles(self) -> Iterator[list[Path]]:
        """For each import across folders that lies on a circle, the shortest such circle."""
        imports = {module: self.imports(module) for module in self.files}
        for start in sorted(imports):
            for first in sorted(imports[start]):
                if self.files[first].parent == self.files[start].parent:
                    continue
                trails = [[start, first]]
                seen = {first}
                for trail in trails:
                    if trail[-1] == start:
                        yield [self.files[module] for module in trail]
                        break
                    trails += [[*trail, other] for other in sorted(imports[trail[-1]] - seen)]
                    seen |= imports[trail[-1]]


def main() -> int:
    circles = [circle for source in sorted(REPOSITORY.glob("*/src")) for circle in Crate(source).circles()]
    for circle in circles:
        print(" -> ".join(str(file.relative_to(REPOSITORY)) for file in circle))
    return 1 if circles else 0


if __name__ == "__main__":
    sys.exit(main())
