import asyncio
import sqlite3
import time
from contextlib import closing
from functools import partial
from weakref import WeakSet

import pytest

from regrow import (
    Child,
    DefinitionError,
    DurableActor,
    Flow,
    Mailbox,
    Pool,
    Runtime,
    workflow,
)
from regrow.testing import simulate, until_idle
from tests.actors.support import Probe, begun, crash, occupy


def simulated(test):
    def run():
        simulate(test)

    return run


def buried(runtime):
    return [letter.args[1] for letter in runtime.dead_letters()]


@simulated
async def test_a_message_that_has_not_begun_in_time_is_withdrawn():
    async with Runtime() as runtime:
        probe, notes = await runtime.spawn(Probe, mailbox=Mailbox(4)), []
        timed, gate = probe.within(1), await occupy(probe)
        assert timed == probe
        timed.tell(Probe.note, notes, "told")
        await timed.send(Probe.note, notes, "sent")
        cancelled = await begun(timed.ask(Probe.note, notes, "cancelled"))
        cancelled.cancel()
        calls = [call(Probe.note, notes, "no") for call in (timed.ask, timed.ask, timed.send)]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            assert outcome is None or "It was withdrawn" in str(outcome)
        await asyncio.sleep(1)
        gate.set()
        await timed.ask(Probe.note, notes, "in time")
        assert notes == ["in time"]
        assert {"told", "sent", "cancelled"} <= set(buried(runtime))


@simulated
async def test_a_handler_that_has_begun_goes_on_and_so_does_a_stop():
    async with Runtime() as runtime:
        probe = await runtime.spawn(Probe)
        with pytest.raises(TimeoutError, match="did not answer do within 1 s"):
            await probe.within(1).ask(Probe.do, asyncio.sleep, 4)
        for ending in (probe.within(1).wait, probe.within(1).stop):
            with pytest.raises(TimeoutError, match="did not end"):
                await ending()
        assert (await probe.wait()).error is None


async def test_a_message_does_not_begin_late_because_the_loop_was_blocked(runtime):
    probe, notes = await runtime.spawn(Probe), []
    probe.tell(Probe.within, lambda _: time.sleep(0.02))
    with pytest.raises(TimeoutError, match="withdrawn"):
        await probe.within(0.01).ask(Probe.note, notes, 1)
    await until_idle(runtime)
    assert (notes, buried(runtime)) == ([], [])


@simulated
async def test_held_mail_and_a_pools_mail_expire_too():
    async with Runtime(Pool("pool", Probe, size=1)) as runtime:
        pool, notes = runtime.ref(Probe, "/pool"), []
        await pool.ask(Probe.within, lambda ctx: ctx.hold(Probe.note))
        with pytest.raises(TimeoutError, match="/pool did not begin note"):
            await pool.within(1).ask(Probe.note, notes, 1)
        await pool.ask(Probe.within, lambda ctx: ctx.release())
        await until_idle(runtime)
        assert notes == []


class Tally(DurableActor[int]):
    async def add(self, count: int, pause: float = 0) -> int:
        await asyncio.sleep(pause)
        self.state += count
        return self.state


@simulated
async def test_a_durable_actor_or_an_entity_withdraws_stored_mail_too():
    async with Runtime(Child("t", Tally), store=":memory:", entities=[Tally]) as runtime:
        for tally in (runtime.ref(Tally, "/t"), runtime.entity(Tally, "a")):
            timed = tally.within(1)
            await tally.send(Tally.add, 1, 5)
            timed.tell(Tally.add, 10)
            await timed.send(Tally.add, 100)
            for keyed in (timed, timed.once("k"), tally.once("k").within(1)):
                with pytest.raises(TimeoutError, match="withdrawn"):
                    await keyed.ask(Tally.add, 1000)
            assert await tally.once("k").ask(Tally.add, 2) == 3
            assert await timed.once("k").ask(Tally.add, 2) == 3
        assert [letter.kwargs["count"] for letter in runtime.dead_letters()] == [10, 100] * 2
        await runtime.redeliver(runtime.dead_letters()[-1].id)
        await until_idle(runtime)
        assert await tally.ask(Tally.add, 0) == 103


