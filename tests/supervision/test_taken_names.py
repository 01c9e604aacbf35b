"""Spawning under a name that is taken."""

import asyncio
import sys
from dataclasses import dataclass
from functools import partial

import pytest

from regrow import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Child,
    Conflict,
    Deadlock,
    DefinitionError,
    DurableActor,
    Pool,
    Runtime,
    Service,
    context,
)
from tests.actors.support import Probe, Scripted, begun, forever, occupy, paths, rest
from tests.waiting import now, simulated


class Other(Actor):
    async def hello(self):
        return "hello"


class Tagged(Probe):
    def __init__(self, tag):
        self.tag = tag

    async def who(self):
        return self.tag


@pytest.fixture(params=["runtime", "actor"])
def home(request):
    """Gives what has the `spawn` under test."""

    async def of(runtime):
        if request.param == "runtime":
            return runtime
        return await (await runtime.spawn(Probe, "parent")).ask(Probe.within, lambda ctx: ctx)

    return of


def a_second(_):
    return asyncio.sleep(1)


@simulated
async def test_a_taken_name_is_a_conflict_unless_the_caller_says_otherwise(home):
    async with Runtime() as runtime:
        spawn = (await home(runtime)).spawn
        await spawn(Probe, "a")
        for options in ({}, {"if_exists": "raise"}):
            with pytest.raises(Conflict, match=r'/a is taken.*if_exists="join"'):
                await spawn(Probe, "a", **options)


@simulated
async def test_callers_that_join_at_once_share_one_actor_and_wait_for_its_start(script, home):
    async def join():
        return await spawn(script.factory, "a", if_exists="join"), now()

    script.cues["start a"] = a_second
    async with Runtime() as runtime:
        spawn = (await home(runtime)).spawn
        joined = await asyncio.gather(*(join() for _ in range(5)))
        assert (script.take(), {time for _, time in joined}) == ("start a", {1})
        await joined[0][0].stop()
        assert [(await ref.wait()).error for ref, _ in joined] == [None] * 5


@pytest.mark.parametrize("how", ["spawn", "add"])
@simulated
async def test_a_joiner_starts_its_own_actor_if_the_first_start_fails(script, how):
    script.bad_starts["a"] = 1
    async with Runtime() as runtime:
        first, second, third = await asyncio.gather(
            runtime.spawn(script.factory, "a")
            if how == "spawn"
            else runtime.supervisor("/").add(script.child("a")),
            *(runtime.spawn(script.factory, "a", if_exists="join") for _ in range(2)),
            return_exceptions=True,
        )
        assert isinstance(first, ActorCrashed)
        assert (await second.ask(Probe.ping), await third.ask(Probe.ping)) == (1, 1)
        assert script.take() == "fail a, start a"


@pytest.mark.parametrize("passes", range(8))
@simulated
async def test_a_joiner_gets_a_live_actor_whenever_the_first_caller_is_cancelled(script, passes):
    async with Runtime() as runtime:
        first = await begun(runtime.spawn(script.factory, "a", if_exists="join"))
        joiners = []
        for _ in range(passes + 1):
            joiners.append(await begun(runtime.spawn(script.factory, "a", if_exists="join")))
        first.cancel()
        await rest()
        assert {await (await each).ask(Probe.ping) for each in joiners} == {1}


@simulated
async def test_a_cancelled_joiner_leaves_the_actor_alone(script):
    script.cues["start a"] = a_second
    async with Runtime() as runtime:
        first = await begun(runtime.spawn(script.factory, "a"))
        (await begun(runtime.spawn(script.factory, "a", if_exists="join"))).cancel()
        assert await (await first).ask(Probe.ping) == 1


@pytest.mark.parametrize(
    "restart, ending, attempt",
    [
        ("transient", "stop", 1),
        ("transient", "quit", 1),
        ("transient", "kill", 2),
        ("temporary", "kill", 1),
        ("permanent", "stop", 2),
        ("permanent", "quit", 2),
    ],
)
@simulated
async def test_a_joiner_gets_the_restarted_actor_or_else_a_new_one(
    script, restart, ending, attempt
):
    script.cues["stop a"] = a_second
    async with Runtime() as runtime:
        old = await runtime.spawn(script.factory, "a", restart=restart)
        if ending == "stop":
            await begun(old.stop())
        elif ending == "quit":
            await old.ask(Probe.quit)
        else:
            await occupy(old)
            old.kill()
        ref = await runtime.spawn(script.factory, "a", if_exists="join")
        assert await ref.ask(Probe.ping) == attempt
        assert script.take() == "start a, stop a, start a"


