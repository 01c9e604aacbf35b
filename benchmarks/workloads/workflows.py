"""Workflows whose steps do nothing, on a SQLite file at synchronous=FULL."""

import asyncio
import gc
import os
import statistics
import subprocess
import sys
import uuid
from contextlib import asynccontextmanager

import uvloop

from benchmarks.measure import CHAIN, POSTGRES, Stopwatch, check, resident, scratch_file
from regrow import Flow, Runtime, Signal, context, step, workflow

go = Signal[int]("go")


@step
async def increment(x: int) -> int:
    return x + 1


@step
async def increment_later(x: int) -> int:
    await asyncio.sleep(0)
    return x + 1


@step(isolation="process")
def increment_elsewhere(x: int) -> int:
    return x + 1


@step
async def pass_gate() -> int:
    return await context().resource(Gate).enter()


class Gate:
    """In the process that is to be killed, it holds every run until the last has arrived."""

    def __init__(self, expected=None):
        self.left = expected

    async def enter(self):
        if self.left is not None:
            self.left -= 1
            if not self.left:
                os._exit(0)
            await asyncio.Event().wait()
        return 1


@workflow(max_steps=10**7)
async def sequence(flow: Flow, steps: int, then_wait: bool = False) -> int:
    x = 0
    for _ in range(steps):
        x = await increment(x)
    return x + await flow.wait(go) if then_wait else x


@workflow
async def awaiting_sequence(flow: Flow, steps: int) -> int:
    x = 0
    for _ in range(steps):
        x = await increment_later(x)
    return x


@workflow
async def parallel(flow: Flow, steps: int) -> int:
    return sum(await asyncio.gather(*(increment(0) for _ in range(steps))))


@workflow
async def gated(flow: Flow) -> int:
    return await increment(await increment(0)) + await pass_gate()


@workflow
async def isolated(flow: Flow, steps: int) -> int:
    x = 0
    for _ in range(steps):
        x = await increment_elsewhere(x)
    return x


WORKFLOWS = [sequence, parallel, gated, isolated]


@asynccontextmanager
async def warmed_up(store=None, body=sequence):
    with scratch_file() as path:
        async with Runtime(store=store or path, workflows=[*{*WORKFLOWS, body}]) as runtime:
            await runtime.run(body).execute(3)
            gc.collect()  # or the full collection that the imports have earned falls in the timing
            yield runtime


@asynccontextmanager
async def postgres_schema():
    import asyncpg

    url, schema = os.environ[POSTGRES], f"bench_{uuid.uuid4().hex}"
    try:
        yield f"{url}{'&' if '?' in url else '?'}schema={schema}"
    finally:
        connection = await asyncpg.connect(url)
        await connection.execute(f"DROP SCHEMA IF EXISTS {schema} CASCADE")
        await connection.close()


async def sequences(runtime, runs, steps, body=sequence):
    watch = Stopwatch()
    results = await asyncio.gather(*(runtime.run(body).execute(steps) for _ in range(runs)))
    check(results, [steps] * runs)
    return watch.rate(runs * steps)


async def chain(n):
    async with warmed_up() as runtime:
        return await sequences(runtime, n, CHAIN)


async def chain_postgres(n):
    async with postgres_schema() as store, warmed_up(store) as runtime:
        return await sequences(runtime, n, CHAIN)


@asynccontextmanager
async def pooled_schema():
    """A new store, by way of a PgBouncer in transaction mode that is started for it."""
    from tests.postgres import Pooler, through

    async with postgres_schema() as store:
        with Pooler(os.environ[POSTGRES]) as pooler:
            yield through(pooler, store)


async def chain_pooled(n):
    """In turn with the same chain on direct connections, so that both meet the same noise."""
    async with postgres_schema() as one, pooled_schema() as another:
        async with warmed_up(one) as direct, warmed_up(another) as pooled:
            rounds = [
                [(await sequences(each, n, CHAIN))["seconds"] for each in (direct, pooled)]
                for _ in range(5)
            ]
    seconds = statistics.median(behind for _, behind in rounds)
    cost = statistics.median(behind / before for before, behind in rounds)
    return {"seconds": seconds, "rate": n * CHAIN / seconds, "cost": cost}


