"""The rules for stopping, and for children that come and go while a supervisor runs."""

import asyncio
import sys

import pytest

from regrow import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Backoff,
    Child,
    Conflict,
    DefinitionError,
    NotFound,
    Pool,
    Runtime,
    Service,
    Supervisor,
    context,
)
from tests.actors.support import Boom, Probe, begun, crash, forever, occupy, paths, refs, rest
from tests.waiting import now, simulated


async def test_rule_23_declared_children_stop_one_at_a_time_in_reverse(script):
    async def slowly(ctx):
        await rest()
        script.log.append(f"down {ctx.key}")

    script.cues = {"stop b": slowly, "stop c": slowly}
    async with Runtime(script.child("a"), Supervisor("s", *script.children("bc"))):
        script.take()
    assert script.take() == "stop c, down c, stop b, down b, stop a"


@pytest.mark.parametrize("shutdown", [0, 3])
@simulated
async def test_rule_24_a_child_that_outlasts_its_shutdown_is_killed(script, shutdown):
    async with Runtime(script.child("a", shutdown=shutdown)) as runtime:
        a = runtime.ref(Probe, "/a")
        asks = [await begun(a.ask(Probe.do, forever)) for _ in range(2)]
        await rest()
    assert (now(), script.take()) == (shutdown, "start a")
    for outcome in await asyncio.gather(*asks, return_exceptions=True):
        assert isinstance(outcome, ActorStopped)


@simulated
async def test_an_on_stop_that_hangs_is_killed_too(script):
    script.cues["stop b"] = forever
    async with Runtime(*script.children("ab")):
        pass
    assert (now(), script.log[-1]) == (5, "stop a")


@pytest.mark.parametrize("passes", range(10))
@simulated
async def test_a_hurried_shutdown_is_prompt_whenever_it_strikes(script, passes):
    script.cues["stop a"] = forever
    runtime = await Runtime(script.child("a")).__aenter__()
    closing = await begun(runtime.__aexit__(None, None, None))
    for _ in range(passes):
        await asyncio.sleep(0)
    closing.cancel()
    await asyncio.wait([closing])
    assert now() == 0


@simulated
async def test_the_runtimes_shutdown_time_caps_all_of_its_children(script):
    script.cues = {f"stop {name}": forever for name in "abc"}
    async with Runtime(Supervisor("s", *script.children("abc")), shutdown=7):
        script.take()
    assert (now(), script.take()) == (7, "stop c, stop b")


@simulated
async def test_rule_25_a_crash_during_shutdown_is_not_restarted_and_stalls_nothing(script):
    async def crash_a_and_fail(ctx):
        await crash(ctx.ref(Probe, "/s/a"))
        raise Boom

    script.cues["stop b"] = crash_a_and_fail
    async with Runtime(Supervisor("s", *script.children("ab"))):
        script.take()
    assert (now(), script.take()) == (0, "stop b, stop a")


@simulated
async def test_rule_26_killing_a_supervisor_ends_all_its_descendants(script):
    inner = Supervisor("inner", script.child("b"), Pool("pool", Probe, size=2))
    async with Runtime(Supervisor("s", script.child("a"), inner, restart="temporary")) as runtime:
        b = runtime.ref(Probe, "/s/inner/b")
        await b.ask(Probe.do, lambda: context().spawn(script.factory, "c"))
        await occupy(b)
        everyone = [each.ref for each in runtime.actors()]
        everyone[0].kill()
        await asyncio.gather(*(each.wait() for each in everyone))
        assert (len(everyone), paths(runtime), now()) == (8, [], 0)
        assert "was killed" in str(script.errors["a"])


@simulated
async def test_killing_a_supervisor_that_is_stopping_hurries_it(script):
    async with Runtime(Supervisor("s", script.child("a"), restart="transient")) as runtime:
        s, a = (each.ref for each in runtime.actors())
        await occupy(a)
        stopping = await begun(s.stop())
        await rest()
        s.kill()
        await stopping
        assert now() == 0


async def test_rule_27_stop_waits_for_on_stop_may_be_repeated_and_works_from_within(script):
    async def slowly(ctx):
        await rest()
        script.log.append("down")

    script.cues["stop a"] = slowly
    async with Runtime() as runtime:
        a = await runtime.spawn(script.factory, "a")
        await asyncio.gather(a.stop(), a.stop())
        assert script.take() == "start a, stop a, down"
        await a.stop()
        b = await runtime.spawn(script.factory, "b")
        await b.ask(Probe.do, b.stop)
        await b.wait()
        assert script.take() == "start b, stop b"


