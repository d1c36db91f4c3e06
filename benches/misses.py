"""Looks for failures that `select = "functions"` misses. Each reused case is also run, in a process of its own.

`mutants FOLDER PACKAGE` makes seeded edits to one of Debian's libraries.
`commits CHECKOUT CACHE COMMIT...` replays the history of a checkout of your own,
whose BUILD file has a `gtest` called `t` with `group_size = 1`, on a `cmake_target` called `tests`.
"""

import argparse
import ctypes
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import FORGE, JOBS, Checkout, git

DOWNLOAD = 'debian_source(name = "source", suite = "trixie", package = "{}", version = "{}")\n'
BUILD = """cmake_project(name = "p", defines = {})
cmake_target(name = "tests", project = ":p", target = "{}")
gtest(name = "t", binary = ":tests", select = "functions", group_size = 1, timeout = 5)
"""
MUTATIONS = {" == ": " != ", " != ": " == ", " && ": " || ", " || ": " && ", "true;": "false;", "false;": "true;"}
MUTATIONS |= {" + 1": " + 2", " - 1": " - 2", " < ": " <= ", " > ": " >= ", "if (!": "if (", '("': '("x'}
CLONE_NEWNET = 0x40000000
# In seconds, and in kilobytes. A mutant that exceeds one is left out, since each of its cases would.
LONGEST_RUN, MOST_MEMORY = 5, 2_000_000


@dataclass
class Package:
    version: str
    defines: dict[str, str | bool]
    test_program: str
    sources: str
    # Where its source expects a copy of GoogleTest, which Debian's lacks.
    googletest: str | None = None


PACKAGES = {
    "uriparser": Package(
        "0.9.8+dfsg", {"CMAKE_C_FLAGS": "-O2", "URIPARSER_BUILD_DOCS": False}, "testrunner", "src/*.c"
    ),
    "yaml-cpp": Package(
        "0.8.0+dfsg",
        {"YAML_CPP_BUILD_TESTS": True, "YAML_BUILD_SHARED_LIBS": True},
        "yaml-cpp-tests",
        "src/*.cpp",
        googletest="test/gtest-1.11.0",
    ),
}


@dataclass
class Totals:
    changes: int = 0
    breaking: int = 0
    misses: int = 0
    # The changes after which a case that forge has run has another verdict without it, as with uninitialised memory.
    unsteady: int = 0
    cases: int = 0
    cases_rerun: int = 0
    # That of all cases run plainly in a process each, and that of `forge test` once the program is built.
    plain_seconds: float = 0
    forge_seconds: float = 0

    def __str__(self) -> str:
        return (
            f"{self.changes} changes, {self.breaking} of which break a case; {self.misses} misses; "
            f"{self.unsteady} with another verdict for a case that has run; "
            f"{self.cases_rerun / self.cases:.0%} of the cases rerun, "
            f"in {self.forge_seconds:.0f} s against {self.plain_seconds:.0f} s for all of them without forge"
        )


def close_the_network() -> None:
    """The cases are another project's, and run outside any sandbox. It needs root."""
    if ctypes.CDLL(None).unshare(CLONE_NEWNET) != 0:
        sys.exit("cannot close the network: run this as root, or under `unshare --map-root-user`")


def forge(checkout: Checkout, *arguments: str) -> int:
    flags: list[str | Path] = ["--cache-dir", checkout.cache, "--summary-json", checkout.cache / "summary.json"]
    return subprocess.run([FORGE, *arguments, *flags], cwd=checkout.root, capture_output=True).returncode


def program_of(checkout: Checkout) -> Path:
    files = (path for path in (checkout.root / "forge-out/tests").rglob("*test*") if path.is_file() and not path.suffix)
    return next(path for path in files if os.access(path, os.X_OK))


def status_of(program: Path, pattern: str) -> int:
    limited = f'ulimit -d {MOST_MEMORY}; exec timeout {LONGEST_RUN} "$@"'
    command: list[str | Path] = ["sh", "-c", limited, "sh", program, f"--gtest_filter={pattern}"]
    return subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode


