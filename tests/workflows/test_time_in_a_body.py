"""asyncio's and anyio's sleeps and timeouts in a body, in virtual time."""

import asyncio
import math
from concurrent.futures import Future

import anyio
import pytest

from regrow import Flow, RunCancelled, RunFailed, RunStuck, Runtime, Signal, step, workflow
from regrow.testing import Process, explore_crashes
from tests.waiting import now, simulated

HOUR = 3600
go = Signal[str]("go")


def serving(*workflows):
    return Runtime(store="app.db", workflows=workflows)


@step
async def work(name: str, seconds: float = 0) -> str:
    await asyncio.sleep(seconds)
    return name


async def by_timeout(seconds, call):
    async with asyncio.timeout(seconds):
        return await call()


async def by_timeout_at(seconds, call):
    async with asyncio.timeout_at(now() + seconds):
        return await call()


async def by_wait_for(seconds, call):
    return await asyncio.wait_for(call(), seconds)


async def by_wait(seconds, call):
    done, _ = await asyncio.wait([task := asyncio.ensure_future(call())], timeout=seconds)
    if not done:
        task.cancel()
        raise TimeoutError
    return task.result()


async def by_as_completed(seconds, call):
    task = asyncio.ensure_future(call())
    try:
        return await next(iter(asyncio.as_completed([task], timeout=seconds)))
    finally:
        task.cancel()


async def by_call_later(seconds, call):
    task = asyncio.ensure_future(call())
    handle = asyncio.get_running_loop().call_later(seconds, task.cancel)
    await asyncio.wait([task])
    handle.cancel()
    if task.cancelled():
        raise TimeoutError
    return task.result()


async def by_fail_after(seconds, call):
    with anyio.fail_after(seconds):
        return await call()


async def by_move_on_after(seconds, call):
    with anyio.move_on_after(seconds):
        return await call()
    raise TimeoutError


async def unlimited(seconds, call):
    return await call()


RAISING = [by_timeout, by_timeout_at, by_wait_for, by_fail_after]
LIMITS = [*RAISING, by_wait, by_as_completed, by_call_later, by_move_on_after]
each_limit = pytest.mark.parametrize("limit", LIMITS)
some_limits = pytest.mark.parametrize("limit", [by_timeout, by_wait_for, by_fail_after])


def two_waits(limit, seconds=HOUR, second_limit=unlimited):
    @workflow(name="job")
    async def job(flow: Flow) -> list[str]:
        try:
            first = await limit(seconds, lambda: flow.wait(go))
        except TimeoutError:
            first = "late"
        return [await work(first), await second_limit(seconds, lambda: flow.wait(go))]

    return job


async def begin(job, *signals, then=1):
    """Start run "r" under code that a deploy is about to replace."""
    async with serving(job) as runtime:
        run = await runtime.run(job, "r").start()
        for value in signals:
            await run.signal(go, value)
        await asyncio.sleep(then)


async def finish(job, *signals):
    async with serving(job) as runtime:
        assert await runtime.dry_run() == []
        for value in signals:
            await runtime.run(job, "r").signal(go, value)
        return await runtime.run(job, "r").result()


@pytest.mark.parametrize("sleep", [asyncio.sleep, anyio.sleep])
@simulated
async def test_a_sleep_keeps_its_time_through_a_restart(sleep):
    @workflow
    async def job(flow: Flow) -> None:
        await sleep(HOUR)

    began = now()
    await begin(job, then=HOUR / 2)
    async with serving(job) as runtime:
        assert await runtime.run(job, "r").status() == "waiting"
        assert "It sleeps at" in await runtime.run(job, "r").explain()
        await runtime.run(job, "r").result()
    assert now() - began == pytest.approx(HOUR, abs=1)


@each_limit
@simulated
async def test_a_timeout_fires_on_time_for_an_evicted_run_and_again_on_replay(limit):
    job = two_waits(limit)
    await begin(job, then=HOUR / 2)
    async with serving(job) as runtime:
        run = runtime.run(job, "r")
        await asyncio.sleep(HOUR / 2 - 5)
        assert await run.history() == []
        assert "is set at" in await run.explain()
        await asyncio.sleep(10)
        assert len(await run.history()) == 1
    assert await finish(job, "b") == ["late", "b"]


