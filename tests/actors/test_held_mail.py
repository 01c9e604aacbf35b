import asyncio
from functools import partial

import pytest

from regrow import (
    ActorCrashed,
    ActorStopped,
    Deadlock,
    DurableActor,
    Mailbox,
    MailboxFull,
    Pool,
    Runtime,
    context,
)
from regrow.testing import simulate, until_idle
from tests.actors.support import Probe, begun, occupy, rest


class Link(Probe):
    def __init__(self, seen):
        self.seen = seen

    async def on_start(self):
        await asyncio.sleep(0)
        self.ctx.hold(Link.push, Link.pull)

    async def push(self, value):
        self.seen.append(value)

    async def pull(self, value):
        self.seen.append(value)

    async def other(self, value):
        self.seen.append(value)

    async def up(self, *messages):
        self.ctx.release(*messages)


async def link_of(runtime, kind=Link, **options):
    seen = []
    return await runtime.spawn(partial(kind, seen), **options), seen


def buried(runtime):
    return [letter.args[0] for letter in runtime.dead_letters()]


async def test_others_pass_held_mail_and_released_mail_takes_its_old_place(runtime):
    link, seen = await link_of(runtime)
    for value, message in enumerate([Link.push, Link.pull, Link.other, Link.push]):
        link.tell(message, value)
    await until_idle(runtime)
    assert seen == [2]
    link.tell(Link.within, lambda ctx: (ctx.release(Link.push), ctx.release(Link.pull)))
    link.tell(Link.other, 4)
    await link.ask(Link.push, 5)
    assert seen == [2, 0, 1, 3, 4, 5]


async def test_a_hold_takes_in_mail_that_is_queued_and_a_task_may_release_it(runtime):
    link, seen = await link_of(runtime)
    await link.ask(Link.up)
    link.tell(Link.within, lambda ctx: ctx.hold(Link.other))
    link.tell(Link.other, 1)
    await link.ask(Link.push, 2)
    gate = asyncio.Event()

    async def release():
        await gate.wait()
        context().release()

    await link.ask(Link.within, lambda ctx: ctx.task(release))
    gate.set()
    await link.ask(Link.other, 3)
    assert seen == [2, 1, 3]


async def test_held_mail_outlasts_a_restart_and_a_hold_does_not(runtime):
    link, seen = await link_of(runtime, mailbox=Mailbox(2))
    await link.ask(Link.within, lambda ctx: ctx.hold(Link.other))
    link.tell(Link.other, 0)
    asker = await begun(link.ask(Link.push, 1))
    link.kill()
    link.tell(Link.ping)
    await rest()
    assert seen == [0]
    link.tell(Link.up)
    await asker
    assert seen == [0, 1]


@pytest.mark.parametrize(
    ("overflow", "kept", "lost"),
    [("raise", [0, 1], []), ("drop_new", [0, 1], [2]), ("drop_old", [1, 2], [0])],
)
async def test_held_mail_overflows_in_a_room_of_its_own(runtime, overflow, kept, lost):
    link, seen = await link_of(runtime, mailbox=Mailbox(2, overflow))
    gate = await occupy(link)
    link.tell(Link.other, "passes")
    link.tell(Link.push, 0)
    link.tell(Link.pull, 1)
    if overflow == "raise":
        with pytest.raises(MailboxFull, match="holds push back"):
            link.tell(Link.push, 2)
    else:
        link.tell(Link.push, 2)
    waiting = [await begun(link.send(Link.push, value)) for value in (3, 4, 5)]
    waiting.pop(1).cancel()
    link.tell(Link.up)
    gate.set()
    await asyncio.gather(*waiting)
    await until_idle(runtime)
    assert (seen, buried(runtime)) == (["passes", *kept, 3, 5], lost)


async def test_at_a_stop_held_mail_is_refused_or_a_dead_letter(runtime):
    link, seen = await link_of(runtime)
    link.tell(Link.push, 1)
    asker = await begun(link.ask(Link.push, 2))
    link.tell(Link.other, 3)
    await link.stop()
    with pytest.raises(ActorStopped):
        await asker
    assert (seen, buried(runtime)) == ([3], [1])


async def test_a_release_during_the_drain_lets_held_mail_be_handled(runtime):
    link, seen = await link_of(runtime)
    link.tell(Link.push, 1)
    link.tell(Link.up)
    await link.stop()
    assert seen == [1]


def test_held_ticks_count_as_one():
    async def main():
        async with Runtime() as runtime:
            link, seen = await link_of(runtime)
            await link.ask(Link.within, lambda ctx: ctx.every(1, Link.push, "tick"))
            taken_back = await link.ask(Link.within, lambda ctx: ctx.after(1, Link.pull, "no"))
            await asyncio.sleep(5.5)
            taken_back.cancel()
            link.tell(Link.up)
            await asyncio.sleep(0.1)
            assert seen == ["tick"]

    simulate(main)


async def test_waiting_for_held_mail_is_a_deadlock_only_in_a_cycle(runtime):
    link, seen = await link_of(runtime)
    client = await runtime.spawn(Probe)
    asker = await begun(client.ask(Probe.do, link.ask, Link.push, 1))
    await rest()
    with pytest.raises(ActorCrashed) as crash:
        await link.ask(Link.do, client.ask, Probe.ping)
    assert isinstance(crash.value.__cause__, Deadlock)
    link.tell(Link.up)
    await asker
    assert seen == [1]


async def test_a_hold_needs_messages_of_a_plain_actor():
    class Stored(DurableActor[int]):
        async def wait(self) -> None:
            self.ctx.hold(Stored.wait)

    async with Runtime(store=":memory:", entities=[Stored]) as runtime:
        probe = await runtime.spawn(Probe)
        for wrong, why in [((), "needs the messages"), ((Link.push,), "has no message")]:
            with pytest.raises(ActorCrashed, match=why):
                await probe.ask(Probe.within, lambda ctx, wrong=wrong: ctx.hold(*wrong))
        with pytest.raises(ActorCrashed, match=r"DefinitionError.*plain actors"):
            await runtime.entity(Stored, "a").ask(Stored.wait)


async def test_a_pool_counts_held_mail_as_load():
    async with Runtime(Pool("pool", Probe, size=2)) as runtime:
        holding, notes = runtime.ref(Probe, "/pool/1"), []
        await holding.ask(Probe.within, lambda ctx: ctx.hold(Probe.note))
        for _ in range(3):
            holding.tell(Probe.note, notes, "held")
        gate = await occupy(runtime.ref(Probe, "/pool/2"))
        for number in range(2):
            runtime.ref(Probe, "/pool").tell(Probe.note, notes, number)
        gate.set()
        await until_idle(runtime)
        assert notes == [0, 1]


def test_a_stop_during_a_restart_drains_what_only_the_last_instance_held():
    class Once(Probe):
        async def on_start(self):
            await asyncio.sleep(1)

    async def main():
        async with Runtime() as runtime:
            probe, notes = await runtime.spawn(Once), []
            await probe.ask(Probe.within, lambda ctx: ctx.hold(Probe.note))
            probe.tell(Probe.note, notes, 1)
            probe.kill()
            await asyncio.sleep(0.5)
            await probe.stop()
            assert (notes, runtime.dead_letters()) == ([1], [])

    simulate(main)
