"""Checks partitions on MIOpen's cases, and coverage on examples/kernels. It takes an empty folder to build in."""

import json
import sys
from pathlib import Path

from measure import FORGE, Checkout, timed


def cases_in(summary: Path) -> list[tuple[str, str, str]]:
    targets = json.loads(summary.read_text())["test_targets"]
    return sorted((case["suite"], case["name"], case["verdict"]) for target in targets for case in target["cases"])


def check_partitions(folder: Path) -> None:
    checkout = Checkout.of_example("gpu-stack", folder / "miopen", folder / "cache")

    def commit() -> None:
        timed(
            ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--allow-empty", "-m", "a"],
            checkout.root,
        )

    def test(name: str, *flags: str) -> Path:
        checkout.forge("test", "//miopen:gtest_cpu", "--locked", *flags)
        return (checkout.cache / "summary.json").rename(folder / name)

    timed(["git", "init"], checkout.root)
    commit()
    parts = [test(f"{index}.json", "--partition", f"{index}/3") for index in [1, 2, 3]]
    whole = cases_in(test("whole.json", "--no-cache-tests"))
    if len(whole) < 6400 or sorted(case for part in parts for case in cases_in(part)) != whole:
        sys.exit("the partitions together are not the whole")
    timed([FORGE, "report", "--merge", *parts, "--junit", "junit.xml"], folder)
    timed([FORGE, "report", "--merge", *parts[:2]], folder, status=3)
    commit()
    timed([FORGE, "report", "--merge", *parts[:2], test("later.json", "--partition", "3/3")], folder, status=3)
    print(f"Three partitions run each of {len(whole)} cases once. The merge fails without one, or across commits.")


def counts(tracefile: Path, root: Path) -> set[tuple[str, str]]:
    found = set()
    for record in tracefile.read_text().split("end_of_record"):
        _, is_in_root, rest = record.partition(f"SF:{root}/")
        lines = rest.splitlines() if is_in_root else []
        found |= {(lines[0], line) for line in lines if line.startswith(("DA:", "FNDA:"))}
    return found


def check_coverage(folder: Path) -> None:
    ours, theirs = (Checkout.of_example("kernels", folder / name, folder / "cache") for name in ["kernels", "plain"])
    ours.forge("coverage", "//:gtest_float", "--param", "build_type=Debug")
    build = folder / "plain-build"
    timed(
        [
            "cmake",
            "-G",
            "Ninja",
            "-S",
            theirs.root,
            "-B",
            build,
            "-DCMAKE_BUILD_TYPE=Debug",
            "-DCMAKE_CXX_FLAGS=--coverage",
        ],
        folder,
    )
    # In the target's two shards, since each process counts its own start.
    shards = [f"env GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX={index} ./kernels_gtest" for index in [0, 1]]
    for command in [
        "ninja kernels_gtest",
        "lcov --zerocounters -d .",
        *shards,
        "lcov -c -d . -o raw",
        "lcov -a raw -o lcov",
    ]:
        timed(command.split(), build)
    found, expected = counts(ours.root / "forge-out/coverage.info", ours.root), counts(build / "lcov", theirs.root)
    if not expected or found != expected:
        sys.exit(f"the coverage differs from lcov's: {sorted(found ^ expected)}")
    print(f"All {len(found)} counts of lines and functions are lcov's.")


if __name__ == "__main__":
    check_coverage(Path(sys.argv[1]).resolve())
    check_partitions(Path(sys.argv[1]).resolve())
