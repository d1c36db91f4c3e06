"""TVM's core, as in examples/gpu-stack: few files, each slow to compile."""

import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from generated import expecting
from measure import JOBS, Checkout
from race import Field, Race
from replay import replay
from tools import Ccache, Forge, Ninja

# The peer gets what examples/gpu-stack/tvm/BUILD.forge gives forge.
PATH = "/opt/forge-cmake/bin:/usr/local/bin:/usr/bin:/bin"
DEFINES = [
    "-DCMAKE_BUILD_TYPE=Debug",
    "-DCMAKE_CXX_FLAGS=-Wno-error=redundant-move",
    "-DTVM_FFI_BUILD_TESTS=ON",
    "-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest",
]


def compare(folder: Path, field: Field) -> Iterator[Race]:
    def example(name: str) -> Checkout:
        checkout = Checkout.of_example("gpu-stack", folder / name, folder / f"{name}-cache")
        # The download is in no tool's time.
        checkout.forge("build", "//tvm:source", "--locked")
        return checkout

    def copy(place: Path) -> Path:
        return Path(shutil.copytree(ours.root / "forge-out/tvm/source", place, symlinks=True))

    ours = example("forge")
    forge = Forge(ours.root, "//tvm:tests", ours.cache)
    peers = [Ninja(copy(folder / "peer"), "tvm_ffi_tests", DEFINES, PATH)]
    peers += [Ccache.beside(peers[0], copy(folder / "ccache/source"))] if field.has("ccache") else []
    cold = Race("tvm-ffi: cold").alternate(1, [peers[0], forge, *peers[1:]], lambda tool: tool.build())
    yield cold
    yield Race("tvm-ffi: nothing changed").alternate(21, [*peers, forge], expecting)

    # `--rerun` makes each of forge's rounds cold: it lists the cases again, and runs them all.
    tests = Race("tvm-ffi: its CTest tests, cold")
    for _ in range(3):
        tests.runs.setdefault(Ninja.name, []).append(peers[0].run("ctest", "-j", JOBS))
        tests.runs.setdefault(Forge.name, []).append(ours.forge("test", "//tvm:ctest", "--rerun=//tvm:ctest"))
    yield tests

    if field.has("trace"):
        traced = example("traced").as_nobody()
        in_trace = traced.forge("build", "//tvm:tests", "--offline", "--sandbox", "trace", watch_memory=True)
        if {action.get("sandbox") for action in traced.summary()["ran"]} != {"trace"}:
            sys.exit(f"not all of the build in {traced.root} was traced")
        yield Race(
            "tvm-ffi: cold, in `trace` and not as root", {Ninja.name: cold.runs[Ninja.name], Forge.name: [in_trace]}
        )

    # A second checkout, in which the source is a folder where the download was.
    edited = Checkout.of_example("gpu-stack", folder / "edited", ours.cache)
    build_file = edited.root / "tvm/BUILD.forge"
    build_file.write_text(re.sub(r"(?m)^pypi_source.*", "", build_file.read_text()))
    yield from replay(peers, edited, copy(edited.root / "tvm/source"))
