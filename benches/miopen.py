"""MIOpen's test binary in its pinned toolchain: what the sandbox and the toolchain add to a test and to a no-op."""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import JOBS, WRITE_THE_ROOT, Checkout, Command, Comparison, Timed

BINARY = "usr/libexec/rocm/libmiopen1-tests/miopen_gtest"
SHARDS = 4


def by_hand(root: Path, build_file: str, folder: Path) -> Timed:
    """The four shards on the toolchain's own loader and libraries, as many at once as forge runs."""
    excluded = json.loads(build_file.split("NEED_MORE = ")[1].split(",\n]")[0] + "]")
    libraries = root / "usr/lib/x86_64-linux-gnu"

    def shard(index: int) -> None:
        variables = {
            "HOME": str(folder),
            "GTEST_FILTER": "*CPU_*:-" + ":".join(excluded),
            "GTEST_OUTPUT": f"xml:{folder}/{index}.xml",
            "GTEST_SHARD_INDEX": str(index),
            "GTEST_TOTAL_SHARDS": str(SHARDS),
        }
        command: Command = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, root / BINARY]
        subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, capture_output=True)

    started = time.perf_counter()
    with ThreadPoolExecutor(int(JOBS)) as pool:
        list(pool.map(shard, range(SHARDS)))
    return Timed(time.perf_counter() - started)


def compare(folder: Path) -> Iterator[Comparison]:
    ours, rounds = Checkout.of_example("gpu-stack", folder / "forge", folder / "cache"), itertools.count()
    rule = 'genrule(name = "{}", toolchain = "{}", outs = ["out"], cmd = "touch $@")\n'
    (ours.root / "BUILD.forge").write_text(rule.format("unpacked", "//toolchains:miopen"))
    ours.forge("build", ":unpacked", "--locked", *WRITE_THE_ROOT)
    root = next(root for root in (ours.cache / "v1/roots").iterdir() if (root / BINARY).exists())
    build_file = ours.root / "miopen/BUILD.forge"
    original = build_file.read_text()

    def tested_anew() -> Timed:
        build_file.write_text(original.replace("shards = 4,", f'shards = 4, env = {{"ROUND": "{next(rounds)}"}},'))
        result = ours.forge("test", "//miopen:gtest_cpu")
        ours.expect_to_have_run("list", *["test"] * SHARDS)
        if ours.summary()["tests"]["passed"] < 6400:
            sys.exit(f"too few of MIOpen's cases passed: {ours.summary()['tests']}")
        return result

    tested_anew()
    yield Comparison("MIOpen's CPU cases, against the shards by hand").alternate(
        7, lambda: by_hand(root, original, folder), tested_anew
    )
    ours.forge("test", "//miopen:gtest_cpu")
    ours.expect_to_have_run()
    ours.forge("test", "//miopen:gtest_gfx942", status=5)

    (ours.root / "BUILD.forge").write_text(rule.format("host", "host") + rule.format("pinned", "//toolchains:rocm"))

    def unchanged(target: str) -> Timed:
        result = ours.forge("build", target)
        ours.expect_to_have_run()
        return result

    for target in [":host", ":pinned"]:
        ours.forge("build", target, "--locked")
    yield Comparison("Nothing changed in ROCm's toolchain, against `host`").alternate(
        21, lambda: unchanged(":host"), lambda: unchanged(":pinned")
    )
