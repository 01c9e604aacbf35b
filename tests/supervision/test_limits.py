"""The rules for restart limits, back-off, and failures during a restart."""

import asyncio

import pytest

from regrow import (
    ActorCrashed,
    ActorStopped,
    Backoff,
    Child,
    Runtime,
    Service,
    Supervisor,
    context,
)
from tests.actors.support import Boom, Probe, begun, crash, forever, paths, record, refs, rest
from tests.waiting import now, simulated


def mortal(*children, **options):
    """A supervisor at /s whose giving up is final."""
    return Runtime(Supervisor("s", *children, restart="temporary", **options))


@simulated
async def test_rule_14_one_sliding_counter_serves_the_supervisor(script):
    async with mortal(*script.children("ab"), max_restarts=2, within=10) as runtime:
        a, b = refs(runtime, "/s", "ab")
        for victim, wait in ((a, 6), (b, 6), (a, 0)):  # the first has aged out by the third
            await crash(victim)
            await asyncio.sleep(wait)
        assert paths(runtime) == ["/s", "/s/a", "/s/b"]
        script.take()
        await crash(b)
        assert script.take() == "stop b, stop a"
        assert paths(runtime) == []


async def test_a_limit_of_zero_gives_up_at_once(script):
    async with mortal(script.child("a"), max_restarts=0) as runtime:
        await crash(runtime.ref(Probe, "/s/a"))
        assert (script.take(), paths(runtime)) == ("start a, stop a", [])


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
async def test_rule_15_a_group_restart_counts_once(script, strategy):
    async with mortal(*script.children("abc"), strategy=strategy, max_restarts=1) as runtime:
        a, _, c = refs(runtime, "/s", "abc")
        await crash(a)
        assert await c.ask(Probe.ping) == 2
        await crash(a)
        assert paths(runtime) == []


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
async def test_children_that_crash_together_make_one_group_restart(strategy):
    children = [Child(name, Probe) for name in "abcd"]
    async with mortal(*children, strategy=strategy, max_restarts=1) as runtime:
        everyone = refs(runtime, "/s", "dbac")
        for each in everyone:
            each.kill()
        assert [await each.ask(Probe.ping) for each in everyone] == [2] * 4


async def test_rule_16_giving_up_stops_the_others_in_reverse_and_carries_the_cause(script):
    async with mortal(*script.children("abcd"), max_restarts=0) as runtime:
        ended = await begun(runtime.actors()[0].ref.wait())
        script.take()
        await crash(runtime.ref(Probe, "/s/b"))
        assert script.take() == "stop b, stop d, stop c, stop a"
        error = (await ended).error
        assert "/s gave up on /s/b" in str(error) and isinstance(error.__cause__, Boom)


async def test_rule_17_a_supervisor_that_gave_up_comes_back_fresh(script):
    inner = Supervisor("s", *script.children("ab"), max_restarts=1, restart="transient")
    async with Runtime(Supervisor("top", inner)) as runtime:
        gave_up = record(runtime, "gave_up")
        a = runtime.ref(Probe, "/top/s/a")
        await runtime.supervisor("/top/s").add(script.child("added"))
        await runtime.supervisor("/top/s").remove("b")
        for _ in range(3):  # the second is too many, and the third meets an empty counter
            await crash(a)
        assert [event.path for event in gave_up] == ["/top/s"]
        assert paths(runtime) == ["/top", "/top/s", "/top/s/a", "/top/s/b"]
        assert await a.ask(Probe.ping) == 4


@simulated
async def test_rule_18_back_off_delays_restarts_and_does_not_age_the_window(script):
    backoff = Backoff(first=4, limit=10, jitter=0)
    async with mortal(script.child("a"), backoff=backoff, within=5) as runtime:
        a = runtime.ref(Probe, "/s/a")
        answered = []
        for _ in range(3):
            await crash(a)
            answered.append((await a.ask(Probe.ping), now()))
        assert answered == [(2, 4), (3, 12), (4, 22)]
        await crash(a)
        assert paths(runtime) == []


@simulated
async def test_back_off_starts_over_once_a_child_has_stayed_up(script):
    async with mortal(script.child("a"), backoff=Backoff(first=1, jitter=0)) as runtime:
        a = runtime.ref(Probe, "/s/a")
        for delay, uptime in ((1, 0), (2, 6), (1, 0)):
            await crash(a)
            crashed = now()
            await a.ask(Probe.ping)
            assert now() - crashed == delay
            await asyncio.sleep(uptime)


@pytest.mark.parametrize("failures, alive", [(2, True), (3, False)])
async def test_rule_19_a_failed_restart_is_tried_again_and_each_try_counts(script, failures, alive):
    async with mortal(script.child("a"), max_restarts=3) as runtime:
        script.bad_starts["a"] = failures
        await crash(runtime.ref(Probe, "/s/a"))
        assert script.log == ["start a", "stop a", *["fail a"] * failures, *["start a"] * alive]
        assert bool(paths(runtime)) is alive


async def test_rule_20_between_tries_the_supervisor_answers_and_can_be_stopped(script):
    made = []

    def only_once():
        made.append(None)
        if len(made) > 1:
            raise Boom  # with no on_start to wait for, nothing else makes the tries yield
        return Probe()

    async with mortal(Child("a", only_once), max_restarts=2_000) as runtime:
        a = runtime.ref(Probe, "/s/a")
        a.kill()
        asking = await begun(a.ask(Probe.ping))
        await runtime.supervisor("/s").add(script.child("b"))
        await runtime.supervisor("/").stop("s")
        assert 2 < len(made) < 100
        assert script.take() == "start b, stop b"
        with pytest.raises(ActorStopped):
            await asking


