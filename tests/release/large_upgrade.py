"""Shows that a large store of the release migrates, also when killed, and that its runs finish.

python -m tests.release.large_upgrade /tmp/large.db --runs 500000
python -m tests.release.large_upgrade "postgresql://localhost/shop?schema=large" --runs 500000

The store must be new, and is left behind. The released code makes one run of each kind in it, and
SQL copies their rows under other ids. A tenth of the runs are live.
"""

import argparse
import asyncio
import hashlib
import itertools
import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, closing
from pathlib import Path

from regrow.runtime.inspection.visiting import opened
from regrow.storage import migrations
from regrow.storage.errors import StoreMissing
from regrow.storage.formats import tables_of
from regrow.storage.opening import is_connection_string, make_store
from regrow.storage.paging import pages
from regrow.storage.table import Query, shard_of
from regrow.storage.tables.runs import HOLDS, RUNS
from regrow.workflows.store.names import RUN, digest
from tests.release import orders

ROOT = Path(__file__).parents[2]
RELEASE = "b5ae604"  # the last with format 1
# Of 50 runs. A parent has a child, and so counts twice.
MIX = {"done": 30, "parent": 6, "declined": 3, "waiting": 3, "interrupted": 1, "sleeping": 1}
AT_ONCE = 500

# For each table: the column that names the run, and what a copy has in place of the seed's values.
_CHILD = "substr(t.{}, length(c.seed) + 1)"
COPIED = {
    "runs": (
        "id",
        {
            "id": "c.id || " + _CHILD.format("id"),
            "shard": "c.shard",
            "parent": "CASE WHEN t.parent IS NOT NULL THEN c.id END",
        },
    ),
    "calls": ("run", {"run": "c.id || " + _CHILD.format("run")}),
    "mail": ("key", {"id": "c.timer", "key": "c.id", "shard": "c.shard"}),
}

# It dies after so large a share of the upgrade's statements, before the commit. Else it is killed.
UPGRADE = """
import asyncio, os, signal, sys
from regrow.storage import migrations
from regrow.storage.opening import make_store

def steps(statements, share):
    print("began", flush=True)
    for number, sql in enumerate(statements, 1):
        yield sql
        if number >= share * len(statements):
            os.kill(os.getpid(), signal.SIGKILL)

class Statements(list):
    def __iter__(self):
        return steps(self[:], float(sys.argv[2]))

async def main():
    await (store := make_store(sys.argv[1])).open()
    print("upgraded", flush=True)
    await store.close()

real = migrations.upgrade
migrations.upgrade = lambda *given: Statements(real(*given))
asyncio.run(main())
"""


def seed_with_the_release(location):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        source = (
            "import asyncio, sys; from regrow.storage import migrations; "
            "from tests.release import orders; assert not migrations.MIGRATIONS; "
            "asyncio.run(orders.seed(sys.argv[1]))"
        )
        env = {**os.environ, "PYTHONPATH": str(Path(folder, "src"))}
        subprocess.run([sys.executable, "-c", source, location], cwd=ROOT, env=env, check=True)


@asynccontextmanager
async def connected(location):
    """Yields a function that runs SQL and returns rows, and one that fills the table `copies`."""
    if not is_connection_string(location):
        with closing(sqlite3.connect(location)) as database, database:

            async def run(sql):
                return database.execute(sql).fetchall()

            async def fill(rows):
                database.executemany("INSERT INTO copies VALUES (?, ?, ?, ?)", rows)

            yield run, fill
        return
    async with opened(make_store(location, create=False)) as store, store._aside() as session:
        server = session.connection
        yield server.fetch, lambda rows: server.copy_records_to_table("copies", records=rows)


async def grow(location, runs):
    """Returns the ids of the live runs, by their kind."""
    ids = {kind: [kind] for kind in MIX}
    kinds = itertools.cycle([kind for kind, share in MIX.items() for _ in range(share)])
    count = len(MIX) + 1
    while count < runs:
        kind = "done" if count + 1 == runs else next(kinds)
        ids[kind].append(digest(count))
        count += 1 + (kind == "parent")
    async with connected(location) as (run, fill):
        await run("CREATE TEMPORARY TABLE copies (seed text, id text, shard bigint, timer text)")
        await fill(
            (kind, id, shard_of(RUN, id), f"wake-{digest(id)}")
            for kind in MIX
            for id in ids[kind][1:]
        )
        for table in (each for each in tables_of(1) if each.name in COPIED):
            owner, changed = COPIED[table.name]
            columns = ", ".join(changed.get(name, f't."{name}"') for name in table.names)
            await run(f"CREATE TEMPORARY TABLE seeds AS SELECT * FROM {table.name}")
            await run(
                f"INSERT INTO {table.name} SELECT {columns} FROM copies AS c JOIN seeds AS t "
                f"ON t.{owner} = c.seed OR t.{owner} LIKE c.seed || '~%'"
            )
            await run("DROP TABLE seeds")
        await run("ANALYZE runs, calls, mail" if is_connection_string(location) else "SELECT 1")
    return {kind: ids[kind] for kind in orders.LIVE}


