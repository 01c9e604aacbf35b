"""Stores of format 1, and the release that wrote them, beside this one."""

import asyncio
import logging
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from regrow import Runtime
from regrow.storage import migrations
from regrow.storage.errors import StoreError
from regrow.storage.opening import make_store
from regrow.storage.sql import SQLITE
from regrow.storage.sqlite import database
from regrow.storage.table import Query
from regrow.storage.tables.runs import HOLDS, RUNS
from tests.cli.support import listed, regrow
from tests.release import program
from tests.release.test_stores import check_all, layout
from tests.storage.helpers import opened
from tests.waiting import until

ROOT = Path(__file__).parents[2]
RELEASE = "b5ae604"  # the last with format 1


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def old(store):
    return shutil.copy(program.STORES / "format-1.db", store)


def __getattr__(name):
    """What `regrow check` is pointed at."""
    if name != "runtime":
        raise AttributeError(name)
    return program.runtime_on(":memory:", program.World(frozen=True))


async def format_of(location):
    async with opened(location, read_only=True) as db:
        return await db.format()


async def read_everything(location, folder):
    import httpx

    from regrow.dashboard import Dashboard

    def commands():
        env = {"REGROW_STORE": str(location)}
        assert "waiting" in {run["id"] for run in listed("runs", env=env)}
        for line, expected in {
            "show waiting": "errand",
            "why waiting": "go",
            "entities": "Wallet",
            "state Wallet mine": "3.50",
            "dead-letters": "fragile",
            "audit": "",
            "tree": "rocess",
            "graph --run graph": "second",
            "verify": "sound",
            "prune --older-than 1s --dry-run": "Would delete",
            f"check {__name__}:runtime": "None would be stuck",
        }.items():
            assert expected in regrow(*line.split(), env=env).output, line
        regrow("backup", folder / "backup.db", env=env)
        run = f'run {program.__name__}:errand ["x"]'
        for line in ("cancel waiting", "signal waiting go 7", "prune --older-than 1s", run):
            assert "upgrade the store" in regrow(*line.split(), env=env, code=1).output, line

    await asyncio.to_thread(commands)
    assert await program.runtime_on(location, program.World(frozen=True)).dry_run() == []
    transport = httpx.ASGITransport(Dashboard(location, "sesame"))
    async with httpx.AsyncClient(transport=transport, base_url="http://shop.test/api/") as client:
        pages = "summary series processes runs run?id=waiting errors entities dead-letters audit"
        for page in pages.split():
            assert (await client.get(page)).status_code == 200, page
        order, token = {"id": "waiting", "action": "cancel"}, {"X-Regrow-Token": "sesame"}
        assert "upgrade the store" in (await client.post("order", json=order, headers=token)).text
    await transport.app._source.close()


async def test_reading_leaves_an_old_store_as_it_is_and_writing_is_refused(old, tmp_path):
    before = old.read_bytes()
    await read_everything(old, tmp_path)
    assert old.read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == [old.name, "backup.db"]
    assert layout(tmp_path / "backup.db") == layout(old)
    await check_all(tmp_path / "backup.db")


def test_the_recorded_tables_of_format_1_are_those_that_it_had(old):
    with closing(sqlite3.connect(old)) as connection:
        stored = connection.execute("SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite%'")
        assert {sql for (sql,) in stored} == set(migrations.creation(1, SQLITE))


async def test_what_an_old_store_lacks_reads_as_empty_until_it_is_upgraded(old):
    async with opened(old, read_only=True) as db:
        first, *rest = await db.select(Query(RUNS, [("nonce", "=", None)], ["nonce", "id"]))
        assert first.nonce is None and await db.get(RUNS, [(first.id,), ("",)]) == [first, None]
        assert await db.select(Query(RUNS, order=["nonce", "id"], after=(None, first.id))) == rest
        assert await db.count(Query(RUNS), ["nonce"]) == {(None,): 1 + len(rest)}
        assert await db.count(Query(RUNS, [("nonce", "prefix", "")])) == {(): 0}
        assert await db.select(Query(HOLDS)) == []
        assert await db.get(HOLDS, [("a", "b")]) == [None]
        async with opened(old) as upgraded:
            sql = "INSERT INTO run_holds VALUES ('a', 'b', 0)"
            await upgraded._writing.run(lambda db: db.execute_waiting(sql))
        assert await db.get(HOLDS, [("a", "b")]) == [("a", "b", 0)]