@each_limit
@simulated
async def test_a_timeout_that_was_not_reached_never_fires(limit):
    job = two_waits(limit)
    await begin(job, "a", then=2 * HOUR)
    assert await finish(job, "b") == ["a", "b"]


@simulated
async def test_only_the_round_that_timed_out_does_so_on_replay():
    @workflow
    async def job(flow: Flow) -> list[str]:
        got = []
        for _ in range(4):
            try:
                got.append(await by_timeout(HOUR, lambda: flow.wait(go)))
            except TimeoutError:
                got.append("late")
        return got

    await begin(job, "a", "b", then=1.5 * HOUR)
    assert await finish(job, "c") == ["a", "b", "late", "c"]


@simulated
async def test_the_clock_is_the_time_of_the_last_outcome_and_the_same_on_replay():
    @workflow
    async def job(flow: Flow) -> tuple[float, float]:
        began = now()
        await work(str(began), 7)
        await work(str(took := now() - began))
        await flow.wait(go)
        return took, (await flow.now()).timestamp() - now()

    await begin(job, then=HOUR)
    assert await finish(job, "a") == pytest.approx((7, 0), abs=0.1)


@simulated
async def test_the_clock_starts_afresh_with_each_generation():
    @workflow
    async def job(flow: Flow, rounds: int = 2) -> float:
        began = now()
        await asyncio.sleep(HOUR)
        if rounds:
            flow.continue_as_new(rounds - 1)
        return now() - began

    await begin(job, then=2.5 * HOUR)
    assert await finish(job) == pytest.approx(HOUR, abs=1)


@simulated
async def test_a_timeout_counts_from_when_it_is_set_however_old_the_last_outcome_is():
    @workflow
    async def job(flow: Flow) -> str:
        await work("first", 10)
        return await by_timeout(60, lambda: work.using(interruptible=True)("second", 10))

    await begin(job)
    await asyncio.sleep(HOUR)
    assert await finish(job) == "second"


@some_limits
@pytest.mark.parametrize(("interruptible", "outcome"), [(True, ("late", 5)), (False, ("a", 20))])
@simulated
async def test_a_timeout_stops_only_an_interruptible_step(limit, interruptible, outcome):
    @workflow
    async def job(flow: Flow) -> tuple[str, int]:
        began = now()
        try:
            got = await limit(5, lambda: work.using(interruptible=interruptible)("a", 20))
        except TimeoutError:
            got = "late"
        return await work(got), round(now() - began)

    await begin(job, then=30)
    assert await finish(job) == outcome


@pytest.mark.parametrize("outer", [by_timeout, by_fail_after])
@some_limits
@pytest.mark.parametrize("seconds", [3, 7])
@pytest.mark.parametrize("fails", [False, True])
@simulated
async def test_two_timeouts_may_run_out_while_one_step_finishes(outer, limit, seconds, fails):
    @step
    async def slow() -> None:
        await asyncio.sleep(20)
        assert not fails

    async def both():
        await slow()
        await asyncio.sleep(HOUR)

    @workflow
    async def job(flow: Flow) -> str:
        try:
            await outer(5, lambda: limit(seconds, both))
        except TimeoutError:
            return await work("late")
        return "in time"

    await begin(job, then=60)
    assert await finish(job) == "late"


@pytest.mark.parametrize("outer", [by_timeout, by_fail_after, by_move_on_after])
@pytest.mark.parametrize("limit", [by_timeout, by_wait_for, by_fail_after])
@pytest.mark.parametrize("seconds", [3, 7])
@simulated
async def test_an_outer_timeout_holds_when_an_inner_one_ends_with_its_step(outer, limit, seconds):
    async def both():
        await limit(seconds, lambda: work("slow", 20))
        await asyncio.sleep(HOUR)

    @workflow
    async def job(flow: Flow) -> str:
        try:
            await outer(5, both)
        except TimeoutError:
            return await work("late")
        return "in time"

    await begin(job, then=60)
    assert await finish(job) == "late"


