"""A process that has lost its shards between two reads takes their mismatch for no damage."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest

from regrow import EventSourcedActor, Flow, RunStuck, Runtime, Signal, StoreError, step, workflow
from regrow.actors.node import Killed
from regrow.storage.tables.actors import STATES
from regrow.storage.tables.runs import CALL_CHANGES
from tests.internals import engine_of, writer_of
from tests.storage.helpers import Proxy
from tests.waiting import until

pytestmark = pytest.mark.slow

go = Signal[None]("go")


class Till(EventSourcedActor[int, int]):
    @staticmethod
    def apply(state: int, event: int) -> int:
        return state + event

    async def ring(self) -> int:
        self.emit(1)
        return self.state


@step
async def early() -> None:
    pass


@step
async def late() -> None:
    pass


@workflow
async def two_lives(flow: Flow, first: bool) -> None:
    await (early() if first else late())
    await flow.wait(go)
    flow.continue_as_new(False)


def open_at(url):
    return Runtime(store=url, entities=[Till], workflows=[two_lives])


@asynccontextmanager
async def overtaken(url, monkeypatch, table, request):
    """Cut a process off as `request` has it read `table`, and give the one that takes over.

    The read is answered at the end, as it would be for a process that wakes from a pause.
    """
    async with Proxy(url) as proxy, open_at(f"{proxy.url}&lease=1") as stale:
        store, cut_off, awake = writer_of(stale).store, asyncio.Event(), asyncio.Event()
        answered = asyncio.Event()

        def hold(name):
            read = getattr(store, name)

            async def held(what, *rest):
                if getattr(what, "table", what) is table and not cut_off.is_set():
                    proxy.flowing.clear()
                    cut_off.set()
                if not cut_off.is_set() or proxy.flowing.is_set():
                    return await read(what, *rest)
                await awake.wait()
                answered.set()
                return await getattr(writer_of(other).store, name)(what, *rest)

            monkeypatch.setattr(store, name, held)

        hold("get")
        hold("select")
        asking = asyncio.create_task(request(stale))
        await cut_off.wait()
        async with open_at(url) as other:
            await until(lambda: engine_of(other).router.ownership.alone)
            yield other
            awake.set()
            await answered.wait()
            await asyncio.sleep(0.5)  # for what it would make of the answers
            proxy.resume()
            with pytest.raises(StoreError):
                await asking


def errors(caplog):
    """But for the crash of an actor that is killed as its process drops its work."""
    return [
        record.getMessage()
        for record in caplog.records
        if record.levelno >= logging.ERROR and not isinstance(cause_of(record), Killed)
    ]


def cause_of(record):
    return record.exc_info and record.exc_info[1]


async def test_an_entity_is_not_parked(postgres_url, monkeypatch, caplog):
    async def ring(runtime):
        return await runtime.entity(Till, "a").ask(Till.ring)

    async with overtaken(postgres_url, monkeypatch, STATES, ring) as other:
        assert await ring(other) == 1
    assert errors(caplog) == []


async def test_a_run_is_not_stuck(postgres_url, monkeypatch, caplog):
    async with open_at(postgres_url) as runtime:
        run = await runtime.run(two_lives, "r").start(True)
        await until(lambda: says(run, "go"))

    async def request(runtime):
        await runtime.run(two_lives, "r").signal(go, None)

    async with overtaken(postgres_url, monkeypatch, CALL_CHANGES, request) as other:
        await request(other)
        await until(lambda: has_taken(other.run(two_lives, "r"), "late"))
    assert errors(caplog) == []


@workflow
async def broken(flow: Flow) -> None:
    raise KeyError("a bug")


async def test_a_run_that_is_stuck_while_the_lease_has_lapsed_is_logged(store, monkeypatch, caplog):
    async with Runtime(store=store, workflows=[broken]) as runtime:
        monkeypatch.setattr(writer_of(runtime).store, "valid", lambda: False)
        with pytest.raises(RunStuck):
            await runtime.run(broken, "r").execute()
    assert [text[:20] for text in errors(caplog)] == ["a run is stuck run=r"]


async def says(run, text):
    return text in await run.explain()


async def has_taken(run, name):
    return [record.name for record in await run.history()] == [name] and await says(run, "go")
