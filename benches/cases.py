"""30,000 cases that do nothing, on which the cost of listing, judging and reporting them shows."""

from collections.abc import Iterator
from pathlib import Path

from measure import Checkout, Comparison, Timed, timed

CASES = 30_000
SOURCE = f"""#include <gtest/gtest.h>
struct Trivial : testing::TestWithParam<int> {{}};
TEST_P(Trivial, Passes) {{}}
INSTANTIATE_TEST_SUITE_P(Many, Trivial, testing::Range(0, {CASES}));
"""


def compare(folder: Path) -> Iterator[Comparison]:
    ours = Checkout(folder / "checkout", folder / "cache")
    ours.root.mkdir(parents=True)
    (ours.root / "forge.toml").touch()
    (ours.root / "cases.cpp").write_text(SOURCE)
    (ours.root / "BUILD.forge").write_text('gtest(name = "t", binary = "cases")')
    timed(["c++", "-O2", "cases.cpp", "-lgtest", "-lgtest_main", "-o", "cases"], ours.root)
    rounds = iter(range(100))

    def forge() -> Timed:
        result = ours.forge(
            "test", f"--test-env=ROUND={next(rounds)}", "--junit", folder / "junit.xml", watch_memory=True
        )
        ours.expect_to_have_run("list", "test")
        assert ours.summary()["tests"]["passed"] == CASES
        return result

    yield Comparison("30,000 trivial cases, against the binary alone").alternate(
        9, lambda: timed(["./cases"], ours.root), forge
    )
