"""How long the page of `forge report` takes to open, with a build's actions repeated until there are 20,000."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from measure import FORGE, Checkout, Comparison, Timed

ACTIONS = 20_000
DATA = re.compile(r'(?<=id="data">).*(?=</script>)')
CHROMIUM = (
    "chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync --dump-dom"
)


def opened(page: Path) -> Timed:
    """By the page's own clock, which leaves out the start of the browser."""
    flags = [f"--user-data-dir={page.with_name('browser')}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    shown = subprocess.run([*CHROMIUM.split(), *flags, page.as_uri()], capture_output=True, text=True, check=True)
    return Timed(int(re.findall(r'data-ready-after="(\d+)"', shown.stdout)[0]) / 1000)


def compare(folder: Path) -> Iterator[Comparison]:
    ours, small, large = (
        Checkout.of_example("kernels", folder / "checkout", folder / "cache"),
        folder / "small.html",
        folder / "large.html",
    )
    ours.forge("test", "//:gtest_float")
    subprocess.run(
        [FORGE, "report", "-o", small, "--cache-dir", ours.cache], cwd=ours.root, check=True, capture_output=True
    )
    data = json.loads(DATA.findall(small.read_text())[0])
    actions, seconds = data["actions"], data["build"]["seconds"]
    rounds = range(ACTIONS // len(actions) + 1)
    data["actions"] = [it | {"start": it["start"] + number * seconds} for number in rounds for it in actions][:ACTIONS]
    data["build"]["seconds"] *= len(rounds)
    large.write_text(DATA.sub(lambda _: json.dumps(data), small.read_text()))
    comparison = Comparison(f"Opening the report of 20,000 actions, against that of {len(actions)}")
    yield comparison.alternate(3, lambda: opened(small), lambda: opened(large))
