"""An actor's own code neither spoils its drain nor loses work in it."""

import asyncio
from contextlib import suppress

import pytest

from regrow import Actor, ActorStopped, Mailbox, Runtime
from regrow.testing import simulate


def test_a_task_that_tells_its_actor_goes_on_serving_the_queued_messages():
    """One task reads a connection. It hands replies to handlers, and tells the actor the rest."""
    handled = []

    class Client(Actor):
        async def on_start(self):
            self.reply = asyncio.Event()
            self.ctx.task(self.read)

        async def read(self):
            while True:
                await asyncio.sleep(0.1)
                self.reply.set()
                self.ctx.me.tell(Client.heartbeat)

        async def heartbeat(self): ...

        async def request(self, n):
            self.reply.clear()
            await self.reply.wait()
            handled.append(n)

    async def main():
        async with Runtime() as rt:
            ref = await rt.spawn(Client)
            for n in range(10):
                ref.tell(Client.request, n)
            await ref.stop()
            return (await ref.wait()).error

    assert (simulate(main), handled) == (None, [*range(10)])


@pytest.mark.parametrize("verb", ["tell", "send"])
def test_what_a_task_tells_its_draining_actor_is_handled_or_a_dead_letter(verb):
    taken, handled = [], []

    class Reader(Actor):
        async def on_start(self):
            self.ctx.task(self.read)

        async def read(self):
            while True:
                await asyncio.sleep(0.05)
                taken.append(n := len(taken))  # off a socket, say
                if verb == "tell":
                    self.ctx.me.tell(Reader.line, n)
                else:
                    await self.ctx.me.send(Reader.line, n)

        async def line(self, n):
            await asyncio.sleep(0.1)
            handled.append(n)

    async def main():
        async with Runtime() as rt:
            ref = await rt.spawn(Reader)
            await asyncio.sleep(1.01)
            await ref.stop()
            return [each.args[0] for each in rt.dead_letters()]

    dead = simulate(main)
    assert handled + dead == taken


def test_a_child_that_feeds_its_draining_parent_does_not_empty_its_source():
    source = asyncio.Queue()
    handled = []

    class Pump(Actor):
        async def pump(self, parent):
            with suppress(ActorStopped):
                while True:
                    await parent.send(Sink.take, await source.get())

    class Sink(Actor, mailbox=Mailbox(5)):
        async def on_start(self):
            (await self.ctx.spawn(Pump)).tell(Pump.pump, self.ctx.me)

        async def take(self, n):
            await asyncio.sleep(0.1)
            handled.append(n)

    async def main():
        for n in range(5000):
            source.put_nowait(n)
        async with Runtime() as rt:
            ref = await rt.spawn(Sink)
            await asyncio.sleep(1)
            await ref.stop()

    simulate(main)
    assert 5000 - source.qsize() - len(handled) <= 2


def test_a_handler_can_still_learn_that_its_actor_is_stopping():
    done = []

    class Batch(Actor):
        async def work(self, items):
            await asyncio.sleep(0.1)
            done.append(items[0])
            try:
                if items[1:]:
                    self.ctx.me.tell(Batch.work, items[1:])
            except ActorStopped:
                done.extend(items[1:])  # finish in this message

    async def main():
        async with Runtime() as rt:
            ref = await rt.spawn(Batch)
            ref.tell(Batch.work, [1, 2, 3])
            await ref.stop()

    simulate(main)
    assert done == [1, 2, 3]


def test_a_refusal_that_a_handler_does_not_catch_goes_to_its_asker_and_crashes_nothing():
    class Relay(Actor):
        async def relay(self, n):
            await asyncio.sleep(0.1)
            self.ctx.me.tell(Relay.take, n)

        async def take(self, n): ...

    async def main():
        async with Runtime() as runtime:
            ref = await runtime.spawn(Relay)
            asks = [asyncio.create_task(ref.ask(Relay.relay, n)) for n in range(3)]
            await asyncio.sleep(0.01)
            await ref.stop()
            errors = await asyncio.gather(*asks, return_exceptions=True)
            assert [type(error) for error in errors] == [ActorStopped] * 3
            assert [each.args for each in runtime.dead_letters()] == [(0,), (1,), (2,)]
            assert (await ref.wait()).error is None

    simulate(main)
