"""A remote cache that is far away, has many clients, or holds a huge file."""

import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import servers
from generated import generate
from measure import Checkout, Comparison, Timed, own_peak, timed

ROUND_TRIP = 0.030
CLIENTS = 64
MOST_MEGABYTES = 200


def with_rules(folder: Path, rules: str) -> Checkout:
    (folder / "checkout").mkdir(parents=True)
    (folder / "checkout/forge.toml").touch()
    (folder / "checkout/BUILD.forge").write_text(rules)
    return Checkout(folder / "checkout", folder / "cache")


def far_away(folder: Path) -> Iterator[Comparison]:
    first, second = (
        Checkout(folder / "first", folder / "first-cache"),
        Checkout(folder / "second", folder / "second-cache"),
    )
    generate(first.root)
    generate(second.root)
    building = first.forge("build", ":app")
    with servers.forge(folder / "server") as server, servers.counted(server.url, ROUND_TRIP) as (url, _):
        upload = first.forge("build", ":app", "--remote-cache", url, "--remote-upload", watch_memory=True)
        first.expect_all_uploaded()
        yield Comparison("30 ms away: uploading 2,000 results, against building them", [building], [upload])

        def fetch() -> Timed:
            shutil.rmtree(second.cache, ignore_errors=True)
            shutil.rmtree(second.root / "forge-out", ignore_errors=True)
            result = second.forge("build", ":app", "--remote-cache", url, watch_memory=True)
            second.expect_to_have_run()
            return result

        yield Comparison("30 ms away: 2,000 hits into an empty cache, against building them").alternate(
            5, lambda: building, fetch
        )


def many_clients(folder: Path) -> Comparison:
    rules = (
        "[genrule(name = 'g%d' % n, outs = ['o'], cmd = 'head -c 100K /dev/urandom > $@ # %d' % n) for n in range(50)]"
    )
    with servers.forge(folder / "server") as server:
        with_rules(folder / "first", rules).forge("build", "--remote-cache", server.url, "--remote-upload")

        def client(name: str) -> None:
            """It fetches 50 results, and uploads one of its own."""
            checkout = with_rules(
                folder / name, f"{rules}\ngenrule(name = 'own', outs = ['o'], cmd = 'echo {name} > $@')"
            )
            checkout.forge("build", "--remote-cache", server.url, "--remote-upload")
            checkout.expect_to_have_run("genrule")
            checkout.expect_all_uploaded()

        def all_clients(at_once: int) -> Timed:
            started = time.perf_counter()
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(client, [f"{at_once}-{number}" for number in range(CLIENTS)]))
            return Timed(time.perf_counter() - started, own_peak(server.process))

        return Comparison(
            "64 clients at once, against one at a time (the server's memory)", [all_clients(1)], [all_clients(CLIENTS)]
        )


def huge_file(folder: Path) -> Iterator[Comparison]:
    rules = "genrule(name = 'g', outs = ['o'], cmd = 'head -c 2G /dev/urandom > $@')"
    first, second, output = with_rules(folder / "first", rules), with_rules(folder / "second", rules), "forge-out/g/o"
    first.forge("build")
    copying = timed(["dd", f"if={output}", f"of={folder / 'copy'}", "bs=1M", "conv=fsync"], first.root)
    (folder / "copy").unlink()
    with servers.forge(folder / "server") as server:
        up = first.forge("build", "--remote-cache", server.url, "--remote-upload", watch_memory=True)
        down = second.forge("build", "--remote-cache", server.url, watch_memory=True)
        both = Timed(up.seconds + down.seconds, own_peak(server.process))
    second.expect_to_have_run()
    timed(["cmp", first.root / output, second.root / output], folder)
    for name, run in [("up", up), ("down", down), ("both ways (the server's memory)", both)]:
        yield Comparison(f"A 2 GiB file {name}, against `dd` with `fsync`", [copying], [run])
        if run.peak_megabytes > MOST_MEGABYTES:
            sys.exit(f"it took more than {MOST_MEGABYTES} MB")
    shutil.rmtree(folder)


def compare(folder: Path) -> Iterator[Comparison]:
    yield from far_away(folder / "far")
    yield many_clients(folder / "many")
    yield from huge_file(folder / "huge")
