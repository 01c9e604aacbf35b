"""The time that `import regrow` takes, beside that of what it depends on."""

import statistics
import subprocess
import sys

from benchmarks.measure import Stopwatch

_TIMED = "import time; began = time.perf_counter(); import {}; print(time.perf_counter() - began)"
_DEPENDENCIES = "asyncio, anyio, msgspec, structlog, aiosqlite, uvloop"


def _seconds(modules):
    return float(subprocess.check_output([sys.executable, "-c", _TIMED.format(modules)]))


def import_time(n):
    watch = Stopwatch()
    pairs = [(_seconds("regrow"), _seconds(_DEPENDENCIES)) for _ in range(n)]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    return {"seconds": watch.seconds(), "import_ms": ours * 1e3, "cost": ours / theirs}
