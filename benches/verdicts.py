"""Checks forge's results on the two tvm-ffi builds that `compare.py --keep DIR` leaves."""

import shutil
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from measure import Checkout, timed
from tvm import PATH


def verdicts(report: Path) -> list[tuple[str, str, str]]:
    def verdict(case: ElementTree.Element) -> str:
        if case.find("failure") is not None or case.find("error") is not None:
            return "failed"
        return (
            "skipped" if case.find("skipped") is not None or case.get("status") in ("notrun", "disabled") else "passed"
        )

    cases = ElementTree.parse(report).iter("testcase")
    return sorted((case.attrib["classname"], case.attrib["name"], verdict(case)) for case in cases)


EDIT = """--- a/tests/python/test_string.py
+++ b/tests/python/test_string.py
@@ -1 +1,2 @@
+# Edited.
 {}
"""


def expect_the_same(tool: str, ours: list[tuple[str, ...]], theirs: list[tuple[str, ...]]) -> None:
    if not theirs or sorted(ours) != sorted(theirs):
        sys.exit(f"the verdicts differ from {tool}'s: {sorted(set(ours) ^ set(theirs))}")
    print(f"The same verdicts as {tool} alone, case by case: {Counter(case[-1] for case in ours)}", flush=True)


def check_ctest(folder: Path, checkout: Checkout) -> None:
    ours, theirs = folder / "forge.xml", folder / "peer.xml"
    timed(["ctest", "-j2", "--output-junit", theirs], folder / "peer-build", PATH)
    checkout.forge("test", "//tvm:ctest", "--junit", ours)
    expect_the_same("CTest", [case[1:] for case in verdicts(ours)], [case[1:] for case in verdicts(theirs)])


def check_pytest(folder: Path, checkout: Checkout) -> None:
    ours, theirs, tools, source = folder / "forge.xml", folder / "peer.xml", folder / "venv", folder / "peer-python"
    checkout.forge("test", "//tvm:pytest", "//tvm:python", "--locked", "--junit", ours)
    shutil.copytree(folder / "peer", source, symlinks=True)
    timed(["python3", "-m", "venv", tools], folder)
    timed([tools / "bin/pip", "install", "--no-index", *checkout.root.glob("forge-out/tvm/python/**/*.whl")], folder)
    command = ["env", "-i", f"HOME={folder}", f"PATH={tools}/bin:/usr/bin:/bin", "pytest", "tests/python"]
    timed([*command, f"--junitxml={theirs}"], source)
    # pytest reports a whole file that it skips as a case with no class.
    named = [
        (suite, name, verdict) if suite else (name, "collection", verdict) for suite, name, verdict in verdicts(theirs)
    ]
    expect_the_same("pytest", list(verdicts(ours)), list(named))

    first_line = (source / "tests/python/test_string.py").read_text().splitlines()[0]
    (checkout.root / "tvm/edit.patch").write_text(EDIT.format(first_line))
    build_file = checkout.root / "tvm/BUILD.forge"
    build_file.write_text(build_file.read_text().replace("pypi_source(", 'pypi_source(patches = ["edit.patch"], '))
    checkout.forge("test", "//tvm:pytest", "--locked")
    checkout.expect_to_have_run("patch", "test")
    print("An edit to one Python test file reruns one shard.")


def main() -> None:
    folder = Path(sys.argv[1]).resolve() / "tvm"
    first, ours, theirs = Checkout(folder / "forge", folder / "forge-cache"), folder / "forge.xml", folder / "peer.xml"
    timed(["git", "switch", "main"], folder / "peer")
    timed(["ninja", "tvm_ffi_tests"], folder / "peer-build", PATH)
    timed([folder / "peer-build/lib/tvm_ffi_tests", f"--gtest_output=xml:{theirs}"], folder / "peer-build")
    first.forge("test", "//tvm:gtest", "--junit", ours)
    first.expect_to_have_run("list", *["test"] * 4)
    if not verdicts(theirs) or verdicts(ours) != verdicts(theirs):
        sys.exit(f"the verdicts differ: {sorted(set(verdicts(ours)) ^ set(verdicts(theirs)))}")
    print(f"The same verdicts as the plain build, case by case: {first.summary()['tests']}")

    for checkout in [first, Checkout.of_example("gpu-stack", folder / "another place", first.cache)]:
        checkout.forge("test", "//tvm:gtest", "--offline", "--junit", ours)
        checkout.expect_to_have_run()
        if verdicts(ours) != verdicts(theirs):
            sys.exit(f"the cached verdicts differ in {checkout.root}")
    print("A second run, and a run in a second checkout, execute nothing.")
    check_ctest(folder, first)
    check_pytest(folder, first)


if __name__ == "__main__":
    main()