async def test_a_deadline_holds_in_the_process_that_takes_the_message(store):
    async with Runtime(store=store) as client:
        with pytest.raises(TimeoutError):
            await client.entity(Tally, "a").within(0.01).ask(Tally.add, 1)
        await client.entity(Tally, "a").within(60).send(Tally.add, 2)
    async with Runtime(store=store, entities=[Tally]) as runtime:
        assert await runtime.entity(Tally, "a").ask(Tally.add, 0) == 2


class Slow(Probe):
    async def nap(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


@workflow
async def impatient(flow: Flow) -> str:
    slow = flow.ref(Slow, "/slow").within(1)
    with pytest.raises(DefinitionError, match="Ask in a step"):
        assert slow.alive
    with pytest.raises(DefinitionError, match="race the call"):
        await flow.entity(Tally, "a").within(1).ask(Tally.add, 1)
    try:
        await slow.ask(Slow.nap, 2)
    except TimeoutError:
        await flow.sleep(3600)
        return "timed out"
    return "answered"


@simulated
async def test_in_a_body_a_timeout_is_recorded_like_any_outcome():
    make = partial(Runtime, store=":memory:", entities=[Tally], workflows=[impatient])
    async with make(Child("slow", Slow)) as runtime:
        run = runtime.run(impatient)
        await run.start()
        assert await run.result() == "timed out"


async def test_a_ref_is_alive_until_its_actor_has_ended_for_good():
    async with Runtime(Pool("pool", Probe, size=1), store=":memory:", entities=[Tally]) as runtime:
        probe = await runtime.spawn(Probe)
        await crash(probe)
        stored = await runtime.spawn(Tally, "t")
        ending = [probe, probe.within(1), stored, stored.once("k")]
        lasting = [runtime.ref(Probe, "/pool"), runtime.entity(Tally, "a")]
        assert all(ref.alive for ref in ending + lasting)
        await asyncio.gather(probe.stop(), stored.stop(), lasting[1].stop())
        assert [ref.alive for ref in ending + lasting] == [False] * 4 + [True] * 2
    assert not any(ref.alive for ref in lasting)


async def test_a_drain_ends_when_its_last_message_has_expired(runtime):
    probe = await runtime.spawn(Probe)
    probe.within(0).tell(Probe.note, [], 1)
    await probe.stop()
    assert ((await probe.wait()).error, buried(runtime)) == (None, [1])


async def test_a_durable_send_that_times_out_says_whether_it_may_take_effect(store):
    child = Child("t", Tally, mailbox=Mailbox(1))
    async with Runtime(child, store=store, entities=[Tally]) as runtime:
        tally = runtime.ref(Tally, "/t")
        await tally.ask(Tally.add, 1)
        with closing(sqlite3.connect(store)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(TimeoutError, match=r"did not confirm add .* may take effect"):
                await runtime.entity(Tally, "a").within(0.01).send(Tally.add, 1)
            tally.tell(Tally.add, 10)
            with pytest.raises(TimeoutError, match="It was withdrawn"):
                await tally.within(0.01).send(Tally.add, 100)
        assert await tally.ask(Tally.add, 0) == 11
        assert all(letter.path != "/t" for letter in runtime.dead_letters())


@pytest.mark.parametrize("overflow", ["drop_new", "drop_old"])
async def test_a_time_limit_keeps_no_dropped_message_in_memory(runtime, overflow):
    class Payload:
        pass

    probe, kept = await runtime.spawn(Probe, mailbox=Mailbox(2, overflow=overflow)), WeakSet()
    for _ in range(1500):
        kept.add(payload := Payload())
        probe.within(3600).tell(Probe.note, [], payload)
    assert len(kept) < len(runtime.dead_letters()) + 100 < 1500
