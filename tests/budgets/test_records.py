"""What a run is told, and keeps, about attempts in each isolation."""

import asyncio
import sys

import pytest

from regrow import (
    Budget,
    DefinitionError,
    Flow,
    RunFailed,
    RunStuck,
    Runtime,
    StepFailed,
    step,
    workflow,
)
from tests.budgets import guests, work
from tests.budgets.support import ONCE, TWICE, calling


@pytest.mark.parametrize("isolation", ["loop", "thread", "process"])
async def test_a_steps_own_errors_are_its_crashes_and_touch_nothing_else(isolation):
    throw = step(work.throw_by_name, isolation=isolation, retry=TWICE)

    @workflow
    async def job(flow: Flow) -> dict[str, tuple[str, int]]:
        failures = {}
        for name in work.ERRORS:
            try:
                await throw(name)
            except StepFailed as failed:
                failures[name] = str(failed), failed.attempts
        return failures

    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        failures = await runtime.run(job).execute()
    assert failures.keys() == work.ERRORS.keys()
    assert all(name in text and attempts == 2 for name, (text, attempts) in failures.items())
    assert not asyncio.current_task().cancelling()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's peak")
async def test_each_record_keeps_its_own_peak_memory_and_the_run_the_highest(store):
    allocate = step(work.allocate, isolation="process")

    @workflow
    async def job(flow: Flow) -> None:
        await allocate(40)
        await allocate(1)
        await allocate.using(isolation="thread")(1)

    async with Runtime(store=store, workflows=[job]) as runtime:
        await runtime.run(job, "r").execute()
    async with Runtime(store=store) as client:
        run = client.run(job, "r")
        large, small, unknown = [record.usage.peak_memory for record in await run.history()]
        assert small < 20_000_000 < large == (await run.usage()).peak_memory
        assert unknown is None


async def test_wasm_fuel_is_on_record_and_counts_against_the_quota():
    pytest.importorskip("wasmtime")

    @workflow(quota={"fuel": 5000})
    async def job(flow: Flow) -> None:
        await step(guests.forever)()

    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        run = runtime.run(job)
        with pytest.raises(RunFailed, match="quota of 5,000"):
            await run.execute()
        [record] = await run.history()
    assert record.attempts == 1 and 5000 < record.usage.fuel < 5100


async def test_a_worker_that_dies_costs_one_attempt_and_the_next_has_a_new_one(tmp_path):
    job = calling(step(work.die_the_first_time, isolation="process", retry=TWICE), str(tmp_path))
    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        run = runtime.run(job)
        await run.execute()
        [record] = await run.history()
    assert record.attempts == 2 and "ended by signal 9" in record.errors[0]


async def test_a_function_that_no_worker_can_import_leaves_its_run_stuck_before_any_attempt():
    job = calling(step(lambda: None, name="local", isolation="process"))
    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        run = runtime.run(job)
        with pytest.raises(RunStuck, match="'local'") as raised:
            await run.execute()
        assert await run.history() == []
    assert isinstance(raised.value.__cause__, DefinitionError)


async def test_a_files_budget_counts_as_a_need():
    job = calling(step(work.pid, isolation="process", retry=ONCE, budget=Budget(files=20)))
    async with Runtime(store=":memory:", workflows=[job], capacity={"files": 10}) as runtime:
        with pytest.raises(RunFailed, match="needs 20 of 'files'"):
            await runtime.run(job).execute()
