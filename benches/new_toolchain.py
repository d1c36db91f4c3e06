"""Checks what a change to rocRAND's toolchain reruns: here, on a second machine and on a farm.

It takes an empty folder to build in.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import farm
import servers
from measure import FORGE, Checkout

TARGET = "//rocrand:tests_gfx942"
HEADER = "usr/include/gtest/gtest.h"
READER = "compile test/test_rocrand_basic.cpp"
WITH_A_HEADER = """
toolchain(name = "rocm", base = ":unchanged", setup = "echo '// {}' >> /{}")
"""


def add_package(checkout: Checkout, package: str) -> None:
    build_file = checkout.root / "toolchains/BUILD.forge"
    build_file.write_text(build_file.read_text().replace('"rocm-cmake"', f'"rocm-cmake", "{package}"'))


def change_header(checkout: Checkout, comment: str) -> None:
    build_file = checkout.root / "toolchains/BUILD.forge"
    original = build_file.read_text().split('\ntoolchain(name = "rocm"')[0]
    renamed = original.replace('name = "rocm"', 'name = "unchanged"')
    build_file.write_text(renamed + WITH_A_HEADER.format(comment, HEADER))


def build(checkout: Checkout, *flags: str) -> list[str]:
    """Gives the compiles and the links that have run."""
    checkout.forge("build", TARGET, *flags)
    ran = checkout.summary()["ran"]
    return sorted(f"{action['kind']} {action['name']}" for action in ran if action["kind"] in ["compile", "link"])


def check(place: str, checkout: Checkout, package: str, *flags: str) -> None:
    add_package(checkout, package)
    farm.expect(build(checkout, *flags) == [], f"{place}, no compile and no link runs after adding {package}")
    change_header(checkout, place)
    farm.expect(build(checkout, *flags) == [READER], f"{place}, only its reader runs after a change to {HEADER}")


def copy_of(checkout: Checkout, folder: Path) -> Checkout:
    """Its cache is empty."""
    shutil.copytree(checkout.root, folder / "checkout", ignore=shutil.ignore_patterns("forge-out"))
    return Checkout(folder / "checkout", folder / "cache")


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    first = Checkout.of_example("gpu-stack", folder / "checkout", folder / "cache")
    # A new list of packages is pinned anew, so the first build must have today's versions too.
    subprocess.run(
        [FORGE, "lock", "--update", "//toolchains:rocm", "--cache-dir", first.cache], cwd=first.root, check=True
    )
    second, third = copy_of(first, folder / "second"), copy_of(first, folder / "third")
    with servers.forge(folder / "server") as server:
        farm.expect(READER in build(first, "--remote-cache", server.url, "--remote-upload"), "the first build is cold")
        check("here", first, "libyaml-dev")
        check("on a second machine", second, "libjansson-dev", "--remote-cache", server.url)
    with farm.started(folder / "farm") as workers:
        farm.expect(READER in build(third, "--remote-executor", workers.url), "the first build on the farm is cold")
        check("on the farm", third, "libcjson-dev", "--remote-executor", workers.url)


if __name__ == "__main__":
    main()
