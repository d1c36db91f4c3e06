"""Measures forge against its peers in one run, and prints a Markdown table. Start it with benches/run."""

import argparse
import tempfile
from pathlib import Path

import cases
import edges
import generated
import miopen
import page
import remote
import tvm

WORKLOADS = {
    "cases": cases.compare,
    "edges": edges.compare,
    "generated": generated.compare,
    "miopen": miopen.compare,
    "page": page.compare,
    "remote": remote.compare,
    "tvm": tvm.compare,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS, help="run one workload")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build in this empty folder, and leave it")
    arguments = parser.parse_args()
    print("| Case | Peer | forge | Ratio | forge's peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        # One build is another user's.
        Path(temporary).chmod(0o755)
        for name in [arguments.only] if arguments.only else WORKLOADS:
            for comparison in WORKLOADS[name]((arguments.keep or Path(temporary)).resolve() / name):
                comparison.report()


if __name__ == "__main__":
    main()
