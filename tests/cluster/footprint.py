"""Measures the rows and bytes that docs/scaling.md quotes, on SQLite and on a private PostgreSQL.

python -m tests.cluster.footprint
"""

import asyncio
import os
import tempfile
import uuid
from pathlib import Path

import asyncpg
import msgspec

from regrow import DurableActor, Flow, Runtime, Signal, step, workflow
from regrow.storage.table import Query
from regrow.storage.tables import TABLES
from tests.postgres import Cluster
from tests.storage.helpers import opened

COUNT, AT_ONCE, STEPS = 2_000, 100, 10


class Total(msgspec.Struct):
    cents: int = 0


class Account(DurableActor[Total]):
    async def add(self, cents: int) -> None:
        self.state.cents += cents


@step
async def work(number: int, size: int) -> bytes:
    return os.urandom(size)  # which no database can compress


@workflow
async def chain(flow: Flow, steps: int, size: int) -> None:
    for number in range(steps):
        await work(number, size)


@workflow
async def waiting(flow: Flow) -> None:
    await flow.wait(Signal[bool]("approval"))


LOADS = {
    "nothing": None,
    "finished run": lambda runtime: runtime.run(chain).execute(0, 0),
    "small step": lambda runtime: runtime.run(chain).execute(STEPS, 8),
    "1 KiB step": lambda runtime: runtime.run(chain).execute(STEPS, 1024),
    "waiting run": lambda runtime: start_waiting(runtime.run(waiting)),
    "entity": lambda runtime: runtime.entity(Account, uuid.uuid4().hex).ask(Account.add, 1),
}


async def start_waiting(run):
    await run.start()
    while await run.status() != "waiting":
        await asyncio.sleep(0.01)


async def fill(store, load):
    """Returns the rows that it leaves."""
    async with Runtime(store=store, workflows=[chain, waiting], entities=[Account]) as runtime:
        for _ in range(COUNT // AT_ONCE if load else 0):
            await asyncio.gather(*(load(runtime) for _ in range(AT_ONCE)))
    async with opened(store) as view:
        return sum([(await view.count(Query(table)))[()] for table in TABLES])


async def measure(load, file, server):
    rows = await fill(file, load)
    connection = await asyncpg.connect(server)
    try:
        await connection.execute("DROP SCHEMA IF EXISTS regrow CASCADE")
        before = await connection.fetchval("SELECT pg_current_wal_insert_lsn()")
        assert await fill(server, load) == rows
        log = await connection.fetchval("SELECT pg_current_wal_insert_lsn()") - before
        size = await connection.fetchval(
            "SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class "
            "WHERE relkind = 'r' AND relnamespace = 'regrow'::regnamespace"
        )
    finally:
        await connection.close()
    return rows, file.stat().st_size, size, log


async def main(folder, server):
    totals = {}
    print(f"{'':14}{'rows':>8}{'SQLite':>12}{'PostgreSQL':>12}{'its log':>12}")
    for name, load in LOADS.items():
        totals[name] = await measure(load, Path(folder, f"{name}.db"), server)
        base, count = ("finished run", COUNT * STEPS) if "step" in name else ("nothing", COUNT)
        rows, *sizes = ((a - b) / count for a, b in zip(totals[name], totals[base], strict=True))
        if load:
            print(f"{name:14}{rows:8.1f}" + "".join(f"{size:12,.0f}" for size in sizes))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="regrow-footprint-") as folder:
        cluster = Cluster(folder)
        try:
            asyncio.run(main(folder, cluster.start()))
        finally:
            cluster.stop("immediate")