@pytest.mark.parametrize("limit", RAISING)
@simulated
async def test_an_uncaught_timeout_fails_the_run_and_a_retry_sets_it_afresh(limit):
    @workflow
    async def job(flow: Flow) -> str:
        await work("first")
        return await by_timeout(3 * HOUR, lambda: limit(HOUR, lambda: flow.wait(go)))

    async with serving(job) as runtime:
        run = await runtime.run(job, "r").start()
        for _ in range(4):
            began = now()
            with pytest.raises(RunFailed, match="TimeoutError"):
                await run.result()
            assert now() - began == pytest.approx(HOUR, abs=1)
            await run.retry()
    assert await finish(job, "a") == "a"


@simulated
async def test_a_timeout_error_of_the_bodys_own_is_a_bug():
    @workflow
    async def job(flow: Flow) -> None:
        raise TimeoutError

    async with serving(job) as runtime:
        with pytest.raises(RunStuck):
            await runtime.run(job).execute()


@simulated
async def test_a_timer_that_is_left_over_holds_up_no_run():
    @workflow
    async def job(flow: Flow) -> None:
        asyncio.get_running_loop().call_later(HOUR, print)
        background = asyncio.create_task(asyncio.sleep(HOUR))
        await work("a")
        assert not background.done()

    began = now()
    await begin(job)
    await finish(job)
    assert now() - began < 5


@simulated
async def test_clean_up_and_undo_may_sleep_and_time_out_after_a_cancel():
    ended = []

    async def linger():
        await asyncio.sleep(HOUR)
        with anyio.move_on_after(HOUR):
            await anyio.sleep_forever()
        ended.append(await work("lingered"))

    @workflow
    async def job(flow: Flow) -> None:
        flow.undo(linger)
        try:
            await by_timeout(9 * HOUR, lambda: asyncio.sleep(8 * HOUR))
        finally:
            await linger()

    await begin(job)
    began = now()
    async with serving(job) as runtime:
        await runtime.run(job, "r").cancel()
        with pytest.raises(RunCancelled):
            await runtime.run(job, "r").result()
    assert ended and now() - began == pytest.approx(4 * HOUR, abs=1)


@simulated
async def test_no_sleep_or_timeout_keeps_a_run_past_its_deadline():
    @workflow(deadline=60)
    async def job(flow: Flow) -> None:
        while True:
            for wait in asyncio.sleep, lambda time: by_timeout(time, asyncio.Event().wait):
                try:
                    await wait(HOUR)
                except (TimeoutError, asyncio.CancelledError):
                    continue

    began = now()
    async with serving(job) as runtime:
        with pytest.raises(RunFailed, match="deadline"):
            await runtime.run(job).execute()
    assert now() - began < 70


@pytest.mark.parametrize(("delay", "reason"), [(math.inf, "no step"), (math.nan, "NaN")])
@simulated
async def test_a_sleep_that_cannot_end_leaves_the_run_stuck(delay, reason):
    @workflow
    async def job(flow: Flow) -> None:
        await asyncio.sleep(delay)

    async with serving(job) as runtime:
        with pytest.raises(RunStuck, match=reason):
            await runtime.run(job).execute()


@pytest.mark.slow
def test_timers_give_the_same_result_wherever_the_process_dies():
    @workflow
    async def job(flow: Flow) -> list[str]:
        async def branch(seconds):
            with anyio.move_on_after(2.5 * HOUR):
                await asyncio.sleep(seconds)
                return await work(str(seconds))
            return "late"

        return await asyncio.gather(*(branch(hours * HOUR) for hours in (1, 3, 2)))

    async def service():
        async with serving(job) as runtime:
            assert await runtime.run(job, "r").execute() == ["3600", "late", "7200"]

    async def scenario():
        await Process(service)

    explore_crashes(scenario)


# Deploys


