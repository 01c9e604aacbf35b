"""Runs a steady mixed load with pruning on, and fails unless memory and the store stay level."""

import argparse
import asyncio
import gc
import itertools
import logging
import math
import resource
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sqlalchemy.ext.asyncio import create_async_engine

from regrow import serve
from regrow.storage.table import shard_of
from regrow.workflows.streams import news
from tests.chaos import shop
from tests.chaos.jobs import job

SAMPLES = 90
# How far a figure may rise from the middle third of the time to the last: a share, and an amount.
# The first third is left out, since the store and the caches fill in it. Python takes memory a MiB
# at a time, so the count of objects is the finer measure.
ALLOWED = {"memory, KiB": (0.01, 1024), "objects": (0.005, 0), "store, KiB": (0.1, 64)}
ALLOWED_ROWS = (0.1, 20)
# The first is cut back to a number of rows, which a light load takes long to reach. The second
# rises for a week by design. Both still count in the store's size.
CEILINGS = {"stream_news": 2 * news.KEPT, shop.RELAYED: math.inf}


def sample(folder):
    # These two caches are bounded, and take thousands of jobs to fill, which looks like a leak.
    shard_of.cache_clear()
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1])
    figures = {
        "memory, KiB": resident * resource.getpagesize() // 1024,
        "objects": sys.getallocatedblocks(),
    }
    with closing(sqlite3.connect(folder / "store.db")) as store:
        size = "SELECT page_count * page_size / 1024 FROM pragma_page_count, pragma_page_size"
        [figures["store, KiB"]] = store.execute(size).fetchone()
    for name in ("store.db", "shop.db"):
        with closing(sqlite3.connect(folder / name)) as db:
            figures |= shop.count_rows(db)
    return {name: figure for name, figure in figures.items() if name not in shop.tables.tables}


def thirds(series):
    """A peak and a median, since pruning makes the figures swing."""
    third = len(series) // 3
    return max(series[-2 * third : -third]), statistics.median(series[-third:])


def rising(samples):
    """The names of the figures that are not level."""
    names = []
    for name, series in samples.items():
        (middle, last), (share, amount) = thirds(series), ALLOWED.get(name, ALLOWED_ROWS)
        if last > CEILINGS.get(name, middle * (1 + share) + amount):
            names.append(name)
    return names


async def carry_out(work):
    async with asyncio.timeout(300):
        await work.carry_out()


async def load(folder, seconds, rate, keep):
    app = shop.Shop(create_async_engine(f"sqlite+aiosqlite:///{folder}/shop.db?timeout=60"))
    await app.create_tables()
    samples, taken, began = {}, 0, time.monotonic()
    async with app.open(folder / "store.db", keep=keep) as runtime, asyncio.TaskGroup() as jobs:
        for number in itertools.count():
            await asyncio.sleep(began + number / rate - time.monotonic())
            jobs.create_task(carry_out(job(0, number, app)))
            emptied = shop.ACCOUNTS[number % len(shop.ACCOUNTS)]
            await runtime.entity(shop.Account, emptied).send(shop.Account.clear)
            if number / rate >= seconds * (taken + 1) / SAMPLES:
                taken += 1
                for name, figure in (figures := sample(folder)).items():
                    samples.setdefault(name, []).append(figure)
                if taken % 6 == 0:
                    shown = "; ".join(f"{name} {figures[name]}" for name in (*ALLOWED, "runs"))
                    print(f"{number / rate:5.0f} s, {number} jobs: {shown}", flush=True)
                if taken == SAMPLES:
                    break
    await app.engine.dispose()
    return samples


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.chaos.steady", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=3, help="jobs a second")
    parser.add_argument("--keep", type=float, help="seconds until pruning; 20 in a long run")
    options = parser.parse_args(arguments)
    seconds = options.minutes * 60
    keep = options.keep or min(20, seconds / 8)  # so that the store fills in the first third
    logging.getLogger("regrow").addHandler(logging.NullHandler())  # steps fail on purpose
    with tempfile.TemporaryDirectory(prefix="regrow-steady-") as folder:
        samples = serve(lambda: load(Path(folder), seconds, options.rate, keep))
    print(f"{'':20}{'middle third, peak':>20}{'last third, median':>20}")
    for name, series in samples.items():
        if any(series):
            print("{:20}{:20.0f}{:20.0f}".format(name, *thirds(series)))
    print(f"It used {time.process_time() / seconds:.0%} of a core.")
    names = rising(samples)
    print(f"FAILED, not level: {'; '.join(names)}" if names else "Memory and the store are level.")
    return 1 if names else 0


if __name__ == "__main__":
    sys.exit(main())
