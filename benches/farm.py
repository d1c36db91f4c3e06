"""Builds on BuildGrid, as scripts/farm starts it. Alone, it checks faults, after `compare.py --keep DIR`."""

import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import servers
from measure import REPOSITORY, Checkout, Comparison, Figure

MOST_BYTES_FOR_AN_EDIT = 1_000_000
TVM_TOOLCHAIN = """
debian_toolchain(name = "gcc", suite = "trixie", packages = ["cmake", "g++", "googletest", "make", "ninja-build"])
cmake_target(name = "library", project = ":build", target = "tvm_ffi_shared")
genrule(name = "unpacked", outs = ["nothing"], cmd = "touch $@", toolchain = ":gcc")
"""
GPU_RULES = """
genrule(name = "on_card", outs = ["seen"], cmd = "ls /dev/dri > $@", gpu = "gfx942",
        toolchain = ":gcc", tags = ["no-cache"])
sh_test(name = "needs_card", src = "pass.sh", gpu = "gfx942", toolchain = ":gcc")
sh_test(name = "needs_another", src = "pass.sh", gpu = "sm_90", toolchain = ":gcc")
genrule(name = "slow", outs = ["o"], cmd = "sleep 8; echo done > $@", toolchain = ":gcc", tags = ["no-cache"])
"""
# What amdgpu shows of one gfx942.
CARD = {
    "dev/kfd": "",
    "dev/dri/renderD128": "",
    "sys/module/amdgpu/version": "6.10.5",
    "sys/class/kfd/kfd/topology/nodes/1/properties": "cpu_cores_count 0\nsimd_count 1216\nsimd_per_cu 4\n"
    "gfx_target_version 90402\nvendor_id 4098\ndevice_id 29857\ndrm_render_minor 128\ncapability 746037888\n",
}


@dataclass
class Farm:
    folder: Path
    url: str

    def tell(self, command: str, part: str) -> None:
        subprocess.run([REPOSITORY / "scripts/farm", command, self.folder, part], check=True)

    def run(self, checkout: Checkout, *arguments: str, status: int = 0) -> list[dict[str, Any]]:
        checkout.forge(*arguments, "--remote-executor", self.url, status=status)
        ran: list[dict[str, Any]] = checkout.summary()["ran"]
        return ran


@contextmanager
def started(folder: Path) -> Iterator[Farm]:
    """The worker `gpu` looks for its cards in the folder `machine`."""
    folder.mkdir(parents=True)
    (folder / "gpu.toml").write_text("[gpu]\nroot = 'machine'\nprobe = ['true']\n")
    try:
        yield Farm(folder, subprocess.check_output([REPOSITORY / "scripts/farm", "start", folder], text=True).strip())
    finally:
        subprocess.run([REPOSITORY / "scripts/farm", "stop", folder], check=True)


def expect(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"not so: {what}")
    print(what, file=sys.stderr, flush=True)


def pinned_tvm(folder: Path) -> Checkout:
    """With its source as files, and its toolchain unpacked."""
    checkout = Checkout.of_example("gpu-stack", folder / "checkout", folder / "cache")
    build_file = checkout.root / "tvm/BUILD.forge"
    build_file.write_text(build_file.read_text() + TVM_TOOLCHAIN)
    checkout.forge("build", "//tvm:source", "//tvm:unpacked", "--digest=sha256")
    shutil.copytree(checkout.root / "forge-out/tvm/source", checkout.root / "tvm/source", symlinks=True)
    lines = [line for line in build_file.read_text().splitlines() if not line.startswith("pypi_source")]
    build_file.write_text("\n".join(lines).replace('src = ":source",', 'src = "source", toolchain = ":gcc",'))
    return checkout


def same_outputs(first: Checkout, second: Checkout, folder: str) -> bool:
    return subprocess.run(["diff", "-r", *(it.root / "forge-out" / folder for it in [first, second])]).returncode == 0


def compare(folder: Path) -> Iterator[Comparison | Figure]:
    here, there = pinned_tvm(folder / "here"), pinned_tvm(folder / "there")
    local = here.forge("build", "//tvm:tests", "--digest=sha256")
    with started(folder / "farm") as farm:
        remote = there.forge("build", "//tvm:tests", "--remote-executor", farm.url, watch_memory=True)
        expect({it["where"] for it in there.summary()["ran"]} == {"remote"}, "All of tvm-ffi ran on the farm.")
        expect(same_outputs(here, there, "tvm/tests"), "It has the bytes of the local build.")
        yield Comparison("tvm-ffi on the farm: cold, against forge without it", [local], [remote])

        source = there.root / "tvm/source/src/ffi/tensor.cc"
        source.write_text(source.read_text().replace("Expect shape to take", "A shape takes a"))
        with servers.counted(farm.url) as (url, bytes_sent):
            Farm(farm.folder, url).run(there, "build", "//tvm:tests")
            expect(bytes_sent() < MOST_BYTES_FOR_AN_EDIT, "One edit uploads under 1 MB.")
            yield Figure("tvm-ffi on the farm: all that one edit sends", f"{bytes_sent() / 1000:.0f} kB")


