import asyncio
import itertools
import time
from contextlib import nullcontext

import pytest

from regrow import Child, DefinitionError, Mailbox, Runtime, Scheduling, context, cooperate
from tests.actors.support import Probe

ENDLESS_SLICE = 600  # so that only fuel ends a turn, however slow the machine


def runs(notes):
    return [f"{name}{len(list(group))}" for name, group in itertools.groupby(notes)]


async def test_a_turn_ends_after_fuel_times_weight_messages():
    notes = []
    async with Runtime(scheduling=Scheduling(fuel=4, slice=ENDLESS_SLICE)) as runtime:
        light, heavy = await runtime.spawn(Probe), await runtime.spawn(Probe, weight=3)
        for _ in range(10):
            light.tell(Probe.note, notes, "light")
        for _ in range(30):
            heavy.tell(Probe.note, notes, "heavy")
    assert runs(notes) == ["light4", "heavy12", "light4", "heavy12", "light2", "heavy6"]


async def test_a_spent_slice_ends_the_turn_and_gives_the_host_a_pass():
    notes = []

    def slow(ctx):
        time.sleep(0.002)
        notes.append(ctx.key)

    async with Runtime() as runtime:
        for name in "ab":
            ref = await runtime.spawn(Probe, name)
            for _ in range(3):
                ref.tell(Probe.within, slow)
        while notes.count("b") < 3:
            notes.append("-")
            await asyncio.sleep(0)
    assert "".join(notes).strip("-") == "a-b-a-b-a-b"


async def telling_itself(me, sink, going):
    if going:
        me.tell(Probe.do, telling_itself, me, sink, going)


async def sending(me, sink, going):
    while going:
        await sink.send(Probe.ping)


async def asking(me, sink, going):
    while going:
        await sink.ask(Probe.ping)


async def cooperating(me, sink, going):
    while going:
        await cooperate()


@pytest.mark.parametrize("hog", [telling_itself, sending, asking, cooperating])
async def test_an_endlessly_busy_actor_starves_neither_the_host_nor_another_actor(runtime, hog):
    busy, other = await runtime.spawn(Probe), await runtime.spawn(Probe)
    going = [True]
    busy.tell(Probe.do, hog, busy, await runtime.spawn(Probe, mailbox=Mailbox(None)), going)
    for _ in range(3):
        await asyncio.sleep(0.001)
        assert await other.ask(Probe.ping) == 1
    going.clear()
    assert await busy.ask(Probe.ping) == 1


async def test_a_host_that_sends_in_a_tight_loop_lets_the_actor_run(runtime):
    ref, notes = await runtime.spawn(Probe, mailbox=Mailbox(None)), []
    for _ in range(1_000_000):
        await ref.send(Probe.note, notes, None)
        if notes:
            break
    assert notes


async def test_cooperate_does_not_yield_while_the_slice_lasts():
    async def work():
        passed = []
        asyncio.get_running_loop().call_soon(passed.append, True)
        for _ in range(100):
            await cooperate()
        return bool(passed)

    async with Runtime(scheduling=Scheduling(slice=ENDLESS_SLICE)) as runtime:
        assert await (await runtime.spawn(Probe)).ask(Probe.do, work) is False
        assert await work() is True  # outside an actor it always does


@pytest.mark.parametrize("pause", [cooperate, lambda: asyncio.sleep(0)], ids=["cooperate", "sleep"])
async def test_busy_handlers_that_yield_resume_one_to_a_pass_of_the_host(runtime, pause):
    notes = []

    async def grind():
        for _ in range(3):
            time.sleep(0.0012)
            await pause()
            notes.append("actor")

    for _ in range(5):
        (await runtime.spawn(Probe)).tell(Probe.do, grind)
    while notes.count("actor") < 15:
        notes.append("host")
        await asyncio.sleep(0)
    assert {run for run in runs(notes) if run.startswith("actor")} == {"actor1"}


async def test_calls_yield_exactly_when_the_manual_says(script):
    async def yields(call):
        passed = []
        asyncio.get_running_loop().call_soon(passed.append, True)
        await call
        return bool(passed)

    async def work():
        ctx, root = context(), runtime.supervisor("/")
        assert not await yields(ctx.spawn(Probe))
        assert await yields(ctx.spawn(script.factory))
        assert await yields(ctx.enter(nullcontext()))
        assert await yields(bare.ask(Probe.ping))
        assert not await yields(bare.stop())
        assert not await yields(bare.wait())
        assert not await yields(hooked.send(Probe.ping))
        assert await yields(hooked.send(Probe.ping))  # it is full
        assert await yields(hooked.stop())
        assert not await yields(root.add(Child("added", Probe)))
        assert not await yields(root.remove("added"))
        assert await yields(root.add(script.child("added")))
        assert not await yields(ctx.me.stop())

    async with Runtime(scheduling=Scheduling(slice=ENDLESS_SLICE)) as runtime:
        bare = await runtime.spawn(Probe)
        hooked = await runtime.spawn(script.factory, mailbox=Mailbox(1))
        await (await runtime.spawn(Probe)).ask(Probe.do, work)


async def test_idle_actors_own_no_task(runtime):
    before = len(asyncio.all_tasks())
    for _ in range(50):
        await (await runtime.spawn(Probe)).ask(Probe.do, asyncio.sleep, 0)
    assert len(asyncio.all_tasks()) <= before + 2


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="it came with Python 3.12")
def test_a_hosts_eager_task_factory_changes_nothing(script):
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        async with Runtime(*script.children("ab")) as runtime:
            a, b = runtime.ref(Probe, "/a"), runtime.ref(Probe, "/b")
            a.tell(Probe.fail)
            return await a.ask(Probe.do, lambda: asyncio.gather(b.ask(Probe.ping), cooperate()))

    assert asyncio.run(main()) == [1, None]  # not on uvloop, which on 3.13.0 cannot use the factory
    assert script.take() == "start a, start b, stop a, start a, stop b, stop a"


@pytest.mark.parametrize("options", [{"fuel": 0}, {"slice": 0}, {"slice": "1ms"}])
def test_bad_scheduling_is_refused(options):
    with pytest.raises(DefinitionError, match="Scheduling"):
        Scheduling(**options)