async def layout(location):
    async with connected(location) as (run, _):
        if not is_connection_string(location):
            return await run("SELECT name, sql FROM sqlite_master ORDER BY 1")
        return await run(
            "SELECT relname, attname FROM pg_class c JOIN pg_attribute ON attrelid = c.oid "
            "WHERE relnamespace = current_schema()::regnamespace ORDER BY 1, 2"
        )


async def contents(location):
    """The store's format, and a hash of every row in the columns of format 1."""
    total = hashlib.sha256()
    async with opened(make_store(location, read_only=True)) as store:
        async with store.snapshot() as snapshot:
            for table in tables_of(1):
                async for rows in pages(
                    snapshot.select, Query(table, order=table.names[: table.key])
                ):
                    total.update(repr([tuple(row) for row in rows]).encode())
        return await store.format(), total.hexdigest()


def upgrade(location, share=2.0, seconds=None):
    """Upgrade in a process of its own. Returns how long that lasted, and whether it was killed."""
    command = [sys.executable, "-c", UPGRADE, location, str(share)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "began\n"
        began = time.monotonic()
        if seconds is not None:
            time.sleep(seconds)
            child.kill()
        child.stdout.readline()
        lasted = time.monotonic() - began
        assert child.wait() in (0, -signal.SIGKILL)
    return lasted, child.returncode != 0


async def upgrade_under_kills(location, say):
    tables, (found, rows) = await layout(location), await contents(location)
    assert found == 1
    for share in (0.5, 1.0):
        lasted, killed = upgrade(location, share)
        assert killed and await layout(location) == tables
        assert await contents(location) == (1, rows)
        say(f"Killed after {share:.0%} of the statements, at {lasted:.2f} s: format 1, unchanged.")
    for seconds in (lasted * 0.3, lasted * 0.6):
        upgrade(location, seconds=seconds)
        found, kept = await contents(location)
        assert kept == rows and (await layout(location) == tables) == (found == 1)
        say(f"Killed from outside at {seconds:.2f} s: format {found}, with every row.")
        if found > 1:
            return
    lasted, killed = upgrade(location)
    assert not killed and await contents(location) == (migrations.current_format(), rows)
    say(f"Upgraded in {lasted:.2f} s, with every row.")


async def finish(location, live, runs, say):
    async def finish_one(kind, id):
        run = runtime.run(orders.order, id)
        if kind == "waiting":
            await run.signal(orders.go, "told")
        # The keys of a run in flight gain no nonce.
        assert await run.result() == (f"told {id}:1:4" if kind == "waiting" else f"{id}:1:3")

    orders.performed.clear()
    waiting = [(kind, id) for kind, ids in live.items() for id in ids]
    began = time.monotonic()
    async with orders.service(location) as runtime:
        say(f"The service started in {time.monotonic() - began:.2f} s.")
        writer = runtime._stored().writer
        assert await writer.count(Query(HOLDS)) == {(): len(live["waiting"])}
        for start in range(0, len(waiting), AT_ONCE):
            await asyncio.gather(*itertools.starmap(finish_one, waiting[start : start + AT_ONCE]))
        say(f"{len(waiting):,} live runs finished in {time.monotonic() - began:.1f} s.")
        assert orders.performed == {"charge": len(waiting)}, "a completed step ran again"
        statuses = await writer.count(Query(RUNS), ["status"])
        assert set(statuses) == {("completed",), ("failed",)} and sum(statuses.values()) == runs
        assert await runtime.verify() == []
    say(f"{statuses['completed',]:,} completed, {statuses['failed',]:,} declined, and all sound.")


async def prove(location, runs, say=print):
    try:
        async with opened(make_store(location, read_only=True)) as store:
            raise SystemExit(f"There is a store at {store.name} already. Name a new one.")
    except StoreMissing:
        pass
    began = time.monotonic()
    seed_with_the_release(location)
    live = await grow(location, runs)
    say(f"Made {runs:,} runs of format 1 in {time.monotonic() - began:.0f} s.")
    await upgrade_under_kills(location, say)
    await finish(location, live, runs, say)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("store", help="a new SQLite file, or the URL of a new schema")
    parser.add_argument("--runs", type=int, default=500_000)
    given = parser.parse_args()
    store = given.store if is_connection_string(given.store) else os.path.abspath(given.store)
    asyncio.run(prove(store, max(given.runs, len(MIX) + 1), lambda text: print(text, flush=True)))