async def test_rule_21_one_for_all_stops_those_just_started_and_tries_again(script):
    async with mortal(*script.children("abc"), strategy="one_for_all") as runtime:
        script.take()
        script.bad_starts["b"] = 1
        await crash(runtime.ref(Probe, "/s/a"))
        assert script.take() == (
            "stop a, stop c, stop b, start a, fail b, stop a, start a, start b, start c"
        )


async def test_rule_22_rest_for_one_tries_again_from_the_child_that_failed_to_start(script):
    async with mortal(*script.children("abc"), strategy="rest_for_one") as runtime:
        script.take()
        script.bad_starts["b"] = 1
        await crash(runtime.ref(Probe, "/s/a"))
        assert script.take() == "stop a, stop c, stop b, start a, fail b, start b, start c"


async def test_a_group_restart_goes_on_past_a_child_that_was_stopped_as_it_started(script):
    async def stop_and_fail(ctx):
        ctx.stop()
        raise Boom

    children = [script.child("a"), script.child("b", restart="transient"), script.child("c")]
    async with mortal(*children, strategy="one_for_all") as runtime:
        script.cues["start b"] = stop_and_fail
        await crash(runtime.ref(Probe, "/s/a"))
        assert script.log[-3:] == ["start a", "start b", "start c"]


@simulated
async def test_the_runtimes_own_children_restart_at_once_and_without_limit():
    async with Runtime(Child("a", Probe)) as runtime:
        for ref in (runtime.ref(Probe, "/a"), await runtime.spawn(Probe)):
            ref.kill()
            for _ in range(20):
                ref.tell(Probe.fail)
            assert (await ref.ask(Probe.ping), now()) == (22, 0)


@simulated
async def test_default_settings_ride_out_a_restart_that_fails_for_200_ms(script):
    async def not_yet(ctx):
        if now() < 0.2:
            raise Boom

    async with Runtime(script.child("a")) as runtime:
        a = runtime.ref(Probe, "/a")
        script.cues["start a"] = not_yet
        await crash(a)
        assert await a.ask(Probe.ping) == 4
        assert 0.2 < now() <= 0.3


@simulated
async def test_an_ask_waits_30_seconds_for_an_actor_that_cannot_restart(script):
    async with Runtime(script.child("a")) as runtime:
        a, notes = runtime.ref(Probe, "/a"), []
        script.bad_starts["a"] = 1_000
        await crash(a)
        a.tell(Probe.note, notes, "told")
        with pytest.raises(ActorCrashed, match="unable to restart") as caught:
            await a.ask(Probe.note, notes, "asked")
        assert now() == 30 and isinstance(caught.value.__cause__, Boom)
        script.bad_starts.clear()
        await asyncio.sleep(60)
        assert notes == ["told"]


@simulated
async def test_no_mail_is_lost_after_a_back_off_with_an_empty_mailbox():
    async with mortal(Child("a", Probe, restart="transient"), backoff=Backoff()) as runtime:
        a, notes = runtime.ref(Probe, "/s/a"), []
        await a.ask(Probe.note, notes, 0)
        await crash(a)
        await asyncio.sleep(1)
        a.tell(Probe.note, notes, 1)
        a.tell(Probe.note, notes, 2)
        await a.stop()
        assert notes == [0, 1, 2]


@simulated
async def test_an_ask_does_not_wait_for_ever_on_a_restart_that_waits_for_the_askers_start(script):
    async def crash_and_ask_a(ctx):
        a = ctx.ref(Probe, "/s/a")
        a.tell(Probe.fail)
        await a.ask(Probe.ping)

    script.cues["start b"] = crash_and_ask_a
    with pytest.raises(ActorCrashed, match="/s/b failed to start"):
        async with mortal(*script.children("ab"), strategy="one_for_all"):
            pass
    assert now() == 0


@pytest.mark.parametrize("fault", ["task", "stop", "service"])
@simulated
async def test_an_exit_that_no_message_caused_backs_off(script, fault):
    async def fail():
        script.log.append("failed")
        raise Boom

    async def misbehave(ctx):
        ctx.task(fail) if fault == "task" else ctx.stop()

    script.cues["start a"] = misbehave
    async with Runtime(Service("a", fail) if fault == "service" else script.child("a")) as runtime:
        await asyncio.sleep(2)
        assert runtime.actors()[0].restarts == 4  # after about 0.1, 0.3, 0.7 and 1.5 s


@simulated
async def test_a_service_is_restarted_like_an_actor_and_cancelled_to_stop():
    log = []

    async def main():
        log.append(context().attempt)
        if context().attempt == 1:
            raise Boom
        if context().attempt == 3:
            try:
                await forever()
            finally:
                log.append("cancelled")

    async with mortal(Service("poll", main)) as runtime:
        await rest()
        assert [each.kind for each in runtime.actors()] == ["supervisor", "service"]
    assert (log, now()) == ([1, 2, 3, "cancelled"], 0)


async def test_a_transient_service_that_returns_is_finished():
    async with mortal(Service("job", rest, restart="transient")) as runtime:
        assert (await runtime.actors()[1].ref.wait()).error is None
        assert paths(runtime) == ["/s"]