@each_limit
@simulated
async def test_a_deploy_may_add_a_timeout_to_a_call_that_took_longer(limit):
    await begin(two_waits(unlimited), then=2 * HOUR)
    async with serving(old := two_waits(unlimited)) as runtime:
        await runtime.run(old, "r").signal(go, "a")
        await asyncio.sleep(1)
    assert await finish(two_waits(limit, second_limit=limit), "b") == ["a", "b"]


@each_limit
@simulated
async def test_a_deploy_may_remove_a_timeout_that_has_not_fired(limit):
    await begin(two_waits(limit, second_limit=limit), "a")
    async with serving(job := two_waits(unlimited)) as runtime:
        await asyncio.sleep(2 * HOUR)
        assert "is set" not in await runtime.run(job, "r").explain()
    assert await finish(job, "b") == ["a", "b"]


@some_limits
@pytest.mark.parametrize("seconds", [60, 9 * HOUR])
@simulated
async def test_a_timeout_that_is_set_keeps_its_time_when_a_deploy_changes_it(limit, seconds):
    await begin(two_waits(limit))
    async with serving(job := two_waits(limit, seconds)) as runtime:
        run = runtime.run(job, "r")
        await run.signal(Signal[int]("other"), 1)
        await asyncio.sleep(HOUR - 10)
        assert await run.history() == []
        await asyncio.sleep(20)
    assert await finish(job, "b") == ["late", "b"]


@pytest.mark.parametrize("new", [*RAISING, by_move_on_after])
@pytest.mark.parametrize("seconds", [60, 9 * HOUR])
@simulated
async def test_a_timeout_that_has_fired_fires_again_at_another_length_or_spelling(new, seconds):
    await begin(two_waits(by_timeout), then=2 * HOUR)
    assert await finish(two_waits(new, seconds), "b") == ["late", "b"]


@simulated
async def test_a_new_timeout_does_not_take_the_time_of_one_that_was_about_to_end():
    def deploy(limit):
        @workflow(name="job")
        async def job(flow: Flow) -> list[str]:
            quick = by_wait_for(HOUR, lambda: work("a", 5))
            return await asyncio.gather(quick, limit(9 * HOUR, lambda: flow.wait(go)))

        return job

    async with serving(old := deploy(unlimited)) as runtime:
        run = await runtime.run(old, "r").start()
        await asyncio.sleep(1)
        await run.pause()  # so that the step's result is stored, and its timeout is still set
        await asyncio.sleep(10)
    async with serving(new := deploy(by_fail_after)) as runtime:
        await runtime.run(new, "r").resume()
        await asyncio.sleep(2 * HOUR)
    assert await finish(new, "b") == ["a", "b"]


@simulated
async def test_a_new_timeout_around_one_that_has_fired_does_not_fire_in_its_place():
    async def nested(seconds, call):
        try:
            async with asyncio.timeout(9 * HOUR):
                try:
                    return await by_timeout(seconds, call)
                except TimeoutError:
                    return "late"
        except TimeoutError:
            return "wrong"

    await begin(two_waits(by_timeout), then=2 * HOUR)
    assert await finish(two_waits(nested), "b") == ["late", "b"]


@simulated
async def test_a_timeout_that_has_fired_may_be_widened():
    def version(wide):
        @workflow(name="job")
        async def job(flow: Flow) -> str:
            if not wide:
                await work("a")
            with anyio.move_on_after(HOUR):
                if wide:
                    await work("a")
                await flow.wait(go)
            return await flow.wait(go)

        return job

    await begin(version(wide=False), then=2 * HOUR)
    assert await finish(version(wide=True), "b") == "b"


@pytest.mark.parametrize("outer", [unlimited, by_timeout])
@simulated
async def test_a_run_is_stuck_without_a_timeout_that_has_fired_until_that_is_accepted(outer):
    def around(inner):
        return two_waits(lambda seconds, call: outer(9 * HOUR, lambda: inner(seconds, call)))

    await begin(around(by_timeout), then=2 * HOUR)
    job = around(unlimited)
    async with serving(job) as runtime:
        [stuck] = await runtime.dry_run()
        assert "a timeout that it set at test_time_in_a_body.py" in stuck.reason
        run = runtime.run(job, "r")
        await run.signal(go, "a")
        with pytest.raises(RunStuck, match="once ran out"):
            await run.result()
        await run.retry(accept_changes=True)
    assert await finish(job, "b") == ["a", "b"]


