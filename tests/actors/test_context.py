import asyncio
import logging
import time
from contextlib import asynccontextmanager, suppress
from datetime import timedelta

import anyio
import pytest

from regrow import (
    ActorCrashed,
    ActorStopped,
    Conflict,
    DefinitionError,
    Mailbox,
    NotFound,
    ResourceExhausted,
    Runtime,
    context,
)
from tests.actors.support import Boom, Probe, begun, crash, forever, occupy, paths, record, rest
from tests.waiting import now, simulated


class Watcher(Probe):
    def __init__(self, exits):
        self.exits = exits

    async def on_exit(self, exit):
        self.exits.append((exit.path, type(exit.error).__name__))


@asynccontextmanager
async def logged(log, name):
    log.append(f"enter {name}")
    try:
        yield name
    finally:
        await asyncio.sleep(0)
        log.append(f"leave {name}")


async def test_ctx_knows_who_it_is_and_what_the_runtime_was_given(caplog):
    async with Runtime(resources={dict: {"url": "here"}}) as runtime:
        ref = await runtime.spawn(Probe, "a")
        await crash(ref)
        ctx = await ref.ask(Probe.within, lambda ctx: context())
        assert (ctx.me, ctx.key, ctx.attempt, ctx.ref(Probe, "/a")) == (ref, "a", 2, ref)
        assert ctx.resource(dict) == {"url": "here"}
        with pytest.raises(NotFound, match=r"resources=\{list: "):
            ctx.resource(list)
        with caplog.at_level(logging.INFO, "regrow"):
            ctx.log.info("sold", name="tea\nforged")
        assert caplog.messages[-1] == r"sold actor=/a name='tea\nforged'"


async def test_what_needs_an_actor_a_step_or_a_store_says_so(runtime):
    ref = await runtime.spawn(Probe)
    ctx = await ref.ask(Probe.within, lambda ctx: ctx)
    with pytest.raises(DefinitionError, match="only inside an actor"):
        context()
    with pytest.raises(DefinitionError, match="is no step"):
        ctx.spend("network", 1)
    with pytest.raises(DefinitionError, match="needs a DurableActor"):
        await ctx.save()
    with pytest.raises(DefinitionError, match="needs a DurableActor"):
        ref.once("key")
    with pytest.raises(TypeError, match="takes a function"):
        ctx.task(forever())
    await crash(ref)
    with pytest.raises(ActorStopped, match="can own nothing"):
        ctx.task(forever)


async def test_ctx_stop_ends_it_after_this_message_and_buries_the_rest(runtime):
    ref = await runtime.spawn(Probe)
    ref.tell(Probe.quit)
    ref.tell(Probe.ping)
    assert (await ref.wait()).error is None
    assert [letter.message for letter in runtime.dead_letters()] == ["ping"]


async def test_a_child_lives_below_its_parent_and_restarts_by_itself(runtime):
    parent = await runtime.spawn(Probe, "parent")
    ctx = await parent.ask(Probe.within, lambda ctx: ctx)
    child = await ctx.spawn(Probe, "kid")
    assert child == runtime.ref(Probe, "/parent/kid")
    with pytest.raises(Conflict):
        await ctx.spawn(Probe, "kid")
    await crash(child)
    assert (await child.ask(Probe.ping), await parent.ask(Probe.ping)) == (2, 1)
    await child.stop()
    await ctx.spawn(Probe, "kid")


async def test_a_failed_spawn_is_raised_and_leaves_nothing(runtime, script):
    script.bad_starts["a"] = 1
    with pytest.raises(ActorCrashed, match="/a failed to start"):
        await runtime.spawn(script.factory, "a")
    with pytest.raises(ActorCrashed, match="ZeroDivisionError"):
        await runtime.spawn(lambda: 1 / 0, "a")
    with pytest.raises(DefinitionError, match="not an Actor"):
        await runtime.spawn(dict, "a")
    assert (paths(runtime), script.take()) == ([], "fail a")


@pytest.mark.parametrize("restart", ["transient", "permanent"])
async def test_a_cancelled_spawn_leaves_nothing(runtime, script, restart):
    script.cues["start a"] = lambda ctx: asyncio.sleep(0)
    for passes in range(8):
        spawning = await begun(runtime.spawn(script.factory, "a", restart=restart))
        for _ in range(passes):
            await asyncio.sleep(0)
        if not spawning.cancel():
            await runtime.supervisor("/").remove("a")
        await rest()
        assert paths(runtime) == []


