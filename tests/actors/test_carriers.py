"""A Task that has seen one handler out may run another, and must bring it nothing."""

import asyncio
import contextvars
import sys
import weakref
from contextlib import suppress

import anyio
import pytest

from regrow import Budget, BudgetExceeded, Runtime, Scheduling
from tests.actors.support import Probe, forever, occupy, rest


@pytest.fixture(params=[False, True], ids=["queued", "eager"])
async def runtime(request):
    async with Runtime(scheduling=Scheduling(eager=request.param, slice=600)) as opened:
        await (await opened.spawn(Probe)).ask(Probe.do, rest)  # which leaves a carrier resting
        yield opened


async def by_a_pass():
    await asyncio.sleep(0)


async def by_a_future():
    asyncio.get_running_loop().call_soon((future := asyncio.Future()).set_result, None)
    await future


async def not_at_all():
    pass


@pytest.mark.parametrize("wait", [by_a_pass, by_a_future])
async def test_handlers_that_await_share_a_few_tasks(runtime, wait):
    async def name():
        await wait()
        return asyncio.current_task().get_name()

    ref = await runtime.spawn(Probe)
    assert len({await ref.ask(Probe.do, name) for _ in range(30)}) <= 4


@pytest.mark.parametrize("wait", [not_at_all, by_a_pass, by_a_future])
async def test_a_task_that_was_kept_can_be_cancelled_without_harm_to_later_handlers(runtime, wait):
    kept = []

    async def keep():
        await wait()
        kept.append(asyncio.current_task())

    keeper, others = await runtime.spawn(Probe), [await runtime.spawn(Probe) for _ in range(4)]
    for _ in range(3):
        await keeper.ask(Probe.do, keep)
    gates = [await occupy(each) for each in others]
    for task in kept:
        task.cancel()
    for gate in gates:
        gate.set()
    assert [await each.ask(Probe.ping) for each in others] == [1] * 4


async def test_a_later_handler_finds_nothing_that_an_earlier_one_left_on_its_task(runtime):
    local, variable = weakref.WeakKeyDictionary(), contextvars.ContextVar("left", default=None)

    async def swallow_a_cancel():
        asyncio.current_task().cancel()
        with suppress(asyncio.CancelledError):
            await by_a_pass()

    async def leave_a_scope():
        with anyio.move_on_after(0):
            await forever()

    def leaving(act):
        async def leave():
            await by_a_pass()
            act(asyncio.current_task())

        return leave

    async def look():
        await by_a_pass()
        task = asyncio.current_task()
        left = task.cancelling(), task in local, hasattr(task, "mine"), task.get_name() == "mine"
        return any(left) or variable.get() or anyio.current_effective_deadline() != float("inf")

    first, later = await runtime.spawn(Probe), await runtime.spawn(Probe)
    for leave in (
        swallow_a_cancel,
        leave_a_scope,
        leaving(lambda task: local.setdefault(task, 1)),
        leaving(lambda task: setattr(task, "mine", 1)),
        leaving(lambda task: task.set_name("mine")),
        leaving(variable.set),
    ):
        await first.ask(Probe.do, leave)
        assert not any([await later.ask(Probe.do, look) for _ in range(4)])


async def test_a_done_callback_on_the_task_of_a_handler_that_awaits_runs_after_it(runtime):
    done = asyncio.Event()

    async def work():
        asyncio.current_task().add_done_callback(lambda _: done.set())
        await by_a_pass()

    await (await runtime.spawn(Probe)).ask(Probe.do, work)
    await rest()
    assert done.is_set()


async def test_a_host_that_cancels_the_resting_tasks_stops_no_actor():
    before = asyncio.all_tasks()
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe)
        await ref.ask(Probe.do, by_a_pass)
        await rest()
        for task in asyncio.all_tasks() - before:
            task.cancel()
        assert await ref.ask(Probe.ping) == 1


async def test_each_time_budget_holds_whichever_handlers_ended_or_began_before(runtime):
    quick, short, shorter, long = [
        await runtime.spawn(Probe, budget=Budget(time=time)) for time in (0.01, 0.03, 0.02, 300)
    ]
    gate = await occupy(long)
    with suppress(BudgetExceeded):  # on a busy machine
        await quick.ask(Probe.do, by_a_pass)
    asks = [each.ask(Probe.do, forever) for each in (short, shorter)]
    errors = await asyncio.gather(*asks, return_exceptions=True)
    assert [type(error) for error in errors] == [BudgetExceeded] * 2
    gate.set()
    assert await long.ask(Probe.ping) == 1


@pytest.mark.parametrize("debug", [False, True], ids=["plain", "debug"])
@pytest.mark.parametrize("resting", [False, True], ids=["new carrier", "resting carrier"])
async def test_a_tell_at_the_end_of_the_stack_is_handled_or_else_raises(resting, debug, caplog):
    async def note():
        handled.append(True)

    def tell_below(frames):
        return tell_below(frames - 1) if frames else ref.tell(Probe.do, note)

    async def retire_the_carrier():
        asyncio.current_task().set_name("used")

    asyncio.get_running_loop().set_debug(debug)
    tasks = asyncio.all_tasks()
    async with Runtime() as runtime:
        ref, frames, told, handled = await runtime.spawn(Probe), sys.getrecursionlimit(), 0, []
        while told < 15:
            ref.tell(Probe.do, not_at_all if resting else retire_the_carrier)
            await rest()
            with suppress(RecursionError):
                tell_below(frames := frames - 1)
                told += 1
            await rest()
            assert len(handled) == told
        assert await ref.within(5).ask(Probe.ping)
    assert asyncio.all_tasks() == tasks
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
