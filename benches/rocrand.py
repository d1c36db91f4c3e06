"""rocRAND's library and one of its tests for gfx942, as in examples/gpu-stack, in ROCm's pinned toolchain."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from measure import WRITE_THE_ROOT, Checkout
from race import Field, Race
from tools import Ccache, ForgeWithDownloads, Ninja, Tool

# The peers get what examples/gpu-stack/rocrand/BUILD.forge gives forge.
DEFINES = [
    "-DAMDGPU_TARGETS=gfx942",
    "-DBUILD_FILE_REORG_BACKWARD_COMPATIBILITY=OFF",
    "-DBUILD_HIPRAND=OFF",
    "-DBUILD_TEST=ON",
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_CXX_COMPILER=hipcc",
    "-DROCM_PATH=/usr",
]
UNPACKED = 'genrule(name = "unpacked", outs = ["nothing"], cmd = "touch $@")\n'


def compare(folder: Path, field: Field) -> Iterator[Race]:
    checkout = Checkout.of_example("gpu-stack", folder / "forge", folder / "cache")
    with (checkout.root / "rocrand/BUILD.forge").open("a") as build_file:
        build_file.write(UNPACKED)
    checkout.forge("build", "//rocrand:source", "//rocrand:unpacked", "--locked", *WRITE_THE_ROOT)

    def copy(name: str) -> Path:
        return Path(shutil.copytree(checkout.root / "forge-out/rocrand/source", folder / name / "source", True))

    forge = ForgeWithDownloads(checkout.root, "//rocrand:tests_gfx942", checkout.cache)
    ninja = forge.in_its_toolchain(Ninja(copy("ninja"), "test_rocrand_basic", DEFINES))
    cold = Race("rocRAND: cold").alternate(1, [ninja, forge], Tool.cold)
    cold.alternate(int(field.has("ccache")), [Ccache.beside(ninja, copy("ccache"))], Tool.cold)
    yield cold.alternate(field.cold_rounds - 1, [ninja, forge], Tool.cold)
