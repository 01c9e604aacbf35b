"""A reader gets what is stored, follows from any process, and ends when the run does."""

import asyncio
import sqlite3
from contextlib import closing, suppress

import pytest

from regrow import (
    ActorStopped,
    DefinitionError,
    DurableActor,
    EncodingError,
    Flow,
    NotFound,
    Runtime,
    Stream,
    workflow,
)
from regrow.storage.table import Query
from regrow.storage.tables.streams import STREAM_ITEMS, STREAM_NEWS, STREAMS
from regrow.testing import Process, simulate
from regrow.workflows.streams import news
from tests.internals import engine_of, sqlite_connection_of, writer_of
from tests.streams.support import Follower, echo, go, lines, numbers, runtime_with, say, values
from tests.waiting import now, simulated
from tests.workflows.support import Declined, World


def count_queries(runtime):
    """The names of the tables that it selects from, from here on."""
    store, tables = writer_of(runtime).store, []
    select = store.select

    def counted(query):
        tables.append(query.table.name)
        return select(query)

    store.select = counted
    return tables


@pytest.mark.parametrize(
    "location",
    ["sqlite", "postgres", pytest.param("pooled", marks=pytest.mark.slow)],
    indirect=True,
)
async def test_a_client_gets_what_is_stored_then_follows_until_the_run_ends(location):
    @workflow
    async def job(flow: Flow) -> None:
        flow.write(lines, "stored")
        await flow.wait(go)
        await say("a", "once", "twice")
        await flow.wait(go)

    world = World()
    world.failures["a"] = [OSError()]
    async with runtime_with(job, store=location, world=world) as worker:
        await worker.run(job, "r").start()
        await worker.run(echo, "silent").start()
        async with Runtime(store=location) as client:
            run, silent = client.run(job, "r"), Follower(client.run(echo, "silent"))
            reader = Follower(run)
            await reader.has(1)
            await run.signal(go, "")
            while reader.items[-1].position < 5:
                await reader.has(len(reader.items) + 1)
            assert await run.latest(lines) == "twice"
            await run.signal(go, "")
            await reader
            assert await values(run) == ["stored", "once", "twice"]
            await worker.run(echo, "silent").signal(go, "end")
            assert await silent == []
            await run.delete()
            for table in (STREAMS, STREAM_ITEMS):
                assert await writer_of(client).select(Query(table)) == []


@simulated
async def test_a_reader_goes_on_after_any_position_through_many_pages():
    @workflow
    async def job(flow: Flow) -> None:
        for number in range(1, 401):
            flow.write(numbers, number)

    async with runtime_with(job) as runtime:
        await (run := runtime.run(job)).execute()
        for after in (0, 320, 384, 399, 400, 10**18):
            assert await values(run, numbers, after) == list(range(after + 1, 401))


@pytest.mark.parametrize("end", ["rejected", "cancel", "abandon", "deadline"])
@simulated
async def test_a_reader_ends_quietly_however_the_run_does(end):
    @workflow(deadline=60)
    async def job(flow: Flow) -> None:
        flow.write(lines, "begun")
        raise Declined(await flow.wait(go))

    async with runtime_with(job) as runtime:
        reader = Follower(run := await runtime.run(job).start())
        await reader.has(1)
        if end != "deadline":
            await (run.signal(go, "no") if end == "rejected" else getattr(run, end)())
        assert await reader == ["begun"]


@simulated
async def test_a_reader_waits_through_a_delay_a_pause_and_being_stuck():
    bugs = [KeyError()]

    @workflow
    async def job(flow: Flow) -> None:
        if bugs:
            raise bugs.pop()
        flow.write(lines, await flow.wait(go))

    async with runtime_with(job) as runtime:
        reader = Follower(run := await runtime.run(job, delay=60).start())
        for order in (run.retry, run.pause, run.resume):
            await asyncio.sleep(3_600)
            await order()
        await run.signal(go, "at last")
        assert await reader == ["at last"]


@simulated
async def test_a_client_follows_a_run_whose_start_no_worker_has_taken_yet():
    async with Runtime(store="s.db") as client:
        run = await client.run(echo, "r").start()
        reader = Follower(run)
        assert await run.latest(lines) is None
        await asyncio.sleep(5)
        async with runtime_with(store="s.db"):
            for text in ("hello", "end"):
                await run.signal(go, text)
            assert await reader == ["hello"]


