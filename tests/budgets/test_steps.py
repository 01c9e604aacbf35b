"""Each cell of the table in docs/budgets.md, and the faults around it, through a workflow."""

import asyncio
import io
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from regrow import (
    Actor,
    Budget,
    DefinitionError,
    Flow,
    RunCancelled,
    RunFailed,
    RunStuck,
    Runtime,
    StepFailed,
    context,
    step,
    workflow,
)
from regrow.actors.policies import Limits
from regrow.workflows.execution.cells import RunActor
from tests.budgets import guests, work
from tests.budgets.support import ENVIRONMENT, ONCE, TWICE, calling
from tests.waiting import until

STEPS, RUNS = 300, 200


async def failure_of(one, *args, **options):
    @workflow
    async def job(flow: Flow) -> tuple[str, int, str]:
        try:
            await one(*args)
        except StepFailed as failed:
            return failed.error_type, failed.attempts, str(failed)
        raise AssertionError("the step succeeded")

    async with Runtime(store=":memory:", workflows=[job], **options) as runtime:
        return await runtime.run(job).execute()


async def spin():
    work.spin()


async def hang():
    await asyncio.Event().wait()


CELLS = [
    ("loop", hang, {"time": 0.02}),
    ("loop", spin, {"time": 0.02}),
    ("loop", spin, {"block": 0.02}),
    ("loop", spin, {"cpu": 0.02}),
    ("loop", spin, {"fuel": 1000}),
    ("loop", work.spin, {"block": 0.02}),
    ("loop", work.spin, {"fuel": 1000}),
    ("thread", work.spin, {"time": 0.02}),
    ("thread", work.spin, {"cpu": 0.02}),
    ("thread", work.spin, {"fuel": 1000}),
    ("process", work.backtrack, {"time": 0.02}),
    ("process", work.backtrack, {"cpu": 0.02}),
    ("process", work.spin, {"fuel": 1000}),
    ("process", work.hoard, {"memory": "20MB"}),
    ("process", work.leak_files, {"files": 5}),
    ("wasm", guests.forever, {"time": 0.02}),
    ("wasm", guests.forever, {"cpu": 0.02}),
    ("wasm", guests.forever, {"fuel": 1000}),
    ("wasm", guests.bomb, {"memory": "2MB"}),
]


@pytest.mark.parametrize(
    ("isolation", "function", "budget"), CELLS, ids=lambda v: getattr(v, "__name__", str(v))
)
async def test_an_attempt_over_its_budget_fails_naming_the_limit(isolation, function, budget):
    if isolation == "wasm":
        pytest.importorskip("wasmtime")
    runaway = step(function, isolation=isolation, retry=ONCE, budget=Budget(**budget))
    kind, _, text = await failure_of(runaway)
    assert kind == "BudgetExceeded" and f"{next(iter(budget))} budget" in text


@pytest.mark.parametrize("isolation", ["loop", "thread"])
@pytest.mark.parametrize("budget", [Budget(memory="1MB"), Budget(files=1)])
def test_memory_and_files_are_refused_inside_the_hosts_process(isolation, budget):
    with pytest.raises(DefinitionError, match="isolation='process'"):
        step(work.spin, isolation=isolation, budget=budget)


async def test_an_executor_has_the_steps_time_and_retries():
    release = threading.Event()

    @step(isolation="pool", retry=TWICE, budget=Budget(time=0.02))
    def block():
        release.wait()

    with ThreadPoolExecutor(2) as pool:
        try:
            assert (await failure_of(block, executors={"pool": pool}))[:2] == ("BudgetExceeded", 2)
        finally:
            release.set()


@pytest.mark.parametrize("isolation", ["loop", "thread", "process"])
async def test_fuel_and_cpu_reach_the_runs_usage(isolation):
    job = calling(step(work.count, isolation=isolation, budget=Budget(fuel=1000)), 100)
    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        run = runtime.run(job)
        assert await run.execute() == 4950
        usage = await run.usage()
    assert usage.fuel == 203 and usage.cpu > 0


