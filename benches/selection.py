"""`select = "functions"` on a generated library of 300,000 functions, with 30,000 cases."""

from collections.abc import Iterator
from pathlib import Path

from measure import Checkout, Comparison, Figure, Timed

SUITES, CASES_IN_A_SUITE, FUNCTIONS_OF_A_CASE, SUITES_IN_A_FILE = 100, 300, 10, 10
LISTS = """cmake_minimum_required(VERSION 3.20)
project(generated C CXX)
find_package(GTest REQUIRED)
file(GLOB library library/*.c)
file(GLOB tests tests/*.cpp)
add_library(library SHARED ${library})
add_executable(tests ${tests})
target_link_libraries(tests library GTest::gtest_main)
"""
BUILD = """cmake_project(name = "p")
cmake_target(name = "tests", project = ":p")
gtest(name = "t", binary = ":tests", select = "functions", filter = "-Long.*")
[gtest(name = it, binary = ":tests", select = it, filter = "Long.*") for it in ["files", "functions"]]
"""
SUITE = """extern "C" int (*const cases{0}[])(int);
struct Suite{0} : testing::TestWithParam<int> {{}};
TEST_P(Suite{0}, Adds) {{ EXPECT_GT(cases{0}[GetParam()](0), 0); }}
INSTANTIATE_TEST_SUITE_P(All, Suite{0}, testing::Range(0, {1}));
"""
LONG_CASE = """#include <gtest/gtest.h>
extern "C" int (*const cases0[])(int);
TEST(Long, Runs) {
    for (int turn = 0; turn < 3500000; turn++) cases0[turn % 300](turn);
}
"""


def library_file(suite: int) -> str:
    """Each case has a chain of functions of its own."""
    lines = []
    for case in range(CASES_IN_A_SUITE):
        inner = "x"
        for link in range(FUNCTIONS_OF_A_CASE):
            lines.append(f"int f{suite}_{case}_{link}(int x) {{ return {inner} + 1; }}")
            inner = f"f{suite}_{case}_{link}(x)"
    firsts = ", ".join(f"f{suite}_{case}_{FUNCTIONS_OF_A_CASE - 1}" for case in range(CASES_IN_A_SUITE))
    return "\n".join([*lines, f"int (*const cases{suite}[])(int) = {{{firsts}}};\n"])


def generate(root: Path) -> None:
    texts = {"CMakeLists.txt": LISTS, "BUILD.forge": BUILD, "forge.toml": "", "tests/long.cpp": LONG_CASE}
    for suite in range(SUITES):
        texts[f"library/{suite}.c"] = library_file(suite)
        file = f"tests/{suite // SUITES_IN_A_FILE}.cpp"
        texts[file] = texts.get(file, "#include <gtest/gtest.h>\n") + SUITE.format(suite, CASES_IN_A_SUITE)
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def compare(folder: Path) -> Iterator[Comparison | Figure]:
    ours = Checkout(folder / "checkout", folder / "cache")
    generate(ours.root)
    ours.forge("test", ":t")
    assert ours.summary()["cases_executed"] == SUITES * CASES_IN_A_SUITE

    decisions = []
    for suite in range(1, 4):
        source = ours.root / f"library/{suite}.c"
        source.write_text(source.read_text().replace("return x + 1", "return x + 2", 1))
        ours.forge("build", ":tests")
        decisions.append(ours.forge("test", ":t", watch_memory=True))
        assert 0 < ours.summary()["cases_executed"] <= CASES_IN_A_SUITE
    median = sorted(decisions, key=lambda run: run.seconds)[1]
    name = "300,000 functions and 30,000 cases: `forge test` after an edit and its build"
    yield Figure(name, f"{median.seconds:.1f} s, {median.peak_megabytes:.0f} MB")

    def time_of_the_group(target: str) -> Timed:
        ours.forge("test", target, "--no-cache-tests")
        return Timed(next(action["seconds"] for action in ours.summary()["ran"] if action["kind"] == "test"))

    yield Comparison("A recorded group, against the same case unrecorded").alternate(
        9, lambda: time_of_the_group(":files"), lambda: time_of_the_group(":functions")
    )
