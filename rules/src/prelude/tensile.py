"""One step of `tensile_library`. The arguments are the step, where Tensile is, its flags as JSON, and the step's own.

  probe                          asks the assembler what it can do, which depends on the toolchain alone
  plan  ARCH LOGIC OUT           reads all logic, fixes names and indices, and writes the catalogues and the shards
  shard ARCH LOGIC OUT SHARD     builds the code objects of one lazy library
  whole ARCH LOGIC OUT           is one plain run

No split by the command line gives the bytes of one run: a kernel's name holds only the parameters that vary in the
run, and a solution's index is a running count. So the steps take Tensile's own `main` apart, which needs a version that
they know.
"""

from __future__ import annotations

import copy
import functools
import importlib
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

KNOWN_VERSIONS = ["4.44.0"]
FOLDER = Path("/forge/tensile")
# Paths show in the bytes, so every step has the same ones.
OUTPUT = Path("/tmp/Tensile")
# The library of the helper kernels, and of any that belong to no lazy one.
REST = "Kernels"
# With these, something else than the catalogues needs the whole run.
UNSPLITTABLE = (
    "--embed-library",
    "--build-client",
    "--client-config",
    "--generate-",
    "--verify-",
    "--no-merge",
    "--num-merged",
    "--short",
)


def find_program(start: Path) -> Path:
    for place in [start, *(start / folder / "TensileCreateLibrary" for folder in ["Tensile/bin", "bin", "."])]:
        if place.is_file():
            return place
    sys.exit(f"{start} holds no TensileCreateLibrary: `tensile` is Tensile's checkout, or that program")


def obstacle_to_split(program: Path, flags: list[str]) -> str | None:
    marker = program.parent.parent / "__init__.py"
    found = re.search(r"__version__ = .([\w.]+)", marker.read_text(encoding="utf-8")) if marker.is_file() else None
    if not found or found[1] not in KNOWN_VERSIONS:
        return f"the split knows Tensile {', '.join(KNOWN_VERSIONS)}, and this is {found[1] if found else 'another'}"
    return next((f"the split cannot take {flag}" for flag in flags if flag.startswith(UNSPLITTABLE)), None)


def command_line(flags: list[str], architecture: str, logic: str) -> list[str]:
    lazy = ["--merge-files", "--separate-architectures", "--lazy-library-loading", "--library-format=msgpack"]
    lazy.append("--code-object-version=default")
    return [
        logic,
        str(OUTPUT),
        "HIP",
        f"--architecture={architecture}",
        *lazy,
        "--no-enumerate",
        f"--jobs={os.environ['FORGE_JOBS']}",
        *flags,
    ]


def keep_library(out: str) -> None:
    shutil.copytree(OUTPUT / "library", Path(out, "library"), dirs_exist_ok=True)


