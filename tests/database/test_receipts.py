"""Steps whose writes happen once, and how long their receipts last."""

import asyncio
import subprocess
import sys
import threading

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.util import await_only

from regrow import (
    DurableActor,
    Ref,
    Rejected,
    RunFailed,
    RunStuck,
    Runtime,
    context,
    step,
    workflow,
)
from regrow.testing import simulate
from tests.database.shop import QUICK, Shop, write
from tests.waiting import until

on_sqlite = pytest.mark.parametrize("url", ["sqlite+aiosqlite"], indirect=True)


async def outcome_of(shop, store, work, entry="x", **options):
    @workflow
    async def calling(flow):
        return await work(entry)

    async with shop.runtime(store, calling, **options) as runtime:
        return await runtime.run(calling).execute()


async def test_an_attempt_that_fails_leaves_nothing_even_if_it_has_committed(shop, store):
    def book(session, entry: str) -> str:
        write(session, "rolled back")
        session.rollback()
        write(session, f"attempt {context().attempt}")
        session.commit()
        if context().attempt < 3:
            raise ConnectionError
        return entry

    assert await outcome_of(shop, store, shop.step(book, retry=QUICK)) == "x"
    assert await shop.entries() == ["attempt 3"]


async def test_a_rejection_rolls_the_writes_back(shop, store):
    def book(session, entry: str) -> str:
        write(session, entry)
        raise Rejected("sold out")

    with pytest.raises(Rejected, match="sold out"):
        await outcome_of(shop, store, shop.step(book))
    assert await shop.entries() == await shop.receipts() == []


async def test_a_result_that_cannot_be_stored_rolls_the_writes_back(shop, store):
    def book(session, entry: str) -> str:
        write(session, entry)
        return 5

    with pytest.raises(RunFailed, match="result of step book"):
        await outcome_of(shop, store, shop.step(book))
    assert await shop.entries() == []


async def test_a_retry_after_a_commit_whose_answer_was_lost_returns_its_result(shop, store):
    calls, dialect = [], shop.sync_engine.dialect
    commit = dialect.do_commit

    def book(session, entry: str) -> str:
        write(session, entry)
        calls.append(session.connection().connection)
        return f"attempt {context().attempt}"

    def do_commit(connection):
        commit(connection)
        if any(connection is each for each in calls):
            raise ConnectionError("the answer was lost")

    dialect.do_commit = do_commit
    assert await outcome_of(shop, store, shop.step(book, retry=QUICK)) == "attempt 1"
    assert (len(calls), await shop.entries()) == (1, ["x"])


@pytest.mark.parametrize("first_commits", [True, False])
async def test_of_two_attempts_that_overlap_only_one_writes(url, store, tmp_path, first_commits):
    """The second runtime has a copy of the store, as a process that takes over from a slow one."""
    inside, claiming, go_on = threading.Event(), threading.Event(), threading.Event()

    def pause(session):
        if inside.is_set():
            raise Rejected("it has had its turn")
        inside.set()
        await_only(asyncio.to_thread(go_on.wait, 60)) if slow.is_async else go_on.wait(60)
        if not first_commits:
            raise Rejected("too late")

    async with Shop(url).opened() as slow, Shop(url).opened() as second:
        slow.on_booking, bookings = pause, []
        second.on_booking = bookings.append

        @sa.event.listens_for(second.sync_engine, "before_cursor_execute")
        def note_claim(connection, cursor, sql, *_):
            if sql.startswith("INSERT INTO regrow_receipts"):
                claiming.set()

        async with slow.runtime(store) as first:
            run = await first.run(slow.order, "o-1").start("o-1")
            await until(inside.is_set)
            await first.backup(tmp_path / "copy.db")
            async with second.runtime(tmp_path / "copy.db") as successor:
                await until(claiming.is_set)
                go_on.set()
                assert (await successor.run(second.order, "o-1").result())[0] == "BOOKED O-1"
            await asyncio.gather(run.result(), return_exceptions=True)
        assert len(bookings) == (not first_commits)
        assert await slow.entries() == ["booked o-1"]


async def test_outside_a_body_each_call_is_a_transaction_with_no_receipt(shop, store):
    def failing(session, entry: str) -> str:
        write(session, entry)
        session.commit()
        raise KeyError

    @step
    async def outer(entry: str) -> list[str]:
        return [await shop.book("a"), await shop.book("b")]

    assert await shop.book("plain") == "PLAIN"
    with pytest.raises(KeyError):
        await shop.step(failing)("failed")
    assert await outcome_of(shop, store, outer) == ["A", "B"]
    assert (await shop.entries(), await shop.receipts()) == (["a", "b", "plain"], [])


