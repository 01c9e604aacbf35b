import asyncio
import sys
from collections import Counter

import pytest

from regrow import (
    Child,
    Event,
    EventSourcedActor,
    Flow,
    Schedule,
    Signal,
    StoreError,
    Subscription,
    Topic,
    context,
    step,
    workflow,
)
from regrow.actors.mail.timers import StoredTimers
from regrow.storage.fetcher import Fetcher
from regrow.storage.tables.actors import STATES
from regrow.storage.tables.topics import EVENTS
from regrow.testing import simulate
from regrow.testing.store import SimulatedStore
from tests.durable.support import Notes, World, runtime
from tests.internals import writer_of
from tests.waiting import simulated

news, go = Topic[int]("news"), Signal[int]("go")


@pytest.fixture
def refuse(monkeypatch):
    """Takes a function of a read's description, which says whether the store refuses it."""

    def install(refused):
        def patch(method, describe):
            real = getattr(SimulatedStore, method)

            async def read(store, *args):
                if refused(f"{method} {describe(*args)}"):
                    raise StoreError("disk I/O error")
                return await real(store, *args)

            monkeypatch.setattr(SimulatedStore, method, read)

        def shape(query, *_):
            return f"{query.table.name} {[each[:2] for each in query.where]} by {query.order}"

        patch("select", shape)
        patch("count", shape)
        patch("get", lambda table, _: table.name)
        patch("members", str)

    return install


class Till(EventSourcedActor[int, int]):
    @staticmethod
    def apply(state: int, event: int) -> int:
        return state + event

    async def take(self, cents: int) -> int:
        self.emit(cents)
        return self.state


@step
async def note(what: str) -> None:
    context().resource(World).seen.append(what)


@workflow(concurrency=5)
async def errand(flow: Flow) -> None:
    await flow.entity(Till, "t").ask(Till.take, 1)
    await flow.sleep(100)
    await flow.wait(go)
    await note(f"till {await flow.entity(Till, 't').ask(Till.take, 2)}")


@workflow
async def ticked(flow: Flow) -> None:
    await note("tick")


async def hear(event: Event[int]) -> None:
    context().resource(World).seen.append("event")


def work_left_in_the_store(arm):
    """Leave each kind of background work for a second runtime, before which `arm` is called."""
    world = World()

    def worker(*children):
        schedules = [Schedule("s", ticked, every=150)]
        options = {"workflows": [errand], "schedules": schedules, "entities": [Notes, Till]}
        return runtime(world, *children, **options)

    async def main():
        async with worker() as rt:
            await rt.run(errand, "r").start()
            await rt.entity(Notes, "a").ask(Notes.later, 50, "timer")
            await asyncio.sleep(1)
        async with runtime(world, entities=()) as client:
            await client.entity(Notes, "b").once("key").send(Notes.announce, "mail")
            await client.run(errand, "r").signal(go, 1, key="once")
            await client.topic(news).publish(1)
        arm()
        async with worker(Subscription("sub", news, hear)) as rt:
            await rt.entity(Notes, "c").once("key").send(Notes.announce, "late mail")
            await asyncio.sleep(320)
            assert rt.health().problems == ()

    simulate(main)
    return Counter(world.seen)


@pytest.mark.slow
def test_the_work_finishes_whichever_background_read_is_refused(refuse):
    reads, chosen = [], []

    def refused(read):
        reads.append(read)
        return chosen == [read] and chosen.pop()

    refuse(refused)
    expected = {"timer": 1, "mail": 1, "late mail": 1, "event": 1, "till 3": 1, "tick": 2}
    assert work_left_in_the_store(reads.clear) == expected
    at_opening = ("members ", f"select {EVENTS.name} [] by ('position',)")  # their caller is told
    kinds = [read for read in dict.fromkeys(reads) if read not in at_opening]
    assert len(kinds) > 20
    for read in kinds:
        assert work_left_in_the_store(lambda: chosen.append(read)) == expected, read  # noqa: B023
        assert not chosen, read


@simulated
async def test_a_read_that_stays_refused_is_logged_once_and_shows_until_it_works(refuse, caplog):
    world, broken = World(), [True]
    refuse(lambda read: broken and "by ('due'" in read)
    async with runtime(world) as rt:
        await rt.entity(Notes, "a").ask(Notes.later, 1, "timer")
        slow = asyncio.create_task(rt.entity(Notes, "b").ask(Notes.hold))
        await asyncio.sleep(100)
        assert not rt.health().ready and rt.health().problems == ("disk I/O error",)
        world.gate.set()
        await slow  # one refused read is no outage, which would have failed it after 30 s
        broken.clear()
        await asyncio.sleep(1)
        assert rt.health().ready and world.seen == ["hold", "timer"]
    assert caplog.text.count("disk I/O error") == 1


@simulated
async def test_an_ask_is_told_when_the_mail_before_it_cannot_be_read(refuse):
    refuse(lambda read: read.startswith("select mail") and "'key'" in read)
    async with runtime(World(), Child("notes", Notes), shutdown=0) as rt:
        await asyncio.sleep(5)
        with pytest.raises(StoreError, match="disk I/O error"):
            await rt.ref(Notes, "/notes").ask(Notes.read)


@simulated
async def test_opening_fails_if_a_read_that_it_needs_stays_refused(refuse):
    refuse(lambda read: read.startswith("select runs"))
    with pytest.raises(StoreError, match="disk I/O error"):
        async with asyncio.timeout(60), runtime(World()):
            pass


@pytest.mark.parametrize(("owner", "method"), [(StoredTimers, "_trim"), (Fetcher, "_serve")])
def test_a_background_task_that_fails_is_logged_and_shows_in_health(
    owner, method, monkeypatch, caplog
):
    monkeypatch.setattr(owner, method, lambda *_: sys.modules["a user's secret"])

    async def main():
        async with runtime(World(), shutdown=0) as rt:
            writer_of(rt).fetch(STATES, "Notes", "a")
            await asyncio.sleep(1)
            return rt.health()

    health = simulate(main)
    [problem] = health.problems
    assert not health.ready and owner.__name__ in problem and "KeyError" in problem
    assert "secret" not in problem and "a user's secret" in caplog.text
