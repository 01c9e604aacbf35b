"""What an actor sends itself, and what is left when one ends, never misleads its supervisor."""

import asyncio
from contextlib import suppress

import pytest

from regrow import Actor, ActorCrashed, Child, DurableActor, Exit, Runtime, Topic
from regrow.testing import simulate
from tests.actors.support import Boom, Probe, forever, occupy, record, rest


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Reader(Actor):
    def __init__(self, feed, handled):
        self.feed, self.handled = feed, handled

    async def on_start(self):
        await self.feed(self.ctx)

    async def work(self, number):
        await asyncio.sleep(0.1)
        self.handled.append(number)

    async def chain(self):
        self.ctx.me.tell(Reader.tick)
        await self.ctx.me.send(Reader.tick)

    async def tick(self):
        pass


async def ticking(me, verb):
    while True:
        await asyncio.sleep(0.05)
        me.tell(Reader.tick) if verb == "tell" else await getattr(me, verb)(Reader.tick)


@pytest.mark.parametrize("source", ["tell", "send", "ask", "group", "child's task", "child"])
def test_an_actors_own_messages_do_not_cut_its_drain_short(source):
    async def feed(ctx):
        async def group():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(ticking(ctx.me, "tell"))

        async def tick():
            ctx.me.tell(Reader.tick)

        def in_child(child):
            if source == "child":
                return child.every(0.05, Probe.do, tick)
            return child.task(lambda: ticking(ctx.me, "tell"))

        if source.startswith("child"):
            await (await ctx.spawn(Probe)).ask(Probe.within, in_child)
        else:
            ctx.task(group if source == "group" else lambda: ticking(ctx.me, source))

    async def main():
        async with Runtime() as runtime:
            crashes, handled = record(runtime, "crashed"), []
            ref = await runtime.spawn(lambda: Reader(feed, handled))
            ref.tell(Reader.chain)
            for number in range(10):
                ref.tell(Reader.work, number)
            await ref.stop()
            assert (handled, (await ref.wait()).error, crashes) == ([*range(10)], None, [])
            assert {letter.message for letter in runtime.dead_letters()} == {"tick"}

    simulate(main)


class Connector(Probe):
    def __init__(self, begin, starts):
        self.begin = begin
        starts.append(None)
        assert len(starts) < 200, "it spins"

    async def on_start(self):
        if asyncio.iscoroutine(result := self.begin(self.ctx)):
            await result

    async def relay(self):
        self.ctx.me.tell(Probe.fail)

    async def on_exit(self, exit):
        raise Boom


async def watch_the_dead(ctx):
    child = await ctx.spawn(Probe)
    await child.stop()
    ctx.watch(child)


async def through_a_child(ctx):
    (await ctx.spawn(Probe)).tell(Probe.within, lambda _: ctx.me.tell(Probe.fail))


async def kill(ref):
    ref.kill()


BEGINNINGS = {
    "tell": lambda ctx: ctx.me.tell(Probe.fail),
    "send": lambda ctx: ctx.me.send(Probe.fail),
    "by path": lambda ctx: ctx.ref(Probe, "/a").tell(Probe.fail),
    "chain": lambda ctx: ctx.me.tell(Connector.relay),
    "timer": lambda ctx: ctx.after(0, Probe.fail),
    "period": lambda ctx: ctx.every(0.001, Probe.fail),
    "task": lambda ctx: ctx.task(lambda: ctx.me.ask(Probe.fail)),
    "create_task": lambda ctx: asyncio.create_task(ctx.me.send(Probe.fail)),
    "call_soon": lambda ctx: asyncio.get_running_loop().call_soon(ctx.me.tell, Probe.fail),
    "quit": lambda ctx: ctx.me.tell(Probe.quit),
    "kill": lambda ctx: ctx.task(lambda: kill(ctx.me)),
    "watch": watch_the_dead,
    "child": through_a_child,
}


@pytest.mark.parametrize("beginning", BEGINNINGS)
def test_exits_that_no_outside_message_caused_back_off_even_under_traffic(beginning):
    async def main():
        starts = []
        async with Runtime(Child("a", lambda: Connector(BEGINNINGS[beginning], starts))) as runtime:
            for _ in range(100):
                runtime.ref(Probe, "/a").tell(Probe.ping)
                await asyncio.sleep(0.1)
            return len(starts)

    assert 5 <= simulate(main) <= 10


@pytest.mark.parametrize("as_entity", [False, True])
def test_a_durable_actor_that_crashes_on_its_own_stored_message_backs_off(as_entity):
    starts = []

    class Link(DurableActor[dict[str, int]]):
        async def on_start(self):
            starts.append(None)
            assert len(starts) < 50, "it spins"
            self.ctx.me.tell(Link.connect)

        async def connect(self) -> None:
            raise Boom

        async def wake(self) -> None: ...

    async def main():
        children = [] if as_entity else [Child("link", Link)]
        async with Runtime(*children, store="app.db", entities=[Link]) as runtime:
            if as_entity:
                runtime.entity(Link, "a").tell(Link.wake)
            await asyncio.sleep(10)

    simulate(main)
    assert 5 <= len(starts) <= 10


