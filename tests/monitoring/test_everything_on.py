"""Monitoring surrounds every handler, and must change nothing of how handlers end."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress

import pytest

from regrow import (
    ActorCrashed,
    Alerts,
    Budget,
    BudgetExceeded,
    Deadlock,
    Flow,
    Metrics,
    Runtime,
    Tracing,
    workflow,
)
from regrow.testing import Process, simulate
from tests.embedding.steps import request_id
from tests.embedding.test_carry import Diary, on_loop
from tests.monitoring.support import Worker, simulated
from tests.monitoring.test_metrics import read
from tests.monitoring.test_tracing import Traces


class Watched:
    def __init__(self):
        self.metrics, self.traces, self.alerts = Metrics(), Traces(), []

    def runtime(self, **options):
        return Runtime(
            carry=[request_id],
            metrics=self.metrics,
            tracing=Tracing(self.traces.provider),
            alerts=Alerts(self.alerts.append),
            **options,
        )


class Unruly(Worker):
    async def spin(self):
        while True:
            pass

    async def ask_itself(self):
        with pytest.raises(Deadlock):
            await self.ctx.me.ask(Worker.work)

    async def linger(self):
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(10)
        await asyncio.sleep(5)

    async def whose(self, seconds=0):
        await asyncio.sleep(seconds)
        return request_id.get()


async def test_a_busy_loop_is_still_stopped_and_a_deadlock_still_found():
    watched = Watched()
    async with watched.runtime() as runtime:
        worker = await runtime.spawn(Unruly)
        spinner = await runtime.spawn(Unruly, budget=Budget(block=0.02))
        with watched.traces.span("request"):
            await worker.ask(Unruly.ask_itself)
            with pytest.raises(BudgetExceeded):
                await spinner.ask(Unruly.spin)
    assert read(watched.metrics, "budgets_exceeded_total") == {"block": 1}
    assert "block budget" in watched.traces.named("Unruly.spin")[0].status.description


@simulated
async def test_an_abandoned_handler_ends_without_touching_its_successor_s_variables(caplog):
    watched = Watched()
    async with watched.runtime() as runtime:
        worker = await runtime.spawn(Unruly)
        request_id.set("old")
        asking = asyncio.ensure_future(worker.ask(Unruly.linger))
        await asyncio.sleep(1)
        worker.kill()
        with pytest.raises(ActorCrashed):
            await asking
        request_id.set("new")
        assert await worker.ask(Unruly.whose, 10) == "new"
    assert read(watched.metrics, "messages_total") == {
        "Unruly linger error": 1,
        "Unruly whose ok": 1,
    }
    assert "could not be reported" not in caplog.text


@workflow
async def noted(flow: Flow) -> list[str | None]:
    first = await on_loop()
    await flow.entity(Diary, "d").ask(Diary.note)
    return [first, await on_loop()]


@pytest.mark.parametrize("seed", range(6))
def test_values_and_traces_stay_with_their_own_runs_under_every_fault(seed):
    watched = Watched()

    async def request(runtime, id):
        request_id.set(id)
        with watched.traces.span(id):
            assert await runtime.run(noted, id).execute() == [id, id]

    async def service():
        async with watched.runtime(store="app.db", workflows=[noted], entities=[Diary]) as runtime:
            await asyncio.gather(*(request(runtime, id) for id in "abc"))

    async def main():
        await Process(service)

    simulate(main, seed=seed, faults=["crash", "crash_after_step", "failed_commit", "slow_commit"])
    steps = watched.traces.named("step on_loop")
    pairs = {(span.attributes["regrow.run"], span.context.trace_id) for span in steps}
    assert len(pairs) == len(dict(pairs)) == len({trace for _, trace in pairs}) == 3


WORKER = """
import asyncio
from regrow import Actor, Metrics, Runtime

class Worker(Actor):
    async def work(self): ...

async def main():
    async with Runtime(metrics=(metrics := Metrics())) as runtime:
        await (await runtime.spawn(Worker)).ask(Worker.work)
        print(metrics.render().decode())

asyncio.run(main())
"""


@pytest.mark.slow
def test_in_multiprocess_mode_one_worker_answers_for_all(tmp_path):
    env = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    for total in (1, 2):
        scraped = subprocess.check_output([sys.executable, "-c", WORKER], env=env, text=True)
        assert f'message="work",outcome="ok",runtime="default"}} {total}.0' in scraped
