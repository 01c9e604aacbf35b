"""Starts and signals that commit with the application's own rows."""

import asyncio
import logging
from contextlib import AsyncExitStack, contextmanager
from datetime import timedelta

import pytest
import sqlalchemy as sa

from regrow import ActorCrashed, NotFound, Runtime, StoreError, workflow
from tests.database.shop import Shop, note, request_id, write
from tests.waiting import until

on_sqlite = pytest.mark.parametrize("url", ["sqlite+aiosqlite"], indirect=True)


@contextmanager
def failing(shop, beginning):
    """The database refuses the statements that begin so."""
    refused = []

    def refuse(connection, cursor, sql, *_):
        if sql.startswith(beginning):
            refused.append(sql)
            raise ConnectionError("the database is down")

    sa.event.listen(shop.sync_engine, "before_cursor_execute", refuse)
    try:
        yield refused
    finally:
        sa.event.remove(shop.sync_engine, "before_cursor_execute", refuse)


@pytest.fixture
def no_scans(monkeypatch):
    monkeypatch.setattr("regrow.transactional.relay._SCAN_SECONDS", 1e6)


@pytest.fixture
async def elsewhere(url):
    """Its commits wake no relay of the test's runtimes, as those of a process that then dies."""
    async with Shop(url).opened() as shop:
        yield shop


async def test_a_commit_starts_its_run_at_once_and_its_signals_follow_in_order(
    shop, store, no_scans
):
    async with shop.runtime(store) as runtime:
        request_id.set("r-1")
        await shop.place(run := runtime.run(shop.order, "o-1"), range(120))
        await until(shop.outbox_is_empty)
        assert await run.result() == ("BOOKED O-1", list(range(120)), "r-1")
    assert await shop.entries() == ["booked o-1", "placed o-1"]


async def test_a_rollback_takes_a_start_back_and_that_of_a_savepoint_only_its_own(shop, store):
    def start(session, id):
        write(session, id)
        shop.database.start(session, runtime.run(shop.order, id), id)

    def rolled_back(session):
        start(session, "rolled back")
        with session.begin_nested():
            start(session, "released, then rolled back")
        raise KeyError

    def committed(session):
        start(session, "before")
        with pytest.raises(KeyError), session.begin_nested():
            start(session, "inside")
            raise KeyError
        with session.begin_nested():
            start(session, "released")

    async with shop.runtime(store) as runtime:
        with pytest.raises(KeyError):
            await shop.transaction(rolled_back)
        await shop.transaction(committed)
        await runtime.run(shop.order, "released").result()
        await until(shop.outbox_is_empty)
        assert sorted(info.id for info in await runtime.runs()) == ["before", "released"]


@on_sqlite
async def test_a_runs_options_come_through_the_outbox(shop, store):
    options = {"labels": {"customer": "7"}, "group": "acme", "priority": 3}
    async with shop.runtime(store) as runtime:
        await shop.place(late := runtime.run(shop.order, "late", delay=timedelta(1), **options))
        assert await late.status() == "pending"
        [info] = await runtime.runs(labels={"customer": "7"}, group="acme")
        assert info.id == "late"
        hurried = runtime.run(shop.order, "hurried", deadline=0.01)
        await shop.transaction(lambda session: shop.database.start(session, hurried, "x", 1))
        with pytest.raises(Exception, match="deadline"):
            await hurried.result()


@on_sqlite
async def test_rows_wait_for_a_runtime_that_is_not_open_yet(shop, store):
    async with shop.runtime(store):
        pass
    runtime = shop.runtime(store)
    request_id.set("r-2")
    await shop.place(run := runtime.run(shop.order, "o-1"))
    request_id.set("-")
    async with runtime:
        await until(shop.outbox_is_empty)
        assert await run.result() == ("BOOKED O-1", [], "r-2")


@on_sqlite
async def test_a_scan_finds_the_rows_of_a_process_that_died(shop, elsewhere, store, monkeypatch):
    monkeypatch.setattr("regrow.transactional.relay._SCAN_SECONDS", 0.02)
    async with shop.runtime(store) as runtime:
        await shop.place(runtime.run(shop.order, "first"))
        await until(shop.outbox_is_empty)
        await elsewhere.place(runtime.run(shop.order, "second"))
        await until(shop.outbox_is_empty)
        assert len(await runtime.runs()) == 2


