"""A step that streams, a reader in another process, and readers that only wait."""

import asyncio
import subprocess
import sys
import time
from contextlib import asynccontextmanager

import uvloop

from benchmarks.measure import Stopwatch, check, percentiles
from benchmarks.workloads.processes import on_postgres, on_sqlite
from benchmarks.workloads.workflows import pooled_schema
from regrow import Flow, Runtime, Signal, Stream, context, step, workflow

PAUSE = 0.004  # between items, so that each is timed alone
IDLE = 5.0

tokens = Stream[str]("tokens")
sent_at = Stream[float]("sent_at")  # both processes share the monotonic clock
go = Signal[int]("go")


@step
async def gush(count: int) -> None:
    ctx = context()
    for number in range(count):
        await ctx.write(tokens, f"token {number}")


def gush_blocking(count: int) -> None:
    ctx = context()
    for number in range(count):
        ctx.write(tokens, f"token {number}")


GUSHES = {
    "loop": gush,
    "thread": step(gush_blocking, name="gush_in_thread"),
    "process": step(gush_blocking, name="gush_in_process", isolation="process"),
}


@workflow
async def gushing(flow: Flow, where: str, count: int) -> None:
    await GUSHES[where](count)


@step
async def drip(count: int) -> None:
    for _ in range(count):
        await context().write(sent_at, time.monotonic())
        await asyncio.sleep(PAUSE)


@workflow
async def dripping(flow: Flow) -> None:
    await drip(await flow.wait(go))


def writing(where):
    async def workload(store, n):
        """Until the run's result, which comes after all its items are stored."""
        async with Runtime(store=store, workflows=[gushing]) as runtime:
            await runtime.run(gushing).execute(where, 1)
            run, began, watch = runtime.run(gushing), time.process_time(), Stopwatch()
            await run.execute(where, n)
            rate = watch.rate(n)
            rate |= {
                "us_each": 1e6 / rate["rate"],
                "cpu_us": (time.process_time() - began) * 1e6 / n,
            }
            watch = Stopwatch()
            check(sum([1 async for _ in run.read(tokens)]), n)
            return {**rate, "read_rate": n / watch.seconds()}

    return workload


@asynccontextmanager
async def client_of_a_worker(store):
    command = [sys.executable, "-m", __name__, store]
    worker = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        await worker.stdout.readline()
        async with Runtime(store=store) as client:
            yield client
    finally:
        worker.stdin.close()
        await worker.wait()


async def waits_of(run):
    return [time.monotonic() - item.value async for item in run.read(sent_at)]


async def latency_on(store, n):
    """From just before each write to its reader."""
    async with client_of_a_worker(store) as client:
        run, watch = await client.run(dripping).start(), Stopwatch()
        reader = asyncio.create_task(waits_of(run))
        await run.signal(go, n)
        check(len(waits := await reader), n)
        return {"seconds": watch.seconds(), **percentiles(waits)}


async def idle_on(store, n):
    """The share of a core that a whole client uses, with one reader for each of `n` runs."""
    async with client_of_a_worker(store) as client:
        runs = await asyncio.gather(*(client.run(dripping).start() for _ in range(n)))
        readers = [asyncio.create_task(waits_of(run)) for run in runs]
        await asyncio.sleep(IDLE)  # for each to have read what is stored
        watch, began = Stopwatch(), time.process_time()
        await asyncio.sleep(IDLE)
        used, seconds = time.process_time() - began, watch.seconds()
        await asyncio.gather(*(run.signal(go, 1) for run in runs))
        check([len(waits) for waits in await asyncio.gather(*readers)], [1] * n)
        return {"seconds": seconds, "cpu_percent": 100 * used / seconds}


stream_write, stream_write_postgres = on_sqlite(writing("loop")), on_postgres(writing("loop"))
stream_write_thread = on_sqlite(writing("thread"))
stream_write_process = on_sqlite(writing("process"))
stream_latency, stream_latency_postgres = on_sqlite(latency_on), on_postgres(latency_on)
stream_latency_pooled = on_postgres(latency_on, pooled_schema)
idle_readers, idle_readers_postgres = on_sqlite(idle_on), on_postgres(idle_on)


async def _serve(store):
    async with Runtime(store=store, workflows=[dripping]):
        print("open", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
