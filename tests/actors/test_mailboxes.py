"""Overflow, back-pressure, and mail that meets a stop."""

import asyncio
import contextlib

import pytest

from regrow import ActorStopped, DefinitionError, Mailbox, MailboxFull, Runtime, context
from tests.actors.support import Probe, begun, forever, occupy, rest
from tests.waiting import now, simulated


async def full(runtime, notes, overflow="raise", **options):
    """A busy actor whose mailbox holds notes 0 and 1, and no more; and the gate that frees it."""
    ref = await runtime.spawn(Probe, "a", mailbox=Mailbox(2, overflow), **options)
    gate = await occupy(ref)
    for n in range(2):
        ref.tell(Probe.note, notes, n)
    return ref, gate


async def test_a_tell_to_a_full_mailbox_raises_by_default(runtime):
    notes = []
    ref, gate = await full(runtime, notes)
    with pytest.raises(MailboxFull, match="/a holds its 2 messages"):
        ref.tell(Probe.note, notes, 2)
    gate.set()
    await ref.stop()
    assert (notes, runtime.dead_letters()) == ([0, 1], [])


@pytest.mark.parametrize(
    "overflow, kept, dropped", [("drop_new", [0, 1], [2, 3]), ("drop_old", [2, 3], [0, 1])]
)
async def test_a_dropped_message_is_a_dead_letter(runtime, overflow, kept, dropped):
    notes = []
    ref, gate = await full(runtime, notes, overflow)
    ref.tell(Probe.note, notes, 2)
    ref.tell(Probe.note, notes, 3)
    gate.set()
    await ref.stop()
    assert (notes, [letter.args[1] for letter in runtime.dead_letters()]) == (kept, dropped)


async def test_an_ask_that_is_dropped_for_a_newer_message_is_told_so(runtime):
    ref = await runtime.spawn(Probe, mailbox=Mailbox(1, "drop_old"), shutdown=0)
    await occupy(ref)
    asking = await begun(ref.ask(Probe.ping))
    ref.tell(Probe.ping)
    with pytest.raises(MailboxFull):
        await asking


async def test_a_class_sets_a_mailbox_that_subclasses_inherit_and_a_spawn_overrides(runtime):
    class Small(Probe, mailbox=Mailbox(1, "drop_new")): ...

    class Heir(Small): ...

    for options in ({}, {"mailbox": Mailbox(None)}):
        ref = await runtime.spawn(Heir, **options)
        for _ in range(3):
            ref.tell(Probe.ping)
    assert [each.queued for each in runtime.actors()] == [1, 3]
    with pytest.raises(DefinitionError, match="from 1 up"):
        Mailbox(0)


async def test_waiting_senders_get_room_first_come_first_served(runtime):
    notes = []
    ref, gate = await full(runtime, notes)
    waiting = [await begun((ref.send, ref.ask)[n % 2](Probe.note, notes, n)) for n in range(2, 8)]
    await rest()
    assert not any(each.done() for each in waiting)
    gate.set()
    await ref.ask(Probe.note, notes, 8)
    assert notes == list(range(9))


async def test_a_sender_that_is_cancelled_while_it_waits_for_room_has_sent_nothing(runtime):
    notes = []
    ref, gate = await full(runtime, notes)
    calls = [(ref.send, 2), (ref.ask, 3), (ref.send, 4)]
    waiting = [await begun(call(Probe.note, notes, n)) for call, n in calls]
    waiting[0].cancel()
    waiting[1].cancel()
    gate.set()
    await ref.ask(Probe.ping)
    assert notes == [0, 1, 4]


async def test_a_stop_needs_no_room_and_refuses_those_who_wait_for_some(runtime):
    notes = []
    ref, gate = await full(runtime, notes)
    waiting = [await begun(call(Probe.note, notes, 2)) for call in (ref.send, ref.ask)]
    stopping = await begun(ref.stop())
    for each in waiting:
        with pytest.raises(ActorStopped, match="/a is stopping"):
            await each
    gate.set()
    await stopping
    assert notes == [0, 1]


