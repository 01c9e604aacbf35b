"""A step that waits for a thread or a worker process has not started."""

import asyncio
import threading

import pytest

from regrow import Flow, RunCancelled, Runtime, step, workflow
from regrow.runtime.isolation import processes, threads
from tests.budgets import work
from tests.waiting import until


class Crowd:
    """Three times as many steps as there are threads, each of which waits to be let through."""

    def __init__(self):
        self.began, self.door = [], threading.Semaphore(0)
        self.names = [str(n) for n in range(3 * threads.SIZE)]

        @step
        def wait(name: str) -> None:
            self.began.append(name)
            self.door.acquire()

        @workflow
        async def job(flow: Flow, names: list[str]) -> None:
            await asyncio.gather(*map(wait, names))

        self.job = job

    async def fill(self, runtime):
        run = await runtime.run(self.job).start(self.names)
        await until(lambda: len(self.began) == threads.SIZE)
        return run


async def test_a_cancel_does_not_wait_for_steps_that_have_no_thread_yet():
    crowd = Crowd()
    async with Runtime(store=":memory:", workflows=[crowd.job]) as runtime:
        run = await crowd.fill(runtime)
        await run.cancel()
        await run.status()
        crowd.door.release(len(crowd.names))
        with pytest.raises(RunCancelled):
            await run.result()
    assert len(crowd.began) == threads.SIZE


async def test_one_runs_many_thread_steps_do_not_hold_up_anothers_one():
    crowd = Crowd()
    async with Runtime(store=":memory:", workflows=[crowd.job]) as runtime:
        await crowd.fill(runtime)
        other = await runtime.run(crowd.job).start(["other"])
        explanation = await other.explain()
        crowd.door.release(2)
        await until(lambda: len(crowd.began) == threads.SIZE + 2)
        overtook = "other" in crowd.began
        crowd.door.release(len(crowd.names))
    assert overtook and "waits for one of the 64 threads" in explanation


async def test_steps_beyond_the_worker_processes_wait_and_say_so(monkeypatch):
    monkeypatch.setattr(processes, "SIZE", 1)

    @workflow
    async def job(flow: Flow) -> None:
        await flow.map(step(work.sleep, isolation="process", interruptible=True), [60, 60])

    async with Runtime(store=":memory:", workflows=[job]) as runtime:
        run = await runtime.run(job).start()
        assert "waits for one of the 1 worker processes" in await run.explain()
        await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
        assert [record.attempts for record in await run.history()] == [1, 0]