async def test_actors_nest_a_hundred_deep_and_no_deeper(runtime):
    top = ref = await runtime.spawn(Probe)
    for _ in range(100):
        ref = await ref.ask(Probe.do, lambda: context().spawn(Probe))
    with pytest.raises(ActorCrashed) as caught:
        await ref.ask(Probe.do, lambda: context().spawn(Probe))
    assert isinstance(caught.value.__cause__, ResourceExhausted)
    await top.stop()
    assert paths(runtime) == []


async def test_all_that_an_instance_owns_is_gone_before_the_next_starts(runtime, script):
    async def poll():
        try:
            await forever()
        finally:
            script.log.append("task ended")

    async def equip(ctx):
        if ctx.attempt == 1:
            assert await ctx.enter(logged(script.log, "db")) == "db"
            await ctx.enter(logged(script.log, "cache"))
            ctx.task(poll)
            await ctx.spawn(script.factory, "kid")

    script.cues["start a"] = equip
    ref = await runtime.spawn(script.factory, "a")
    script.take()
    await crash(ref)
    assert script.take() == "stop kid, task ended, stop a, leave cache, leave db, start a"
    assert isinstance(script.errors["a"], Boom) and script.errors["kid"] is None


async def test_what_a_failed_start_entered_is_left_and_on_stop_is_skipped(runtime, script):
    async def equip_and_fail(ctx):
        await ctx.enter(logged(script.log, "db"))
        raise Boom

    script.cues["start a"] = equip_and_fail
    with pytest.raises(ActorCrashed):
        await runtime.spawn(script.factory, "a")
    assert script.take() == "start a, enter db, leave db"


async def test_an_error_on_entering_is_the_callers_and_a_cancel_unwinds_the_entry(runtime):
    ctx, log = await (await runtime.spawn(Probe)).ask(Probe.within, lambda ctx: ctx), []

    @asynccontextmanager
    async def connecting(work):
        async with logged(log, "socket"):
            yield await work()

    with pytest.raises(Boom):
        await ctx.enter(connecting(Probe().fail))
    entering = await begun(ctx.enter(connecting(forever)))
    await rest()
    entering.cancel()
    await rest()
    assert log == ["enter socket", "leave socket"] * 2
    assert await ctx.me.ask(Probe.ping) == 1


@pytest.mark.parametrize("make", [asyncio.TaskGroup, anyio.create_task_group])
@simulated
async def test_an_entered_task_group_ends_with_the_actor_and_its_failure_is_a_crash(make):
    async def start(work):
        group = await context().enter(make())
        group.create_task(work()) if make is asyncio.TaskGroup else group.start_soon(work)

    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe)
        await ref.ask(Probe.do, start, forever)
        await ref.stop()
        assert now() == 0
        brief = await runtime.spawn(Probe, restart="temporary")
        brief.tell(Probe.do, start, Probe().fail)
        assert isinstance((await brief.wait()).error.exceptions[0], Boom)


async def test_a_task_runs_beside_the_mailbox_and_only_its_failure_is_a_crash(runtime):
    ref = await runtime.spawn(Probe, restart="temporary")
    await ref.ask(Probe.within, lambda ctx: ctx.task(rest))
    task = await ref.ask(Probe.within, lambda ctx: ctx.task(forever))
    assert await ref.ask(Probe.ping) == 1
    task.cancel()
    await rest()
    await ref.ask(Probe.within, lambda ctx: ctx.task(Probe().fail))
    assert isinstance((await ref.wait()).error, Boom)


async def test_every_failure_of_a_task_is_reported_even_during_another(runtime):
    ref, crashes = await runtime.spawn(Probe), record(runtime, "crashed")

    async def fail_twice():
        context().task(lambda: Probe().fail(KeyError))
        context().task(lambda: Probe().fail(IndexError))
        await forever()

    ref.tell(Probe.do, fail_twice)
    await rest()
    assert {type(event.error) for event in crashes} == {KeyError, IndexError}


@simulated
async def test_a_task_that_ignores_its_cancellation_is_abandoned_and_ends_with_the_runtime():
    async def stubborn():
        while True:
            with suppress(asyncio.CancelledError):
                await forever()

    before = asyncio.all_tasks()
    async with Runtime() as runtime:
        ref, abandoned = await runtime.spawn(Probe, shutdown=2), record(runtime, "abandoned")
        other = await runtime.spawn(Probe, shutdown=0)
        other.tell(Probe.do, stubborn)
        await ref.ask(Probe.within, lambda ctx: ctx.task(stubborn))
        await ref.stop()
        assert (now(), [event.message for event in abandoned]) == (3, ["task"])
    assert asyncio.all_tasks() == before


