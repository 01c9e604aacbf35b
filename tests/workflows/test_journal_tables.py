"""A journal reads the same wherever its calls are: in `call_changes`, in `calls`, or in both."""

import asyncio
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from regrow import Flow, Progress, Rejected, Runtime, Signal, step, workflow
from regrow.storage.table import Query
from regrow.storage.tables.runs import CALL_CHANGES
from regrow.workflows.store import journal
from regrow.workflows.store.call_rows import count_calls, select_calls
from tests.internals import committed_calls, writer_of

go = Signal[int]("go")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@step
async def echo(number: int, padding: str = "") -> int:
    if number % 5 == 4:
        raise Rejected("A fifth.")
    return number


@workflow
async def mixed(flow: Flow, count: int, padding: int = 0) -> int:
    """The first call stays open while all the others come and go."""
    first, total = asyncio.ensure_future(flow.wait(go)), 0
    for number in range(count):
        try:
            total += await echo(number, "x" * padding)
        except Rejected:
            pass
    return total + await first + await flow.wait(go)


async def resting(runtime, count, padding=0):
    run = await runtime.run(mixed, "r").start(count, padding)
    while (await run.progress()).total < count or await run.status() != "waiting":
        await asyncio.sleep(0.005)
    return run


@pytest.mark.parametrize("most", [0, 450, 2_000, 10**6])
@pytest.mark.slow
async def test_every_query_sees_each_call_once_and_as_it_last_was(store, monkeypatch, most):
    monkeypatch.setattr(journal, "MOST_RECENT_BYTES", most)
    async with Runtime(store=store, workflows=[mixed]) as runtime:
        run = await resting(runtime, 20)
        await run.signal(go, 100)
        while "completed" not in {c.status for c in committed_calls(store) if c.kind == "wait"}:
            await asyncio.sleep(0.005)
        writer = writer_of(runtime)
        calls = await select_calls(writer, "r")
        assert [call.number for call in calls] == [*range(1, 23)]
        assert all(call.arguments for call in calls if call.kind == "step")
        assert await run.progress() == Progress(completed=16, failed=4)
        statuses = Counter({("completed",): 17, ("failed",): 4, ("pending",): 1})
        assert await count_calls(writer, "r", by=["status"]) == statuses
        assert await select_calls(writer, "r", ("status", "=", "pending")) == calls[-1:]
        assert await select_calls(writer, "r", ("status", "=", "running")) == []
        for after in range(23):
            assert (
                await select_calls(writer, "r", ("number", ">", after), limit=3)
                == (calls[after : after + 3])
            )
            back = await select_calls(
                writer, "r", ("number", "<=", after), limit=3, descending=True
            )
            assert back == calls[:after][::-1][:3]
    async with Runtime(store=store, workflows=[mixed]) as runtime:
        await runtime.run(mixed, "r").signal(go, 1_000)
        assert await runtime.run(mixed, "r").result() == 1_100 + sum(range(20)) - 46


async def test_the_changes_that_a_look_at_a_run_has_to_read_stay_small(store):
    async with Runtime(store=store, workflows=[mixed]) as runtime:
        await resting(runtime, 30, padding=20_000)
    with closing(sqlite3.connect(store)) as database:
        [(size,)] = database.execute("select total(length(changes)) from call_changes")
    assert size <= journal.MOST_RECENT_BYTES
    assert sum(len(call.arguments or b"") for call in committed_calls(store)) > 30 * 20_000


async def test_a_count_misses_no_call_that_moves_between_its_reads(store, monkeypatch):
    monkeypatch.setattr(journal, "MOST_RECENT_BYTES", 3_000)
    async with Runtime(store=store, workflows=[mixed]) as runtime:
        run, writer = await resting(runtime, 20), writer_of(runtime)
        assert await writer.select(Query(CALL_CHANGES))

        class Overtaken:
            select = writer.select

            async def count(self, query, by=()):
                counts = await writer.count(query, by)
                if journal.MOST_RECENT_BYTES:
                    monkeypatch.setattr(journal, "MOST_RECENT_BYTES", 0)
                    await run.signal(go, 1)
                    while await writer.select(Query(CALL_CHANGES)):
                        await asyncio.sleep(0.005)
                return counts

        assert (await count_calls(Overtaken(), "r", ("kind", "=", "step"))).total() == 20


class Name(str):
    pass


@step(name=Name("named"))
async def named() -> int:
    return 1


@workflow
async def oddly_named(flow: Flow) -> int:
    return await named() + await flow.wait(Signal[int](Name("go")))


async def test_a_name_may_be_of_a_subclass_of_str(store):
    async with Runtime(store=store, workflows=[oddly_named]) as runtime:
        run = await runtime.run(oddly_named).start()
        await run.signal(go, 2)
        assert await run.result() == 3
        assert (await run.history())[0].name == "named"
