"""A run that is given no id starts without a look in the store, and is still started only once."""

import asyncio

import pytest

from regrow import Conflict, Flow, Runtime, workflow
from regrow.storage.tables.runs import RUNS
from regrow.workflows.engine import loaded_runs
from tests.internals import engine_of, writer_of
from tests.waiting import until
from tests.workflows.support import World, do


@workflow
async def job(flow: Flow, name: str) -> str:
    return await do(name)


async def left_memory(runtime):
    await until(lambda: not engine_of(runtime).loaded.runs)


@pytest.mark.parametrize(("id", "looks"), [(None, False), ("mine", True)])
async def test_only_the_start_of_a_given_id_reads_the_store(host, monkeypatch, id, looks):
    runtime = await host.open(job)
    store, read = writer_of(runtime).store, []
    get = store.get
    monkeypatch.setattr(store, "get", lambda table, keys: read.append(table) or get(table, keys))
    host.world.hold("a")
    await runtime.run(job, id).start("a")
    assert (RUNS in read) == looks


async def test_further_starts_of_a_new_id_join_its_run(host):
    runtime = await host.open(job)
    run = runtime.run(job)
    same = runtime.run(job, run.id)
    assert await asyncio.gather(same.execute("a"), run.execute("a")) == ["a", "a"]
    await left_memory(runtime)
    assert await run.execute("a") == "a"
    with pytest.raises(Conflict):
        await run.start("b")
    assert host.world.events == ["+a", "-a"]


async def test_a_new_id_that_another_process_has_run_is_not_run_again(host):
    runtime = await host.open(job)
    runs = [runtime.run(job) for _ in range(40)]
    async with Runtime(store=host.store, workflows=[job], resources={World: host.world}) as other:
        await until(lambda: engine_of(other).router.local)
        for run in runs:
            await other.run(job, run.id).execute(run.id)
    assert [await run.execute(run.id) for run in runs] == [run.id for run in runs]
    assert [host.world.starts(run.id) for run in runs] == [1] * 40


async def test_a_handle_starts_after_its_id_has_been_forgotten(host, monkeypatch):
    monkeypatch.setattr(loaded_runs, "_MOST_UNUSED", 2)
    runtime = await host.open(job)
    runs = [runtime.run(job) for _ in range(5)]
    assert [await run.execute(run.id) for run in runs] == [run.id for run in runs]