async def test_a_run_in_the_outbox_is_found_by_every_call(shop, elsewhere, store, no_scans):
    @workflow
    async def onlooker(flow) -> str:
        await flow.run(shop.order, "signalled by a body").signal(note, 9)
        return (await flow.run(shop.order, "awaited by a body").result())[0]

    async def placed(id):
        run = runtime.run(shop.order, id)

        def work(session):
            elsewhere.database.start(session, run, id, 3 * (id != "awaited by a body"))
            elsewhere.database.signal(session, run, note, 0)

        await elsewhere.transaction(work)
        return run

    async with shop.runtime(store, onlooker) as runtime:
        with pytest.raises(NotFound):
            await runtime.run(shop.order, "never").status()
        with pytest.raises(NotFound):
            await runtime.run(shop.order, "never").signal(note, 1)
        assert await (await placed("read")).status() in ("running", "waiting")
        await (await placed("cancelled")).cancel()
        run = await placed("signalled")
        await asyncio.gather(run.signal(note, 1), run.signal(note, 2))
        assert (await run.result())[1] == [0, 1, 2]
        await placed("signalled by a body")
        await placed("awaited by a body")
        assert await runtime.run(onlooker).execute() == "BOOKED AWAITED BY A BODY"


@on_sqlite
async def test_a_client_hands_its_rows_on_with_no_worker_and_before_it_closes(shop, store):
    async with Runtime(shop.database, store=store) as client:
        await shop.place(client.run(shop.order, "o-1"), [1, 2])
    assert await shop.outbox_is_empty()
    async with Runtime(store=store, workflows=[shop.order]) as worker:
        assert (await worker.run(shop.order, "o-1").result())[1] == [1, 2]


@on_sqlite
@pytest.mark.parametrize("with_worker", [False, True])
async def test_a_client_looks_in_the_outbox_too(shop, elsewhere, store, no_scans, with_worker):
    async with AsyncExitStack() as stack:
        if with_worker:
            await stack.enter_async_context(Runtime(store=store, workflows=[shop.order]))
        client = await stack.enter_async_context(Runtime(shop.database, store=store))
        with pytest.raises(NotFound):
            await client.run(shop.order, "never").cancel()
        await elsewhere.place(client.run(shop.order, "o-1"), [1])
        await client.run(shop.order, "o-1").cancel()
        await elsewhere.place(client.run(shop.order, "o-2"))
        assert await client.run(shop.order, "o-2").status()


@pytest.mark.slow
@pytest.mark.parametrize("url", ["sqlite+pysqlite", "postgresql+asyncpg"], indirect=True)
async def test_several_workers_relay_each_row_once_and_in_order(url, shop, store):
    async def place(id):
        run = runtimes[0].run(shop.order, id)
        await shops[0].transaction(lambda session: shops[0].database.start(session, run, id, 9))
        for value in range(9):
            each = shops[value % 3]
            await each.transaction(lambda s, e=each, v=value: e.database.signal(s, run, note, v))
        return (await run.result())[1]

    async with AsyncExitStack() as stack:
        shops = [await stack.enter_async_context(Shop(url).opened()) for _ in range(3)]
        workers = (Runtime(each.database, store=store, workflows=[shop.order]) for each in shops)
        runtimes = await asyncio.gather(*(worker.__aenter__() for worker in workers))
        for runtime in runtimes:
            stack.push_async_exit(runtime)
        assert await asyncio.gather(*(place(f"o-{n}") for n in range(6))) == [[*range(9)]] * 6
        await until(shop.outbox_is_empty)
        assert await runtimes[0].stored_dead_letters() == []
    assert await shop.entries() == [f"booked o-{n}" for n in range(6)]


@on_sqlite
async def test_a_row_that_is_relayed_again_does_not_bring_a_deleted_run_back(shop, store):
    with failing(shop, "DELETE FROM regrow_outbox"):
        async with shop.runtime(store) as runtime:
            await shop.place(run := runtime.run(shop.order, "o-1"), [1])
            await run.result()
            await run.delete()
    async with shop.runtime(store, keep=0.01) as runtime:
        await until(shop.outbox_is_empty)
        with pytest.raises(NotFound):
            await runtime.run(shop.order, "o-1").status()
        assert await runtime.stored_dead_letters() == []
    assert await shop.entries() == ["booked o-1", "placed o-1"]