@pytest.mark.slow
async def test_a_copy_of_an_old_store_is_upgraded_and_neither_old_one_is(old, tmp_path):
    before, other = old.read_bytes(), shutil.copy(old, tmp_path / "other.db")
    refused = await asyncio.to_thread(regrow, "copy", old, other, code=1)
    assert "not empty" in refused.output
    await asyncio.to_thread(regrow, "copy", old, tmp_path / "new.db")
    assert old.read_bytes() == other.read_bytes() == before
    assert await format_of(tmp_path / "new.db") == migrations.current_format()
    await check_all(tmp_path / "new.db")


async def test_views_and_tables_that_a_user_has_added_outlast_the_upgrade(old):
    with closing(sqlite3.connect(old)) as own:
        own.executescript(
            "CREATE TABLE former (a); CREATE VIEW processes AS SELECT pid FROM members;"
            "CREATE VIEW mine AS SELECT my_function(id) FROM runs; PRAGMA writable_schema = ON;"
            "INSERT INTO sqlite_master VALUES "
            "('table', 'vectors', 'vectors', 0, 'CREATE VIRTUAL TABLE vectors USING vec0(a)')"
        )
        last = own.execute("SELECT seq FROM sqlite_sequence WHERE name = 'members'").fetchone()[0]
    assert await format_of(old) == 1
    async with opened(old) as db:
        assert await db.join(client=True) == last + 1
        with closing(sqlite3.connect(old)) as own:
            assert own.execute("SELECT * FROM processes").fetchall() == [(os.getpid(),)]


async def test_a_long_upgrade_logs_progress_and_can_be_cancelled(old, monkeypatch, caplog):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    (real,) = migrations.MIGRATIONS
    monkeypatch.setattr(migrations, "MIGRATIONS", [real._replace(sqlite=[*real.sqlite, endless])])
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(migrations, "PROGRESS_SECONDS", 0.01)
    caplog.set_level(logging.INFO, "regrow.store")
    before, threads, last = layout(old), threading.active_count(), len(real.sqlite) + 1
    opening = asyncio.create_task(make_store(old).open())
    await until(lambda: f"step {last} of {last}" in caplog.text)
    waiting = asyncio.create_task(make_store(old).open())
    await until(lambda: "Waiting for another process" in caplog.text)
    for task in (waiting, opening):
        task.cancel()
        await asyncio.wait([task])
    assert "from format 1 to 2" in caplog.text
    assert (layout(old), threading.active_count()) == (before, threads)


async def test_several_that_upgrade_one_store_at_once_all_get_it(old):
    async def join():
        async with opened(old) as db:
            return await db.join(client=True)

    assert len(set(await asyncio.gather(*(join() for _ in range(4))))) == 4


