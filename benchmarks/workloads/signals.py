"""The CPU that a signal costs when it comes a second after the last, to a run with a long past."""

import asyncio
from time import process_time

from benchmarks.measure import Stopwatch, check, scratch_file
from benchmarks.workloads.workflows import go, increment
from regrow import Flow, Runtime, context, step, workflow

SIGNALS = 5  # that are measured, after the first
APART = 1.0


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


async def _at_rest(run):
    while await run.status() != "waiting":
        await asyncio.sleep(0.2)
    await asyncio.sleep(APART)


async def _signals(body, n, receivers):
    """Its rate is in signals for each second of CPU, which includes the quiet after each."""

    async def send(value):
        await targets[value].signal(go, value)
        check(await heard.get(), value)
        await asyncio.sleep(APART)

    heard = asyncio.Queue()
    options = {"workflows": [listener, parent, child], "resources": {asyncio.Queue: heard}}
    with scratch_file() as store:
        async with Runtime(store=store, **options) as runtime:
            run = await runtime.run(body, "long").start(n)
            await _at_rest(run)
            targets, began = await receivers(runtime, run), process_time()
            await send(0)
            watch, first_ended = Stopwatch(), process_time()
            for value in range(1, SIGNALS + 1):
                await send(value)
            each = (process_time() - first_ended) / SIGNALS
            cpu = {"cpu_ms": each * 1e3, "first_cpu_ms": (first_ended - began) * 1e3}
            return watch.rate(SIGNALS) | {"rate": 1 / each, **cpu}


async def signal_long_run(n):
    async def itself(runtime, run):
        return [run] * (SIGNALS + 1)

    return await _signals(listener, n, itself)


async def signal_child(n):
    async def children(runtime, run):
        found = await runtime.runs(workflow=child, limit=SIGNALS + 1)
        return [runtime.run(child, each.id) for each in found]

    return await _signals(parent, n, children)
