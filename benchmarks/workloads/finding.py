"""What many stored runs and schedules cost: a look-up by label, and the start of a process."""

import asyncio
import os
import statistics
import time
from functools import partial

from benchmarks.measure import POSTGRES, Stopwatch, check, resident
from benchmarks.workloads.processes import on_postgres, on_sqlite
from regrow import Flow, Runtime, Schedule, workflow
from regrow.storage.codec import pack
from regrow.storage.opening import make_store
from regrow.storage.table import shard_of
from regrow.storage.tables.runs import LABELS, RUNS, LabelRow, RunRow
from regrow.workflows.store.labels import index_key, indexed, labels_text
from regrow.workflows.store.names import RUN
from regrow.workflows.store.records import RunDetail

RARE = 50  # runs with the rare label, and runs that have failed, however many there are
AT_ONCE = 5_000
REPEATS = 100  # a look-up is short, and the least of a few is mostly the scheduler's luck
BLOBS = pack({"customer": ""}), pack(None), pack(RunDetail())

# Each with the number of runs that it finds.
LOOK_UPS = {
    "rare": ({"labels": {"customer": "ann"}}, RARE),
    "absent": ({"labels": {"customer": "nobody"}}, 0),
    "common": ({"labels": {"plan": "free"}}, 100),
    "common_and_rare": ({"labels": {"plan": "free", "customer": "ann"}}, RARE),
    "two_common": ({"labels": {"plan": "free", "region": "2"}}, 100),
    "common_and_status": ({"labels": {"plan": "free"}, "status": "failed"}, RARE),
    "rare_and_status": ({"labels": {"customer": "ann"}, "status": ["completed", "stuck"]}, RARE),
    "group": ({"group": "3", "workflow": "report"}, 100),
}


@workflow
async def report(flow: Flow, customer: str) -> None:
    pass


def _run(number, count, began):
    id, created, place = f"run-{number}", began + number / 1_000, number % (count // RARE)
    rare = place in (1, 2)
    labels = {
        "customer": "ann" if place == 1 else str(number // 5),
        "plan": "free" if number % 10 or rare else "paid",
        "region": str(number % 3),
    }
    status, group = "failed" if place == 2 else "completed", str(number % 20)
    row = RunRow(
        *(id, shard_of(RUN, id), "report", 1, status, 0, 1, None, *[created] * 5),
        *(*BLOBS, None, None),
        group=group,
        labels=labels_text(labels),
    )
    pairs = indexed(labels, group).items()
    return row, [LabelRow(id, name, index_key(name, value), created) for name, value in pairs]


async def _fill(location, count):
    store, began = make_store(location), time.time() - 3600
    await store.open()
    try:
        async with store.load() as loader:
            for first in range(0, count, AT_ONCE):
                runs = [_run(n, count, began) for n in range(first, min(first + AT_ONCE, count))]
                await loader.add(RUNS, [row for row, _ in runs])
                await loader.add(LABELS, [label for _, labels in runs for label in labels])
    finally:
        await store.close()
    if "schema=" in location:
        await _analyze(location)


async def _analyze(location):
    """As autovacuum does within a minute. Until then PostgreSQL takes every value to be rare."""
    import asyncpg

    connection, schema = await asyncpg.connect(os.environ[POSTGRES]), location.split("schema=")[-1]
    await connection.execute(f"ANALYZE {schema}.runs, {schema}.run_labels")
    await connection.close()


async def _look_ups(small, large, n):
    """The two stores take turns, so that a busy moment of the machine slows both."""
    await _fill(small, n // 10 // RARE * RARE)
    await _fill(large, n // RARE * RARE)
    times = {name: ([], []) for name in LOOK_UPS}
    async with Runtime(store=small, keep=None) as few, Runtime(store=large, keep=None) as many:
        for _ in range(REPEATS):
            for name, (filters, expected) in LOOK_UPS.items():
                for runtime, seconds in zip((few, many), times[name], strict=True):
                    watch = Stopwatch()
                    check(len(await runtime.runs(**filters)), expected)
                    seconds.append(watch.seconds())
    return {name: (min(few), min(many)) for name, (few, many) in times.items()}


async def _label_look_up(on_store, n):
    """`cost` is the most that a look-up takes among `n` runs, in times that among a tenth."""

    async def beside(small, n):
        return await on_store(partial(_look_ups, small))(n)

    found = await on_store(beside)(max(n, 25_000))  # so that every look-up fills its page
    return {
        "seconds": sum(many for _, many in found.values()),
        "cost": max(many / few for few, many in found.values()),
        **{f"{name}_ms": many * 1e3 for name, (_, many) in found.items()},
    }


async def label_look_up(n):
    return await _label_look_up(on_sqlite, n)


async def label_look_up_postgres(n):
    return await _label_look_up(on_postgres, n)


async def _start_up(location):
    """Seconds until a process is open and has done a run, and the bytes that it then holds."""
    before, watch = resident(), Stopwatch()
    async with Runtime(store=location, workflows=[report]) as runtime:
        await runtime.run(report).execute("ann")
        return watch.seconds(), resident() - before


async def _beside(add, location, n):
    """What `n` things that `add` stores make of a start-up."""
    empty = [(await _start_up(location))[0] for _ in range(5)]
    async with Runtime(store=location, workflows=[report]) as runtime:
        for first in range(0, n, 500):
            await asyncio.gather(*(add(runtime, str(i)) for i in range(first, min(first + 500, n))))
    times, sizes = zip(*[await _start_up(location) for _ in range(5)], strict=True)
    seconds = statistics.median(times)
    added = seconds - statistics.median(empty)
    return {"seconds": seconds, "added_ms": added * 1e3, "grown_mb": max(sizes) / 1e6}


async def stored_schedules(n):
    def add(runtime, name):
        return runtime.schedule(Schedule(name, report, name, cron="@yearly"))

    return await on_sqlite(partial(_beside, add))(n)


async def delayed_runs(n):
    def add(runtime, name):
        return runtime.run(report, name, delay=86_400).start(name)

    return await on_sqlite(partial(_beside, add))(n)
