"""TVM's core, as in examples/gpu-stack: few files, each slow to compile."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from measure import JOBS, Checkout, Comparison, Timed, timed

# The peer gets what examples/gpu-stack/tvm/BUILD.forge gives forge.
PATH = "/opt/forge-cmake/bin:/usr/local/bin:/usr/bin:/bin"
DEFINES = [
    "-DCMAKE_BUILD_TYPE=Debug",
    "-DCMAKE_CXX_FLAGS=-Wno-error=redundant-move",
    "-DTVM_FFI_BUILD_TESTS=ON",
    "-DFETCHCONTENT_SOURCE_DIR_GOOGLETEST=/usr/src/googletest",
]


def compare(folder: Path) -> Iterator[Comparison]:
    ours, theirs, build = (
        Checkout.of_example("gpu-stack", folder / "forge", folder / "cache"),
        folder / "peer",
        folder / "peer-build",
    )
    # The download is in neither time.
    ours.forge("build", "//tvm:source", "--locked")
    shutil.copytree(ours.root / "forge-out/tvm/source", theirs, symlinks=True)

    def ninja() -> Timed:
        return timed(["ninja", "-j", JOBS, "tvm_ffi_tests"], build, PATH)

    def cold_peer() -> Timed:
        configure = timed(["cmake", "-G", "Ninja", "-S", theirs, "-B", build, *DEFINES], folder, PATH)
        return Timed(configure.seconds + ninja().seconds)

    def unchanged_forge() -> Timed:
        result = ours.forge("build", "//tvm:tests")
        ours.expect_to_have_run()
        return result

    cold = Comparison("tvm-ffi: cold")
    yield cold.alternate(1, cold_peer, lambda: ours.forge("build", "//tvm:tests", watch_memory=True))

    traced = Checkout.of_example("gpu-stack", folder / "traced", folder / "traced-cache")
    traced.forge("build", "//tvm:source", "--locked")
    in_trace = traced.as_nobody().forge("build", "//tvm:tests", "--offline", "--sandbox", "trace", watch_memory=True)
    if {action.get("sandbox") for action in traced.summary()["ran"]} != {"trace"}:
        sys.exit(f"not all of the build in {traced.root} was traced")
    yield Comparison("tvm-ffi: cold, in `trace` and not as root", cold.peer, [in_trace])
    yield Comparison("tvm-ffi: nothing changed").alternate(21, ninja, unchanged_forge)