async def test_a_fast_sender_is_held_to_the_mailbox_and_others_still_run(runtime):
    slow, other = await runtime.spawn(Probe, mailbox=Mailbox(10)), await runtime.spawn(Probe)
    depths = []

    async def flood():
        while True:
            await slow.send(Probe.do, asyncio.sleep, 0)
            depths.append(runtime.actors()[0].queued)

    flooding = await begun(flood())
    while len(depths) < 200:
        assert await other.ask(Probe.ping) == 1
    flooding.cancel()
    assert max(depths) == 10


async def test_mail_behind_a_stop_is_answered_or_refused_and_both_stops_return(runtime):
    ref = await runtime.spawn(Probe)
    gate = await occupy(ref)
    calls = [ref.ask(Probe.ping), ref.stop(), *(ref.ask(Probe.ping) for _ in range(3)), ref.stop()]
    waiting = [await begun(call) for call in calls]
    gate.set()
    outcomes = await asyncio.gather(*waiting, return_exceptions=True)
    assert [type(each) for each in outcomes] == [int, type(None), *[ActorStopped] * 3, type(None)]
    with pytest.raises(ActorStopped, match="has ended"):
        await ref.send(Probe.ping)


async def test_around_a_drain_sent_is_handled_plus_refused_plus_dead_letters(runtime):
    ref, handled, refused = await runtime.spawn(Probe), [], []
    gate = await occupy(ref)
    for n in range(100):
        if n == 30:
            ref.tell(Probe.fail)  # a crash ends the drain
        if n == 70:
            stopping = await begun(ref.stop())
        try:
            ref.tell(Probe.note, handled, n)
        except ActorStopped:
            refused.append(n)
    gate.set()
    await stopping
    dead = [letter.args[1] for letter in runtime.dead_letters()]
    assert (handled, dead, refused) == ([*range(30)], [*range(30, 70)], [*range(70, 100)])


@pytest.mark.parametrize("ending", ["stop", "kill"])
@simulated
async def test_a_child_that_asks_its_stopping_parent_is_refused_promptly(ending):
    async with Runtime() as runtime:
        parent = await runtime.spawn(Probe, restart="temporary")
        child = await parent.ask(Probe.do, lambda: context().spawn(Probe))

        async def ask_later():
            await asyncio.sleep(1)
            with pytest.raises(ActorStopped):
                await parent.ask(Probe.ping)
            return "refused"

        asking = await begun(child.ask(Probe.do, ask_later))
        parent.kill() if ending == "kill" else await parent.stop()
        await parent.wait()
        assert (await asking, now()) == ("refused", 1)


async def test_leaving_the_runtime_handles_the_queued_mail_first():
    notes = []
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe)
        for n in range(500):
            ref.tell(Probe.note, notes, n)
    assert notes == list(range(500))


@simulated
async def test_a_parent_that_is_slow_to_die_takes_its_children_with_it():
    async def linger():
        with contextlib.suppress(asyncio.CancelledError):
            await forever()
        await asyncio.sleep(0.5)

    async with Runtime() as runtime:
        parent = await runtime.spawn(Probe, shutdown=1)
        child = await parent.ask(Probe.do, lambda: context().spawn(Probe))
        parent.tell(Probe.do, linger)
        await parent.stop()
        assert "was killed" in str((await child.wait()).error) and now() == 1.5


async def test_no_mail_is_lost_after_a_crash_on_the_last_queued_message(runtime):
    ref, notes = await runtime.spawn(Probe), []
    ref.tell(Probe.note, notes, 0)
    ref.tell(Probe.fail)
    await rest()
    ref.tell(Probe.note, notes, 1)
    ref.tell(Probe.note, notes, 2)
    await ref.stop()
    assert notes == [0, 1, 2]