@simulated
async def test_reading_does_not_load_the_run():
    async with runtime_with() as runtime:
        run = await runtime.run(echo).start()
        await run.signal(go, "hello")
        await asyncio.sleep(3_600)
        reader = Follower(run)
        assert (await reader.has(1), await run.latest(lines)) == (["hello"], "hello")
        assert not engine_of(runtime).loaded.holds(run.id)
        reader.task.cancel()


@simulated
async def test_the_readers_of_a_process_share_their_queries_and_idle_ones_make_none():
    async with runtime_with(store="s.db") as worker, Runtime(store="s.db") as client:
        for id in range(20):
            await worker.run(echo, f"r{id}").start()
        crowd = [Follower(client.run(echo, "r0")) for _ in range(20)]
        idle = [Follower(client.run(echo, f"r{id}")) for id in range(1, 20)]
        await asyncio.sleep(1)
        queries, began = count_queries(client), now()
        await worker.run(echo, "r0").signal(go, "hello")
        for reader in crowd:
            await reader.has(1)
        assert now() - began < 0.01
        await asyncio.sleep(1)
        assert queries.count("stream_items") == 1
        for reader in (*crowd, *idle):
            reader.task.cancel()
        await asyncio.sleep(1)
        queries.clear()
        await worker.run(echo, "r0").signal(go, "unheard")
        await asyncio.sleep(1)
        assert queries == []


@simulated
async def test_a_reader_that_is_cancelled_or_slow_holds_up_no_other():
    async with runtime_with() as runtime:
        run = await runtime.run(echo).start()
        await run.signal(go, "0")
        slow = run.read(lines)
        await anext(slow)
        readers = [Follower(run) for _ in range(6)]
        for number in range(1, 6):
            await run.signal(go, str(number))
            for _ in range(number):
                await asyncio.sleep(0)
            readers.pop(0).task.cancel()
        await run.signal(go, "end")
        assert await readers[0] == list("012345")
        assert [item.value async for item in slow] == list("12345")


@simulated
async def test_a_reader_misses_nothing_when_the_news_was_pruned_before_it_looked(monkeypatch):
    monkeypatch.setattr(news, "KEPT", 2)
    monkeypatch.setattr(news, "_PRUNE_EVERY", 1)
    async with runtime_with(store="s.db") as worker, Runtime(store="s.db") as client:
        run, busy = [await worker.run(echo, id).start() for id in ("r", "busy")]
        await run.signal(go, "first")
        reader = Follower(client.run(echo, "r"))
        await reader.has(1)
        await asyncio.sleep(0.01)
        writer_of(client).store.listen(None)
        await run.signal(go, "second")
        for _ in range(6):
            await busy.signal(go, "noise")
            await asyncio.sleep(0.001)
        assert len(await writer_of(worker).select(Query(STREAM_NEWS))) == 2
        assert await reader.has(2) == ["first", "second"]
        reader.task.cancel()


def test_a_reader_follows_a_run_from_one_owner_to_the_next():
    async def serve():
        async with runtime_with(store="s.db"):
            await asyncio.Event().wait()

    async def main():
        worker = Process(serve, downtime=5)
        async with Runtime(store="s.db") as client:
            reader = Follower(run := await client.run(echo).start())
            for count, text in enumerate("abc", 1):
                await run.signal(go, text)
                await reader.has(count)
                await worker.crash()
            await run.signal(go, "end")
            assert await reader == ["a", "b", "c"]

    simulate(main)


async def test_a_reader_whose_runtime_closes_is_told_how_to_go_on(host):
    run = await host.start(echo)
    await run.signal(go, "a")
    reader = Follower(run)
    await reader.has(1)
    await host.restart()
    with pytest.raises(ActorStopped, match="last position as `after`"):
        await reader
    for text in ("b", "end"):
        await host.run().signal(go, text)
    assert await values(host.run(), after=reader.items[-1].position) == ["b"]


@pytest.mark.parametrize("started_anew", [False, True])
@simulated
async def test_a_reader_whose_run_is_deleted_under_it_is_told_so(started_anew):
    @workflow
    async def job(flow: Flow, count: int) -> None:
        for number in range(count):
            flow.write(numbers, number)

    async with runtime_with(job) as runtime:
        await (run := runtime.run(job, "r")).execute(40)
        reading = run.read(numbers)
        await anext(reading)
        await run.delete()
        if started_anew:
            await run.execute(2)
            assert await values(run, numbers) == [0, 1]
        with pytest.raises(NotFound):
            [item async for item in reading]