async def test_rule_28_an_added_child_goes_last_or_leaves_nothing(script):
    async with Runtime(Supervisor("s", script.child("a"), strategy="rest_for_one")) as runtime:
        supervisor = runtime.supervisor("/s")
        with pytest.raises(Conflict, match="/s/a is taken"):
            await supervisor.add(script.child("a"))
        script.bad_starts["b"] = 1
        with pytest.raises(ActorCrashed, match="/s/b failed to start"):
            await supervisor.add(script.child("b"))
        assert paths(runtime) == ["/s", "/s/a"]
        await supervisor.add(script.child("b"))
        script.take()
        await crash(runtime.ref(Probe, "/s/a"))
        assert script.take() == "stop a, stop b, start a, start b"
    assert script.take() == "stop b, stop a"


async def test_rule_29_a_child_stopped_through_its_supervisor_waits_to_be_started(script):
    tree = Supervisor("s", *script.children("ab"), strategy="one_for_all", max_restarts=0)
    async with Runtime(tree) as runtime:
        supervisor, a = runtime.supervisor("/s"), runtime.ref(Probe, "/s/a")
        script.take()
        await supervisor.stop("a")
        await rest()
        with pytest.raises(ActorStopped):
            a.tell(Probe.ping)
        await supervisor.start("a")
        await supervisor.start("a")
        assert await a.ask(Probe.ping) == 2
        await supervisor.remove("a")
        assert script.take() == "stop a, start a, stop a"
        with pytest.raises(NotFound, match="no child 'a'"):
            await supervisor.start("a")


@simulated
async def test_a_child_that_is_backing_off_can_be_stopped_and_started(script):
    async with Runtime(Supervisor("s", script.child("a"), backoff=Backoff(10))) as runtime:
        supervisor, a = runtime.supervisor("/s"), runtime.ref(Probe, "/s/a")
        await crash(a)
        await supervisor.stop("a")
        await asyncio.sleep(60)
        assert script.take() == "start a, stop a"
        await supervisor.start("a")
        assert (await a.ask(Probe.ping), now()) == (2, 60)


async def test_a_child_that_is_still_stopping_cannot_be_started(script):
    async with Runtime(script.child("a")) as runtime:
        gate = await occupy(runtime.ref(Probe, "/a"))
        stopping = await begun(runtime.supervisor("/").stop("a"))
        with pytest.raises(Conflict, match="still stopping"):
            await runtime.supervisor("/").start("a")
        gate.set()
        await stopping


async def test_a_handle_of_the_wrong_kind_says_what_to_use():
    async with Runtime(Child("a", Probe), Pool("p", Probe, size=1), Supervisor("s")) as runtime:
        with pytest.raises(DefinitionError, match="Look it up with ref"):
            runtime.supervisor("/a")
        with pytest.raises(DefinitionError, match="resize"):
            await runtime.supervisor("/p").add(Child("b", Probe))
        with pytest.raises(DefinitionError, match="needs a Pool"):
            await runtime.supervisor("/s").resize(2)
        with pytest.raises(TypeError, match="takes no messages"):
            runtime.ref(Actor, "/s").tell(Probe.ping)


@pytest.mark.parametrize("home", ["runtime", "actor", "pool"])
@simulated
async def test_rule_30_spawned_children_and_pool_members_stop_all_at_once(script, home):
    script.cues = {f"stop {name}": forever for name in "123"}
    pool = Pool("pool", script.factory, size=3, shutdown=2)
    async with Runtime(pool if home == "pool" else Child("parent", Probe)) as runtime:
        for name in "123" if home != "pool" else "":
            owner = runtime
            if home == "actor":
                owner = await runtime.ref(Probe, "/parent").ask(Probe.within, lambda ctx: ctx)
            await owner.spawn(script.factory, name, shutdown=2)
        script.take()
    assert (now(), sorted(script.log)) == (2, ["stop 1", "stop 2", "stop 3"])


@pytest.mark.parametrize("how", ["declared", "added", "spawned", "pool"])
def test_rule_31_the_cost_of_children_grows_in_step_with_their_number(how, monkeypatch):
    """It counts calls and comparisons, which load does not change as it does a time."""
    from regrow.actors.node import Node

    monkeypatch.setattr(Node, "__eq__", lambda one, other: one is other)  # so that a scan shows

    async def work(count):
        children = [Child(str(n), Probe) for n in range(count)]
        tree = {"declared": children, "pool": [Pool("pool", Probe, size=count)]}.get(how, ())
        async with Runtime(*tree) as runtime:
            for child in children if how == "added" else ():
                await runtime.supervisor("/").add(child)
            for _ in range(count if how == "spawned" else 0):
                await runtime.spawn(Probe)
            assert len(runtime.actors()) >= count

    def cost(count):
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            asyncio.run(work(count))
        finally:
            sys.setprofile(None)
        return len(calls)

    cost(1)
    assert cost(1_000) < 11 * cost(100)


