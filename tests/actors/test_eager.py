"""`Scheduling(eager=True)`."""

import asyncio
import gc
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

import anyio
import pytest

from regrow import (
    ActorCrashed,
    Budget,
    BudgetExceeded,
    DefinitionError,
    Runtime,
    Scheduling,
    context,
)
from tests.actors.support import No, Probe, begun, forever, occupy, rest


async def ready(runtime, depth=1):
    """Have as many Tasks at rest as asks nested `depth` deep will borrow."""
    gates = [await occupy(await runtime.spawn(Probe)) for _ in range(depth + 2)]
    for gate in gates:
        gate.set()
    await rest()


@pytest.fixture
async def runtime():
    async with Runtime(scheduling=Scheduling(eager=True, slice=600)) as opened:
        await ready(opened, 2)
        yield opened


async def yields(call):
    passed = []
    asyncio.get_running_loop().call_soon(passed.append, True)
    await call
    return bool(passed)


async def test_an_ask_to_an_idle_actor_does_not_yield(runtime):
    asker, other = await runtime.spawn(Probe), await runtime.spawn(Probe)
    assert not await yields(other.ask(Probe.ping))
    assert not await asker.ask(Probe.do, yields, other.ask(Probe.ping))


async def test_an_ask_does_not_overtake_earlier_mail(runtime):
    ref, notes = await runtime.spawn(Probe), []
    ref.tell(Probe.note, notes, 1)
    await ref.ask(Probe.note, notes, 2)
    await ref.ask(Probe.within, lambda ctx: ctx.me.tell(Probe.note, notes, 3))
    await ref.ask(Probe.note, notes, value=4)
    assert notes == [1, 2, 3, 4]


async def test_a_handler_has_its_own_task_and_context_variables(runtime):
    variable, task = ContextVar("asker's", default=None), asyncio.current_task()
    variable.set("asker")

    async def look():
        seen = variable.get(), asyncio.current_task() is task, context().key
        variable.set("handler")
        return seen

    assert await (await runtime.spawn(Probe, "a")).ask(Probe.do, look) == (None, False, "a")
    assert (variable.get(), asyncio.current_task()) == ("asker", task)


async def test_a_timeout_in_the_handler_does_not_reach_the_asker(runtime):
    async def work():
        with anyio.move_on_after(0):
            await forever()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await forever()
        return "done"

    assert await (await runtime.spawn(Probe)).ask(Probe.do, work) == "done"


async def test_cancelling_the_asker_does_not_reach_the_handler(runtime):
    ref, gate = await runtime.spawn(Probe), asyncio.Event()
    (await begun(ref.ask(Probe.do, gate.wait))).cancel()
    await rest()
    gate.set()
    assert await ref.ask(Probe.ping) == 1


async def test_an_asker_that_is_cancelled_leaves_no_unretrieved_error(runtime):
    ref, reports = await runtime.spawn(Probe), []

    async def ask():
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await ref.ask(Probe.fail, No)

    asyncio.get_running_loop().set_exception_handler(lambda _, report: reports.append(report))
    await asyncio.create_task(ask())
    await rest()
    gc.collect(1)
    assert not reports


async def test_a_kill_just_after_the_handler_suspends_cancels_what_it_awaits(runtime):
    ref, awaited = await runtime.spawn(Probe), asyncio.Future()

    async def work():
        asyncio.get_running_loop().call_soon(ref.kill)
        await awaited

    with pytest.raises(ActorCrashed, match="killed"):
        await ref.ask(Probe.do, work)
    assert awaited.cancelled()


async def test_others_can_await_what_a_handler_has_just_begun_to_await(runtime):
    async def wait():
        return await shared

    shared, refs = asyncio.Future(), [await runtime.spawn(Probe) for _ in range(2)]
    waiters = asyncio.gather(*(ref.ask(Probe.do, wait) for ref in refs), wait())
    await rest()
    shared.set_result(7)
    assert await waiters == [7, 7, 7]


async def test_a_task_that_a_handler_kept_ends_without_being_cancelled(runtime):
    kept = []
    ref = await runtime.spawn(Probe)
    await ref.ask(Probe.within, lambda _: kept.append(asyncio.current_task()))
    await asyncio.wait(kept)
    assert not kept[0].cancelled()


async def test_errors_and_stops_have_taken_effect_when_the_ask_returns(runtime):
    ref = await runtime.spawn(Probe)
    with pytest.raises(No):
        await ref.ask(Probe.fail, No)
    with pytest.raises(ActorCrashed):
        await ref.ask(Probe.fail)
    assert await ref.ask(Probe.ping) == 2
    await (other := await runtime.spawn(Probe)).ask(Probe.quit)
    assert not other.alive


async def test_a_reply_that_was_not_returned_is_not_wanted_by_a_later_ask(runtime):
    ref, replies = await runtime.spawn(Probe), []
    await ref.ask(Probe.within, lambda ctx: replies.append(ctx.reply()))
    assert not await ref.ask(Probe.within, lambda _: replies[0].wanted)


