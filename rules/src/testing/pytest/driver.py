"""Runs pytest on the files of one shard, and tells forge of each case as it starts and ends. Or only lists the files.

Importing from a folder, or collecting in it, would list it, and then a new test file there would rerun every shard.
So in the folders above the shard's files, both ask for single names instead, and no installed package is looked for
there unless PYTHONPATH says so.
"""

from __future__ import annotations

import glob
import json
import os
import pkgutil
import sys
from collections.abc import Callable, Generator, Iterator
from importlib import machinery, metadata, util
from pathlib import Path
from typing import Any

import pytest

FOLDER = Path("/forge/test")
LONGEST_MESSAGE = 16000

Name = list[str]


def name_of(node: str) -> Name:
    """As in pytest's own JUnit files."""
    path, bracket, parameters = node.partition("[")
    file, *inner = path.split("::")
    parts = [file.removesuffix(".py").replace("/", "."), *(inner or ["collection"])]
    return [".".join(parts[:-1]), parts[-1] + bracket + parameters]


def message_of(report: Any) -> str:
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2])
    crash = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
    if hasattr(report, "wasxfail"):
        return f"expected to fail: {report.wasxfail}"
    text = str(report.longreprtext)
    return f"{(crash or text.strip().rpartition(chr(10))[2])[:1000]}\n{text[-LONGEST_MESSAGE:]}"


class Prober:
    """Finds the modules of one folder."""

    def __init__(self, path: str) -> None:
        self.path = path

    def find_spec(self, name: str, target: object = None) -> machinery.ModuleSpec | None:
        base = os.path.join(self.path, name.rpartition(".")[2])
        for start in [os.path.join(base, "__init__"), base]:
            for suffix in machinery.EXTENSION_SUFFIXES + machinery.SOURCE_SUFFIXES + machinery.BYTECODE_SUFFIXES:
                if os.path.isfile(start + suffix):
                    return util.spec_from_file_location(name, start + suffix)
        if not os.path.isdir(base):
            return None
        namespace = machinery.ModuleSpec(name, None)
        namespace.submodule_search_locations = [base]
        return namespace

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        yield from pkgutil.iter_importer_modules(machinery.FileFinder(self.path), prefix)  # type: ignore[attr-defined]


class OneProcess:
    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        # Shards do the job of pytest-xdist, whose workers would take every core and not know what forge has selected.
        if hasattr(config.option, "numprocesses"):
            config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
        yield


class Placeholder(pytest.Item):
    def runtest(self) -> None:
        raise NotImplementedError("a listing runs nothing")


class UnreadFile(pytest.File):
    """Has one case, which shows the file's turn in a run."""

    def collect(self) -> Iterator[pytest.Item]:
        yield Placeholder.from_parent(self, name="placeholder")


class Lister:
    """Lets pytest walk the folders by the project's own rules, and notes each file in place of importing it."""

    def __init__(self) -> None:
        self.kinds: dict[Path, list[str]] = {}
        self.files: dict[str, list[str]] = {}

    def pytest_configure(self, config: pytest.Config) -> None:
        # `testpaths` applies where pytest is started in the project's top folder, and that is what naming it means.
        if config.args == [str(config.rootpath)]:
            patterns = [os.path.join(glob.escape(config.args[0]), path) for path in config.getini("testpaths")]
            config.args = [path for it in patterns for path in sorted(glob.glob(it, recursive=True))] or config.args

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collect_file(self, file_path: Path, parent: Any) -> Generator[None, Any, None]:
        outcome = yield
        packages = [it for it in outcome.get_result() if isinstance(it, pytest.Package)]
        kinds = [type(it).__name__ for it in outcome.get_result() if it not in packages]
        if kinds:
            self.kinds[file_path] = kinds
            outcome.force_result([*packages, UnreadFile.from_parent(parent, path=file_path)])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Iterator[None]:
        self.files = {str(item.path): self.kinds[item.path] for item in items}
        items.clear()
        yield

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = session.config
        # A shard would otherwise take the settings that lie nearest to its own files.
        options = [f"--rootdir={config.rootpath}", f"-c{config.inipath or os.devnull}"]
        options.append(f"--confcutdir={config.known_args_namespace.confcutdir or '/'}")
        # pytest loads the `conftest.py` beside each path that it is given, and one may have hooks for all tests.
        modules = [getattr(plugin, "__file__", "") for plugin in config.pluginmanager.get_plugins()]
        options += sorted(it for it in modules if it.endswith("/conftest.py"))
        listing = {"files": list(self.files.items()), "options": options}
        (FOLDER / "files.json").write_text(json.dumps(listing), encoding="utf-8")


class Shard:
    def __init__(self, orders: dict[str, Any]) -> None:
        # For each file: the kinds of collectors that may take it, or none if any may.
        self.files: dict[str, list[str]] = dict(orders["files"])
        self.children: dict[Path, set[Path]] = {}
        for file in map(Path, self.files):
            for path in [file, *file.parents][:-1]:
                self.children.setdefault(path.parent, set()).add(path)
        conftests = [Path(word) for word in sys.argv if word.endswith("/conftest.py")]
        self.unlisted = {*self.children, *(folder for file in conftests for folder in file.parents)}
        self.orders = orders
        self.reports: dict[str, list[Any]] = {}
        # The first failure of each case that pytest-rerunfailures has run again.
        self.first_failures: dict[str, Any] = {}
        self.process = os.getpid()
        self.events = (FOLDER / "events").open("w", buffering=1, encoding="utf-8", errors="replace")

    def tell(self, kind: str, value: object) -> None:
        # A test may fork, and its child may find its way back into pytest.
        if os.getpid() == self.process:
            self.events.write(json.dumps({kind: value}, ensure_ascii=False) + "\n")

    def finder_for(self, path: str) -> Prober:
        if Path(path) not in self.unlisted:
            raise ImportError(path)
        return Prober(path)

    def prepare_imports(self) -> None:
        unlisted = {str(folder) for folder in self.unlisted} - set(sys.path)
        search = machinery.PathFinder.find_distributions

        def find_distributions(context: Any = None) -> Any:
            context = context or metadata.DistributionFinder.Context()
            if "path" not in vars(context):
                context = metadata.DistributionFinder.Context(
                    **vars(context), path=[it for it in sys.path if it not in unlisted]
                )
            return search(context)

        machinery.PathFinder.find_distributions = staticmethod(find_distributions)  # type: ignore[method-assign]
        sys.path_hooks.insert(0, self.finder_for)

    def pytest_configure(self, config: pytest.Config) -> None:
        # Each `conftest.py` among the arguments has been loaded, which is all that it was there for.
        config.args = [path for path in config.args[: -len(self.files)] if not path.endswith("/conftest.py")]
        config.args += self.files

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collect_file(self, file_path: Path) -> Generator[None, Any, None]:
        # pytest takes any file that it is given by name for a module of tests, even one that only has doctests.
        outcome = yield
        if kinds := self.files.get(str(file_path)):
            kept = [it for it in outcome.get_result() if type(it).__name__ in kinds or isinstance(it, pytest.Package)]
            outcome.force_result(kept)

    @pytest.hookimpl(hookwrapper=True, optionalhook=True)
    def pytest_collect_directory(self, path: Path) -> Generator[None, Any, None]:
        node = (yield).get_result()
        if type(node) in (pytest.Dir, pytest.Package) and path in self.children:
            node.collect = self.collector(node)

    def collector(self, node: Any) -> Callable[[], Iterator[object]]:
        def collect() -> Iterator[object]:
            for child in sorted(self.children[node.path]):
                if child in self.children:
                    yield from filter(None, [node.ihook.pytest_collect_directory(path=child, parent=node)])
                else:
                    yield from node.ihook.pytest_collect_file(file_path=child, parent=node)

        return collect

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        names, wanted = {tuple(name) for name in self.orders["names"]}, self.orders["id"]

        def is_wanted(node: str) -> bool:
            ids = [node, "::".join(name_of(node))]
            is_named = not wanted or any(it == wanted or it.startswith((wanted + "::", wanted + "[")) for it in ids)
            return is_named and (tuple(name_of(node)) in names) == bool(self.orders["only"])

        items[:] = [item for item in items if is_wanted(item.nodeid)]

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.end(report.nodeid, [report])

    def pytest_collection_finish(self, session: Any) -> None:
        self.tell("collected", [name_of(item.nodeid) for item in session.items])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.tell("started", name_of(nodeid))

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.setdefault(report.nodeid, []).append(report)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        reports = self.reports.pop(nodeid, [])
        reruns = [it for it in reports if it.outcome == "rerun"]
        # pytest-rerunfailures reports the end of each try.
        if reruns:
            self.first_failures.setdefault(nodeid, reruns[0])
        else:
            self.end(nodeid, reports)

    def end(self, node: str, reports: list[Any]) -> None:
        failed, skipped = [it for it in reports if it.failed], [it for it in reports if it.skipped]
        has_run = any(it.passed and it.when == "call" for it in reports)
        verdict = "failed" if failed else "passed" if has_run else "skipped" if skipped else "not_run"
        message = "" if verdict == "passed" else "\n".join(map(message_of, (failed or skipped)[:3]))
        first_failure = self.first_failures.pop(node, None)
        if first_failure and verdict == "passed":
            verdict, message = "flaky", message_of(first_failure)
        seconds = sum(getattr(it, "duration", 0) for it in reports)
        suite, name = name_of(node)
        self.tell("ended", {"suite": suite, "name": name, "verdict": verdict, "seconds": seconds, "message": message})


def main() -> int:
    orders = json.loads((FOLDER / "orders").read_text(encoding="utf-8"))
    sys.path.remove(str(FOLDER))
    options = ["-o", f"cache_dir={FOLDER}/cache", *sys.argv[1:]]
    if "list" in orders:
        sys.path.insert(0, os.getcwd())
        status = int(pytest.main([*options, "--collect-only", *orders["list"]], plugins=[OneProcess(), Lister()]))
        return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else status

    shard = Shard(orders)
    shard.prepare_imports()
    # As with `python -m pytest`.
    sys.path.insert(0, os.getcwd())
    options += ["--continue-on-collection-errors", *shard.files]
    status = int(pytest.main(options, plugins=[OneProcess(), shard]))
    shard.tell("finished", status)
    return status


if __name__ == "__main__":
    sys.exit(main())