@simulated
async def test_streams_are_pruned_with_their_run():
    async with runtime_with(keep=60) as runtime:
        run = await runtime.run(echo).start()
        await run.signal(go, "a")
        await asyncio.sleep(600)
        await run.signal(go, "end")
        assert await values(run) == ["a"]
        await asyncio.sleep(600)
        for table in (STREAMS, STREAM_ITEMS):
            assert await writer_of(runtime).select(Query(table)) == []
        for read in (values(run), run.latest(lines)):
            with pytest.raises(NotFound):
                await read


@simulated
async def test_a_run_that_writes_nothing_costs_no_row_and_no_query_of_streams():
    async with runtime_with() as runtime:
        queries = count_queries(runtime)
        run = await runtime.run(echo).start()
        await asyncio.sleep(3_600)
        await run.signal(go, "end")
        await run.result()
        assert not [table for table in queries if table.startswith("stream")]
        assert await writer_of(runtime).select(Query(STREAM_NEWS)) == []


@simulated
async def test_in_a_body_latest_is_recorded_and_read_is_refused():
    @workflow
    async def watcher(flow: Flow) -> list[str | None]:
        other = flow.run(echo, "other")
        with pytest.raises(DefinitionError, match="Use latest"):
            other.read(lines)
        seen = [await other.latest(lines), await other.latest(Stream[str]("unused"))]
        await flow.sleep(3_600)
        return [*seen, await other.latest(lines)]

    async with runtime_with(watcher) as runtime:
        other = await runtime.run(echo, "other").start()
        await other.signal(go, "a")
        run = await runtime.run(watcher).start()
        await asyncio.sleep(60)
        await other.signal(go, "b")
        assert await run.result() == ["a", None, "b"]


@simulated
async def test_a_durable_handler_may_ask_for_the_latest_but_not_follow():
    class Desk(DurableActor[dict[str, int]]):
        async def look(self) -> str | None:
            with pytest.raises(DefinitionError, match="durable handler"):
                self.ctx.run(echo, "r").read(lines)
            return await self.ctx.run(echo, "r").latest(lines)

    async with runtime_with(entities=[Desk]) as runtime:
        await (await runtime.run(echo, "r").start()).signal(go, "a")
        assert await runtime.entity(Desk, "d").ask(Desk.look) == "a"


@pytest.mark.parametrize(
    ("stream", "after", "error"),
    [
        *[(lines, "3", TypeError), (lines, None, TypeError), ("lines", 0, TypeError)],
        *[(lines, -1, ValueError), (lines, 2**63, ValueError)],
    ],
)
def test_a_wrong_argument_of_read_is_refused_at_the_call(stream, after, error):
    with pytest.raises(error, match="Give "):
        runtime_with().run(echo, "r").read(stream, after)


async def test_an_item_that_is_damaged_or_of_another_type_is_named_and_can_be_passed(host):
    run = await host.start(echo)
    for text in ("a", "b", "c", "end"):
        await run.signal(go, text)
    await run.result()
    with pytest.raises(EncodingError, match="Item 1 of stream 'lines' no longer fits"):
        await values(run, Stream[int]("lines"))
    with closing(sqlite3.connect(host.store)) as database, database:
        database.execute("UPDATE stream_items SET value = x'0000000000' WHERE position = 2")
    reader = Follower(run)
    with suppress(EncodingError):
        await reader
    assert reader.values == ["a"] and "Item 2 of" in str(reader.task.exception())
    assert await values(run, after=2) == ["c"]


@simulated
async def test_a_reader_goes_on_when_a_failover_has_taken_the_latest_news_back():
    async with runtime_with() as runtime:
        reader = Follower(run := await runtime.run(echo).start())
        for count, text in enumerate("abc", 1):
            await run.signal(go, text)
            await reader.has(count)
        connection = sqlite_connection_of(runtime)
        for table in ("stream_news", "sqlite_sequence WHERE name = 'stream_news'"):
            await connection.run(
                lambda db, table=table: db.value(f"DELETE FROM {table} RETURNING 1")
            )
        await run.signal(go, "d")
        assert await reader.has(4) == list("abcd")
        reader.task.cancel()