@simulated
async def test_a_deploy_may_swap_asyncios_sleep_for_the_flows():
    def version(own):
        @workflow(name="job")
        async def job(flow: Flow) -> str:
            await (flow.sleep if own else asyncio.sleep)(1)
            return await flow.wait(go)

        return job

    await begin(version(own=False), then=5)
    assert await finish(version(own=True), "a") == "a"


# What stays out of a body


@pytest.mark.parametrize(
    ("misuse", "what"),
    [
        (lambda ran: asyncio.to_thread(ran.append, 1), "a thread"),
        (lambda ran: anyio.to_thread.run_sync(ran.append, 1), "a thread"),
        (lambda ran: asyncio.wrap_future(Future()), "a thread"),
        (lambda ran: asyncio.create_subprocess_exec("true"), "a process"),
        (lambda ran: anyio.run_process(["true"]), "a process"),
        (lambda ran: asyncio.open_unix_connection("no.sock"), "I/O"),
    ],
)
@simulated
async def test_the_reason_names_a_thread_a_process_or_io_even_under_a_timeout(misuse, what):
    ran = []

    @workflow
    async def job(flow: Flow) -> None:
        with anyio.move_on_after(HOUR):
            await misuse(ran)

    async with serving(job) as runtime:
        with pytest.raises(RunStuck, match=f"awaits {what} at .*test_time_in_a_body.py"):
            await runtime.run(job).execute()
    assert not ran


# Libraries


@simulated
async def test_tenacity_backs_off_with_jitter_through_a_restart():
    tenacity = pytest.importorskip("tenacity")

    @workflow
    async def job(flow: Flow) -> int:
        wait, stop = tenacity.wait_random(HOUR, 2 * HOUR), tenacity.stop_after_attempt(5)
        async for attempt in tenacity.AsyncRetrying(wait=wait, stop=stop):
            with attempt:
                number = attempt.retry_state.attempt_number
                if await work(str(number)) != "4":
                    raise LookupError
        return number

    await begin(job, then=2.5 * HOUR)
    assert await finish(job) == 4


@simulated
async def test_a_deadline_ends_the_tasks_of_an_anyio_group():
    @workflow
    async def job(flow: Flow) -> list[str]:
        done = []

        async def later(hours):
            await anyio.sleep(hours * HOUR)
            done.append(await work(str(hours)))

        with anyio.move_on_after(HOUR) as scope:
            async with anyio.create_task_group() as group:
                for hours in (3, 1.5, 2, 4):
                    group.start_soon(later, hours)
                scope.deadline += 1.5 * HOUR
        return [*done, await flow.wait(go)]

    await begin(job, then=5 * HOUR)
    assert await finish(job, "a") == ["1.5", "2", "a"]


@pytest.mark.slow
@simulated
async def test_an_agent_of_pydantic_ai_runs_in_a_body_and_its_tools_time_out():
    pytest.importorskip("pydantic_ai")
    from pydantic_ai import Agent, messages
    from pydantic_ai.models.function import FunctionModel

    async def model(history, info):
        if len(history) == 1:
            calls = [messages.ToolCallPart("nap", {"hours": n}, str(n)) for n in (1, 3)]
            return messages.ModelResponse(calls)
        said = " ".join(str(part.content) for part in history[-1].parts)
        return messages.ModelResponse([messages.TextPart(await work(said))])

    agent = Agent(FunctionModel(model), tool_timeout=2 * HOUR)

    @agent.tool_plain
    async def nap(hours: int) -> str:
        await asyncio.sleep(hours * HOUR)
        return await work("rested")

    @workflow
    async def job(flow: Flow) -> list[str]:
        return [(await agent.run("Rest.")).output, await flow.wait(go)]

    await begin(job, then=1.5 * HOUR)
    await begin(job, then=HOUR)
    said, _ = await finish(job, "a")
    assert "rested" in said and "Timed out" in said
