"""Checks forge's results on the two tvm-ffi builds that `compare.py --keep DIR` leaves."""

import sys
from pathlib import Path
from xml.etree import ElementTree

from measure import Checkout, timed


def verdicts(report: Path) -> list[tuple[str, str, str]]:
    def verdict(case: ElementTree.Element) -> str:
        if case.find("failure") is not None or case.find("error") is not None:
            return "failed"
        return "skipped" if case.find("skipped") is not None or case.get("status") == "notrun" else "passed"

    cases = ElementTree.parse(report).iter("testcase")
    return sorted((case.attrib["classname"], case.attrib["name"], verdict(case)) for case in cases)


def main() -> None:
    folder = Path(sys.argv[1]).resolve() / "tvm"
    first, ours, theirs = Checkout(folder / "forge", folder / "cache"), folder / "forge.xml", folder / "peer.xml"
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


if __name__ == "__main__":
    main()
