"""`RetryAfter`, `Retry.when` and `fail_on`."""

import asyncio
from datetime import timedelta

import pytest

from regrow import (
    Budget,
    DefinitionError,
    Event,
    Flow,
    Pipeline,
    Retry,
    RetryAfter,
    RunFailed,
    RunStuck,
    Runtime,
    StepFailed,
    Subscription,
    Topic,
    context,
    step,
    workflow,
)
from tests.waiting import simulated
from tests.workflows.support import do


def failing(*errors):
    """A function that raises these in turn, and the seconds since its first call of each call."""
    left, times, began = list(errors), [], []

    async def work(item: int = 0) -> int:
        began.append(asyncio.get_running_loop().time())
        times.append(round(began[-1] - began[0]))
        if left:
            raise left.pop(0)
        return item

    return work, times


async def execute(body, **options):
    declared = workflow(body, **options)
    async with Runtime(store=":memory:", workflows=[declared]) as runtime:
        return await runtime.run(declared).execute()


async def call(work, retry, **options):
    async def body(flow: Flow) -> int:
        return await step(work, retry=retry)(7)

    return await execute(body, **options)


@simulated
async def test_retry_after_waits_as_long_as_it_says_and_uses_no_attempt(caplog):
    work, times = failing(RetryAfter(60), RetryAfter(timedelta(hours=1)), RetryAfter(-3))
    assert await call(work, Retry(attempts=1, on=(OSError,), when=lambda error: False)) == 7
    assert times == [0, 60, 3660, 3660]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@simulated
async def test_other_errors_keep_all_their_attempts_beside_retry_after():
    work, times = failing(OSError(), RetryAfter(5), OSError(), RetryAfter(5), OSError())
    with pytest.raises(RunFailed, match="OSError"):
        await call(work, Retry(attempts=3))
    assert len(times) == 5


async def test_the_wait_of_retry_after_outlasts_a_crash(host):
    @workflow
    async def patient(flow: Flow) -> str:
        return await do("a")

    host.world.failures["a"] = [RetryAfter(3600)]
    await host.start(patient)
    await host.says("try again in 3600 s")
    await host.crash()
    await host.down_for(3000)
    await host.says("backs off")
    assert host.world.starts("a") == 1
    await host.down_for(601)
    assert await host.run().result() == "a"


@simulated
async def test_the_deadline_ends_the_waits_of_retry_after():
    work, times = failing(*[RetryAfter(40)] * 9)
    with pytest.raises(RunFailed, match="deadline"):
        await call(work, Retry(), deadline=100)
    assert times == [0, 40, 80]


@simulated
async def test_past_the_deadline_retry_after_uses_the_attempts_of_an_undo_action():
    work, times = failing(*[RetryAfter(40)] * 9)

    async def body(flow: Flow) -> None:
        flow.undo(step(work))
        await flow.sleep(1000)

    with pytest.raises(RunStuck, match="undo action failed"):
        await execute(body, deadline=100)
    assert times == [0, 40, 80]


@simulated
async def test_retry_after_fails_a_step_that_is_at_most_once():
    work, times = failing(RetryAfter(1))
    with pytest.raises(RunFailed, match="RetryAfter"):
        await call(work, Retry(attempts=1, interruptions=1))
    assert times == [0]


def busy_at_first() -> int:
    if context().attempt == 1:
        raise RetryAfter(timedelta(milliseconds=1))
    return context().attempt


@pytest.mark.parametrize("isolation", ["thread", pytest.param("process", marks=pytest.mark.slow)])
async def test_retry_after_comes_through_from_a_thread_or_a_process(isolation):
    async def body(flow: Flow) -> int:
        return await step(busy_at_first, isolation=isolation, retry=Retry(attempts=1))()

    assert await execute(body) == 2


@pytest.mark.parametrize("delay", ["30", None, float("nan"), float("inf"), 1_800_000_000])
def test_a_delay_that_is_no_length_of_time_is_refused(delay):
    with pytest.raises(DefinitionError, match="delay of RetryAfter"):
        RetryAfter(delay)