async def test_asks_nest_eight_deep_and_deeper_ones_wait_their_turn(runtime):
    await ready(runtime, 20)
    chain, on_our_stack = [await runtime.spawn(Probe) for _ in range(300)], []

    async def descend(depth):
        on_our_stack.append(top in outer_frames())
        return (
            depth if depth == len(chain) else await chain[depth].ask(Probe.do, descend, depth + 1)
        )

    def outer_frames():
        frame = sys._getframe()
        while frame := frame.f_back:
            yield frame

    top = sys._getframe()
    assert await chain[0].ask(Probe.do, descend, 1) == 300
    assert sum(on_our_stack) == 8


async def nothing():
    pass


async def refuse():
    raise No


async def tell_itself():
    context().me.tell(Probe.ping)


@pytest.mark.parametrize("first", [True, False], ids=["first of its pass", "later"])
@pytest.mark.parametrize("work", [nothing, refuse, rest, tell_itself])
async def test_an_ask_at_the_end_of_the_stack_leaves_its_actor_in_service(runtime, work, first):
    async def ask_below(frames):
        return await (ask_below(frames - 1) if frames else ref.ask(Probe.do, work))

    frames, answers = sys.getrecursionlimit(), 0
    while answers < 15:
        ref = await runtime.spawn(Probe)
        await rest()
        if not first:
            await ref.ask(Probe.ping)
        try:
            with suppress(No):
                await ask_below(frames := frames - 1)
        except (RecursionError, ActorCrashed):
            assert await ref.within(5).ask(Probe.ping)
        else:
            answers += 1


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
async def test_endless_askers_share_the_time_and_starve_nobody(shared):
    done, going = Counter(), [True]

    async def ask_for_ever(name, target):
        while going:
            done[name] += await target.ask(Probe.ping)

    async with Runtime(scheduling=Scheduling(eager=True)) as runtime:
        target, bystander = await runtime.spawn(Probe), await runtime.spawn(Probe)
        for name in "abc":
            target = target if shared else await runtime.spawn(Probe)
            (await runtime.spawn(Probe)).tell(Probe.do, ask_for_ever, name, target)
        passes = 0
        while min(done[name] for name in "abc") < 3 * passes + 100:  # more than queued asks give
            passes += 1
            assert passes < 5_000
            await bystander.ask(Probe.do, asyncio.sleep, 0)
        going.clear()


async def spin():
    while True:
        pass


async def test_a_handler_that_spins_is_blamed_and_its_asker_is_not(runtime):
    asker = await runtime.spawn(Probe, budget=Budget(block=0.05))
    spinner = await runtime.spawn(Probe, "spinner", budget=Budget(block=0.15))

    async def ask():
        with pytest.raises(BudgetExceeded, match="/spinner"):
            await spinner.ask(Probe.do, spin)

    await asker.ask(Probe.do, ask)
    assert (await asker.ask(Probe.ping), await spinner.ask(Probe.ping)) == (1, 2)


async def test_a_handler_that_is_interrupted_may_await_in_its_clean_up(runtime):
    cleaned = []

    async def work():
        try:
            await spin()
        finally:
            await rest()
            cleaned.append(True)

    with pytest.raises(BudgetExceeded):
        await (await runtime.spawn(Probe, budget=Budget(block=0.02))).ask(Probe.do, work)
    assert cleaned


async def test_an_asker_that_spins_after_its_answer_is_blamed(runtime):
    asker = await runtime.spawn(Probe, "asker", budget=Budget(block=0.05))
    other = await runtime.spawn(Probe)

    async def ask():
        await other.ask(Probe.ping)
        await spin()

    with pytest.raises(BudgetExceeded, match="/asker"):
        await asker.ask(Probe.do, ask)
    assert await other.ask(Probe.ping) == 1


@pytest.mark.parametrize("budget", [Budget(fuel=2_000), Budget(cpu=0.02)], ids=["fuel", "cpu"])
async def test_a_handlers_work_counts_against_its_own_budget_alone(runtime, budget):
    async def work():
        until = time.thread_time() + 0.03
        while time.thread_time() < until:
            pass

    limited, free = await runtime.spawn(Probe, budget=budget), await runtime.spawn(Probe)
    await free.ask(Probe.do, rest)
    await limited.ask(Probe.do, free.ask, Probe.do, work)
    with pytest.raises(BudgetExceeded):
        await limited.ask(Probe.do, work)


def test_eager_is_off_by_default_and_is_true_or_false():
    assert Scheduling().eager is False
    with pytest.raises(DefinitionError, match="True or False"):
        Scheduling(eager="yes")


@pytest.mark.slow
@pytest.mark.timeout(600)  # it is 500 tests, each with its own limit
def test_the_actor_supervision_and_deadlock_tests_pass_with_eager_on():
    leave_out = "test_eager or test_carriers or uvloop"
    difference = "test_calls_yield_exactly_when_the_manual_says"  # that an ask always yields
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.actors.eagerly", "-m", "not slow"]
    command += ["-k", f"not ({leave_out} or {difference})", "tests/actors", "tests/supervision"]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout
