"""What every workload uses to time itself, check itself and report."""

import gc
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

RING = 503  # actors in the ring
CHAIN = 10  # steps in each run of `chain`
POSTGRES = "REGROW_BENCH_POSTGRES"  # the variable that names a server to use


class Stopwatch:
    counter = None  # of instructions, in a worker that runs under callgrind

    def __init__(self):
        if self.counter:
            self.counter.start()
        self.began = perf_counter()

    def seconds(self):
        return perf_counter() - self.began

    def rate(self, units):
        seconds = self.seconds()
        counted = {"instructions": self.counter.stop() / units} if self.counter else {}
        return {"seconds": seconds, "rate": units / seconds, **counted}


def check(found, expected):
    """Not `assert`, which -O would remove."""
    if found != expected:
        raise SystemExit(f"Wrong result: {found!r:.200}, where {expected!r:.200} was expected.")


def resident():
    """Bytes of this process that are in memory now (Linux)."""
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def peak_resident():
    # Not getrusage, whose figure starts at the peak of the parent process.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def percentiles(seconds):
    ordered = sorted(seconds)
    return {f"p{p}_ms": ordered[len(ordered) * p // 100] * 1e3 for p in (50, 99)}


@contextmanager
def scratch_file():
    """The path of a new store. TMPDIR chooses the disk."""
    with tempfile.TemporaryDirectory(prefix="regrow-bench-") as folder:
        yield f"{folder}/store.db"
