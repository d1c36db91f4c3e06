"""A morning's edits to tvm-ffi on a branch, each followed by a build and by all its tests."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from measure import JOBS, Checkout, Timed, commit_everything, git
from race import Race
from tools import Forge, Ninja

NEW_TEST = "TEST(Shape, Empty) { EXPECT_EQ(Shape(Array<int64_t>()).size(), 0); }\n\nTEST(Shape, Basic) {"
NEW_FUNCTION = "using Value = Any;\n\ninline bool IsNull(const Value& value) { return value == nullptr; }"
EDITS = [
    ("a comment", "src/ffi/tensor.cc", "Tensor C API implementation", "The C functions for tensors"),
    ("a function's body", "src/ffi/tensor.cc", "Expect shape to take list of int arguments", "A shape takes integers"),
    ("a header", "include/tvm/ffi/extra/json.h", "using Value = Any;", NEW_FUNCTION),
    ("a test", "tests/cpp/test_shape.cc", "TEST(Shape, Basic) {", NEW_TEST),
    ("a CMake flag", "CMakeLists.txt", "TVM_FFI_BACKTRACE_ON_SEGFAULT=1)", "TVM_FFI_BACKTRACE_ON_SEGFAULT=0)"),
]


def edit(file: str, old: str, new: str, source: Path) -> None:
    text = (source / file).read_text()
    assert old in text, f"{file} has no {old}"
    (source / file).write_text(text.replace(old, new, 1))
    git(source, "commit", "--all", "--message", file)


def switch(branch: str, source: Path) -> None:
    git(source, "switch", branch)


def replay(peers: Sequence[Ninja], checkout: Checkout, our_source: Path) -> Iterator[Race]:
    """The peers have built the project, and forge's cache has it."""
    Step = Callable[[], Timed]
    tools: list[tuple[str, Path, Step, Step]] = [
        (peer.name, peer.source, peer.build, partial(peer.run, "ctest", "-j", JOBS)) for peer in peers
    ]
    build, test = (partial(checkout.forge, command, "//tvm:ctest") for command in ["build", "test"])
    tools.insert(1, (Forge.name, our_source, build, test))
    for _, source, build_it, test_it in tools:
        commit_everything(source)
        git(source, "switch", "-c", "work")
        build_it()
        test_it()

    steps: list[tuple[str, Callable[[Path], None]]]
    steps = [(name, partial(edit, file, old, new)) for name, file, old, new in EDITS]
    steps += [("to the main branch", partial(switch, "main")), ("and back", partial(switch, "work"))]
    total = Race("tvm-ffi: the replay, builds and tests", {name: [Timed(0)] for name, *_ in tools})
    for step, change in steps:
        built, tested = Race(f"{step}: build"), Race(f"{step}: test")
        for name, source, build_it, test_it in tools:
            change(source)
            built.runs[name], tested.runs[name] = [build_it()], [test_it()]
            total.runs[name][0].seconds += built.median(name) + tested.median(name)
        yield from [built, tested]
    yield total
