"""What one run needs of another: that it is kept, and that it is the one that was meant."""

import asyncio
import shutil
import sqlite3
from contextlib import closing

import pytest

from regrow import Conflict, Flow, NotFound, Runtime, Signal, context, step, workflow
from regrow.storage.tables.runs import RUNS
from regrow.testing import simulate
from regrow.workflows.store.pruning import old_runs
from tests.release import kinds
from tests.release.program import STORES, World

go = Signal[int]("go")


@workflow
async def short(flow: Flow) -> str:
    return "short"


@workflow
async def child(flow: Flow, depth: int) -> str:
    return await child(depth - 1) if depth else (await flow.run(short, "s").start()).id


@step
async def launch() -> str:
    return (await context().run(short, "s").start()).id


@workflow
async def parent(flow: Flow, by: str, id: str = "") -> str:
    id = id or await (launch() if by == "step" else child(int(by == "grandchild")))
    if by == "earlier generation":
        flow.continue_as_new("", id)
    await flow.sleep(86_400)
    return await flow.run(short, id).result()


@pytest.mark.parametrize("by", ["child", "grandchild", "step", "earlier generation"])
def test_a_run_lasts_as_long_as_the_run_on_whose_behalf_it_was_started(by, store):
    async def main():
        async with Runtime(store=store, workflows=[short, child, parent], keep=3600) as runtime:
            assert await runtime.run(parent).execute(by) == "short"
            await asyncio.sleep(86_400)
            with pytest.raises(NotFound):
                await runtime.run(short, "s").status()

    simulate(main)


async def test_a_run_in_flight_from_format_1_keeps_the_runs_that_it_started(store):
    shutil.copy(STORES / "format-1-kinds.db", store)
    with closing(sqlite3.connect(store)) as db, db:
        sql = "SELECT name FROM calls WHERE name LIKE 'pause run %'"
        started = db.execute(sql).fetchone()[0].removeprefix("pause run ")
    async with kinds.runtime_on(store, World(frozen=False)) as runtime:
        writer = runtime._assembly.system.services.writer
        assert (await writer.get(RUNS, started)).status == "completed"
        old = [row.id async for rows in old_runs(writer, 1e12) for row in rows]
    assert old and started not in old


@workflow
async def echo(flow: Flow, text: str) -> str:
    await flow.wait(go)
    return text


@pytest.mark.parametrize("worker", [True, False])
def test_a_command_is_judged_by_those_before_it_with_or_without_a_worker(worker, store):
    async def main():
        async with Runtime(store=store, workflows=[echo]):
            pass
        async with Runtime(store=store, workflows=[echo, short] * worker) as runtime:
            run = await runtime.run(echo, "r").start("one")
            await run.start("one")
            with pytest.raises(Conflict, match="other arguments"):
                await run.start("other")
            with pytest.raises(Conflict, match="taken"):
                await runtime.run(short, "r").start()
            await run.signal(Signal[int]("other"), 1, key="k")
            await run.abandon()
            await run.abandon()
            await run.signal(Signal[int]("other"), 1, key="k")
            with pytest.raises(Conflict, match="cancelled already"):
                await run.signal(go, 1)

    simulate(main)


@pytest.mark.parametrize("ended", [True, False])
async def test_a_body_does_not_get_the_result_of_another_workflow_than_it_named(host, ended):
    @workflow
    async def job(flow: Flow) -> str:
        try:
            return await flow.run(short, "r").result()
        except Conflict as error:
            return str(error)

    run = await host.start(echo, "other", also=[short, job])
    if ended:
        await run.signal(go, 1)
        await run.result()
    assert "of echo, not of short" in await host.run("j", job).execute()
