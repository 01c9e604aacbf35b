"""The CPU that a signal costs when it comes seconds after the last, to a run with a long past."""

import asyncio
import statistics
from time import process_time

from benchmarks.measure import Stopwatch, check, scratch_file
from benchmarks.workloads.workflows import go, increment
from regrow import Flow, Runtime, context, step, workflow

SIGNALS = 3  # that are measured, after the first
# Seconds. Any run stays in memory for a millisecond for each call, and the gap must outlast that.
APART, APART_PER_CALL = 1.0, 0.001
AFTERMATH = 0.2  # seconds in which what a signal has set off still counts


@step
async def acknowledge(value: int) -> None:
    context().resource(asyncio.Queue).put_nowait(value)


@workflow
async def listener(flow: Flow, calls: int) -> None:
    for i in range(calls):
        await increment(i)
    while True:
        await acknowledge(await flow.wait(go))


@workflow
async def child(flow: Flow) -> int:
    return await flow.wait(go)


@workflow
async def parent(flow: Flow, children: int) -> None:
    async def hear():
        await acknowledge(await child())

    await asyncio.gather(*(hear() for _ in range(children)))


async def _signals(body, n, receivers):
    """Its rate is in signals for each second of CPU."""

    async def send(value):
        await asyncio.sleep(APART + APART_PER_CALL * n)
        watch, began = Stopwatch(), process_time()
        await targets[value].signal(go, value)
        check(await heard.get(), value)
        await asyncio.sleep(AFTERMATH)
        cpu = process_time() - began
        return watch.rate(1) | {"rate": 1 / cpu, "cpu_ms": cpu * 1e3}

    heard = asyncio.Queue()
    options = {"workflows": [listener, parent, child], "resources": {asyncio.Queue: heard}}
    with scratch_file() as store:
        async with Runtime(store=store, **options) as runtime:
            run = await runtime.run(body, "long").start(n)
            while await run.status() != "waiting":
                await asyncio.sleep(0.2)
            targets = await receivers(runtime, run)
            first, *later = [await send(value) for value in range(SIGNALS + 1)]
    medians = {key: statistics.median(each[key] for each in later) for key in first}
    return medians | {"first_cpu_ms": first["cpu_ms"]}


async def signal_long_run(n):
    async def itself(runtime, run):
        return [run] * (SIGNALS + 1)

    return await _signals(listener, n, itself)


async def signal_child(n):
    async def children(runtime, run):
        found = await runtime.runs(workflow=child, limit=SIGNALS + 1)
        return [runtime.run(child, each.id) for each in found]

    return await _signals(parent, n, children)