@pytest.mark.parametrize("isolation", ["thread", "process"])
async def test_what_an_isolated_step_spends_counts_against_the_quota(isolation):
    spend = step(work.introduce, isolation=isolation)

    @workflow(quota={"network": 10})
    async def job(flow: Flow) -> None:
        for _ in range(3):
            await spend()

    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        with pytest.raises(RunFailed, match="14 of 'network'"):
            await runtime.run(job).execute()


async def test_an_overrun_away_from_the_loop_is_an_event_too():
    job = calling(step(work.spin, retry=ONCE, budget=Budget(fuel=10)))
    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        events = []
        runtime.subscribe(events.append)
        with pytest.raises(RunFailed):
            await runtime.run(job).execute()
    assert [event.kind for event in events].count("budget_exceeded") == 1


@pytest.mark.parametrize("in_a_branch", [False, True])
async def test_a_body_that_spins_is_stuck_and_undoes_nothing(monkeypatch, in_a_branch):
    # A body always has the default `block`, and ten seconds are too long to wait.
    limits = Limits.of(Budget(time=None, block=0.1))
    monkeypatch.setattr(
        RunActor, "_regrow_settings", replace(RunActor._regrow_settings, limits=limits)
    )
    undone = []

    @step
    async def refund() -> None:
        undone.append(True)

    @workflow
    async def job(flow: Flow) -> None:
        flow.undo(refund)
        await (asyncio.gather(spin(), return_exceptions=True) if in_a_branch else spin())
        await refund()

    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        run = runtime.run(job)
        with pytest.raises(RunStuck, match="block budget"):
            await run.execute()
        assert await run.status() == "stuck"
    assert not undone


@pytest.mark.parametrize("isolation", ["loop", "thread"])
async def test_only_the_time_budget_uses_an_attempt_and_each_cause_is_recorded(store, isolation):
    began = []

    def wait_in_a_thread() -> None:
        began.append(context().attempt)
        while True:
            time.sleep(0.001)

    async def wait_on_the_loop() -> None:
        began.append(context().attempt)
        await hang()

    function = wait_on_the_loop if isolation == "loop" else wait_in_a_thread
    patient = step(function, name="wait", retry=ONCE, interruptible=True)

    @workflow
    async def job(flow: Flow, hurried: bool) -> None:
        await (patient.using(budget=Budget(time=0.02)) if hurried else patient)()

    async def causes(run, cause):
        (record,) = await run.history()
        assert [cause in error for error in record.errors] == [True]
        return record.status, record.attempts

    async with Runtime(store=store, workflows=[job], shutdown=0.01) as runtime:
        with pytest.raises(RunFailed, match="time budget"):
            await runtime.run(job, "timed").execute(True)
        assert await causes(runtime.run(job, "timed"), "time budget") == ("failed", 1)
        began.clear()
        cancelled = await runtime.run(job, "cancelled").start(False)
        await runtime.run(job, "cut").start(False)
        await until(lambda: len(began) == 2)
        await cancelled.cancel()
        with pytest.raises(RunCancelled):
            await cancelled.result()
        assert await causes(cancelled, "by a cancel") == ("cancelled", 1)
    async with Runtime(store=store, workflows=[job], shutdown=0.01) as runtime:
        await until(lambda: len(began) == 3)
        assert await causes(runtime.run(job, "cut"), "by a shutdown") == ("running", 1)
    assert began == [1, 1, 1]


@pytest.mark.parametrize("isolation", ["loop", "thread"])
@pytest.mark.slow
async def test_steps_that_end_at_about_their_budget_leave_no_lock_and_hit_nobody(isolation, caplog):
    caplog.set_level(logging.CRITICAL, "regrow")
    lock, logger, threads = threading.Lock(), logging.Logger("chatty"), set(threading.enumerate())
    logger.addHandler(handler := logging.StreamHandler(io.StringIO()))

    class Bystander(Actor):
        async def attempt(self):
            work.count(200)
            return self.ctx.attempt

    def chatter(rounds: int, seconds: float) -> None:
        end = time.monotonic() + seconds
        while rounds > 0 or time.monotonic() < end:
            rounds -= 1
            with lock:
                logger.warning("again")

    by_fuel = step(chatter, isolation=isolation, retry=ONCE, budget=Budget(fuel=25))
    by_time = by_fuel.using(budget=Budget(time=0.02))

    @workflow
    async def job(flow: Flow) -> list[bool]:
        async def fits(case):
            try:
                await (by_fuel(case % 9, 0.0) if case % 40 else by_time(0, case / STEPS / 15))
            except StepFailed as failed:
                assert failed.error_type == "BudgetExceeded"
                return False
            return True

        return await flow.map(fits, range(STEPS), limit=4)

    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        bystander = await runtime.spawn(Bystander)
        result = asyncio.ensure_future(runtime.run(job).execute())
        while not result.done():
            assert await bystander.ask(Bystander.attempt) == 1
            await asyncio.sleep(0.002)
        fitted = await result
    assert [fitted[case] for case in range(1, 10)] == [True] * 4 + [False] * 4 + [True]
    await until(lambda: set(threading.enumerate()) <= threads)
    assert not lock.locked()
    assert await asyncio.to_thread(lambda: handler.lock.acquire(False) and not handler.release())