@pytest.mark.parametrize("stop_when, left", [("any", []), ("all", ["/s", "/s/b", "/s/c"])])
async def test_rule_32_a_supervisor_stops_with_its_significant_children(script, stop_when, left):
    children = [
        script.child("a", restart="transient", significant=True),
        script.child("b", restart="temporary", significant=True),
        script.child("c"),
    ]
    tree = Supervisor("s", *children, stop_when=stop_when, restart="transient")
    async with Runtime(tree) as runtime:
        ended = await begun(runtime.actors()[0].ref.wait())
        a, b = refs(runtime, "/s", "ab")
        await crash(a)  # it restarts, so it has not ended
        await runtime.supervisor("/s").stop("a")  # nor is this by itself
        await runtime.supervisor("/s").start("a")
        await a.ask(Probe.quit)
        await rest()
        assert paths(runtime) == left
        if left:
            await crash(b)
        assert (await ended).error is None


async def test_a_significant_child_that_ends_early_does_not_fail_the_start(script):
    async def job():
        script.log.append("job")

    script.cues["start a"] = lambda ctx: rest()
    children = [Service("job", job, restart="transient", significant=True), script.child("a")]
    tree = Supervisor("s", *children, stop_when="any", restart="transient")
    async with Runtime(tree) as runtime:
        await rest()
        assert (paths(runtime), script.log[-1]) == ([], "stop a")


async def test_a_significant_child_that_ends_during_a_group_restart_still_counts(script):
    children = [script.child("a"), script.child("b", restart="transient", significant=True)]
    tree = Supervisor("s", *children, strategy="one_for_all", stop_when="any", restart="transient")
    async with Runtime(tree) as runtime:
        a, b = refs(runtime, "/s", "ab")
        gate = await occupy(b)
        stopping = await begun(b.stop())
        await crash(a)
        gate.set()
        await stopping
        await rest()
        assert paths(runtime) == []


@simulated
async def test_a_restart_that_fails_during_shutdown_keeps_no_sibling_waiting(script):
    async def fail_late(ctx):
        await asyncio.sleep(1)
        raise Boom

    async with Runtime(*script.children("ab")) as runtime:
        a, b = refs(runtime, "", "ab")
        script.cues["start a"] = fail_late
        await crash(a)
        asking = await begun(b.ask(Probe.do, a.ask, Probe.ping))
    with pytest.raises(ActorCrashed, match="/a has ended"):
        await asking
    assert now() == 1


@simulated
async def test_a_shutdown_that_overtakes_a_giving_up_keeps_no_sibling_waiting(script):
    async def ask_a_later():
        await asyncio.sleep(1)
        await a.ask(Probe.ping)

    async with Runtime(Supervisor("s", *script.children("ab"), max_restarts=0)) as runtime:
        a, b = refs(runtime, "/s", "ab")
        b.tell(Probe.do, ask_a_later)
        await rest()
        await crash(a)
    assert now() == 1


@simulated
async def test_a_permanent_supervisor_stops_at_once_though_a_child_is_down_with_mail(script):
    async with Runtime(Supervisor("s", *script.children("ab"))) as runtime:
        a, b = refs(runtime, "/s", "ab")
        gate = await occupy(b)
        b.tell(Probe.fail)
        asking = await begun(a.ask(Probe.do, b.ask, Probe.ping))
        await rest()
        stopping = await begun(runtime.ref(Actor, "/s").stop())
        gate.set()
        await stopping
        assert now() < 1
        with pytest.raises(ActorCrashed, match="/s/b is being restarted"):
            await asking


@pytest.mark.parametrize("asks_first", [True, False])
@simulated
async def test_a_starting_supervisor_stops_at_once_though_it_asks_a_later_child(script, asks_first):
    async def ask_later():
        await asyncio.sleep(0 if asks_first else 0.2)
        await context().ref(Probe, "/later").ask(Probe.ping)

    async def stop_soon():
        await asyncio.sleep(0.01)
        asking = await begun(runtime.ref(Probe, "/s/a").ask(Probe.do, ask_later))
        await asyncio.sleep(0.1)
        await runtime.ref(Actor, "/s").stop()
        with pytest.raises(ActorCrashed):
            await asking

    script.cues["start b"] = lambda _: asyncio.sleep(0.5)
    runtime = Runtime(Supervisor("s", *script.children("ab")), script.child("later"))
    stopping = asyncio.create_task(stop_soon())
    with pytest.raises(ActorCrashed, match="stopped while it started"):
        await runtime.__aenter__()
    await stopping
    assert now() < 1