async def test_a_step_starts_a_run_that_its_body_can_await_at_once(shop, store, monkeypatch):
    monkeypatch.setattr("regrow.transactional.relay._SCAN_SECONDS", 1e6)

    def begin(session, entry: str) -> str:
        shop.database.start(session, context().run(shop.order, entry), entry)
        return entry

    beginning = shop.step(begin)

    @workflow
    async def starter(flow) -> str:
        return (await flow.run(shop.order, await beginning("awaited")).result())[0]

    async with shop.runtime(store, starter) as runtime:
        assert await runtime.run(starter).execute() == "BOOKED AWAITED"
        await until(shop.outbox_is_empty)


@on_sqlite
async def test_a_wrong_call_is_refused_by_the_steps_own_parameters(shop, store):
    with pytest.raises(RunStuck, match="`entry`"):
        await outcome_of(shop, store, shop.book, 5)


class Account(DurableActor[int]):
    async def balance(self) -> int:
        return self.state


@on_sqlite
async def test_a_step_takes_options_and_may_return_an_address(shop, store):
    @shop.database.step(name="open", retry=QUICK)
    async def open_account(session: AsyncSession, entry: str, *, kind: str = "a") -> Ref[Account]:
        return context().entity(Account, entry + kind)

    @workflow
    async def opening(flow) -> int:
        return await (await open_account.using(name="again")("x", kind="b")).ask(Account.balance)

    async with shop.runtime(store, opening, entities=[Account]) as runtime:
        assert await (run := runtime.run(opening)).execute() == 0
        assert (await run.history())[0].name == "again"


async def test_receipts_go_when_their_run_is_deleted_with_those_of_its_children(shop, store):
    @workflow
    async def family(flow) -> None:
        await shop.book("parent")
        await shop.order("child")

    async with shop.runtime(store, family) as runtime:
        for id in ("a", "a~b", "a:1"):
            await runtime.run(family, id).execute()
        await runtime.run(family, "a").delete()
        assert sorted(await shop.receipts()) == ["a", "a", "a:1", "a:1"]
        await runtime.run(family, "a~b").delete()
        await runtime.run(family, "a:1").delete()
        assert await shop.receipts() == []
        await runtime.run(family, "a").execute()
    assert (await shop.entries()).count("parent") == 4


@on_sqlite
async def test_receipts_are_pruned_with_their_run_and_no_sooner(shop, store):
    async with shop.runtime(store, keep=0.05) as runtime:
        await runtime.run(shop.order, "live").start("live", 1)
        await runtime.run(shop.order, "ended").execute("ended")

        async def only_live():
            return await shop.receipts() == ["live"]

        await until(only_live, 0.02)


@on_sqlite
async def test_a_sweep_finds_receipts_whose_run_was_deleted_behind_its_back(
    shop, store, monkeypatch
):
    monkeypatch.setattr("regrow.transactional.relay._RECEIPTS_AT_ONCE", 2)
    async with shop.runtime(store) as runtime:
        for id in "abcdefg":
            await runtime.run(shop.order, id).execute(id)
    async with Runtime(store=store, workflows=[shop.order]) as runtime:
        for id in "bcdefg":
            await runtime.run(shop.order, id).delete()
        await runtime.run(shop.order, "b").execute("b")  # a later run of that id
    monkeypatch.setattr("regrow.transactional.relay._SCAN_SECONDS", 0.002)

    async def swept():
        return await shop.receipts() == ["a", "b"]

    async with shop.runtime(store):
        await until(swept, 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("url", ["sqlite+pysqlite"], indirect=True)
def test_a_step_in_a_worker_process_stores_its_receipt(url, tmp_path):
    program = f"""
import asyncio, sqlalchemy as sa
from regrow import Runtime, workflow
from regrow.sqlalchemy import Database

database = Database(sa.create_engine({url!r}))

@database.step(isolation="process")
def count(session: "sa.orm.Session", table: str) -> int:
    return session.scalar(sa.text(f"SELECT count(*) FROM {{table}}"))

@workflow
async def counting(flow) -> list[int]:
    return [await count("regrow_receipts") for _ in range(2)]

async def main():
    async with Runtime(database, store=":memory:", workflows=[counting]) as runtime:
        print(await runtime.run(counting).execute())

if __name__ == "__main__":
    asyncio.run(main())
"""
    (file := tmp_path / "program.py").write_text(program)
    assert subprocess.check_output([sys.executable, file], text=True) == "[1, 2]\n"


@pytest.mark.parametrize("url", ["sqlite+pysqlite"], indirect=True)
def test_a_sync_engine_works_in_a_simulation_that_waits_for_days(url):
    async def main():
        async with Shop(url).opened() as shop, shop.runtime("app.db") as runtime:
            await shop.place(run := runtime.run(shop.order, "o-1", delay=20 * 86_400), [1])
            return (await run.result())[:2], await shop.entries()

    assert simulate(main) == (("BOOKED O-1", [1]), ["booked o-1", "placed o-1"])