@contextmanager
def starved():
    """Share one processor with two other programs."""
    processors = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(processors)])
    command = ["sh", "-c", f"while kill -0 {os.getpid()}; do :; done"]
    rivals = [subprocess.Popen(command) for _ in range(2)]
    try:
        yield
    finally:
        os.sched_setaffinity(0, processors)
        for rival in rivals:
            rival.kill()
            rival.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="it pins itself to a processor")
async def test_recovering_many_runs_on_a_starved_processor_blames_nobody(store, monkeypatch):
    limits = Limits.of(Budget(time=None, block=0.25))
    monkeypatch.setattr(
        RunActor, "_regrow_settings", replace(RunActor._regrow_settings, limits=limits)
    )
    gate, began = asyncio.Event(), []

    @step(retry=ONCE, budget=Budget(block=0.25))
    async def wait() -> int:
        began.append(None)
        await gate.wait()
        return work.count(5000)

    job = calling(wait)
    async with Runtime(store=store, workflows=[job], shutdown=0.01) as runtime:
        await asyncio.gather(*(runtime.run(job, str(n)).start() for n in range(RUNS)))
        await until(lambda: len(began) == RUNS)
    gate.set()
    with starved():
        async with Runtime(store=store, workflows=[job]) as runtime:
            runs = [runtime.run(job, str(n)) for n in range(RUNS)]
            results = await asyncio.gather(*(run.result() for run in runs))
    assert set(results) == {work.count(5000)}


@pytest.mark.parametrize(
    ("isolation", "megabytes", "words"),
    [("loop", 20, "20,000,0.*16"), ("loop", None, "socket"), ("process", 70, "70,000,0.*16")],
)
async def test_a_result_that_cannot_be_stored_fails_once(tmp_path, isolation, megabytes, words):
    charge = step(work.charge_then_return, isolation=isolation)
    kind, attempts, text = await failure_of(charge, str(tmp_path), megabytes)
    assert (kind, attempts, len(os.listdir(tmp_path))) == ("EncodingError", 1, 1)
    assert re.search(f"charge_then_return.*{words}", text)


HOST = """
import asyncio, os, sys
from regrow import Flow, Runtime, step, workflow
from tests.budgets import work

@step(isolation="process")
def charge(folder: str) -> list[str]:
    earlier = os.listdir(folder)
    if not earlier:
        work.start_a_helper_and_backtrack(folder)
    return [pid for pid in earlier if work.running(pid)]

@workflow
async def job(flow: Flow, folder: str) -> list[str]:
    return await charge(folder)

async def main(store, folder):
    async with Runtime(store=store, workflows=[job]) as runtime:
        print(await runtime.run(job, "only").execute(folder))

if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
@pytest.mark.slow
async def test_a_killed_hosts_worker_is_gone_before_the_retry_starts(tmp_path, store):
    (tmp_path / "host.py").write_text(HOST)
    (pids := tmp_path / "pids").mkdir()
    command = [sys.executable, tmp_path / "host.py", store, pids]
    with subprocess.Popen(command, env=ENVIRONMENT) as host:
        try:
            await until(lambda: len(os.listdir(pids)) == 2)
            assert all(map(work.running, os.listdir(pids)))
        finally:
            host.send_signal(signal.SIGKILL)
    assert subprocess.check_output(command, env=ENVIRONMENT, text=True) == "[]\n"
