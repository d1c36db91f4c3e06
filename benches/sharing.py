"""Checks that a second machine gets the examples from each kind of remote cache. It takes an empty folder."""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import servers
from measure import Checkout

# buildbox-casd takes nothing else, and so the first machine builds once for all three servers.
DIGEST = ["--digest", "sha256"]

PATCH = """--- a/src/ffi/dtype.cc
+++ b/src/ffi/dtype.cc
@@ -1 +1,2 @@
+int edited = 1;
 /*
"""


def edit_kernels(root: Path) -> None:
    with (root / "src/registry.cpp").open("a") as source:
        source.write("int edited = 1;\n")


def edit_tvm(root: Path) -> None:
    (root / "tvm/edit.patch").write_text(PATCH)
    build_file = root / "tvm/BUILD.forge"
    build_file.write_text(build_file.read_text().replace("pypi_source(", 'pypi_source(patches = ["edit.patch"], '))


def object_files(cache: Path) -> int:
    def is_relocatable(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(17)
        return start.startswith(b"\x7fELF") and start[16] == 1

    return sum(map(is_relocatable, cache.glob("*/blobs/*/*")))


def check(folder: Path, example: str, target: str, edit: Callable[[Path], None]) -> None:
    first = Checkout.of_example(example, folder / "first", folder / "cache")
    for start in [servers.forge, servers.buildbox, servers.minio]:
        place = folder / start.__name__
        second = Checkout.of_example(example, place / "the second", place / "its cache")
        with start(place / "server") as server:
            command = ["test", target, "--locked", "--remote-cache", server.url, *DIGEST]
            first.forge(*command, "--remote-upload")
            first.expect_all_uploaded()
            seconds = second.forge(*command).seconds
            second.expect_to_have_run()
            if (
                second.summary()["tests"] != first.summary()["tests"]
                or object_files(second.cache)
                or not object_files(first.cache)
            ):
                sys.exit(f"{second.root} has other verdicts, or has fetched an object file")
            megabytes = second.summary()["remote_cache"]["bytes_downloaded"] / 1e6
            edit(second.root)
            second.forge(*command)
        compiled = {action["name"] for action in second.summary()["ran"] if action["kind"] == "compile"}
        if len(compiled) != 1:
            sys.exit(f"one edit in {second.root} compiled {compiled}")
        print(
            f"{target} from {start.__name__}: {seconds:.1f} s and {megabytes:.1f} MB; an edit compiles {compiled}.",
            flush=True,
        )
        shutil.rmtree(place)


if __name__ == "__main__":
    check(Path(sys.argv[1]).resolve() / "kernels", "kernels", "//...", edit_kernels)
    check(Path(sys.argv[1]).resolve() / "tvm", "gpu-stack", "//tvm:gtest", edit_tvm)
