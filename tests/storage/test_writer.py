import asyncio
import functools
import sqlite3
from contextlib import closing

import pytest

from regrow.storage.errors import EncodingError, StoreError, StoreUnavailable
from regrow.storage.retry import FOREVER
from regrow.storage.sqlite import database
from regrow.storage.sqlite.inline import InlineStore
from regrow.storage.table import Query, check_text
from regrow.storage.tables.actors import INBOX, ONCE, STATES
from tests.storage.helpers import in_virtual_time, inbox, once, state, writing
from tests.waiting import now, until


class Unsteady(InlineStore):
    """Commits take a second, and fail or hang when told."""

    trouble = None
    read_seconds = 0
    commits = gets = 0

    async def _pass(self):
        while self.trouble == "hang":
            await asyncio.sleep(1)
        if self.trouble == "fail":
            raise StoreUnavailable("The cable is out.")

    async def commit(self, batch):
        await self._pass()
        await asyncio.sleep(1)
        await super().commit(batch)
        self.commits += 1

    async def get(self, table, keys):
        await self._pass()
        self.gets += 1
        rows = await super().get(table, keys)
        await asyncio.sleep(self.read_seconds)
        return rows

    async def select(self, query):
        await self._pass()
        return await super().select(query)


def simulated(test):
    """Runs `test(writer)` in virtual time."""

    async def main():
        async with writing(Unsteady()) as writer:
            await test(writer)

    def run():
        in_virtual_time(main())

    return run


@simulated
async def test_all_that_waits_shares_one_commit(writer):
    sizes = []
    writer.on_commit.append(lambda seconds, rows: sizes.append((seconds, rows)))
    writer.put(STATES, state("first"))
    assert (writer.busy, writer.handed, writer.confirmed) == (True, 1, 0)
    for n in range(5):
        await asyncio.sleep(0.1)
        writer.put(STATES, state(str(n)))
    await writer.committed()
    assert sizes == [(1, 1), (1, 5)]
    assert (writer.busy, writer.handed, writer.confirmed) == (False, 2, 2)


@simulated
async def test_callbacks_run_in_order_after_the_commit_whatever_one_raises(writer):
    calls = []
    writer.after(lambda: calls.append("at once"))
    writer.put(STATES, state("a"))
    writer.after(lambda: writer.after(lambda: calls.append("nested")))
    writer.after(lambda: 1 / 0)
    writer.after(lambda: calls.append(writer.store.commits))
    assert calls == ["at once"]
    await writer.committed()
    assert calls == ["at once", 1, "nested"]


@simulated
async def test_fetch_sees_pending_and_in_flight_writes(writer):
    for key in "abc":
        writer.put(ONCE, once("k", key, "1"))
    await writer.committed()
    writer.update(ONCE, ("k", "a", "1"), message="changed")
    writer.delete(ONCE, "k", "b")
    await asyncio.sleep(0.5)
    writer.update(ONCE, ("k", "a", "1"), created=7.0)
    writer.put(ONCE, once("k", "b", "2"))
    assert writer.fetch(ONCE, "k", "b", "1").result() is None
    assert writer.fetch(ONCE, "k", "b", "2").result() == once("k", "b", "2")
    rows = await asyncio.gather(*(writer.fetch(ONCE, "k", key, "1") for key in "acdc"))
    changed = once("k", "a", "1", 7.0)._replace(message="changed")
    assert rows == [changed, once("k", "c", "1"), None, once("k", "c", "1")]
    assert (writer.store.gets, writer.confirmed) == (1, 1)


@simulated
async def test_a_slow_fetch_is_not_older_than_a_commit_that_overtook_it(writer):
    writer.store.read_seconds = 5
    fetch = writer.fetch(STATES, "Account", "a")
    await asyncio.sleep(1)
    writer.put(STATES, state("a"))
    await writer.committed()
    assert not fetch.done()
    assert await fetch == state("a")


@simulated
async def test_a_key_that_cannot_be_read_fails_only_its_own_fetch(writer):
    bad, good = writer.fetch(INBOX, 2**70), writer.fetch(INBOX, 1)
    assert await good is None
    with pytest.raises(StoreError):
        await bad


@pytest.mark.parametrize("trouble", ["fail", "hang"])
def test_each_caller_waits_30_seconds_and_the_write_still_lands(trouble, caplog):
    @simulated
    async def scenario(writer):
        writer.store.trouble = trouble
        writer.put(STATES, state("a"))
        fetch = writer.fetch(STATES, "Account", "b")
        background = asyncio.create_task(writer.select(Query(STATES), retry=FOREVER))
        get = functools.partial(writer.get, STATES, "Account", "c")
        for call in (writer.committed, get, functools.partial(writer.select, Query(STATES))):
            began = now()
            with pytest.raises(StoreError, match=r"Not confirmed.*(cable|does not answer)"):
                await call()
            assert now() - began == pytest.approx(30, abs=0.1)
            await asyncio.sleep(7)
        assert isinstance(writer.failure, StoreUnavailable)
        writer.store.trouble = None
        assert (await background, await fetch, writer.failure) == ([state("a")], None, None)

    scenario()
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@simulated
async def test_a_call_that_hangs_has_its_own_30_seconds_whatever_came_before(writer):
    for quiet in (20, 100):
        writer.put(STATES, state("a"))
        await writer.committed()
        await asyncio.sleep(quiet)
        writer.store.trouble = "hang"
        writer.put(STATES, state("b"))
        await asyncio.sleep(29.9)
        assert writer.failure is None
        await asyncio.sleep(0.2)
        assert "does not answer" in str(writer.failure)
        writer.store.trouble = None
        await writer.committed()
        assert writer.failure is None


@simulated
async def test_a_watched_future_never_fails_on_a_healthy_store(writer):
    future = asyncio.get_running_loop().create_future()
    writer.watch(future)
    while now() < 100:
        writer.put(STATES, state("a"))
        await asyncio.sleep(0.3)
    assert not future.done()


@simulated
async def test_the_writer_is_crowded_until_the_backlog_is_taken(writer):
    for n in range(33):
        assert writer.crowded is (n > 31)
        writer.put(STATES, state("a", payload=bytes(1 << 20)))
    await writer.committed()
    assert not writer.crowded


@simulated
async def test_close_commits_what_is_left(writer):
    writer.put(STATES, state("a"))
    await writer.close()
    assert await writer.store.select(Query(STATES)) == [state("a")]
    with pytest.raises(StoreError, match="closed"):
        await writer.get(STATES, "Account", "a")


@simulated
async def test_close_gives_up_on_a_failing_store(writer):
    writer.store.trouble = "fail"
    writer.put(STATES, state("a"))
    with pytest.raises(StoreError, match="cable"):
        await writer.close()
    assert len(asyncio.all_tasks()) == 1


@simulated
async def test_abort_writes_and_confirms_nothing_more(writer):
    calls = []
    writer.put(STATES, state("a"))
    await asyncio.sleep(0.5)
    writer.abort()
    writer.after(lambda: calls.append(1))
    writer.put(STATES, state("b"))
    await asyncio.sleep(10)
    assert calls == await writer.store.select(Query(STATES)) == []


@simulated
async def test_an_unfit_value_fails_its_batch_and_the_writer_goes_on(writer):
    calls = []
    writer.put(STATES, state("a"))
    writer.put(STATES, state("b", 2**63))
    dropped = writer.handed
    writer.after(lambda: calls.append("before"))
    with pytest.raises(StoreError, match="dropped"):
        await writer.committed()
    writer.put(STATES, state("c"))
    assert await writer.select(Query(STATES)) == [state("c")]
    writer.after(lambda: calls.append("late"), dropped)
    assert calls == []


@pytest.mark.parametrize("text", ["a\0b", "a\ud800", "é" * 513, 7])
def test_text_that_a_database_cannot_index_is_refused_by_name(text):
    assert check_text("é" * 512, "The key") == "é" * 512
    with pytest.raises(EncodingError, match=r"^The key"):
        check_text(text, "The key")


async def test_a_lock_delays_writes_and_not_reads(store, monkeypatch):
    monkeypatch.setattr(database, "LOCK_WAIT_SECONDS", 0.01)
    async with writing(store) as writer:
        with closing(sqlite3.connect(store)) as other:
            other.execute("BEGIN IMMEDIATE")
            writer.append(INBOX, inbox("a"))
            await until(lambda: writer.failure)
            assert "locked" in str(writer.failure)
            assert await writer.get(STATES, "Account", "a") is None
        assert await writer.count(Query(INBOX)) == {(): 1}
        assert writer.failure is None


async def test_a_full_disk_keeps_half_a_batch_out_until_there_is_room(store):
    async with writing(store) as writer:

        def allow(pages):
            return writer.store._writing.run(lambda db: db.value(f"PRAGMA max_page_count={pages}"))

        await allow(1)
        writer.append(INBOX, inbox("a"))
        writer.put(STATES, state("a", payload=bytes(100_000)))
        await until(lambda: writer.failure)
        assert "disk is full" in str(writer.failure)
        assert await writer.store.select(Query(INBOX)) == []
        await allow(10_000)
        assert await writer.count(Query(INBOX)) == await writer.count(Query(STATES)) == {(): 1}