async def latency(n, body=sequence):
    async with warmed_up(body=body) as runtime:
        commits = []
        runtime._stored().writer.on_commit.append(lambda *_: commits.append(None))
        return await sequences(runtime, 1, n, body) | {"commits_a_step": len(commits) / n}


async def latency_awaiting(n):
    return await latency(n, awaiting_sequence)


async def chain_awaiting(n):
    async with warmed_up(body=awaiting_sequence) as runtime:
        return await sequences(runtime, n, CHAIN, awaiting_sequence)


async def fanout(n):
    async with warmed_up() as runtime:
        watch = Stopwatch()
        check(await runtime.run(parallel).execute(n), n)
        return watch.rate(n)


async def process_step(n):
    """What a warm worker process adds to a step."""
    async with warmed_up() as runtime:
        await runtime.run(isolated).execute(3)
        on_the_loop = (await sequences(runtime, 1, n))["seconds"]
        watch = Stopwatch()
        check(await runtime.run(isolated).execute(n), n)
        return watch.rate(n) | {"added_ms": (watch.seconds() - on_the_loop) / n * 1e3}


async def in_pages(work, n):
    for first in range(0, n, 1_000):
        await asyncio.gather(*map(work, range(first, min(n, first + 1_000))))


def prepare(stage, store, n):
    """Fill the store in another process, so that this one's memory says nothing of it."""
    subprocess.run([sys.executable, "-m", __name__, stage, store, str(n)], check=True)


async def _leave_cut_off(store, n):
    async with Runtime(store=store, workflows=WORKFLOWS, resources={Gate: Gate(n)}) as runtime:
        await in_pages(lambda i: runtime.run(gated, str(i)).start(), n)
        await asyncio.Event().wait()


async def _start_waiting(runtime, runs, steps=0):
    await in_pages(lambda i: runtime.run(sequence, str(i)).start(steps, True), runs)
    while await runtime.runs(status=["pending", "running"], limit=1):
        await asyncio.sleep(0.01)


async def _leave_waiting(store, runs, steps=0):
    async with Runtime(store=store, workflows=WORKFLOWS) as runtime:
        await _start_waiting(runtime, runs, steps)


async def recovery(n):
    """From opening the store of a process that died in the middle of `n` runs, to their results."""

    async def finish(i):
        check(await runtime.run(gated, str(i)).result(), 3)

    with scratch_file() as store:
        prepare("cut_off", store, n)
        watch = Stopwatch()
        async with Runtime(store=store, workflows=WORKFLOWS, resources={Gate: Gate()}) as runtime:
            await in_pages(finish, n)
            return watch.rate(n)


async def waiting_runs(n):
    """What `n` runs that wait for a signal cost a process that opens their store."""
    with scratch_file() as store:
        prepare("waiting", store, n)
        before, watch = resident(), Stopwatch()
        async with Runtime(store=store, workflows=WORKFLOWS) as runtime:
            seconds, last = watch.seconds(), runtime.run(sequence, str(n - 1))
            await last.signal(go, 7)
            check(await last.result(), 7)
            return {"seconds": seconds, "grown_mb": (resident() - before) / 1e6}


async def parked_runs(n):
    """What `n` runs that wait for a signal cost the process that started them."""
    async with warmed_up() as runtime:
        before, watch = resident(), Stopwatch()
        await _start_waiting(runtime, n)
        result = watch.rate(n)
        await asyncio.sleep(1)
        result["grown_mb"] = (resident() - before) / 1e6
        await runtime.run(sequence, "0").signal(go, 7)
        check(await runtime.run(sequence, "0").result(), 7)
        return result


async def long_run(n):
    async with warmed_up() as runtime:
        return await sequences(runtime, 1, n)


async def replay(n):
    with scratch_file() as store:
        await _leave_waiting(store, 1, n)
        async with Runtime(store=store, workflows=WORKFLOWS) as runtime:
            gc.collect()  # as in `warmed_up`
            run, watch = runtime.run(sequence, "0"), Stopwatch()
            await run.signal(go, 1)
            check(await run.result(), n + 1)
            return watch.rate(n)


if __name__ == "__main__":
    stage = {"cut_off": _leave_cut_off, "waiting": _leave_waiting}[sys.argv[1]]
    uvloop.run(stage(sys.argv[2], int(sys.argv[3])))
