"""Measures forge against its peers in one run, and prints rows of Markdown. Start it with benches/run."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import cases
import chart
import container
import edges
import farm
import generated
import miopen
import page
import partitions
import remote
import rocrand
import selection
import shared_library
import tvm
from measure import Comparison, Figure
from race import COLUMNS, Field, Race

RACES: dict[str, Callable[[Path, Field], Iterator[Race | Figure]]] = {
    "generated": generated.compare,
    "pinned": generated.compare_pinned,
    "large": generated.compare_large,
    "shared": shared_library.compare,
    "tvm": tvm.compare,
    "container": container.compare,
    "rocrand": rocrand.compare,
}
COMPARISONS: dict[str, Callable[[Path], Iterator[Comparison | Figure]]] = {
    "cases": cases.compare,
    "edges": edges.compare,
    "farm": farm.compare,
    "growth": generated.compare_growth,
    "miopen": miopen.compare,
    "page": page.compare,
    "partitions": partitions.compare,
    "remote": remote.compare,
    "selection": selection.compare,
}


def main() -> None:
    parser, names = argparse.ArgumentParser(description=__doc__), [*RACES, *COMPARISONS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="run these workloads")
    parser.add_argument("--without", nargs="+", choices=["ccache", "bazel", "trace"], default=[])
    parser.add_argument("--cold-rounds", type=int, default=3, metavar="N", help="of 2,000 files, and of rocRAND")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build in this empty folder, and leave it")
    parser.add_argument("--publish", action="store_true", help="rewrite the rows and the chart of docs/performance.md")
    arguments = parser.parse_args()
    field = Field(arguments.without, arguments.cold_rounds)
    with tempfile.TemporaryDirectory() as temporary:
        # One build is another user's.
        Path(temporary).chmod(0o755)
        for name in arguments.only:
            folder = (arguments.keep or Path(temporary)).resolve() / name
            columns = COLUMNS if name in RACES else ["Peer", "forge", "Ratio"]
            print(f"\n| Case | {' | '.join(columns)} | forge's peak memory |\n|" + "---|" * (len(columns) + 2))
            for result in RACES[name](folder, field) if name in RACES else COMPARISONS[name](folder):
                print(result.row(), flush=True)
                if arguments.publish:
                    chart.publish(result.row())


if __name__ == "__main__":
    main()
