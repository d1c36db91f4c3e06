"""forge in a default container: as `nobody`, and under what Docker's seccomp profile denies."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from measure import REPOSITORY, Checkout
from race import Field, Race
from tools import Forge, Ninja
from tvm import DEFINES, PATH


def contained(checkout: Checkout, folder: Path) -> Checkout:
    launcher = folder / "like_docker"
    subprocess.run(["gcc", "-o", launcher, REPOSITORY / "scripts/like_docker.c"], check=True)
    checkout = checkout.as_nobody()
    return replace(checkout, launcher=[*checkout.launcher, launcher])


def expect_only(sandbox: str, checkout: Checkout) -> None:
    used = {action["sandbox"] for action in checkout.summary()["ran"] if "sandbox" in action}
    if used != {sandbox}:
        sys.exit(f"the build in {checkout.root} used {sorted(used)}, and not only `{sandbox}`")


def expect_same_results(example: str, arguments: list[str], inside: Checkout, folder: Path) -> None:
    """Checks that a build in `fuse` gives what `inside` has built, and that each hits on what the other stored."""
    outside = Checkout.of_example(example, folder / "outside", folder / "outside-cache")
    outside.forge(*arguments, "--sandbox", "fuse")
    expect_only("fuse", outside)
    subprocess.run(["diff", "-r", inside.root / "forge-out", outside.root / "forge-out"], check=True)

    in_fuse = Checkout.of_example(example, folder / "from-inside", inside.cache)
    in_fuse.forge(*arguments, "--sandbox", "fuse")
    in_fuse.expect_to_have_run()
    in_container = contained(Checkout.of_example(example, folder / "from-outside", outside.cache), folder)
    in_container.forge(*arguments)
    in_container.expect_to_have_run()


def compare(folder: Path, _: Field) -> Iterator[Race]:
    # The downloads are made outside, since `nobody` may lack the way to the mirrors.
    kernels = Checkout.of_example("kernels", folder / "kernels/inside", folder / "kernels/cache")
    kernels.forge("build", "//gpu:gcc", "--locked")
    kernels = contained(kernels, folder)
    kernels.forge("test", "//gpu:gtest_cpu", "--locked")
    expect_only("rewrite", kernels)
    expect_same_results("kernels", ["test", "//gpu:gtest_cpu", "--locked"], kernels, folder / "kernels")

    tvm = Checkout.of_example("gpu-stack", folder / "tvm/inside", folder / "tvm/cache")
    tvm.forge("build", "//tvm:source", "--locked")
    source = shutil.copytree(tvm.root / "forge-out/tvm/source", folder / "tvm/peer", symlinks=True)
    shutil.rmtree(tvm.root / "forge-out")
    tvm = contained(tvm, folder)
    plain = Ninja(Path(source), "tvm_ffi_tests", DEFINES, PATH).build()
    ours = tvm.forge("build", "//tvm:tests", "--locked", watch_memory=True)
    expect_only("rewrite", tvm)
    yield Race("tvm-ffi: cold, in a default container", {Ninja.name: [plain], Forge.name: [ours]})

    # Its tests use AddressSanitizer, and so check for leaks.
    tvm.forge("test", "//tvm:tests", "//tvm:gtest", "--locked")
    expect_only("rewrite", tvm)
    expect_same_results("gpu-stack", ["test", "//tvm:tests", "//tvm:gtest", "--locked"], tvm, folder / "tvm")
