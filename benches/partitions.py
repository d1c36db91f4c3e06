"""How evenly `--timings` divides a suite with a few very slow cases, and MIOpen's CPU cases, among three machines."""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from measure import Checkout, Figure, timed

PARTITIONS = 3
# GoogleTest's own sharding puts all four slow cases in one shard of four.
SOURCE = """#include <gtest/gtest.h>
#include <unistd.h>
struct Uneven : testing::TestWithParam<int> {};
TEST_P(Uneven, Waits) { usleep(GetParam() % 100 == 0 ? 500000 + 2000 * GetParam() : 5000); }
INSTANTIATE_TEST_SUITE_P(All, Uneven, testing::Range(0, 400));
"""


def imbalance(name: str, checkout: Checkout, target: str) -> Figure:
    """The time of a partition is the sum of those of its shards, in the median of three runs."""

    def seconds_of(index: int, *flags: str | Path) -> float:
        checkout.forge("test", target, "--locked", "--no-cache-tests", f"--partition={index}/{PARTITIONS}", *flags)
        return float(sum(action["seconds"] for action in checkout.summary()["ran"] if action["kind"] == "test"))

    def slowest_against_the_mean(*flags: str | Path) -> float:
        times = [statistics.median(seconds_of(index + 1, *flags) for _ in range(3)) for index in range(PARTITIONS)]
        return max(times) / statistics.mean(times)

    checkout.forge("test", target, "--locked")
    timings = shutil.copy(checkout.cache / "summary.json", checkout.cache / "timings.json")
    without, balanced = slowest_against_the_mean(), slowest_against_the_mean("--timings", timings)
    return Figure(
        f"{name}: the slowest of 3 partitions, against their mean",
        f"{balanced:.2f}× with `--timings`, {without:.2f}× without",
    )


def compare(folder: Path) -> Iterator[Figure]:
    ours = Checkout(folder / "checkout", folder / "cache")
    ours.root.mkdir(parents=True)
    (ours.root / "forge.toml").touch()
    (ours.root / "cases.cpp").write_text(SOURCE)
    (ours.root / "BUILD.forge").write_text('gtest(name = "t", binary = "cases", shards = 4)')
    timed(["c++", "cases.cpp", "-lgtest", "-lgtest_main", "-o", "cases"], ours.root)
    yield imbalance("400 cases, of which 4 take two thirds of the time", ours, ":t")
    stack = Checkout.of_example("gpu-stack", folder / "stack", ours.cache)
    yield imbalance("MIOpen's CPU cases", stack, "//miopen:gtest_cpu")
