"""The runtime on a store that is locked, full, foreign, old or being copied."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest

from regrow import Actor, Child, Flow, MailboxFull, StoreError, step, workflow
from regrow.storage import writer
from regrow.storage.sqlite import database
from regrow.testing import inject
from tests.durable.support import Notes, World, runtime, sql
from tests.waiting import simulated, until


@pytest.fixture(autouse=True)
def short_lock_wait(monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.01)


@step
async def double(text: str) -> str:
    return text * 2


@workflow
async def record(flow: Flow, text: str) -> int:
    return await flow.entity(Notes, "a").ask(Notes.add, await double(text))


async def allow_pages(rt, pages):
    connection = rt._stored().writer.store._writing
    await connection.run(lambda each: each.value(f"PRAGMA max_page_count = {pages}"))


@pytest.mark.parametrize("trouble", ["locked", "disk is full"])
async def test_actors_and_runs_wait_out_a_lock_or_a_full_disk(world, store, caplog, trouble):
    text = "x" * 100_000
    async with runtime(world, store=store, workflows=[record]) as rt:
        with closing(sqlite3.connect(store)) as other:
            await rt.entity(Notes, "a").ask(Notes.add, "before")
            if trouble == "locked":
                other.execute("BEGIN IMMEDIATE")
            else:
                await allow_pages(rt, 1)
            work = asyncio.gather(
                rt.entity(Notes, "a").ask(Notes.add, text), rt.run(record).execute(text)
            )
            await until(lambda: trouble in caplog.text)
            assert not work.done()
        await allow_pages(rt, 100_000)
        assert await work == [2, 3]


@simulated
async def test_an_asker_hears_after_30_seconds_and_its_write_still_lands(world):
    async with runtime(world) as rt:
        inject("failed_commit", times=100)
        with pytest.raises(StoreError, match="Not confirmed after 30 s"):
            await rt.entity(Notes, "a").once("k").ask(Notes.add, 1)
        assert await rt.entity(Notes, "a").once("k").ask(Notes.add, 1) == 1
        assert await rt.entity(Notes, "a").ask(Notes.read) == [1]


@simulated
async def test_an_outage_holds_senders_back_and_loses_nothing_that_was_accepted(world, monkeypatch):
    monkeypatch.setattr(writer, "CROWDED_ROWS", 10)
    async with runtime(world) as rt:
        inject("failed_commit", times=20)
        notes, accepted = rt.entity(Notes, "a"), []
        with pytest.raises(MailboxFull, match="wait for the store"):
            for number in range(100):
                notes.tell(Notes.add, number)
                accepted.append(number)
                await asyncio.sleep(0.01)
        await notes.send(Notes.add, "waited")
        assert await notes.ask(Notes.read) == [*accepted, "waited"]


@simulated
async def test_shutdown_waits_for_a_failing_store_as_long_as_it_may_and_no_longer(world):
    class Polite(Actor):
        async def on_stop(self, error):
            world.seen.append("stopped")

    async def close_in_an_outage(failures):
        async with runtime(world, Child("child", Polite), shutdown=5) as rt:
            await rt.entity(Notes, "a").ask(Notes.read)
            inject("failed_commit", times=failures)
            rt.entity(Notes, "a").tell(Notes.announce, failures)

    await close_in_an_outage(5)
    began = asyncio.get_running_loop().time()
    with pytest.raises(StoreError, match="not confirmed"):
        await close_in_an_outage(10_000)
    assert 5 <= asyncio.get_running_loop().time() - began < 6
    assert world.seen == [5, "stopped", "stopped"]


async def test_shutdown_under_a_lock_stops_everything_and_says_what_was_not_confirmed(world, store):
    threads = set(threading.enumerate())
    with closing(sqlite3.connect(store)) as other:
        with pytest.raises(StoreError, match=r"not confirmed.*locked"):
            async with runtime(world, Child("child", Notes), store=store, shutdown=0.1) as rt:
                await rt.entity(Notes, "a").ask(Notes.add, "confirmed")
                other.execute("BEGIN IMMEDIATE")
                asking = asyncio.create_task(rt.entity(Notes, "a").ask(Notes.announce, "not"))
                await until(lambda: world.seen)
        assert isinstance((await asyncio.gather(asking, return_exceptions=True))[0], StoreError)
        assert set(threading.enumerate()) <= threads
    async with runtime(world, store=store) as rt:
        assert await rt.entity(Notes, "a").ask(Notes.read) == ["confirmed"]


@simulated
async def test_keep_prunes_once_keys_dead_letters_and_runs_and_nothing_else(world):
    async def leave_traces(key):
        async with runtime(world, workflows=[record], keep=None) as rt:
            await rt.entity(Notes, key).once("k").ask(Notes.add, "first")
            await rt.entity(Notes, key).send(Notes.fail, "crash")
            await rt.run(record, key).execute("x")

    await leave_traces("old")
    await asyncio.sleep(101)
    await leave_traces("new")
    async with runtime(world, workflows=[record], keep=100) as rt:
        await asyncio.sleep(1)
        assert [letter.path for letter in await rt.stored_dead_letters()] == ["/Notes/new"]
        assert [run.id for run in await rt.runs()] == ["new"]
        assert await rt.entity(Notes, "new").once("k").ask(Notes.add, "again") == 1
        assert await rt.entity(Notes, "old").once("k").ask(Notes.add, "again") == 2


def test_pruning_goes_in_batches_and_the_file_gives_the_space_back(store):
    class Echo(Notes):
        async def echo(self) -> bytes:
            return bytes(4_000)

    async def main():
        options = {"store": store, "entities": [Echo], "sync": "normal"}
        async with runtime(World(), **options) as rt:
            calls = (rt.entity(Echo, str(n % 50)).once(str(n)).ask(Echo.echo) for n in range(600))
            await asyncio.gather(*calls)
        full, batches = store.stat().st_size, []
        async with runtime(World(), keep=0, **options) as rt:
            rt._stored().writer.on_commit.append(lambda _, rows: batches.append(rows))
            await until(lambda: store.stat().st_size < full / 5)
        assert batches == [500, 100]

    asyncio.run(main())


async def test_a_backup_of_a_running_store_holds_state_mail_and_once_keys(world, store, tmp_path):
    copy = tmp_path / "a copy.db"
    async with runtime(world, store=store) as rt:
        notes = rt.entity(Notes, "a")
        await notes.once("k").ask(Notes.add, 1)
        await notes.send(Notes.hold)
        notes.tell(Notes.add, 2)
        await rt.backup(copy)
        with pytest.raises(StoreError, match="already exists"):
            await rt.backup(copy)
        world.gate.set()
        await notes.ask(Notes.add, "too late")
    async with runtime(world, store=copy) as rt:
        assert await rt.entity(Notes, "a").once("k").ask(Notes.add, 1) == 1
        assert await rt.entity(Notes, "a").ask(Notes.read) == [1, "held", 2]
        assert await rt.verify() == []


async def open_and_close(store):
    async with runtime(World(), store=store):
        pass


def of_a_newer_format(store):
    asyncio.run(open_and_close(store))
    sql(store, "PRAGMA user_version = 999")


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda store: store.write_bytes(b"x"), "not a regrow store"),
        (lambda store: sql(store, "CREATE TABLE guests (name)"), "not a regrow store"),
        (of_a_newer_format, "format 999"),
    ],
)
def test_a_file_that_is_not_for_this_runtime_is_refused_by_name_and_untouched(store, make, text):
    make(store)
    before, threads = store.read_bytes(), set(threading.enumerate())
    with pytest.raises(StoreError, match=f"a store.db.*{text}"):
        asyncio.run(open_and_close(store))
    assert store.read_bytes() == before and list(store.parent.iterdir()) == [store]
    assert set(threading.enumerate()) <= threads


def test_a_missing_folder_is_named_and_not_made(tmp_path):
    with pytest.raises(StoreError, match=r"folder .*nowhere"):
        asyncio.run(open_and_close(tmp_path / "nowhere" / "a.db"))
    assert list(tmp_path.iterdir()) == []