@on_sqlite
async def test_a_refused_row_is_one_dead_letter_and_holds_up_no_other(shop, store):
    def work(session):
        shop.database.signal(session, runtime.run(shop.order, "unknown"), note, 7)
        shop.database.start(session, runtime.run(shop.order, "taken"), "other arguments")
        shop.database.start(session, runtime.run(shop.order, "taken"), "taken")  # joins it
        shop.database.start(session, runtime.run(shop.order, "damaged"), "damaged")
        shop.database.start(session, runtime.run(shop.order, "good"), "good")
        session.flush()
        session.execute(sa.text("UPDATE regrow_outbox SET data = x'00' WHERE run = 'damaged'"))

    async with shop.runtime(store) as runtime:
        await runtime.run(shop.order, "taken").execute("taken")
        with failing(shop, "DELETE FROM regrow_outbox") as refused:
            await shop.transaction(work)
            await until(lambda: len(refused) >= 2)
        await until(shop.outbox_is_empty)
        await runtime.run(shop.order, "good").result()
        letters = sorted(await runtime.stored_dead_letters(), key=lambda letter: letter.path)
        assert [each.path for each in letters] == ["/@run/damaged", "/@run/taken", "/@run/unknown"]
        assert "other arguments" in letters[1].reason
        assert len(runtime.dead_letters()) == 3
        run = await runtime.run(shop.order, "unknown").start("unknown", 1)
        await runtime.redeliver(letters[2])
        assert (await run.result())[1] == [7]


@on_sqlite
async def test_an_outage_is_reported_once_and_never_as_not_found(shop, elsewhere, store, caplog):
    @workflow
    async def onlooker(flow) -> str:
        return (await flow.run(shop.order, "o-1").result())[0]

    async with shop.runtime(store, onlooker) as runtime:
        with failing(shop, "SELECT regrow_outbox") as refused:
            await shop.place(run := runtime.run(shop.order, "o-1"))
            await until(lambda: len(refused) >= 2)
            assert "/database cannot use" in runtime.health().problems[0]
            waiting = await runtime.run(onlooker).start()
            for call in (run.status, run.cancel):
                with pytest.raises(StoreError, match="application's database"):
                    await call()
        assert await waiting.result() == "BOOKED O-1"
        await until(lambda: not runtime.health().problems)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@on_sqlite
async def test_services_with_names_of_their_own_share_a_database(url, shop, store, tmp_path):
    async with Shop(url, "billing").opened() as billing:
        async with billing.runtime(tmp_path / "billing.db") as runtime:
            await runtime.run(billing.order, "theirs").execute("theirs")
        await billing.place(runtime.run(billing.order, "waiting"))
        async with shop.runtime(store) as runtime:
            with pytest.raises(NotFound):
                await runtime.run(shop.order, "waiting").status()
        assert not await shop.outbox_is_empty()
        assert await shop.receipts() == ["theirs"]


@pytest.mark.slow
@pytest.mark.parametrize("url", ["postgresql+asyncpg", "postgresql+psycopg"], indirect=True)
async def test_a_runtime_opens_while_the_database_is_down_and_catches_up(url, store):
    def refuse(*_):
        raise OSError("the database is down")

    async with Shop(url).opened() as shop:
        await shop.engine.dispose() if shop.is_async else shop.engine.dispose()
        sa.event.listen(shop.sync_engine, "do_connect", refuse)
        async with shop.runtime(store) as runtime:
            await until(lambda: runtime.health().problems)
            assert "connecting raised OSError" in runtime.health().problems[0]
            sa.event.remove(shop.sync_engine, "do_connect", refuse)
            await until(lambda: not runtime.health().problems)
            await shop.place(run := runtime.run(shop.order, "o-1"))
            assert (await run.result())[0] == "BOOKED O-1"


async def test_a_sqlite_file_that_cannot_be_made_fails_the_start(store, tmp_path):
    shop = Shop(f"sqlite:///{tmp_path / 'no such folder' / 'shop.db'}")
    with pytest.raises(ActorCrashed, match="unable to open"):
        await shop.runtime(store).__aenter__()


@on_sqlite
async def test_a_runtime_that_was_not_given_the_database_is_named_once(shop, store, caplog):
    async with shop.runtime(store) as runtime:
        await shop.place(runtime.run(shop.order, "given"))
    await shop.place(runtime.run(shop.order, "closed"))
    assert "Runtime(database" not in caplog.text
    async with Runtime(store=store, workflows=[shop.order]) as runtime:
        await shop.place(runtime.run(shop.order, "forgotten"), notes=[1])
    assert caplog.text.count("Runtime(database") == 1
