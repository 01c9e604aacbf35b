import asyncio
import contextvars
import copy
from typing import Protocol

import anyio
import pytest

from regrow import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Budget,
    BudgetExceeded,
    Child,
    DefinitionError,
    NotFound,
    Runtime,
    Supervisor,
    context,
)
from tests.actors.support import Boom, No, Probe, begun, crash, forever, occupy, record, rest
from tests.waiting import now, simulated


class Greets(Protocol):
    async def greet(self, name: str, *, mark: str = ".") -> str: ...


class English(Actor):
    async def greet(self, name, *, mark="."):
        return f"Hello, {name}{mark}"

    def plain(self): ...

    async def _private(self): ...


class French(English):
    async def greet(self, name, *, mark="."):
        return f"Bonjour, {name}{mark}"


async def test_a_message_is_found_by_name_so_overrides_and_protocols_work(runtime):
    await runtime.spawn(French, "french")
    as_base, as_protocol = runtime.ref(English, "/french"), runtime.ref(Greets, "/french")
    for _ in range(2):  # the second time takes the fast path
        assert await as_base.ask(English.greet, "you") == "Bonjour, you."
        assert await as_protocol.ask(Greets.greet, name="you", mark="!") == "Bonjour, you!"


@pytest.mark.parametrize(
    "message, complaint",
    [
        (English.plain, "plain def"),
        (English.on_start, "hook"),
        (English._private, "private"),
        (Probe.ping, "English has no message 'ping'"),
        ("greet", "Pass the method itself"),
        ([], "is no message"),
    ],
)
async def test_what_is_no_message_is_a_type_error_at_the_sender(runtime, message, complaint):
    ref = await runtime.spawn(English)
    with pytest.raises(TypeError, match=complaint):
        ref.tell(message)
    for call in (ref.send, ref.ask):
        with pytest.raises(TypeError, match=complaint):
            await call(message)
    assert runtime.actors()[0].restarts == 0


async def test_mail_sent_before_a_factory_has_shown_its_class_is_checked_then(script):
    async def write_ahead(ctx):
        ctx.ref(Probe, "/b").tell(Probe.ping)

    script.cues["start a"] = write_ahead
    async with Runtime(script.child("a"), Child("b", lambda: English())) as runtime:
        [letter] = runtime.dead_letters()
        assert letter.reason == "English has no message 'ping'."


async def test_a_lookup_names_what_is_wrong(runtime):
    await runtime.spawn(English, "greeter")
    with pytest.raises(NotFound, match="Did you mean '/greeter'"):
        runtime.ref(English, "/greter")
    with pytest.raises(TypeError, match="not a Probe"):
        runtime.ref(Probe, "/greeter")


async def test_refs_compare_and_hash_by_address(runtime):
    a, b = await runtime.spawn(Probe, "a"), await runtime.spawn(Probe)
    me = await a.ask(Probe.within, lambda ctx: ctx.me)
    assert {a, me, runtime.ref(Probe, "/a"), copy.deepcopy(a), b} == {a, b} and a != b
    assert (a.path, repr(a)) == ("/a", "Ref('/a')")
    async with Runtime() as other:
        assert await other.spawn(Probe, "a") != a


def test_a_class_with_a_bad_option_or_hook_is_refused():
    with pytest.raises(DefinitionError, match="Did you mean 'weight'"):
        type("Heavy", (Actor,), {}, wieght=2)
    with pytest.raises(DefinitionError, match="must be an `async def`"):
        type("Hasty", (Actor,), {"on_start": lambda self: None})
    with pytest.raises(DefinitionError, match="not in __init__"):
        _ = Probe().ctx


async def test_one_message_runs_at_a_time_and_each_senders_order_is_kept(runtime):
    ref, log = await runtime.spawn(Probe), []

    async def handle(label):
        log.append(label)
        await asyncio.sleep(0)
        log.append(label)

    async def sender(name):
        for n in range(0, 30, 3):
            ref.tell(Probe.do, handle, (name, n))
            await ref.send(Probe.do, handle, (name, n + 1))
            await ref.ask(Probe.do, handle, (name, n + 2))

    await asyncio.gather(sender("a"), sender("b"))
    assert log[::2] == log[1::2]
    for name in "ab":
        assert [n for each, n in log[::2] if each == name] == list(range(30))


async def test_a_rejection_is_an_answer_and_crashes_nothing(runtime):
    ref = await runtime.spawn(Probe)
    with pytest.raises(No, match="sold out"):
        await ref.ask(Probe.fail, No("sold out"))
    ref.tell(Probe.fail, No)
    assert await ref.ask(Probe.ping) == 1


@pytest.mark.parametrize("after_waiting", [False, True])
async def test_the_handlers_own_errors_are_its_crash_and_touch_nothing_else(runtime, after_waiting):
    ref, bystander = await runtime.spawn(Probe), await runtime.spawn(Probe)
    errors = [TimeoutError(), asyncio.CancelledError(), SystemExit(3), GeneratorExit()]
    errors += [StopIteration(), ExceptionGroup("", [No()]), BaseExceptionGroup("", [SystemExit()])]

    async def throw(error):
        if after_waiting:
            await asyncio.sleep(0)
        raise error

    for attempt, error in enumerate(errors, 2):
        outcome, innocent = await asyncio.gather(
            ref.ask(Probe.do, throw, error), bystander.ask(Probe.ping), return_exceptions=True
        )
        assert isinstance(outcome, ActorCrashed)
        assert error in (outcome.__cause__, outcome.__cause__.__cause__)
        assert (innocent, await ref.ask(Probe.ping)) == (1, attempt)