async def test_a_watcher_hears_once_of_each_end_but_not_of_restarts(runtime):
    exits = []
    watcher = await runtime.spawn(lambda: Watcher(exits), mailbox=Mailbox(1))
    a, b = await runtime.spawn(Probe, "a"), await runtime.spawn(Probe, "b", restart="temporary")
    for other in (a, a, b):
        await watcher.ask(Probe.within, lambda ctx, other=other: ctx.watch(other))
    gate = await occupy(watcher)
    watcher.tell(Probe.ping)  # now it is full, and notices need no room
    await crash(a)
    await crash(b)
    await a.stop()
    gate.set()
    await watcher.ask(Probe.within, lambda ctx: ctx.watch(b))  # it has ended already
    await rest()
    assert exits == [("/b", "Boom"), ("/a", "NoneType"), ("/b", "Boom")]


async def test_a_watch_and_its_queued_notice_end_with_the_instance(runtime):
    exits = []
    watcher = await runtime.spawn(lambda: Watcher(exits))
    a, b = await runtime.spawn(Probe), await runtime.spawn(Probe)
    await watcher.ask(Probe.within, lambda ctx: (ctx.watch(a), ctx.watch(b)))
    await occupy(watcher)
    await a.stop()
    watcher.kill()
    await watcher.ask(Probe.ping)
    await b.stop()
    await rest()
    assert (exits, runtime.dead_letters()) == ([], [])


@simulated
async def test_after_fires_once_and_every_keeps_its_beat_until_cancelled():
    fired = []

    async def mark(name):
        fired.append((name, now()))
        await asyncio.sleep(0.25)

    def arm(ctx):
        ctx.after(timedelta(seconds=3), Probe.do, mark, "after")
        ctx.after(1, Probe.do, mark, "never").cancel()
        return ctx.every(2, Probe.do, mark, "every")

    async with Runtime() as runtime:
        every = await (await runtime.spawn(Probe)).ask(Probe.within, arm)
        await asyncio.sleep(7)
        every.cancel()
        await asyncio.sleep(60)
    assert fired == [("every", 2), ("after", 3), ("every", 4), ("every", 6)]


@simulated
async def test_cancelling_a_timer_takes_back_a_tick_that_is_already_queued():
    async with Runtime() as runtime:
        ref, notes = await runtime.spawn(Probe), []
        timer = await ref.ask(Probe.within, lambda ctx: ctx.after(1, Probe.note, notes, "tick"))
        gate = await occupy(ref)
        await asyncio.sleep(2)
        assert runtime.actors()[0].queued == 1
        timer.cancel()
        gate.set()
    assert notes == []


async def test_a_timer_is_never_early_and_checks_its_arguments(runtime):
    ctx = await (await runtime.spawn(Probe)).ask(Probe.within, lambda ctx: ctx)
    fired = asyncio.Queue()
    for _ in range(10):
        armed = time.monotonic()
        ctx.after(0.0014, Probe.within, lambda ctx: fired.put_nowait(time.monotonic()))
        assert await fired.get() - armed >= 0.0014
    with pytest.raises(DefinitionError, match="The period is zero"):
        ctx.every(0, Probe.ping)
    with pytest.raises(TypeError, match="hook"):
        ctx.after(1, Probe.on_start)


@simulated
async def test_ticks_coalesce_so_a_slow_handler_cannot_starve_a_stop():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe)
        await ref.ask(Probe.within, lambda ctx: ctx.every(0.01, Probe.do, asyncio.sleep, 0.05))
        await asyncio.sleep(5)
        assert runtime.actors()[0].queued <= 1
    assert now() <= 5.06


@simulated
async def test_after_three_crashes_one_timer_is_live_and_no_stale_tick_arrives(script):
    async def arm(ctx):
        ctx.every(1, Probe.note, ticks, ctx.attempt)

    ticks, script.cues["start a"] = [], arm
    async with Runtime() as runtime:
        ref = await runtime.spawn(script.factory, "a")
        for _ in range(3):
            await occupy(ref)
            await asyncio.sleep(1.5)
            ref.kill()
        await asyncio.sleep(3.5)
        assert (ticks, runtime.dead_letters()) == ([4, 4, 4], [])