def run_whole(program: Path, arguments: list[str], out: str) -> None:
    """Its chatter is shown only if it fails."""
    interpreter = [] if os.access(program, os.X_OK) else [sys.executable]
    run = subprocess.run([*interpreter, str(program), *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if run.returncode:
        sys.stdout.buffer.write(run.stdout)
        sys.exit(1)
    keep_library(out)


def load(program: Path, arguments: list[str]) -> Any:
    """Tensile's module for this job, which takes the probes' answers for its own if there are any."""
    root = str(program.parent.parent.parent)
    # Its workers are processes of their own.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    sys.path.insert(0, root)
    sys.argv = [str(program), *arguments]
    warnings.simplefilter("ignore")
    tensile: Any = importlib.import_module("Tensile.TensileCreateLibrary")
    if (FOLDER / "probes").exists():
        answers = read(FOLDER / "probes")
        tensile.Common.GetAsmCaps = lambda version, *_: answers[version]
    return tensile


def read(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def write(path: Path, value: object) -> None:
    with path.open("wb") as file:
        pickler = pickle.Pickler(file, protocol=4)
        # Without the memo, equal values give equal bytes, whichever of their parts are one object.
        pickler.fast = True
        pickler.dump(value)


def parse_or_name(parse: Any, file: str) -> Any:
    try:
        return parse(file)
    except (Exception, SystemExit) as error:
        raise RuntimeError(f"the logic file {file} is broken: {type(error).__name__}: {error}") from None


def plan(tensile: Any) -> None:
    def write_shards(*arguments: Any, **_: Any) -> Any:
        solutions, kernels, helpers, _source, assembly = arguments[4:9]
        shards: dict[str, list[Any]] = {REST: []}
        firsts: dict[str, Any] = {}
        for kernel in kernels:
            # Of assembly kernels with one name, a plain run builds the first for all.
            is_assembly = kernel["KernelLanguage"] == "Assembly"
            own = copy.copy(firsts.setdefault(assembly.getKernelFileBase(kernel), kernel) if is_assembly else kernel)
            own._name, own._state = None, own._state | {"SolutionIndex": 0, "SolutionNameMin": ""}
            own._state.pop("codeObjectFile", None)
            own._state.update({key: kernel[key] for key in ["codeObjectFile"] if key in kernel})
            shards.setdefault(kernel.get("codeObjectFile") or REST, []).append(own)
        for name, members in shards.items():
            write(FOLDER / "shards" / name, (assembly.kernelMinNaming, members, helpers if name == REST else []))
        return [], kernels, solutions

    tensile.writeKernels, tensile.sanityCheck = write_shards, lambda *_: None
    parse = functools.partial(parse_or_name, tensile.LibraryIO.parseLibraryLogicFile)
    tensile.parseLibraryLogicFiles = lambda files: tensile.Common.ParallelMap(parse, files, multiArg=False)
    tensile.TensileCreateLibrary()


def build_shard(tensile: Any, shard: Path) -> None:
    options = tensile.parseArguments()
    tensile.assignGlobalParameters(options)
    naming, kernels, helpers = read(shard)
    (OUTPUT / "library").mkdir(parents=True)
    tensile.copyStaticFiles(str(OUTPUT))
    compile_all = tensile.SourceCommands.buildSourceCodeObjectFiles
    # Each run writes a file for the helpers, even an empty one.
    tensile.SourceCommands.buildSourceCodeObjectFiles = lambda compiler, files, *rest: compile_all(
        compiler, [file for file in files if Path(file).stem == shard.name], *rest
    )
    writers = [writer(naming, None, True) for writer in [tensile.KernelWriterSource, tensile.KernelWriterAssembly]]
    bundler = tensile.globalParameters["ClangOffloadBundlerPath"]
    tensile.writeKernels(
        str(OUTPUT), options["CxxCompiler"], bundler, options, list(kernels), kernels, helpers, *writers
    )


def take_step(step: str, program: Path, flags: list[str], own: list[str]) -> None:
    if step == "probe":
        tensile = load(program, command_line(flags, "all", "."))
        tensile.assignGlobalParameters(tensile.parseArguments())
        return write(FOLDER / "probes", tensile.globalParameters["AsmCaps"])
    architecture, logic, out, *shard = own
    tensile = load(program, command_line(flags, architecture, logic))
    build_shard(tensile, Path(shard[0])) if shard else plan(tensile)
    keep_library(out)


def main() -> None:
    step, start, flags_as_json, *own = sys.argv[1:]
    program, flags = find_program(Path(start)), json.loads(flags_as_json)
    (FOLDER / "shards").mkdir(exist_ok=True)
    obstacle = "it is off" if step == "whole" else obstacle_to_split(program, flags)
    if obstacle and step == "probe":
        print(f"note: {obstacle}, so each architecture is one action. `split = False` says so without this note.")
    elif obstacle:
        run_whole(program, command_line(flags, own[0], own[1]), own[2])
    else:
        # forge repeats what an action has said each time that it is a hit, so only a failure says anything.
        console, log = os.dup(1), os.open("/tmp/log", os.O_RDWR | os.O_CREAT)
        for stream in [1, 2]:
            os.dup2(log, stream)
        try:
            take_step(step, program, flags, own)
        except BaseException:
            sys.stdout.flush()
            os.write(console, Path("/tmp/log").read_bytes()[-4000:])
            os.dup2(console, 2)
            raise


if __name__ == "__main__":
    main()