def check(checkout: Checkout, name: str, totals: Totals) -> None:
    """The program must be built. Every case's verdict must be the one that it has without forge."""
    started = time.perf_counter()
    status = forge(checkout, "test", ":t")
    totals.forge_seconds += time.perf_counter() - started
    summary: dict[str, Any] = json.loads((checkout.cache / "summary.json").read_text())
    # A case without a suite stands for a process that has crashed after its cases.
    cases = [case for case in summary["test_targets"][0]["cases"] if case["suite"] and case["message"] != "disabled"]
    names = [f"{case['suite']}.{case['name']}" for case in cases]
    program = program_of(checkout)
    started = time.perf_counter()
    with ThreadPoolExecutor(int(JOBS)) as pool:
        statuses = list(pool.map(lambda case: status_of(program, case), names))
    totals.plain_seconds += time.perf_counter() - started
    failed = {name for name, case in zip(names, cases, strict=True) if case["verdict"] == "failed"}
    differing = failed ^ {name for name, plain in zip(names, statuses, strict=True) if plain != 0}
    missed = differing - {action["name"] for action in summary["ran"]}
    totals.changes += 1
    totals.breaking += any(statuses)
    totals.misses += len(missed)
    totals.unsteady += differing != missed
    totals.cases += len(cases)
    totals.cases_rerun += summary["cases_executed"]
    print(
        f"{name}: exit {status}, {summary['cases_executed']} of {len(cases)} rerun", *sorted(differing)[:5], flush=True
    )


def mutants(folder: Path, name: str, count: int, seed: int, totals: Totals) -> None:
    package = PACKAGES[name]
    download = Checkout(folder / "download", folder / "cache")
    download.root.mkdir(parents=True)
    (download.root / "forge.toml").touch()
    (download.root / "BUILD.forge").write_text(DOWNLOAD.format(name, package.version))
    download.forge("build", ":source")
    checkout = Checkout(Path(shutil.copytree(download.root / "forge-out/source", folder / "source")), download.cache)
    if package.googletest:
        shutil.copytree("/usr/src/googletest", checkout.root / package.googletest, dirs_exist_ok=True)
    (checkout.root / "forge.toml").touch()
    (checkout.root / "BUILD.forge").write_text(BUILD.format(package.defines, package.test_program))
    checkout.forge("test", ":t")
    close_the_network()

    places = []
    for path in sorted(checkout.root.glob(package.sources)):
        for old in MUTATIONS:
            places += [(path, found.start(), old) for found in re.finditer(re.escape(old), path.read_text())]
    random.Random(seed).shuffle(places)
    for path, start, old in places:
        if totals.changes == count:
            break
        original = path.read_text()
        # With another guard a file may include itself without end.
        if original[:start].rpartition("\n")[2].lstrip().startswith("#"):
            continue
        path.write_text(original[:start] + MUTATIONS[old] + original[start + len(old) :])
        # An edit to a comment gives the same object, and so no link.
        is_built = forge(checkout, "build", ":tests") == 0
        if (
            is_built
            and any(it["kind"] == "link" for it in checkout.summary()["ran"])
            and status_of(program_of(checkout), "*") != 124
        ):
            check(checkout, f"{path.name} at {start}, `{old.strip()}`", totals)
        path.write_text(original)


def commits(checkout: Checkout, names: list[str], totals: Totals) -> None:
    close_the_network()
    for number, name in enumerate(names):
        git(checkout.root, "checkout", name)
        checkout.forge("build", ":tests")
        check(checkout, name, totals if number > 0 else Totals())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    of_mutants = modes.add_parser("mutants")
    of_mutants.add_argument("folder", type=Path)
    of_mutants.add_argument("package", choices=PACKAGES)
    of_mutants.add_argument("--count", type=int, default=300)
    of_mutants.add_argument("--seed", type=int, default=1)
    of_commits = modes.add_parser("commits")
    of_commits.add_argument("checkout", type=Path)
    of_commits.add_argument("cache", type=Path)
    of_commits.add_argument("commits", nargs="+", help="the oldest first, which only fills the cache")
    arguments, totals = parser.parse_args(), Totals()
    if arguments.mode == "mutants":
        mutants(arguments.folder.resolve(), arguments.package, arguments.count, arguments.seed, totals)
    else:
        commits(Checkout(arguments.checkout.resolve(), arguments.cache.resolve()), arguments.commits, totals)
    print(totals)
    sys.exit(totals.misses > 0)


if __name__ == "__main__":
    main()
