"""forge and its peers, each with a copy of one project that it can build from nothing, or again."""

import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from measure import FORGE, JOBS, Checkout, Command, Timed, timed
from servers import peer


class Tool(ABC):
    name: ClassVar[str]
    source: Path

    @abstractmethod
    def build(self) -> Timed: ...

    @abstractmethod
    def forget(self) -> None:
        """Removes its outputs and empties its cache."""

    def cold(self) -> Timed:
        self.forget()
        # What the last tool wrote must not go to disk on this one's time.
        subprocess.run(["sync"], check=True)
        return self.build()


@dataclass
class Ninja(Tool):
    name: ClassVar[str] = "CMake + Ninja"
    source: Path
    target: str
    defines: Command = ()
    path: str = "/usr/bin:/bin"
    launcher: Command = ()

    @property
    def folder(self) -> Path:
        return self.source.with_name(f"{self.source.name}-build")

    def run(self, *command: str | Path) -> Timed:
        return timed([*self.launcher, *command], self.folder, self.path)

    def build(self) -> Timed:
        seconds = 0.0
        if not self.folder.exists():
            self.folder.mkdir()
            seconds = self.run("cmake", "-G", "Ninja", self.source, *self.defines).seconds
        return Timed(seconds + self.run("ninja", "-j", JOBS, self.target).seconds)

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass
class Ccache(Ninja):
    name: ClassVar[str] = "with ccache"
    cache: Path = Path()

    @classmethod
    def beside(cls, ninja: Ninja, source: Path) -> "Ccache":
        defines = [*ninja.defines, *(f"-DCMAKE_{it}_COMPILER_LAUNCHER={peer('ccache')}" for it in ["C", "CXX"])]
        return cls(source, ninja.target, defines, ninja.path, ninja.launcher, source.with_name("ccache"))

    def run(self, *command: str | Path) -> Timed:
        # The last two let another checkout hit.
        settings = [f"CCACHE_DIR={self.cache}", f"CCACHE_BASEDIR={self.source.parent}", "CCACHE_NOHASHDIR=1"]
        return super().run("env", *settings, *command)

    def forget(self) -> None:
        super().forget()
        shutil.rmtree(self.cache, ignore_errors=True)


@dataclass
class Bazel(Tool):
    name: ClassVar[str] = "Bazel"
    source: Path
    target: str
    home: Path

    @property
    def base(self) -> Path:
        return self.source.with_name("base")

    def run(self, *arguments: str) -> Timed:
        programs = peer("bazel-real").parent
        if not self.home.exists():
            # conda-forge's build works only with the tools that it ships unpacked, in a folder that it can write.
            (self.home / "share/bazel").mkdir(parents=True)
            subprocess.run(["cp", "-a", programs / "../share/bazel/install", self.home / "share/bazel"], check=True)
            (self.home / "lib").symlink_to(programs / "../lib")
        places = [f"--output_user_root={self.home}/share/bazel", f"--output_base={self.base}"]
        start: Command = ["env", f"JAVA_HOME={programs}/../lib/jvm", programs / "bazel-real", *places]
        return timed([*start, *arguments, "--noenable_bzlmod"], self.source)

    def build(self) -> Timed:
        offline = ["--repository_disable_download", "--host_platform=:here", "--platforms=:here"]
        return self.run("build", self.target, f"--jobs={JOBS}", f"--disk_cache={self.home}/cache", *offline)

    def stop(self) -> None:
        if self.base.exists():
            self.run("shutdown")

    def forget(self) -> None:
        if self.base.exists():
            self.run("clean", "--expunge")
        shutil.rmtree(self.home / "cache", ignore_errors=True)


@dataclass
class Forge(Tool):
    name: ClassVar[str] = "forge"
    source: Path
    target: str
    cache: Path
    launcher: Command = ()

    @property
    def checkout(self) -> Checkout:
        return Checkout(self.source, self.cache, self.launcher)

    def build(self) -> Timed:
        return self.checkout.forge("build", self.target, watch_memory=True)

    def forget(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)
        shutil.rmtree(self.source / "forge-out", ignore_errors=True)

    def in_its_toolchain(self, ninja: Ninja) -> Ninja:
        """The peer, on the folder of the pinned toolchain that forge has unpacked last, with no sandbox."""
        root = max(self.cache.glob("v1/roots/*.stamp"), key=lambda stamp: stamp.stat().st_mtime).with_suffix("")
        return replace(ninja, launcher=["bash", "-c", 'exec -a forge-enter "$@"', "-", FORGE, root, "", ""])


@dataclass
class ForgeWithDownloads(Forge):
    """Its cache goes back to what it held before the first cold build, since a download is in no tool's time."""

    files: set[Path] = field(default_factory=set)
    index: bytes = b""
    actions: int = 0

    def forget(self) -> None:
        store = self.cache / "v1"
        files = {path for pattern in ["*", "blobs/*/*", "snapshots/*", "histories/*"] for path in store.glob(pattern)}
        if not self.files:
            self.files, self.index = files, (store / "index.sqlite").read_bytes()
        for path in filter(Path.is_file, files - self.files):
            path.unlink()
        (store / "index.sqlite").write_bytes(self.index)

    def build(self) -> Timed:
        result, actions = super().build(), len(self.checkout.summary()["ran"])
        self.actions = self.actions or actions
        if actions != self.actions:
            sys.exit(f"{actions} actions ran in {self.source}, and {self.actions} in the first cold build")
        return result
