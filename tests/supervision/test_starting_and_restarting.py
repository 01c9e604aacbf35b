"""The rules for starts, restart types and strategies."""

import asyncio

import pytest

from regrow import (
    ActorCrashed,
    ActorStopped,
    Backoff,
    Child,
    DefinitionError,
    Pool,
    Runtime,
    Service,
    Supervisor,
)
from tests.actors.support import Boom, Probe, begun, crash, forever, occupy, paths, refs, rest
from tests.waiting import now, simulated


@pytest.mark.parametrize(
    "declare, complaint",
    [
        (lambda: Supervisor("s", Child("a", Probe), Child("a", Probe)), "two children named 'a'"),
        (lambda: Runtime(Child("a", Probe), Service("a", forever)), "two children named 'a'"),
        (lambda: Supervisor("s", strategy="one_for_al"), "Did you mean 'one_for_all'"),
        (lambda: Child("a", Probe, restart="always"), "not one of 'permanent'"),
        (lambda: Supervisor("s", max_restarts=-1), "max_restarts"),
        (lambda: Supervisor("s", within=-1), "within"),
        (lambda: Child("a", Probe, shutdown=-1), "shutdown"),
        (lambda: Child("a", Probe, shutdwn=1), "Did you mean 'shutdown'"),
        (lambda: Child("a/b", Probe), "has no '/'"),
        (lambda: Child("a", Probe()), "Give an Actor class"),
        (lambda: Supervisor("s", Probe), "A child is a Child"),
        (lambda: Supervisor("s", Child("a", Probe, significant=True)), "never ends by itself"),
        (lambda: Supervisor("s", backoff=1), "Give a Backoff"),
        (lambda: Backoff(jitter=2), "share from 0 to 1"),
        (lambda: Service("a", forever()), "Give the function itself"),
        (lambda: Pool("p", Probe, size=0), "size"),
        (lambda: Pool("p", Probe, size=2, key=id), 'only route="hash"'),
    ],
)
def test_rule_01_a_bad_declaration_is_refused_before_anything_starts(declare, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        declare()


async def test_rule_02_children_start_one_at_a_time_in_order(script):
    async def slowly(ctx):
        await rest()
        script.log.append(f"up {ctx.key}")

    script.cues = {"start a": slowly, "start b": slowly}
    async with Runtime(Supervisor("s", *script.children("ab")), script.child("c")):
        assert script.take() == "start a, up a, start b, up b, start c"


async def test_rule_03_a_failed_first_start_unwinds_and_is_raised(script):
    script.bad_starts["c"] = 1
    with pytest.raises(ActorCrashed, match="/s/c failed to start") as caught:
        async with Runtime(script.child("a"), Supervisor("s", *script.children("bcd"))):
            pass
    assert isinstance(caught.value.__cause__, Boom)
    assert script.take() == "start a, start b, fail c, stop b, stop a"


async def test_rule_04_a_permanent_child_restarts_after_any_exit(script):
    async with Runtime(Supervisor("s", script.child("a"))) as runtime:
        a = runtime.ref(Probe, "/s/a")
        await crash(a)
        assert await a.ask(Probe.ping) == 2
        await a.ask(Probe.quit)
        assert await a.ask(Probe.ping) == 3
        await a.stop()
        assert await a.ask(Probe.ping) == 4


async def test_rule_05_a_transient_child_restarts_only_after_a_crash(script):
    async with Runtime(Supervisor("s", script.child("a", restart="transient"))) as runtime:
        a = runtime.ref(Probe, "/s/a")
        await crash(a)
        await a.ask(Probe.quit)
        assert (await a.wait()).error is None
        await rest()
        assert script.take() == "start a, stop a, start a, stop a"


@pytest.mark.parametrize("ending", [Probe.fail, Probe.quit])
async def test_rule_06_a_temporary_child_never_restarts_and_frees_its_name(script, ending):
    async with Runtime(Supervisor("s", script.child("a", restart="temporary"))) as runtime:
        a = runtime.ref(Probe, "/s/a")
        a.tell(ending)
        await a.wait()
        await rest()
        assert script.take() == "start a, stop a"
        await runtime.supervisor("/s").add(script.child("a"))
        assert await runtime.ref(Probe, "/s/a").ask(Probe.ping) == 1


async def test_rule_07_an_exit_that_needs_no_restart_touches_nobody(script):
    children = [
        script.child("a"),
        script.child("b", restart="transient"),
        script.child("c", restart="temporary"),
    ]
    tree = Supervisor("s", *children, strategy="one_for_all", max_restarts=0)
    async with Runtime(tree) as runtime:
        _, b, c = refs(runtime, "/s", "abc")
        script.take()
        await b.ask(Probe.quit)
        await rest()
        await crash(c)
        assert script.take() == "stop b, stop c"
        assert paths(runtime) == ["/s", "/s/a"]


async def after_a_crash_of_b(script, strategy):
    async with Runtime(Supervisor("s", *script.children("abcd"), strategy=strategy)) as runtime:
        script.take()
        await crash(runtime.ref(Probe, "/s/b"))
        return script.take()


async def test_rule_08_one_for_one_replaces_only_the_failed_child(script):
    assert await after_a_crash_of_b(script, "one_for_one") == "stop b, start b"


async def test_rule_09_one_for_all_stops_the_rest_in_reverse_and_starts_all(script):
    assert await after_a_crash_of_b(script, "one_for_all") == (
        "stop b, stop d, stop c, stop a, start a, start b, start c, start d"
    )


async def test_rule_10_rest_for_one_leaves_earlier_children_running(script):
    assert await after_a_crash_of_b(script, "rest_for_one") == (
        "stop b, stop d, stop c, start b, start c, start d"
    )


async def test_rule_11_a_temporary_bystander_is_dropped(script):
    children = [script.child("a"), script.child("b", restart="temporary")]
    async with Runtime(Supervisor("s", *children, strategy="one_for_all")) as runtime:
        a, b = refs(runtime, "/s", "ab")
        script.take()
        await crash(a)
        assert script.take() == "stop a, stop b, start a"
        assert paths(runtime) == ["/s", "/s/a"]
        with pytest.raises(ActorStopped):
            b.tell(Probe.ping)


async def test_rule_12_a_finished_transient_sibling_stays_finished(script):
    children = [script.child("a"), script.child("b", restart="transient")]
    async with Runtime(Supervisor("s", *children, strategy="one_for_all")) as runtime:
        a, b = refs(runtime, "/s", "ab")
        await b.stop()
        script.take()
        await crash(a)
        assert script.take() == "stop a, start a"


@pytest.mark.parametrize("victim", ["/top/s/a", "/top/s/b", "/top/s", "/top/other"])
async def test_rule_13_a_ref_and_its_mail_survive_any_restart(script, victim):
    inner = Supervisor("s", *script.children("ab"), strategy="one_for_all")
    tree = Supervisor("top", inner, script.child("other"), strategy="one_for_all")
    async with Runtime(tree) as runtime:
        a = runtime.ref(Probe, "/top/s/a")
        gate = await occupy(a)
        queued = [await begun(a.ask(Probe.ping)) for _ in range(3)]
        next(each.ref for each in runtime.actors() if each.path == victim).kill()
        await rest()
        gate.set()
        assert await asyncio.gather(*queued) == [2, 2, 2]  # not drained by the old instance


async def test_a_bystander_finishes_its_current_message(script):
    async with Runtime(Supervisor("s", *script.children("ab"), strategy="one_for_all")) as runtime:
        a, b = refs(runtime, "/s", "ab")
        gate = asyncio.Event()
        asking = await begun(b.ask(Probe.do, gate.wait))
        await crash(a)
        assert script.take() == "start a, start b, stop a"
        gate.set()
        assert await asking is True
        assert await a.ask(Probe.ping) == 2


@simulated
async def test_a_bystander_is_killed_when_its_shutdown_time_is_up(script):
    children = [script.child("a"), script.child("b", shutdown=2)]
    async with Runtime(Supervisor("s", *children, strategy="one_for_all")) as runtime:
        a, b = refs(runtime, "/s", "ab")
        asking = await begun(b.ask(Probe.do, forever))
        await crash(a)
        with pytest.raises(ActorCrashed):
            await asking
        assert (await b.ask(Probe.ping), now()) == (2, 2)


@simulated
async def test_a_bystander_that_waits_on_a_held_sibling_fails_at_once(script):
    async with Runtime(Supervisor("s", *script.children("ab"), strategy="one_for_all")) as runtime:
        a, b = refs(runtime, "/s", "ab")
        await occupy(a)
        asking = await begun(b.ask(Probe.do, a.ask, Probe.ping))
        await rest()
        a.kill()
        with pytest.raises(ActorCrashed, match="/s/a is being restarted"):
            await asking
        assert (await b.ask(Probe.ping), now()) == (2, 0)


async def test_a_transient_bystander_that_was_told_to_stop_stays_stopped(script):
    children = [script.child("a"), script.child("b", restart="transient")]
    async with Runtime(Supervisor("s", *children, strategy="one_for_all")) as runtime:
        a, b = refs(runtime, "/s", "ab")
        gate = await occupy(b)
        stopping = await begun(b.stop())
        await crash(a)
        gate.set()
        await stopping
        assert await a.ask(Probe.ping) == 2
        await rest()
        assert paths(runtime) == ["/s", "/s/a"]


async def test_a_temporary_child_that_ends_as_its_supervisor_goes_down_works_when_back(script):
    inner = Supervisor("s", script.child("a", restart="temporary"), script.child("b"))
    async with Runtime(Supervisor("top", inner)) as runtime:
        a, b = refs(runtime, "/top/s", "ab")
        await runtime.supervisor("/top/s").add(script.child("c"))
        gate = await occupy(runtime.ref(Probe, "/top/s/c"))
        for _ in range(4):
            await crash(b)
        await runtime.supervisor("/top/s").remove("a")
        gate.set()
        await rest()
        asking = await begun(a.ask(Probe.ping))
        await rest()
        assert asking.result() == 2