@simulated
async def test_only_an_actor_of_the_class_or_a_subclass_can_be_joined(script):
    children = [script.child("a"), Pool("pool", Probe, size=1), Service("job", forever)]
    async with Runtime(*children) as runtime:
        for factory in (Probe, partial(Scripted, script), script.factory):
            assert await runtime.spawn(factory, "a", if_exists="join") == runtime.ref(Probe, "/a")
        for factory in (Other, partial(Other)):
            with pytest.raises(Conflict, match="is a Scripted, and cannot be joined as a Other"):
                await runtime.spawn(factory, "a", if_exists="join")
        for name in ("pool", "job"):
            with pytest.raises(Conflict, match="which a spawn cannot join"):
                await runtime.spawn(Probe, name, if_exists="join")
        await runtime.supervisor("/").stop("a")
        with pytest.raises(Conflict, match="keeps its name"):
            await runtime.spawn(Probe, "a", if_exists="join")


@pytest.mark.parametrize("restart", ["permanent", "transient", "temporary"])
@simulated
async def test_a_replaced_actor_drains_and_ends_before_the_new_one_starts(script, home, restart):
    script.cues["stop a"] = a_second
    async with Runtime() as runtime:
        spawn = (await home(runtime)).spawn
        old = await spawn(script.factory, "a", restart=restart, if_exists="replace")
        old.tell(Probe.note, script.log, "mail")
        new = await spawn(script.factory, "a", if_exists="replace")
        assert (script.take(), now()) == ("start a, mail, stop a, start a", 1)
        exit = await old.wait()
        assert (exit.error, exit.of(new), await new.ask(Probe.ping)) == (None, False, 1)


@simulated
async def test_an_actor_of_another_class_or_one_that_hangs_can_be_replaced():
    async with Runtime() as runtime:
        await occupy(await runtime.spawn(Probe, "a", shutdown=2))
        new = await runtime.spawn(Other, "a", if_exists="replace")
        assert (await new.ask(Other.hello), now()) == ("hello", 2)


@simulated
async def test_replacing_an_actor_that_cannot_restart_ends_its_restarts(script):
    async with Runtime() as runtime:
        old = await runtime.spawn(script.factory, "a")
        script.bad_starts["a"] = 1_000
        old.kill()
        old.tell(Probe.ping)
        await asyncio.sleep(1)
        await runtime.spawn(Other, "a", if_exists="replace")
        script.take()
        await asyncio.sleep(60)
        assert (script.take(), len(runtime.dead_letters())) == ("", 1)


@pytest.mark.parametrize("gap", range(4))
@simulated
async def test_of_callers_that_replace_at_once_the_last_one_stays(gap):
    class Slow(Tagged):
        async def on_start(self):
            alive.append(self.tag)
            assert alive == [self.tag]

        async def on_stop(self, error):
            await asyncio.sleep(0)
            alive.remove(self.tag)

    alive, calls = [], []
    async with Runtime() as runtime:
        for tag in range(20):
            call = runtime.spawn(partial(Slow, tag), "a", if_exists="replace")
            calls.append(asyncio.create_task(call))
            for _ in range(gap):
                await asyncio.sleep(0)
        joined = await (await begun(runtime.spawn(Slow, "a", if_exists="join")))
        await asyncio.gather(*calls)
        assert (await joined.ask(Tagged.who), alive) == (19, [19])


@pytest.mark.parametrize("if_exists", ["join", "replace"])
def test_the_cost_of_callers_for_one_name_grows_in_step_with_their_number(script, if_exists):
    async def crowd(count):
        async with Runtime() as runtime:
            spawn = partial(runtime.spawn, script.factory, "a", if_exists=if_exists)
            await asyncio.gather(*(spawn() for _ in range(count)))

    def cost(count):
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            asyncio.run(crowd(count))
        finally:
            sys.setprofile(None)
        return len(calls)

    cost(1)
    assert cost(200) < 12 * cost(20)


@simulated
async def test_actors_and_outside_callers_share_one_line_and_a_cancel_only_shortens_it():
    async with Runtime() as runtime:
        gate = await occupy(await runtime.spawn(Probe, "a"))
        calls = []
        for tag in range(6):
            call = partial(runtime.spawn, partial(Tagged, tag), "a", if_exists="replace")
            actor = await runtime.spawn(Probe)
            calls.append(await begun(actor.ask(Probe.do, call) if tag in (2, 4) else call()))
            await rest()
        for tag in (3, 0):
            calls.pop(tag).cancel()
        gate.set()
        *_, last = await asyncio.gather(*calls)
        assert await last.ask(Tagged.who) == 5


