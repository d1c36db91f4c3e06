"""Times commands, and prints forge's times as ratios to a peer's."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
FORGE = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")).resolve() / "release/forge"
JOBS = str(len(os.sched_getaffinity(0)))
# The `trace` sandbox writes a pinned toolchain to a folder, which a peer can then run in.
WRITE_THE_ROOT = ["--sandbox", "trace"]

Command = Sequence[str | Path]


@dataclass
class Timed:
    seconds: float
    peak_megabytes: float = 0


def own_peak(process: int) -> float:
    """`getrusage` would count the compilers too."""
    try:
        lines = Path(f"/proc/{process}/status").read_text().splitlines()
    except OSError:
        return 0
    return max((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM:")), default=0)


def timed(
    command: Command, folder: Path, path: str = "/usr/bin:/bin", *, watch_memory: bool = False, status: int = 0
) -> Timed:
    """Runs a command that must end with `status`. A run too short to be watched has no peak."""
    result, ended = Timed(0), threading.Event()
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=os.environ | {"PATH": path}, stdout=log, stderr=log)

        def watch() -> None:
            while not ended.wait(0.05):
                result.peak_megabytes = max(result.peak_megabytes, own_peak(process.pid))

        if watch_memory:
            threading.Thread(target=watch).start()
        process.wait()
        result.seconds = time.perf_counter() - started
        ended.set()
        if process.returncode != status:
            log.seek(0)
            sys.exit(f"{log.read().decode(errors='replace')}\n{command} exited with {process.returncode}")
    return result


def git(source: Path, *arguments: str) -> None:
    timed(["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost", *arguments], source)


def commit_everything(source: Path) -> None:
    """Makes a folder a Git checkout. A `git gc` in the background would run on some tool's time."""
    git(source, "init", "-b", "main")
    git(source, "add", "--all")
    git(source, "-c", "gc.auto=0", "commit", "-m", ".")


@dataclass
class Checkout:
    """A workspace, and the cache that forge uses in it."""

    root: Path
    cache: Path
    launcher: Command = ()

    @classmethod
    def of_example(cls, name: str, root: Path, cache: Path) -> "Checkout":
        shutil.copytree(REPOSITORY / "examples" / name, root, ignore=shutil.ignore_patterns("forge-out"))
        return cls(root, cache)

    def as_nobody(self) -> "Checkout":
        """Hands the folders over, if this process is root's."""
        if os.getuid() != 0:
            return self
        subprocess.run(["chown", "-R", "nobody", self.root, self.cache], check=True)
        for folder in self.root.parents:
            if folder.stat().st_mode & 0o001 == 0:
                sys.exit(f"`nobody` cannot enter {folder}")
        user = ["--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        return Checkout(self.root, self.cache, ["setpriv", *user, "env", f"HOME={self.cache}"])

    def forge(
        self, *arguments: str | Path, watch_memory: bool = False, status: int = 0, program_arguments: Command = ()
    ) -> Timed:
        flags: Command = ["-j", JOBS, "--cache-dir", self.cache, "--summary-json", self.cache / "summary.json"]
        flags = [*flags, "--", *program_arguments] if program_arguments else flags
        command: Command = [*self.launcher, FORGE, *arguments, *flags]
        return timed(command, self.root, os.environ["PATH"], watch_memory=watch_memory, status=status)

    def summary(self) -> dict[str, Any]:
        """Of the last run."""
        summary: dict[str, Any] = json.loads((self.cache / "summary.json").read_text())
        return summary

    def expect_to_have_run(self, *kinds: str) -> None:
        """A time means nothing if forge did less, or more, than the case is about."""
        ran = sorted(action["kind"] for action in self.summary()["ran"])
        if ran != sorted(kinds):
            sys.exit(f"expected {kinds or 'nothing'} to run in {self.root}, not {ran}")

    def expect_all_uploaded(self) -> None:
        if self.summary()["remote_cache"]["entries_not_uploaded"]:
            sys.exit(f"{self.root} did not upload everything: {self.summary()['remote_cache']}")


@dataclass
class Comparison:
    name: str
    peer: list[Timed] = field(default_factory=list)
    forge: list[Timed] = field(default_factory=list)

    def alternate(self, rounds: int, peer: Callable[[], Timed], forge: Callable[[], Timed]) -> "Comparison":
        for _ in range(rounds):
            self.peer.append(peer())
            self.forge.append(forge())
        return self

    def row(self) -> str:
        peer, forge = (statistics.median(run.seconds for run in runs) for runs in (self.peer, self.forge))
        ratios = [ours.seconds / theirs.seconds for ours, theirs in zip(self.forge, self.peer, strict=True)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
        peak = max(run.peak_megabytes for run in self.forge)
        memory = f"{peak:.0f} MB" if peak else ""
        return f"| {self.name} | {peer:.3f} s | {forge:.3f} s | {forge / peer:.2f}{spread} | {memory} |"


@dataclass
class Figure:
    name: str
    value: str

    def row(self) -> str:
        return f"| {self.name} | {self.value} |"
