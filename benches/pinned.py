"""Checks the examples that build in pinned toolchains. It takes an empty folder to build in."""

import re
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from measure import Checkout

# A 64-bit ELF file for AMD's HSA runtime.
CODE_OBJECT = re.compile(b"\x7fELF\x02\x01\x01\x40")
GFX90A, GFX942 = 0x53F, 0x54C

DEVICE_ONLY = """--- /dev/null
+++ b/test/device_only.hpp
@@ -0,0 +1 @@
+__device__ int edited = {};
--- a/test/test_rocrand_basic.cpp
+++ b/test/test_rocrand_basic.cpp
@@ -1 +1,4 @@
+#ifdef __HIP_DEVICE_COMPILE__
+#include "device_only.hpp"
+#endif
 {}
"""


def expect_code_for(flags: int, library: Path) -> None:
    data = library.read_bytes()
    found = {struct.unpack_from("<I", data, start.start() + 48)[0] for start in CODE_OBJECT.finditer(data)}
    if found != {flags}:
        sys.exit(f"{library} has code objects with the flags {sorted(map(hex, found))}, not {flags:#x}")


def result_keys(checkout: Checkout) -> set[bytes]:
    with closing(sqlite3.connect(checkout.cache / "v1/index.sqlite")) as index:
        return {key for (key,) in index.execute("SELECT key FROM entries WHERE kind = 2")}


def check_kernels(folder: Path) -> None:
    first = Checkout.of_example("kernels", folder / "first", folder / "cache")
    second = Checkout.of_example("kernels", folder / "deeper/the second", folder / "deeper/its cache")
    for checkout in [first, second]:
        checkout.forge("test", "//gpu:gtest_cpu", "//gpu:tests_gfx942", "--locked")
    if not result_keys(first) or result_keys(first) != result_keys(second):
        sys.exit(f"{len(result_keys(first) ^ result_keys(second))} result keys differ between two checkouts")
    subprocess.run(["diff", "-r", first.root / "forge-out", second.root / "forge-out"], check=True)
    print(f"Two checkouts with separate caches have the same {len(result_keys(first))} keys, and the same bytes.")

    first.forge("test", "//gpu:gtest_opencl", "--locked")
    first.forge("build", "//gpu:gtest_gfx90a", "//gpu:gtest_sm_90", "--locked")
    expect_code_for(GFX90A, first.root / "forge-out/gpu/gtest_gfx90a/libkernels.so.1")
    expect_code_for(GFX942, first.root / "forge-out/gpu/tests_gfx942/libkernels.so.1")
    print("The OpenCL back end passes on PoCL, and those for HIP and CUDA build.")


def check_editor(folder: Path) -> None:
    checkout = Checkout.of_example("kernels", folder / "editor", folder / "cache")
    checkout.forge("compdb", "//gpu:build_cpu", "--locked")
    command = ["clangd", "--check=src/tensor.cpp", "--tweaks=", "--log=error"]
    subprocess.run(command, cwd=checkout.root, check=True)
    print("clangd finds no error in a source that includes a generated header, in a pinned toolchain.")


def check_rocrand(folder: Path) -> None:
    checkout = Checkout.of_example("gpu-stack", folder / "rocrand", folder / "cache")
    checkout.forge("build", "//rocrand:gtest_gfx942", "//rocrand:source", "--locked")
    outputs = checkout.root / "forge-out/rocrand"
    expect_code_for(GFX942, next(outputs.glob("gtest_gfx942/**/librocrand.so.1")))

    build_file = checkout.root / "rocrand/BUILD.forge"
    build_file.write_text(build_file.read_text().replace('"5.7.1"', '"5.7.1", patches = ["edit.patch"]'))
    first_line = (outputs / "source/test/test_rocrand_basic.cpp").read_text().splitlines()[0]
    for value in [1, 2]:
        build_file.with_name("edit.patch").write_text(DEVICE_ONLY.format(value, first_line))
        checkout.forge("build", "//rocrand:gtest_gfx942", "--locked")
    # Nothing uses the variable, so the object is the same, and nothing is linked.
    checkout.expect_to_have_run("patch", "compile")
    print("rocRAND has code for gfx942, and an edit to a header of the device pass alone recompiles its one user.")


if __name__ == "__main__":
    check_kernels(Path(sys.argv[1]).resolve())
    check_editor(Path(sys.argv[1]).resolve())
    check_rocrand(Path(sys.argv[1]).resolve())
