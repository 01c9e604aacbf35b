"""Several processes on one store, and what one process alone pays for that being possible."""

import asyncio
import os
import statistics
import subprocess
import sys
from contextlib import asynccontextmanager
from time import perf_counter

import uvloop
from msgspec.msgpack import encode

from benchmarks.measure import CHAIN, Stopwatch, check, percentiles, scratch_file
from benchmarks.workloads.durable import Tally, add_up
from benchmarks.workloads.workflows import WORKFLOWS, pooled_schema, postgres_schema, sequences
from regrow import Runtime
from regrow.storage.opening import make_store
from regrow.storage.tables.actors import STATES, StateRow
from regrow.storage.writer import Writer


def worker(store):
    return Runtime(store=store, workflows=WORKFLOWS, entities=[Tally])


@asynccontextmanager
async def two_workers(store):
    """This process and another, and the key of an entity that the other owns."""
    async with worker(store) as runtime:
        other = await asyncio.create_subprocess_exec(
            sys.executable, "-m", __name__, store, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        try:
            await other.stdout.readline()
            key = 0
            while await runtime.entity(Tally, str(key)).ask(Tally.process) != other.pid:
                key += 1
                await asyncio.sleep(0.01)
            yield runtime, other, runtime.entity(Tally, str(key))
        finally:
            other.stdin.close()
            await other.wait()


async def chain_on(store, n):
    """Each worker starts half of the runs, and half of those belong to the other."""
    async with two_workers(store) as (runtime, other, _):
        watch = Stopwatch()
        other.stdin.write(b"%d\n" % (n // 2))
        await sequences(runtime, n - n // 2, CHAIN)
        check(await other.stdout.readline(), b"done\n")
        return watch.rate(n * CHAIN)


async def ask_on(store, n):
    async with two_workers(store) as (_, _, entity):
        waits, watch = [], Stopwatch()
        await add_up(entity, n, waits)
        return {"seconds": watch.seconds(), **percentiles(waits)}


async def takeover_on(store, n):
    """From SIGKILL of an entity's owner to its next answer."""
    times = []
    for _ in range(n):
        async with two_workers(store) as (_, other, entity):
            before = await entity.ask(Tally.add, 1)
            other.kill()
            watch = Stopwatch()
            await other.wait()
            check(await entity.ask(Tally.add, 1), before + 1)
            times.append(watch.seconds())
    return {"seconds": sum(times), "worst_ms": max(times) * 1e3}


async def one_worker_on(store, n):
    async with worker(store) as runtime:
        return await sequences(runtime, n, CHAIN)


def on_sqlite(workload):
    async def run(n):
        with scratch_file() as store:
            return await workload(store, n)

    return run


def on_postgres(workload, schema=postgres_schema):
    async def run(n):
        async with schema() as store:
            return await workload(store, n)

    return run


one_worker, one_worker_postgres = on_sqlite(one_worker_on), on_postgres(one_worker_on)
two_worker, two_worker_postgres = on_sqlite(chain_on), on_postgres(chain_on)
remote_ask, remote_ask_postgres = on_sqlite(ask_on), on_postgres(ask_on)
takeover, takeover_postgres = on_sqlite(takeover_on), on_postgres(takeover_on)
remote_ask_pooled = on_postgres(ask_on, pooled_schema)
takeover_pooled = on_postgres(takeover_on, pooled_schema)


async def fencing(n):
    """Lone commits by a member, each checked against its epoch, in turn with unchecked ones."""

    async def commit(writer, times, i):
        began = perf_counter()
        writer.put(STATES, StateRow("k", "k", 0, i, encode(i), 0.0))
        await writer.committed()
        times.append(perf_counter() - began)

    with scratch_file() as one, scratch_file() as another:
        stores, times, watch = [make_store(one), make_store(another)], ([], []), Stopwatch()
        writers = [Writer(store) for store in stores]
        for writer in writers:
            await writer.store.open()
            writer.start()
        await stores[0].join(client=False)
        for i in range(n):
            for writer, its_times in zip(writers, times, strict=True):
                await commit(writer, its_times, i)
        for writer in writers:
            check((await writer.get(STATES, "k", "k")).version, n - 1)
            await writer.close()
            await writer.store.close()
    fenced, unfenced = map(statistics.median, times)
    return {"seconds": watch.seconds(), "commit_ms": fenced * 1e3, "cost": fenced / unfenced}


async def _serve(store):
    async with worker(store) as runtime:
        print(os.getpid(), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            await sequences(runtime, int(line), CHAIN)
            print("done", flush=True)


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