@simulated
async def test_only_an_actors_own_budget_reaches_the_asker_as_budget_exceeded():
    async with Runtime() as runtime:
        slow, outer = await runtime.spawn(Probe, budget=Budget(time=2)), await runtime.spawn(Probe)
        events = record(runtime, "budget_exceeded", "crashed")
        with pytest.raises(BudgetExceeded):
            await slow.ask(Probe.do, forever)
        await rest()
        assert now() == pytest.approx(2, abs=0.001)
        assert [event.kind for event in events] == ["budget_exceeded", "crashed"]
        with pytest.raises(ActorCrashed):
            await outer.ask(Probe.do, slow.ask, Probe.do, forever)


async def test_a_cancelled_asker_never_cancels_the_handler(runtime):
    ref, notes, gate = await runtime.spawn(Probe), [], asyncio.Event()

    async def work():
        await gate.wait()
        notes.append("running")

    asks = [await begun(ref.ask(Probe.do, work)), await begun(ref.ask(Probe.note, notes, "queued"))]
    await rest()
    for each in asks:
        each.cancel()
    await rest()
    gate.set()
    assert (await ref.ask(Probe.ping), notes) == (1, ["running", "queued"])


async def test_kill_cancels_the_handler_and_keeps_the_mail(runtime):
    ref = await runtime.spawn(Probe)
    running, queued = await begun(ref.ask(Probe.do, forever)), await begun(ref.ask(Probe.ping))
    await rest()
    ref.kill()
    with pytest.raises(ActorCrashed, match="was killed"):
        await running
    assert await queued == 2


async def test_wait_returns_only_once_the_actor_has_ended_for_good(runtime):
    ref = await runtime.spawn(Probe, "a")
    waiting, impatient = await begun(ref.wait()), await begun(ref.wait())
    impatient.cancel()
    await crash(ref)
    assert not waiting.done()
    await ref.stop()
    assert ((await waiting).path, (await ref.wait()).error) == ("/a", None)
    brief = await runtime.spawn(Probe, restart="temporary")
    brief.tell(Probe.fail)
    assert isinstance((await brief.wait()).error, Boom)


async def test_cancelling_a_stop_does_not_undo_it(runtime):
    ref = await runtime.spawn(Probe)
    gate = await occupy(ref)
    (await begun(ref.stop())).cancel()
    gate.set()
    assert (await ref.wait()).error is None


@simulated
async def test_a_handler_that_outlives_its_cancellation_is_abandoned_and_can_send_no_more():
    async with Runtime() as runtime:
        ref, other = await runtime.spawn(Probe), await runtime.spawn(Probe)
        abandoned, refused = record(runtime, "abandoned"), asyncio.Future()

        async def stubborn():
            try:
                await forever()
            except asyncio.CancelledError:
                await asyncio.sleep(5)
            with pytest.raises(ActorStopped, match="abandoned") as caught:
                other.tell(Probe.ping)
            refused.set_result(caught)

        await other.ask(Probe.ping)
        ref.tell(Probe.do, stubborn)
        await rest()
        ref.kill()
        assert (await ref.ask(Probe.ping), now()) == (2, 1)
        await refused
        assert ([event.message for event in abandoned], await ref.ask(Probe.ping)) == (["do"], 2)


async def test_asyncio_and_anyio_scopes_work_inside_a_handler(runtime):
    async def work():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await forever()
        with anyio.move_on_after(0) as scope:
            await forever()
        async with anyio.create_task_group() as group:
            group.start_soon(forever)
            group.cancel_scope.cancel()
        with pytest.raises(ExceptionGroup):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(Probe().fail())
                await forever()
        return scope.cancelled_caught, await asyncio.to_thread(lambda: context().attempt)

    assert await (await runtime.spawn(Probe)).ask(Probe.do, work) == (True, 1)


@pytest.mark.parametrize("when", ["at once", "later"])
async def test_cancelling_a_finished_handlers_task_harms_no_other_actor(runtime, when):
    careless, innocent = await runtime.spawn(Probe), await runtime.spawn(Probe)
    kept, gate = [], asyncio.Event()

    def keep(ctx):
        asyncio.current_task().cancel() if when == "at once" else kept.append(
            asyncio.current_task()
        )

    careless.tell(Probe.within, keep)
    asking = await begun(innocent.ask(Probe.do, gate.wait))
    await rest()
    for task in kept:
        task.cancel()
    await rest()
    gate.set()
    assert await asking is True


async def test_each_instance_has_its_own_copy_of_the_variables_from_the_runtimes_start():
    variable = contextvars.ContextVar("variable")
    variable.set("start")
    async with Runtime() as runtime:
        variable.set("caller")
        ref = await runtime.spawn(Probe)

        async def swap():
            await asyncio.sleep(0)
            return variable.set("actor").old_value

        async def spawn():
            return await context().spawn(Probe)

        assert [await ref.ask(Probe.do, swap) for _ in range(2)] == ["start", "actor"]
        assert await (await ref.ask(Probe.do, spawn)).ask(Probe.do, swap) == "start"
        await crash(ref)
        assert (await ref.ask(Probe.do, swap), variable.get()) == ("start", "caller")


async def test_actors_lists_every_live_one_parents_first():
    async with Runtime(Supervisor("s", Child("a", Probe)), Child("b", Probe)) as runtime:
        a = runtime.ref(Probe, "/s/a")
        await crash(a)
        await a.ask(Probe.do, lambda: context().spawn(Probe, "kid"))
        gate = await occupy(a)
        a.tell(Probe.ping)
        assert [
            (each.path, each.kind, each.restarts, each.queued) for each in runtime.actors()
        ] == [
            ("/s", "supervisor", 0, 0),
            ("/s/a", "actor", 1, 1),
            ("/s/a/kid", "actor", 0, 0),
            ("/b", "actor", 0, 0),
        ]
        gate.set()
    assert runtime.actors() == []
