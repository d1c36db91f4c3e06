"""`forge watch`, timed from a save to the line with its result."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from measure import FORGE, JOBS, Timed, own_peak
from tools import Forge

# In seconds. forge saves its state after it has shown the result, which must not slow the next tool down.
TIME_TO_GO_IDLE = 0.25


@contextmanager
def watching(forge: Forge) -> Iterator[Callable[[], Timed]]:
    """Gives a function that waits for the end of the next build. Call it right after a save."""
    summary = forge.cache / "summary.json"
    command = [FORGE, "watch", forge.target, "-j", JOBS, "--cache-dir", forge.cache, "--summary-json", summary]
    with subprocess.Popen(list(map(str, command)), cwd=forge.source, stderr=subprocess.PIPE, text=True) as process:

        def next_result() -> Timed:
            started = time.perf_counter()
            for line in process.stderr or []:
                if "OK" in line and "watching for changes" in line:
                    seconds = time.perf_counter() - started
                    time.sleep(TIME_TO_GO_IDLE)
                    return Timed(seconds, own_peak(process.pid))
                if "watching for changes" in line:
                    break
            sys.exit(f"`forge watch` has failed in {forge.source}")

        try:
            next_result()
            yield next_result
        finally:
            process.terminate()