def test_what_an_outside_message_sets_off_is_restarted_at_once():
    async def main():
        async with Runtime() as runtime:
            ref, loop = await runtime.spawn(lambda: Connector(id, [])), asyncio.get_running_loop()
            for _ in range(10):
                await ref.ask(Connector.relay)
            return await ref.ask(Probe.ping), loop.time()

    async def start():
        return asyncio.get_running_loop().time()

    attempt, now = simulate(main)
    assert attempt == 11 and now - simulate(start) < 0.05


async def test_an_exit_is_of_its_own_actor_and_not_of_a_later_one_with_its_name():
    exits = []

    class Watcher(Probe):
        async def on_exit(self, exit):
            exits.append(exit)

    async with Runtime() as runtime:
        watcher, old = await runtime.spawn(Watcher), await runtime.spawn(Probe, "a")
        found = runtime.ref(Probe, "/a")
        await old.stop()
        new = await runtime.spawn(Probe, "a")
        first = await old.wait()
        assert [first.of(each) for each in (old, found, new, watcher)] == [True, True, False, False]
        await watcher.ask(Probe.within, lambda ctx: (ctx.watch(new), ctx.watch(old)))
        await new.stop()
        await watcher.ask(Probe.ping)
    assert [(each.of(old), each.of(new)) for each in exits] == [(True, False), (False, True)]
    assert {*exits, first} == {Exit("/a", None)}


@pytest.mark.parametrize("lingers", [0, 0.5, 60])
@pytest.mark.parametrize("again", ["spawn", "add"])
def test_a_spawn_that_timed_out_can_be_tried_again_at_once(lingers, again):
    class Slow(Actor):
        async def on_start(self):
            try:
                await forever()
            finally:
                await asyncio.sleep(lingers)

    async def main():
        async with Runtime() as runtime:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(1):
                    await runtime.spawn(Slow, "a")
            if again == "spawn":
                await runtime.spawn(Probe, "a")
            else:
                await runtime.supervisor("/").add(Child("a", Probe))
            await asyncio.sleep(100)
            return await runtime.ref(Probe, "/a").ask(Probe.ping)

    assert simulate(main) == 1


def test_each_event_for_a_restarting_subscriber_is_heard_or_a_dead_letter():
    news, heard = Topic[int]("news", durable=False), []

    class Hearer(Probe):
        async def on_start(self):
            await asyncio.sleep(0.15)
            self.ctx.subscribe(news, Hearer.hear, where=lambda number: number % 2 == 0)
            await asyncio.sleep(0.15)
            if self.ctx.attempt < 3:
                self.ctx.after(0.1, Probe.fail)

        async def hear(self, number: int):
            heard.append(number)

    async def main():
        async with Runtime() as runtime:
            ref = await runtime.spawn(Hearer)
            for number in range(100):
                await runtime.topic(news).publish(number)
                await asyncio.sleep(0.02)
            await ref.stop()
            await runtime.topic(news).publish(100)
            return [letter.args[0] for letter in runtime.dead_letters()]

    dead = simulate(main)
    assert dead and sorted(dead + heard) == [*range(0, 100, 2)]


@pytest.mark.parametrize("limit", ["own, 0", "own, 1", "runtime's"])
def test_an_actor_whose_on_stop_was_skipped_or_cut_off_exits_with_an_error(limit):
    class Tidy(Actor):
        async def on_stop(self, error):
            await forever()

    async def main():
        async with Runtime(shutdown=0) as runtime:
            options = {} if limit == "runtime's" else {"shutdown": int(limit[-1])}
            ref = await runtime.spawn(Tidy, **options)
            ending = asyncio.ensure_future(ref.wait())
            await rest()
            if options:
                await ref.stop()
        return (await ending).error

    assert "shutdown time" in str(simulate(main))


async def test_the_crash_event_has_the_arguments_and_the_log_does_not(caplog):
    class Fragile(Probe):
        async def take(self, *args, **kwargs):
            raise Boom

    secret = "hunter" + "2"
    async with Runtime() as runtime:
        crashes, ref = record(runtime, "crashed"), await runtime.spawn(Fragile)
        gate = await occupy(ref)
        ref.tell(Probe.ping)
        ref.tell(Fragile.take, secret)
        gate.set()
        with suppress(ActorCrashed):
            await ref.ask(Fragile.take, 1, 2, key=secret)
        await rest()
    calls = [(each.args, each.kwargs) for each in crashes]
    assert calls == [((secret,), {}), ((1, 2), {"key": secret})]
    assert secret not in caplog.text