@simulated
async def test_a_newcomer_cannot_slip_in_as_the_name_falls_free():
    async def newcomer():
        await old.wait()
        return await runtime.spawn(partial(Tagged, "last"), "a", if_exists="replace")

    async with Runtime() as runtime:
        old = await runtime.spawn(Probe, "a")
        gate = await occupy(old)
        last = await begun(newcomer())
        first = await begun(runtime.spawn(partial(Tagged, "first"), "a", if_exists="replace"))
        gate.set()
        await asyncio.gather(first, last)
        assert await runtime.ref(Tagged, "/a").ask(Tagged.who) == "last"


@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
@simulated
async def test_a_replace_that_does_not_succeed_leaves_the_name_free(script, ending):
    script.cues["stop a"] = a_second
    async with Runtime() as runtime:
        old = await runtime.spawn(script.factory, "a")
        script.bad_starts["a"] = 1
        with pytest.raises(ActorCrashed if ending == "fails" else TimeoutError):
            async with asyncio.timeout(2 if ending == "fails" else 0.5):
                await runtime.spawn(script.factory, "a", if_exists="replace")
        await old.wait()
        assert paths(runtime) == []


@simulated
async def test_a_mistaken_replace_stops_nobody():
    async with Runtime(Child("declared", Probe)) as runtime:
        old = await runtime.spawn(Probe, "a")
        for factory, name, options, words in [
            (Probe, "a", {"if_exists": "replaec"}, "if_exists"),
            (Probe, "a", {"if_exists": "replace", "shutdwn": 1}, "no option"),
            (Probe(), "a", {"if_exists": "replace"}, "The factory"),
            (Probe, None, {"if_exists": "replace"}, "needs a name"),
        ]:
            with pytest.raises(DefinitionError, match=words):
                await runtime.spawn(factory, name, **options)
        with pytest.raises(Conflict, match="was not spawned"):
            await runtime.spawn(Probe, "declared", if_exists="replace")
        assert await old.ask(Probe.ping) == await runtime.ref(Probe, "/declared").ask(Probe.ping)


@simulated
async def test_an_actor_may_join_itself_as_it_starts_and_cannot_replace_itself(script):
    async def both(ctx):
        assert await runtime.spawn(Probe, "a", if_exists="join") == ctx.me
        with pytest.raises(Deadlock, match="from within it"):
            await runtime.spawn(Probe, "a", if_exists="replace")

    script.cues["start a"] = both
    async with Runtime() as runtime:
        assert await (await runtime.spawn(script.factory, "a")).ask(Probe.ping) == 1


@simulated
async def test_a_child_that_asks_the_parent_which_replaces_it_is_a_deadlock(script):
    async def twice():
        for _ in range(2):
            await context().spawn(script.factory, "a", if_exists="replace")

    async with Runtime() as runtime:
        parent = await runtime.spawn(Probe)
        script.cues["stop a"] = lambda _: parent.ask(Probe.ping)
        crashes = []
        runtime.subscribe(crashes.append, "crashed")
        await parent.ask(Probe.do, twice)
        await rest()
        assert (type(crashes[0].error), now() < 1) == (Deadlock, True)


@pytest.mark.parametrize("if_exists", ["join", "replace"])
@simulated
async def test_a_caller_that_waits_for_a_name_is_refused_when_the_runtime_closes(script, if_exists):
    script.cues["stop a"] = a_second
    async with Runtime() as runtime:
        await begun((await runtime.spawn(script.factory, "a")).stop())
        waiting = await begun(runtime.spawn(script.factory, "a", if_exists=if_exists))
    with pytest.raises(ActorStopped):
        await waiting


@dataclass
class Count:
    value: int = 0


class Counter(DurableActor[Count]):
    async def add(self) -> int:
        self.state.value += 1
        return self.state.value


@simulated
async def test_a_durable_actor_keeps_its_state_and_mail_when_it_is_replaced():
    async def add(if_exists):
        (await runtime.spawn(Counter, "a", if_exists=if_exists)).tell(Counter.add)

    async with Runtime(store=":memory:") as runtime:
        await asyncio.gather(add("join"), add("join"))
        await add("replace")
        assert await (await runtime.spawn(Counter, "a", if_exists="replace")).ask(Counter.add) == 4
