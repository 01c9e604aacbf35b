"""Children that come after the start: below an actor, or added to a supervisor."""

import asyncio
from dataclasses import dataclass

import pytest

from regrow import (
    ActorCrashed,
    ActorStopped,
    Child,
    Conflict,
    Deadlock,
    DefinitionError,
    DurableActor,
    Pool,
    ResourceExhausted,
    Runtime,
    Service,
    Supervisor,
    context,
)
from tests.actors.support import Boom, Probe, crash, forever, paths, rest
from tests.waiting import now, simulated


async def ctx_of(ref):
    return await ref.ask(Probe.within, lambda ctx: ctx)


def root_cause(error):
    return error if error.__cause__ is None else root_cause(error.__cause__)


@pytest.mark.parametrize("cause", ["shutdown", "giving up", "group restart"])
@simulated
async def test_added_children_stop_side_by_side_before_the_declared_ones(script, cause):
    async def slowly(ctx):
        await asyncio.sleep(1)
        down[ctx.key] = now()

    down, limit = {}, 0 if cause == "giving up" else 1
    script.cues = {f"stop {name}": slowly for name in "abxyz"}
    children = Child("first", Probe), *script.children("ab")
    tree = Supervisor("s", *children, strategy="one_for_all", max_restarts=limit)
    async with Runtime(tree) as runtime:
        for child in script.child("x"), Supervisor("t", script.child("y")), script.child("z"):
            await runtime.supervisor("/s").add(child)
        if cause != "shutdown":
            await crash(runtime.ref(Probe, "/s/first"))
            await asyncio.sleep(10)
            script.cues.clear()
            assert ("/s/x" in paths(runtime)) == (cause == "group restart")
    assert down == {"x": 1, "y": 1, "z": 1, "b": 2, "a": 3}


@simulated
async def test_added_and_spawned_children_stop_together(script):
    script.cues = {f"stop {name}": forever for name in "xy"}
    async with Runtime() as runtime:
        await runtime.supervisor("/").add(script.child("x"))
        await runtime.spawn(script.factory, "y")
    assert now() == 5


@simulated
async def test_a_supervisor_below_an_actor_restarts_by_its_own_strategy(script):
    async with Runtime(script.child("p")) as runtime:
        ctx = await ctx_of(runtime.ref(Probe, "/p"))
        await ctx.supervise(Supervisor("s", *script.children("ab"), strategy="one_for_all"))
        assert script.take() == "start p, start a, start b"
        await crash(runtime.ref(Probe, "/p/s/a"))
        assert script.take() == "stop a, stop b, start a, start b"
        await runtime.supervisor("/p/s").add(script.child("c"))
    assert script.take() == "start c, stop c, stop b, stop a, stop p"


@simulated
async def test_what_an_actor_supervises_ends_with_its_instance(script):
    async def job():
        try:
            await forever()
        finally:
            script.log.append("job ended")

    async def supervise(ctx):
        await ctx.supervise(Pool("pool", Probe, size=2))
        await ctx.supervise(Service("job", job))

    script.cues["start p"] = supervise
    async with Runtime(script.child("p")) as runtime:
        parent, old = runtime.ref(Probe, "/p"), runtime.ref(Probe, "/p/pool")
        ctx, before = await ctx_of(parent), paths(runtime)
        await crash(parent)
        assert (script.take(), paths(runtime)) == ("start p, job ended, stop p, start p", before)
        assert await runtime.ref(Probe, "/p/pool").ask(Probe.ping) == 1
        with pytest.raises(ActorStopped):
            await old.ask(Probe.ping)
        with pytest.raises(ActorStopped):
            await ctx.supervise(Service("late", job))


@simulated
async def test_a_service_that_fails_is_restarted_and_one_that_is_done_frees_its_name():
    async def job():
        tries.append(now())
        if len(tries) < 3:
            raise Boom

    tries = []
    async with Runtime(Child("p", Probe)) as runtime:
        parent = runtime.ref(Probe, "/p")
        for count in (3, 4):
            await (await ctx_of(parent)).supervise(Service("job", job, restart="transient"))
            await asyncio.sleep(10)
            assert (len(tries), paths(runtime)) == (count, ["/p"])
        assert await parent.ask(Probe.ping) == 1


@simulated
async def test_a_supervise_that_fails_or_is_cancelled_leaves_nothing(script):
    tree = Supervisor("s", *script.children("ab"))
    async with Runtime(Child("p", Probe)) as runtime:
        ctx = await ctx_of(runtime.ref(Probe, "/p"))
        with pytest.raises(DefinitionError, match="/p was given"):
            await ctx.supervise(Probe)
        script.bad_starts["b"] = 1
        with pytest.raises(ActorCrashed, match="/p/s/b failed to start"):
            await ctx.supervise(tree)
        assert paths(runtime) == ["/p"]
        script.cues["start b"] = forever
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.supervise(tree), 1)
        script.cues.clear()
        await ctx.supervise(tree)
        with pytest.raises(Conflict, match="/p/s is taken"):
            await ctx.supervise(tree)
        assert (paths(runtime), now()) == (["/p", "/p/s", "/p/s/a", "/p/s/b"], 1)


@simulated
async def test_a_child_that_asks_the_actor_which_waits_for_its_start_is_a_deadlock(script):
    tree = Supervisor("s", script.child("a"), Supervisor("t", script.child("b")))
    script.cues["start p"] = lambda ctx: ctx.supervise(tree)
    script.cues["start b"] = lambda ctx: ctx.ref(Probe, "/p").ask(Probe.ping)
    async with Runtime() as runtime:
        with pytest.raises(ActorCrashed) as caught:
            await runtime.spawn(script.factory, "p")
        assert (type(root_cause(caught.value)), now() < 1) == (Deadlock, True)


@simulated
async def test_a_child_that_has_started_may_ask_the_actor_which_waits_for_its_siblings(script):
    async def ask_parent():
        script.log.append(f"answer {await context().ref(Probe, '/p').ask(Probe.ping)}")

    async def keep_a_asking(ctx):
        ctx.ref(Probe, "/p/s/a").tell(Probe.do, ask_parent)
        await asyncio.sleep(1)

    script.cues["start p"] = lambda ctx: ctx.supervise(Supervisor("s", *script.children("ab")))
    script.cues["start b"] = keep_a_asking
    async with Runtime(script.child("p")):
        await rest()
        assert script.take() == "start p, start a, start b, answer 1"


@simulated
async def test_the_limit_on_nesting_counts_through_supervisors():
    class Deep(Probe):
        async def on_start(self):
            await self.ctx.supervise(Supervisor("s", Child("a", Deep)))

    async with Runtime() as runtime:
        with pytest.raises(ActorCrashed) as caught:
            await runtime.spawn(Deep)
        assert isinstance(root_cause(caught.value), ResourceExhausted)


@dataclass
class Nothing:
    pass


class Site(DurableActor[Nothing]):
    async def on_start(self):
        await self.ctx.supervise(Pool("pool", Probe, size=2))

    async def use(self) -> int:
        return await self.ctx.ref(Probe, f"{self.ctx.me.path}/pool").ask(Probe.ping)


@simulated
async def test_an_entity_finds_the_pool_that_it_supervises():
    async with Runtime(store=":memory:", entities=[Site]) as runtime:
        site = runtime.entity(Site, "a/b")
        assert await site.ask(Site.use) == 1
        await site.stop()
        assert not [path for path in paths(runtime) if "pool" in path]
