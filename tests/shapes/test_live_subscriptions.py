"""`ctx.subscribe` on a durable topic: from now on, from every process, and found by key."""

import asyncio
import subprocess
import sys
from contextvars import ContextVar

import msgspec
import pytest

from regrow import (
    Actor,
    ActorCrashed,
    DefinitionError,
    DurableActor,
    EncodingError,
    EventSourcedActor,
    Flow,
    Mailbox,
    Rejected,
    Runtime,
    Topic,
    workflow,
)
from regrow.testing import until_idle
from tests.waiting import simulated, until

news = Topic[int]("news")
tenant = ContextVar("tenant", default="")


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Ear(Actor):
    def __init__(self, topic=news, key=None, where=None):
        self.heard, self.tenants = [], []
        self.options = topic, {"key": key, "where": where}

    async def on_start(self):
        topic, options = self.options
        self.subscription = self.ctx.subscribe(topic, Ear.hear, **options)

    async def hear(self, payload: object):
        self.heard.append(payload)
        self.tenants.append(tenant.get())

    async def cancel(self):
        self.subscription.cancel()

    async def wait(self, event):
        await event.wait()


async def listen(runtime, *args, spawning=None, **options):
    ear = Ear(*args, **options)
    ear.ref = await runtime.spawn(lambda: ear, **spawning or {})
    return ear


@simulated
async def test_each_subscriber_hears_what_follows_its_subscription_and_nothing_earlier():
    async with Runtime(store="a.db") as here, Runtime(store="a.db") as there:
        for number in range(-300, 0):
            await there.topic(news).publish(number)
        ears = []
        for number in range(6):
            await asyncio.sleep(1)
            ears.append(await listen(here))
            await (here, there)[number % 2].topic(news).publish(number)
        await asyncio.sleep(1)
    assert [ear.heard for ear in ears] == [list(range(first, 6)) for first in range(6)]


@pytest.mark.parametrize("topic", [news, Topic[int]("gossip", durable=False)], ids=repr)
async def test_a_key_picks_its_subscribers_and_one_without_a_key_hears_all(topic):
    async with Runtime(store=":memory:") as runtime:
        a, b = await listen(runtime, topic, "a"), await listen(runtime, topic, "b")
        odd, every = (
            await listen(runtime, topic, "a", lambda n: n % 2),
            await listen(runtime, topic),
        )
        for number, key in enumerate(["a", "a", None, "b", "c"]):
            await runtime.topic(topic).publish(number, key=key)
        await until_idle(runtime)
    assert (a.heard, b.heard, odd.heard, every.heard) == ([0, 1], [3], [1], [0, 1, 2, 3, 4])


class Crier(DurableActor[int]):
    async def cry(self, number: int) -> None:
        await self.ctx.topic(news).publish(number, key="k")
        if number < 0:
            raise Rejected


class Tally(EventSourcedActor[int, int], topic=news):
    @staticmethod
    def apply(state: int, event: int) -> int:
        return state + event

    async def add(self, number: int) -> None:
        self.emit(number)


@workflow
async def herald(flow: Flow) -> None:
    await flow.topic(news).publish(3, key="k")
    await flow.sleep(3600)


@simulated
async def test_every_kind_of_publisher_gives_a_key_and_its_variables_once_it_has_committed():
    options = {"entities": [Crier, Tally], "workflows": [herald], "carry": [tenant]}
    async with Runtime(store=":memory:", **options) as runtime:
        ear = await listen(runtime, key="k")
        tenant.set("acme")
        with pytest.raises(Rejected):
            await runtime.entity(Crier, "c").ask(Crier.cry, -1)
        await runtime.entity(Crier, "c").ask(Crier.cry, 1)
        await runtime.entity(Tally, "k").ask(Tally.add, 2)
        await runtime.run(herald).execute()
        assert (ear.heard, ear.tenants) == ([1, 2, 3], ["acme"] * 3)
        assert [event.key for event in await runtime.topic(news).read()] == ["k"] * 3


@simulated
async def test_a_subscription_can_begin_again_after_the_last_has_ended():
    async with Runtime(store=":memory:") as runtime:
        for number in range(0, 8, 2):
            ear = await listen(runtime, key="k")
            await runtime.topic(news).publish(number, key="k")
            await until_idle(runtime)
            await ear.ref.ask(Ear.cancel)
            for _ in range(number // 2 % 2):
                await runtime.topic(news).publish(number + 1, key="k")
            await until_idle(runtime)
            assert ear.heard == [number]
        assert runtime.dead_letters() == []


@simulated
async def test_an_event_that_finds_no_room_is_a_dead_letter_and_holds_nobody_up():
    async with Runtime(store=":memory:") as runtime:
        slow = await listen(runtime, spawning={"mailbox": Mailbox(2)})
        quick, free = await listen(runtime), asyncio.Event()
        slow.ref.tell(Ear.wait, free)
        for number in range(5):
            await runtime.topic(news).publish(number)
        await asyncio.sleep(1)
        assert quick.heard == [0, 1, 2, 3, 4]
        free.set()
        await until_idle(runtime)
        assert slow.heard + [dead.args[0] for dead in runtime.dead_letters()] == [0, 1, 2, 3, 4]


@simulated
async def test_an_event_that_cannot_be_read_is_a_dead_letter_and_the_next_is_heard():
    class Newer(msgspec.Struct):
        pass

    async with Runtime(store=":memory:") as runtime:
        ear = await listen(runtime)
        await runtime.topic(Topic[int | Newer]("news")).publish(Newer())
        await runtime.topic(news).publish(1)
        await until_idle(runtime)
        (dead,) = runtime.dead_letters()
        assert ear.heard == [1] and "is a Newer" in dead.reason


@simulated
async def test_a_subscriber_holds_back_no_pruning():
    async with Runtime(store=":memory:", entities=[Crier], keep=60) as runtime:
        ear = await listen(runtime, key="other")
        await runtime.topic(news).publish(1)
        await asyncio.sleep(600)
        assert await runtime.topic(news).read() == []
        await runtime.topic(news).publish(2, key="other")
        await until_idle(runtime)
        assert ear.heard == [2] and await runtime.topic(news).subscriptions() == {}


async def test_a_missing_store_and_a_long_key_are_refused():
    async with Runtime() as runtime:
        with pytest.raises((DefinitionError, ActorCrashed), match="has no store"):
            await listen(runtime)
    async with Runtime(store=":memory:") as runtime:
        with pytest.raises(EncodingError, match="bytes long"):
            await runtime.topic(news).publish(1, key="k" * 2_000)


PUBLISHER = """
import asyncio, sys
from regrow import Runtime, Topic

async def main():
    async with Runtime(store=sys.argv[1]) as runtime:
        topic = runtime.topic(Topic[int]("news"))
        await asyncio.gather(*(topic.publish(n, key=str(n % 3)) for n in range(600)))

asyncio.run(main())
"""


@pytest.mark.slow
async def test_events_from_another_process_arrive_in_order(location):
    async with Runtime(store=location, entities=[Crier]) as runtime:
        ears = [await listen(runtime, key=str(key)) for key in range(3)]
        command = [sys.executable, "-c", PUBLISHER, location]
        await asyncio.to_thread(subprocess.run, command, check=True)
        await until(lambda: sum(len(ear.heard) for ear in ears) == 600)
    assert [ear.heard for ear in ears] == [list(range(key, 600, 3)) for key in range(3)]
