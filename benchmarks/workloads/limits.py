"""Work under a `Limit`: one that is not reached, one that is, and one with a long backlog."""

import asyncio
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager, nullcontext

import uvloop

from benchmarks.measure import CHAIN, Stopwatch, check, peak_resident, scratch_file
from benchmarks.workloads.workflows import in_pages, increment, postgres_schema, sequence, sequences
from regrow import Flow, Limit, Runtime, Signal, context, step, workflow

RATE, PERIOD = 100, 0.5
SLOTS = 4

go = Signal[None]("go")
unreached = increment.using(limits=[Limit("wide", concurrency=100_000, rate=(10**7, 1))])


@step(limits=[Limit("narrow", rate=(RATE, PERIOD))])
async def stamp() -> float:
    return time.time()


@step(limits=[Limit("slots for steps", concurrency=SLOTS)], interruptible=True)
async def occupy() -> None:
    await context().resource(asyncio.Semaphore).acquire()


@workflow
async def limited_sequence(flow: Flow, steps: int) -> int:
    x = 0
    for _ in range(steps):
        x = await unreached(x)
    return x


@workflow
async def stamps(flow: Flow) -> list[float]:
    return [await stamp() for _ in range(CHAIN)]


@workflow(limits=[Limit("slots", concurrency=SLOTS)])
async def queued(flow: Flow) -> None:
    await flow.wait(go)


@workflow
async def occupying(flow: Flow) -> None:
    await occupy()


def worker(store, **options):
    bodies = [sequence, limited_sequence, stamps, queued, occupying]
    return Runtime(store=store, workflows=bodies, **options)


@asynccontextmanager
async def workers(count, postgres=False):
    """This process, and with a `count` of two another, which owns half of the runs."""
    with scratch_file() as path:
        async with postgres_schema() if postgres else nullcontext(path) as store:
            async with worker(store) as runtime, others(count - 1, store):
                for body in (sequence, limited_sequence):
                    await sequences(runtime, 20, 3, body)
                yield runtime


@asynccontextmanager
async def others(count, store):
    if not count:
        yield
        return
    other = await asyncio.create_subprocess_exec(
        sys.executable, "-m", __name__, store, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        await other.stdout.readline()
        await asyncio.sleep(1)  # for the shards to spread
        yield
    finally:
        other.stdin.close()
        await other.wait()


async def chain_limited(n):
    async with workers(1) as runtime:
        return await sequences(runtime, n, CHAIN, limited_sequence)


async def _cost(n, count):
    """In turn with the same chain under no limit, so that both meet the same noise."""
    bodies = sequence, limited_sequence
    async with workers(count) as runtime:
        rounds = [
            [(await sequences(runtime, n, CHAIN, body))["seconds"] for body in bodies]
            for _ in range(7)
        ]
    seconds = statistics.median(slower for _, slower in rounds)
    cost = statistics.median(slower / faster for faster, slower in rounds)
    return {"seconds": seconds, "rate": n * CHAIN / seconds, "cost": cost}


async def limit_cost(n):
    return await _cost(n, 1)


async def limit_cost_two(n):
    return await _cost(n, 2)


async def _reached(n, count, postgres=False):
    """`cost` is the time that the starts took, over the least that the rate allows."""
    async with workers(count, postgres) as runtime:
        runs = [runtime.run(stamps).execute() for _ in range(n)]
        times = sorted(each for found in await asyncio.gather(*runs) for each in found)
    windows = [later - earlier for earlier, later in zip(times, times[RATE:], strict=False)]
    check(min(windows) > PERIOD * 0.99, True)
    seconds = times[-1] - times[0]
    cost = statistics.mean(windows) / PERIOD
    return {"seconds": seconds, "rate": RATE / PERIOD / cost, "cost": cost}


async def limit_reached(n):
    return await _reached(n, 1)


async def limit_reached_two(n):
    return await _reached(n, 2)


async def limit_reached_two_postgres(n):
    return await _reached(n, 2, postgres=True)


async def limit_backlog(n):
    """`turns` counts the permits that came free until the run of another group had one."""
    async with workers(1) as runtime:
        watch = Stopwatch()
        await in_pages(lambda i: runtime.run(queued, str(i), group="many").start(), n)
        result = watch.rate(n)
        other = await runtime.run(queued, group="one").start()
        turns = 0
        while await other.status() == "pending":
            await runtime.run(queued, str(turns)).signal(go, None)
            await runtime.run(queued, str(turns)).result()
            turns += 1
            while len(await runtime.runs(status="waiting")) < SLOTS:
                await asyncio.sleep(0.001)
        return {**result, "turns": turns, "process_mb": peak_resident() / 1e6}


async def limit_step_backlog(n):
    """The same, with runs that have started and wait for the limit of a step."""
    ends = asyncio.Semaphore(0)
    with scratch_file() as store:
        async with worker(store, resources={asyncio.Semaphore: ends}, shutdown=0) as runtime:
            watch = Stopwatch()
            await in_pages(lambda i: runtime.run(occupying, str(i), group="many").start(), n)
            result = watch.rate(n)
            other, turns = await runtime.run(occupying, group="one").start(), 0
            await asyncio.sleep(0.5)
            while "waits for the limit" in await other.explain():
                ends.release()
                turns += 1
                await asyncio.sleep(0.5)
            return {**result, "turns": turns, "process_mb": peak_resident() / 1e6}


async def _serve(store):
    async with worker(store):
        print(flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