def check_a_killed_worker(folder: Path, farm: Farm) -> None:
    """It takes the checkouts that `compare` has left, and builds the library again from nothing."""
    here, there = (Checkout(folder / name / "checkout", folder / name / "cache") for name in ["here", "there"])
    shutil.copy(here.root / "tvm/source/src/ffi/tensor.cc", there.root / "tvm/source/src/ffi/tensor.cc")
    shutil.rmtree(there.root / "forge-out")
    shutil.rmtree(there.cache)
    there.forge("build", "//tvm:unpacked", "--digest=sha256")

    def kill_and_revive() -> None:
        farm.tell("kill", "cpu")
        time.sleep(5)
        farm.tell("revive", "cpu")

    here.forge("build", "//tvm:library", "--digest=sha256")
    killer = threading.Timer(45, kill_and_revive)
    killer.start()
    farm.run(there, "build", "//tvm:library")
    expect(killer.finished.is_set(), "A worker was killed in the middle of tvm-ffi's build.")
    expect(same_outputs(here, there, "tvm/library"), "It has the bytes of the local build.")


def check_kernels(folder: Path, farm: Farm) -> Checkout:
    here, there = (
        Checkout.of_example("kernels", folder / name, folder / f"{name}-cache") for name in ["here", "there"]
    )
    targets = ["//gpu:gtest_cpu", "//gpu:tests_cpu", "--locked"]
    here.forge("test", *targets)
    ran = farm.run(there, "test", *targets)
    expect({it["kind"] for it in ran if it["where"] == "local"} <= {"setup"}, "examples/kernels passes on the farm.")
    expect(same_outputs(here, there, "gpu"), "It has the bytes of the local build.")
    there.forge("test", *targets)
    there.expect_to_have_run()
    with (there.root / "test/registry_test.cpp").open("a") as source:
        source.write("TEST(Registry, Edited) {}\n")
    farm.run(there, "test", *targets)
    there.expect_to_have_run("compile", "link", "list", "test", "test")
    print("A local run afterwards executes nothing, and an edit only what it affects.", file=sys.stderr)
    return there


def check_gpus(checkout: Checkout, farm: Farm) -> None:
    with (checkout.root / "gpu/BUILD.forge").open("a") as build_file:
        build_file.write(GPU_RULES)
    (checkout.root / "gpu/pass.sh").write_text("#!/bin/sh\n")
    (checkout.root / "gpu/pass.sh").chmod(0o755)
    farm.run(checkout, "test", "//gpu:needs_card", status=5)
    expect(checkout.summary()["tests"]["passed"] == 0, "A marked worker without the card is exit 5.")
    farm.run(checkout, "test", "//gpu:needs_another", "--remote-wait=5", status=5)
    for path, text in CARD.items():
        (farm.folder / "machine" / path).parent.mkdir(parents=True, exist_ok=True)
        (farm.folder / "machine" / path).write_text(text)
    workers = {action["worker"] for _ in range(8) for action in farm.run(checkout, "build", "//gpu:on_card")}
    seen = (checkout.root / "forge-out/gpu/on_card/seen").read_text()
    expect((workers, seen) == ({"gpu"}, "renderD128\n"), "A GPU action reaches only the marked worker, and its card.")


def check_a_restart(checkout: Checkout, farm: Farm) -> None:
    def restart() -> None:
        farm.tell("kill", "server")
        farm.tell("revive", "server")

    killer = threading.Timer(4, restart)
    killer.start()
    farm.run(checkout, "build", "//gpu:slow")
    killer.join()
    expect((checkout.root / "forge-out/gpu/slow/o").read_text() == "done\n", "A build outlasts the server's restart.")


def main() -> None:
    builds = Path(sys.argv[1]).resolve()
    with started(builds / "faults/farm") as farm:
        checkout = check_kernels(builds / "faults", farm)
        check_gpus(checkout, farm)
        check_a_restart(checkout, farm)
        check_a_killed_worker(builds / "farm", farm)


if __name__ == "__main__":
    main()