@simulated
async def test_a_pipeline_obeys_retry_after():
    work, times = failing(RetryAfter(60), RetryAfter(5))
    out = []
    async with Runtime() as runtime:
        await Pipeline("p", [1]).map(work, retry=Retry(attempts=1)).map(out.append).run(runtime)
    assert (out, times) == ([1], [0, 60, 65])


@simulated
async def test_a_subscription_obeys_retry_after():
    work, times = failing(RetryAfter(60), RetryAfter(5))
    topic = Topic[int]("numbers")

    async def handle(event: Event[int]) -> None:
        await work()

    subscription = Subscription("s", topic, handle, retry=Retry(attempts=1))
    async with Runtime(subscription, store=":memory:") as runtime:
        await runtime.topic(topic).publish(1)
        await runtime.topic(topic).drain()
    assert times == [0, 60, 65]


@simulated
async def test_when_is_asked_once_about_each_error_that_on_lists():
    asked = []

    def when(error):
        asked.append(str(error))
        return str(error) == "503"

    retry = Retry(attempts=9, on=(OSError,), when=when)
    for last in (OSError("400"), ValueError("503")):
        work, _ = failing(OSError("503"), last)
        with pytest.raises(RunFailed, match="after 2 attempts"):
            await call(work, retry)
    assert asked == ["503", "400", "503"]


@simulated
async def test_a_when_that_raises_is_logged_and_the_step_fails_with_its_own_error(caplog):
    work, _ = failing(OSError("no route"))
    with pytest.raises(RunFailed, match="after 1 attempt: OSError: no route"):
        await call(work, Retry(when=lambda error: error.status_code >= 500))
    assert "Retry.when failed" in caplog.text


async def test_a_when_that_spins_meets_the_budget_of_its_step():
    def when(error):
        while isinstance(error, OSError):
            pass
        return False

    spinning = step(failing(OSError())[0], retry=Retry(when=when), budget=Budget(block=0.05))

    async def body(flow: Flow) -> str:
        with pytest.raises(StepFailed) as caught:
            await spinning()
        return caught.value.error_type

    assert await execute(body) == "BudgetExceeded"


@pytest.mark.parametrize("when", [True, OSError, asyncio.sleep])
def test_a_when_that_is_no_plain_function_is_refused(when):
    with pytest.raises(DefinitionError, match="plain function"):
        Retry(when=when)


class OverLimit(Exception):
    pass


@pytest.mark.parametrize(
    "error", [OverLimit("9 of 8"), ExceptionGroup("tasks", [OverLimit("9 of 8")])]
)
async def test_an_error_of_fail_on_fails_and_undoes_the_run(host, error):
    @workflow(fail_on=(OverLimit,))
    async def spend(flow: Flow) -> None:
        flow.undo(lambda: do("refund"))
        raise error

    run = await host.start(spend)
    with pytest.raises(RunFailed, match="OverLimit: 9 of 8"):
        await run.result()
    assert host.world.done == ["refund"]


@pytest.mark.parametrize(
    ("fail_on", "error"),
    [
        (OverLimit, KeyError()),
        (OverLimit, ExceptionGroup("tasks", [OverLimit(), KeyError()])),
        (Exception, DefinitionError("wrong")),
    ],
)
@simulated
async def test_a_bug_beside_fail_on_leaves_the_run_stuck(fail_on, error):
    async def body(flow: Flow) -> None:
        raise error

    with pytest.raises(RunStuck):
        await execute(body, fail_on=(fail_on,))


@pytest.mark.parametrize("fail_on", [("OverLimit",), (asyncio.CancelledError,), None])
def test_fail_on_takes_only_classes_of_errors(fail_on):
    async def body(flow: Flow) -> None: ...

    with pytest.raises(DefinitionError, match="fail_on"):
        workflow(body, fail_on=fail_on)
