"""Where a live subscription begins and ends, and that no event in between vanishes."""

import asyncio
import random
from functools import partial

import pytest

from regrow import Actor, DurableActor, Flow, Mailbox, Runtime, Topic, workflow
from regrow.storage.errors import Fenced
from regrow.testing import inject, simulate, until_idle
from tests.internals import writer_of

news = Topic[int]("news")
SEEDS = range(3)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Ear(Actor):
    def __init__(self, heard, key=None, topic=news):
        self.heard, self.key, self.topic = heard, key, topic

    async def on_start(self):
        self.ctx.subscribe(self.topic, Ear.hear, key=self.key)

    async def hear(self, n):
        self.heard.append(n)


def lost(runtime):
    return [each.args[0] for each in runtime.dead_letters()]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_what_this_process_published_before_is_not_heard(seed, warm):
    async def main():
        heard = []
        async with Runtime(store="a.db") as runtime:
            if warm:
                await runtime.spawn(lambda: Ear([]))
            await runtime.topic(news).publish(1)
            await runtime.spawn(lambda: Ear(heard))
            await runtime.topic(news).publish(2)
            await until_idle(runtime)
            assert heard == [2]

    simulate(main, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_what_another_process_published_a_second_ago_is_not_heard(seed):
    async def main():
        heard = []
        async with Runtime(store="a.db") as runtime, Runtime(store="a.db") as other:
            await other.topic(news).publish(1)
            await asyncio.sleep(1)
            await runtime.spawn(lambda: Ear(heard))
            await other.topic(news).publish(2)
            await asyncio.sleep(1)
            assert heard == [2]

    simulate(main, seed=seed)


@pytest.mark.parametrize("same", [False, True])
@pytest.mark.parametrize("outage", [0, 3, 30])
@pytest.mark.parametrize("seed", SEEDS)
def test_an_event_begun_before_and_committed_after_is_heard(seed, outage, same):
    async def main():
        heard = []
        async with Runtime(store="a.db") as runtime, Runtime(store="a.db") as other:
            await asyncio.sleep(5)
            if outage:
                inject("failed_commit", times=outage)
            publishing = asyncio.create_task((runtime if same else other).topic(news).publish(1))
            await asyncio.sleep(outage / 4 if outage > 3 else 1e-5)
            await runtime.spawn(lambda: Ear(heard))
            later = not publishing.done()
            await publishing
            await asyncio.sleep(5)
            assert heard == [1] or not later

    simulate(main, seed=seed)


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("end", ["stop", "kill", "close"])
@pytest.mark.parametrize("seed", SEEDS)
def test_an_unread_event_does_not_vanish_when_its_subscriber_goes(seed, end, foreign):
    async def main():
        heard = []
        async with Runtime(store="a.db") as other:
            async with Runtime(store="a.db") as runtime:
                ear = await runtime.spawn(lambda: Ear(heard, "k"))
                await asyncio.sleep(1)
                await (other if foreign else runtime).topic(news).publish(1, key="k")
                if end == "stop":
                    await ear.stop()
                elif end == "kill":
                    ear.kill()
                if end != "close":
                    await asyncio.sleep(5)
            assert heard + lost(runtime) == [1]

    simulate(main, seed=seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_an_event_after_the_stop_is_no_dead_letter(seed):
    async def main():
        async with Runtime(store="a.db") as runtime:
            ear = await runtime.spawn(lambda: Ear([]))
            await asyncio.sleep(1)
            await ear.stop()
            await asyncio.sleep(1e-4)
            await runtime.topic(news).publish(1)
            await asyncio.sleep(5)
            assert lost(runtime) == []

    simulate(main, seed=seed)


async def test_a_burst_does_not_overflow_a_quick_actor(location):
    heard = []
    async with Runtime(store=location) as runtime:
        await runtime.spawn(lambda: Ear(heard), mailbox=Mailbox(8))
        await asyncio.gather(*map(runtime.topic(news).publish, range(1500)))
        await until_idle(runtime)
        assert heard == list(range(1500))


async def test_a_lost_lease_loses_no_event(location):
    heard = []
    async with Runtime(store=location) as runtime, Runtime(store=location) as other:
        await runtime.spawn(lambda: Ear(heard))
        writer_of(runtime).fence(Fenced("gone"))
        for n in range(20):
            await other.topic(news).publish(n)
        async with asyncio.timeout(5):
            while len(heard) < 20:
                await asyncio.sleep(0.02)
        assert heard == list(range(20))


def test_an_event_that_cannot_be_read_is_a_dead_letter():
    async def main():
        heard = []
        async with Runtime(store="a.db") as runtime:
            await runtime.spawn(lambda: Ear(heard))
            await runtime.topic(Topic[str]("news")).publish("x")
            await runtime.topic(Topic[int]("news", durable=False)).publish(7)
            await runtime.topic(news).publish(2)
            await until_idle(runtime)
            assert heard == [2] and len(lost(runtime)) == 1

    simulate(main)


@pytest.mark.parametrize("durable", [False, True])
def test_keys_pick_from_a_body_and_a_durable_handler(durable):
    topic = Topic[int]("t", durable=durable)

    @workflow
    async def herald(flow: Flow) -> None:
        await flow.topic(topic).publish(1, key="a")
        await flow.topic(topic).publish(2)

    class Desk(DurableActor[int]):
        async def go(self) -> None:
            await self.ctx.topic(topic).publish(3, key="b")

    async def main():
        a, b, every = [], [], []
        async with Runtime(store="a.db", workflows=[herald], entities=[Desk]) as runtime:
            for heard, key in ((a, "a"), (b, "b"), (every, None)):
                await runtime.spawn(partial(Ear, heard, key, topic))
            await runtime.run(herald, "r").start()
            await until_idle(runtime)
            await runtime.entity(Desk, "d").ask(Desk.go)
            await until_idle(runtime)
        assert (a, b, every) == ([1], [3], [1, 2, 3])

    simulate(main)


@pytest.mark.parametrize("seed", range(10))
def test_a_stream_through_kills_is_handled_or_dead_once_each(seed):
    async def main():
        heard = []
        async with Runtime(store="a.db") as runtime, Runtime(store="a.db") as other:
            ear = await runtime.spawn(lambda: Ear(heard, "k"))
            for n in range(15):
                await random.choice((runtime, other)).topic(news).publish(n, key="k")
                if n % 6 == 2:
                    ear.kill()
                await asyncio.sleep(random.choice((0, 0, 0.001, 0.1)))
            await asyncio.sleep(60)
            assert heard == sorted(heard)
            assert sorted(heard + lost(runtime)) == list(range(15))

    simulate(main, seed=seed, faults=["failed_commit"])


def test_an_actor_with_thousands_of_keys_restarts_and_hears_each_event_once():
    heard = []

    class Switchboard(Actor):
        async def on_start(self):
            for key in range(3_000):
                self.ctx.subscribe(news, Switchboard.hear, key=str(key))

        async def hear(self, n):
            heard.append(n)

    async def main():
        async with Runtime(store="a.db") as runtime:
            switchboard = await runtime.spawn(Switchboard)
            await runtime.topic(news).publish(1, key="2999")
            switchboard.kill()
            await until_idle(runtime)
            await runtime.topic(news).publish(2, key="0")
            await until_idle(runtime)
            assert sorted(heard + lost(runtime)) == [1, 2] and heard[-1] == 2

    simulate(main)
