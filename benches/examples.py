"""Runs each of examples/pipelines, again, and after one typical edit. It takes an empty folder to build in."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import servers
from measure import Checkout, timed

COMMIT = "0" * 40


def ran(checkout: Checkout, command: str, status: int = 0) -> list[str]:
    words, _, rest = command.partition(" -- ")
    checkout.forge(*words.split(), "--locked", status=status, program_arguments=shlex.split(rest))
    return sorted(f"{action['kind']} {action['name']}" for action in checkout.summary()["ran"])


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        sys.exit(f"{what}: expected {expected}, not {found}")


def check(checkout: Checkout, command: str, file: str, addition: str, reruns: list[str]) -> None:
    ran(checkout, command)
    expect(f"`{command}` again", ran(checkout, command), [])
    path = checkout.root / file
    original = path.read_text()
    path.write_text(original + addition)
    expect(f"`{command}` after an edit to {file}", ran(checkout, command), sorted(reruns))
    path.write_text(original)
    print(
        f"`forge {command}` passes, then runs nothing, and after an edit to {file} only {', '.join(reruns)}.",
        flush=True,
    )


def check_compiler(checkout: Checkout, site: Path) -> None:
    command = "test //compiler:all --tags -gpu"
    check(checkout, command, "compiler/manual/index.rst", "\nMore.\n", ["genrule html", "archive docs.tar.gz"])
    ran(checkout, "test //compiler:all", status=5)
    ran(checkout, f"run //compiler:publish -- {site}")
    expect("the published docs", "Multiplies" in (site / "html/index.html").read_text(), True)


def check_tensile(checkout: Checkout) -> None:
    check(checkout, "build //tensile:library", "tensile/logic/aldebaran_SB.yaml", "\n", ["tensile gfx90a"])
    for _ in range(2):
        expect("the profile", ran(checkout, "build //tensile:profile --memory-svg memory.svg"), ["tensile gfx942"])


def check_matrix(checkout: Checkout) -> None:
    ran(checkout, "test //matrix:all --tags float+cpu")
    compiles = [name for name in ran(checkout, "test //matrix:all --tags double+cpu") if name.startswith("compile")]
    expect("a second data type", compiles, ["compile scale.cpp", "compile scale_test.cpp"])
    ran(checkout, "build //matrix:all --tags float+gfx942")
    compiles = [
        name for name in ran(checkout, "build //matrix:all --tags float+gfx90a_xnack") if name.startswith("compile")
    ]
    expect("a second architecture", compiles, ["compile scale.hip"])
    ran(checkout, "test //matrix:all --tags cpu --param build_types=Debug,Release")
    expect("the stages of two build types", len(checkout.summary()["test_targets"]), 4)
    ran(checkout, "coverage //matrix:all --tags cpu+float --param build_types=Debug")
    check(
        checkout,
        "test //matrix:all --tags static,smoke+cpu",
        "matrix/gfx942.db.txt",
        "8x8=naive\n",
        ["test matrix/gfx942.db.txt"],
    )
    ran(checkout, "build //matrix:all --tags package")
    timed(["dpkg-deb", "--info", *checkout.root.glob("forge-out/matrix/deb/*.deb")], checkout.root)


def printed_by(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def check_promotion(checkout: Checkout, registry: str) -> None:
    def promoted() -> str:
        image = f"docker://{registry}/scale/ci:stable"
        return printed_by("skopeo", "inspect", "--tls-verify=false", "--format", "{{.Digest}}", image)

    promote = f"run //promotion:promote --param registry={registry}"
    # The new image differs in a library that the tests do not read.
    check(checkout, promote, "promotion/dependency/helper.c", "int more;\n", ["image promotion/Dockerfile"])
    before, source = promoted(), checkout.root / "scale/scale_test.cpp"
    original = source.read_text()
    source.write_text(original + "TEST(Promotion, Fails) { FAIL(); }\n")
    ran(checkout, promote, status=3)
    expect("the tag after a failed test", promoted(), before)
    source.write_text(original)
    ran(checkout, promote)
    expect("whether the tag has moved after a pass", promoted() != before, True)

    ran(checkout, f"run //promotion:publish --param registry={registry}")
    container = printed_by("buildah", "from", "-q", "--tls-verify=false", f"{registry}/scale/release:{COMMIT}")
    source_code = "#include <scale.hpp>\nint main() { return scale_version() < 1; }"
    script = f"echo {shlex.quote(source_code)} | c++ -xc++ - -lscale -o /tmp/a && /tmp/a && echo ran"
    expect("a program in the image", printed_by("buildah", "run", container, "--", "sh", "-c", script), "ran")
    print("A failed test leaves the tag where it was. Buildah pulls the release, and runs a program on its library.")


def give_buildah_a_store(folder: Path) -> None:
    """Such a store, and such isolation, also work inside a container."""
    settings = folder / "storage.conf"
    settings.write_text(f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/images"\nrunroot = "{folder}/run"\n')
    os.environ.update(CONTAINERS_STORAGE_CONF=str(settings), BUILDAH_ISOLATION="chroot")


def check_archives(first: Checkout, second: Checkout) -> None:
    for checkout in [first, second]:
        ran(checkout, "build //compiler:docs //promotion:release")
    for file in ["compiler/docs/docs.tar.gz", "promotion/release/image/index.json"]:
        timed(["cmp", first.root / "forge-out" / file, second.root / "forge-out" / file], first.root)
    print("Two checkouts with separate caches make the same archive, and an image with the same digest.")


def main() -> None:
    folder = Path(sys.argv[1]).resolve()
    checkout, site = Checkout.of_example("pipelines", folder / "first", folder / "cache"), folder / "site"
    site.mkdir()
    os.environ.update(GIT_COMMIT=COMMIT, DOCS_TOKEN="a token")
    give_buildah_a_store(folder)
    check_compiler(checkout, site)
    check_tensile(checkout)
    reruns = ["genrule maths.deb", "setup layers", "setup layers", "test test.sh"]
    check(checkout, "test //framework:all", "framework/maths/maths.c", "int more;\n", reruns)
    check_matrix(checkout)
    with servers.registry(folder / "registry") as registry:
        check_promotion(checkout, registry)
    check_archives(checkout, Checkout.of_example("pipelines", folder / "the second", folder / "its cache"))


if __name__ == "__main__":
    main()