# A cache of one page makes SQLite write each step to disk before the commit.
KILLED = """
import asyncio, os, shutil, signal, sys
from regrow.storage.opening import make_store
from regrow.storage.sqlite import connecting, threaded

def upgrade(path, statements):
    connect, seen = connecting._connect, []
    def trace(sql):
        if seen or sql == "BEGIN IMMEDIATE":
            seen.append(sql)
        if len(seen) > statements:
            os.kill(os.getpid(), signal.SIGKILL)
    def traced(uri):
        connection = connect(uri)
        connection.execute("PRAGMA cache_size = 1")
        connection.set_trace_callback(trace)
        return connection
    connecting._connect = traced
    asyncio.run(make_store(path).open())

for n in range(int(sys.argv[2])):
    if os.fork() == 0:
        upgrade(shutil.copy(sys.argv[1], f"{sys.argv[1]}.{n}"), n)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
async def test_an_upgrade_that_is_killed_at_any_statement_is_whole_or_absent(old):
    tries = len(migrations.upgrade(1, SQLITE)) + 20
    subprocess.run([sys.executable, "-c", KILLED, old, str(tries)], check=True)
    layouts = {1: layout(old)}
    async with opened(old) as db:
        runs = await db.select(Query(RUNS, order=["id"]))
        layouts[migrations.current_format()] = layout(old)
    formats = []
    for path in (f"{old}.{n}" for n in range(tries)):
        formats.append(await format_of(path))
        assert layout(path) == layouts[formats[-1]]
        async with opened(path) as db:
            assert await db.check() == []
            assert await db.select(Query(RUNS, order=["id"])) == runs
    assert formats == sorted(formats) and set(formats) == set(layouts)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Starts Python with the earlier release in this one's place."""
    folder = tmp_path_factory.mktemp("release")
    git = shutil.which("git")
    archive = git and subprocess.run([git, "archive", RELEASE], cwd=ROOT, capture_output=True)
    if not archive or archive.returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)

    @contextmanager
    def start(source, *arguments):
        check = "from regrow.storage import migrations; assert not migrations.MIGRATIONS\n"
        with subprocess.Popen(
            [sys.executable, "-u", "-c", check + source, *map(str, arguments)],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": str(folder / "src")},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        ) as child:
            try:
                yield child
            finally:
                child.kill()

    return start


def ask(child):
    child.stdin.write("\n")
    return child.stdout.readline().strip()


SERVICE = """
import asyncio, sys
from decimal import Decimal
from tests.release import program

async def main(store, fill):
    world = program.World(frozen=True)
    async with program.runtime_on(store, world, shutdown=0) as runtime:
        if fill == "fill":
            await program.fill(runtime, world)
        while await asyncio.to_thread(sys.stdin.readline):
            print(await runtime.ref(program.Wallet, "/till").ask(program.Wallet.add, Decimal(0)))
asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
async def test_the_old_release_is_read_and_left_running_and_upgraded_once_it_is_dead(
    release, location, tmp_path
):
    with release(SERVICE, location, "fill") as service:
        assert ask(service) == "9"
        await read_everything(location, tmp_path)
        tree = await asyncio.to_thread(regrow, "tree", "--store", location)
        assert "till" in tree.output
        with pytest.raises(StoreError, match=f"process {service.pid} on .* Stop every such"):
            await Runtime(store=location).__aenter__()
        assert ask(service) == "9"
        service.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreError, match="Stop every such"):
            await make_store(location).open()
        assert await format_of(location) == 1
    await check_all(location)
    with release(SERVICE, tmp_path / "backup.db", "as it is") as restored:
        assert ask(restored) == "9"


JOINS_LATE = """
import asyncio, sys
from regrow.storage.errors import StoreError
from regrow.storage.opening import make_store

async def main():
    for location in sys.argv[1:]:
        store = make_store(location)
        await asyncio.to_thread(input)
        await store.open()
        print("open")
        await asyncio.to_thread(input)
        try:
            await store.join(client=False)
        except StoreError:
            print("refused")
        else:
            print("joined")
asyncio.run(main())
"""


@pytest.mark.slow
async def test_an_old_process_that_had_opened_the_store_cannot_join_after_the_upgrade(
    release, location
):
    with release(JOINS_LATE, location) as late:
        assert ask(late) == "open"
        async with opened(location) as db:
            assert ask(late) == "refused"
            assert await db.members() == []


@pytest.mark.slow
async def test_of_an_old_join_and_an_upgrade_at_the_same_time_one_fails(release, tmp_path):
    async def upgrade(path):
        try:
            async with opened(path):
                return "upgraded"
        except StoreError as error:
            assert "Stop every such" in str(error)
            return "refused"

    async def join(child, delay):
        await asyncio.sleep(delay)  # spreads the joins over the upgrade; any order must hold
        return await asyncio.to_thread(ask, child)

    paths = [tmp_path / f"{n}.db" for n in range(20)]
    with release(JOINS_LATE, *paths) as late:
        for n, path in enumerate(paths):
            assert ask(late) == "open"
            outcome = await asyncio.gather(join(late, n / 1000), upgrade(path))
            assert outcome in (["joined", "refused"], ["refused", "upgraded"])
