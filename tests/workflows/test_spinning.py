"""Whatever spins on a body's loop meets the block budget, and an error there ends only itself."""

import asyncio
from contextlib import suppress

import anyio
import pytest

from regrow import Flow, Rejected, RunStuck, Runtime, Signal, workflow
from regrow.runtime.watchdog import safety
from regrow.workflows.replay import loop
from tests.workflows.support import do

go = Signal[None]("go")


@pytest.fixture(autouse=True)
def short_budget(monkeypatch):
    monkeypatch.setattr(loop, "BLOCK", 0.1)
    monkeypatch.setattr(loop, "_AFTER_OVERRUN", 0.05)
    monkeypatch.setitem(safety.WAITS, "cleanup", 0.002)


async def rearming():
    def again():
        asyncio.get_running_loop().call_soon(again)

    again()
    await asyncio.Event().wait()


async def yielding():
    while True:
        await asyncio.sleep(0)


async def swallowing():
    while True:
        with suppress(asyncio.CancelledError):
            await anyio.lowlevel.checkpoint()


async def in_a_cancelled_scope():
    with anyio.CancelScope() as scope:
        scope.cancel()
        await swallowing()


async def computing():
    while True:
        pass


async def computing_in_a_callback():
    def compute():
        while True:
            pass

    asyncio.get_running_loop().call_soon(compute)
    await asyncio.Event().wait()


def job_that(*, first=None, finally_=None):
    @workflow(name="job")
    async def job(flow: Flow) -> None:
        if first:
            await first()
        try:
            await flow.wait(go)
        finally:
            if finally_:
                await finally_()

    return job


@pytest.mark.parametrize("spin", [rearming, yielding, swallowing, in_a_cancelled_scope])
async def test_a_body_that_spins_is_stuck_until_it_is_mended(host, spin):
    run = await host.start(job_that(first=spin))
    with pytest.raises(RunStuck, match="block budget"):
        await run.result()
    await host.restart(job_that())
    await host.run().signal(go, None)
    await host.reaches("completed")


@pytest.mark.parametrize("spin", [rearming, computing, computing_in_a_callback])
@pytest.mark.parametrize("where", ["first", "finally_"])
async def test_a_dry_run_reports_a_body_that_spins(host, where, spin):
    await host.start(job_that())
    await host.reaches("waiting")
    await host.close()
    [stuck] = await Runtime(store=host.store, workflows=[job_that(**{where: spin})]).dry_run()
    assert "block budget" in stuck.reason


@pytest.mark.parametrize(
    ("how", "spin"), [("eviction", rearming), ("eviction", computing), ("pause", computing)]
)
async def test_a_body_that_spins_as_it_leaves_memory_is_stuck(host, how, spin):
    run = await host.start(job_that(finally_=spin))
    if how == "pause":
        await host.reaches("waiting")
        await run.pause()
    await host.reaches("stuck")
    assert "finally block" in await run.explain()


async def test_a_runtime_closes_over_tasks_that_spin_as_they_leave_memory(host, caplog):
    @workflow
    async def job(flow: Flow) -> None:
        async def branch(spin):
            try:
                await flow.wait(go)
            finally:
                await spin()

        await asyncio.gather(branch(computing), branch(computing), branch(swallowing))

    await host.start(job)
    await host.reaches("waiting")
    await host.close()
    assert "block budget" in caplog.text


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError, SystemExit])
async def test_an_error_in_a_callback_is_logged_and_the_run_goes_on(host, caplog, error):
    def fail():
        raise error("in a callback")

    @workflow
    async def job(flow: Flow) -> str:
        asyncio.get_running_loop().call_soon(fail)
        asyncio.get_running_loop().call_soon(pytest.fail).cancel()
        return await do("a")

    assert await (await host.start(job)).result() == "a"
    assert [type(record.exc_info[1]) for record in caplog.records if record.exc_info] == [error]


async def test_an_error_as_a_body_leaves_memory_is_logged_and_harms_nothing(host, caplog):
    async def fail():
        raise ValueError("in finally")

    await host.start(job_that(finally_=fail))
    await host.reaches("waiting")
    await host.restart(job_that())
    assert "clean-up failed" in caplog.text and "in finally" in caplog.text
    await host.run().signal(go, None)
    await host.run().result()


def plainly(*item):
    while True:
        pass


async def test_a_plain_function_that_spins_in_a_map_meets_the_block_budget(host):
    @workflow
    async def job(flow: Flow) -> None:
        await flow.map(plainly, [1])

    await host.start(job_that())
    await host.reaches("waiting")
    await host.close()
    [stuck] = await Runtime(store=host.store, workflows=[job]).dry_run()
    assert "block budget" in stuck.reason


@pytest.mark.slow  # it takes a run's whole block budget
async def test_a_plain_function_that_spins_as_an_undo_leaves_the_run_stuck(host):
    @workflow
    async def job(flow: Flow) -> None:
        flow.undo(plainly)
        raise Rejected

    with pytest.raises(RunStuck, match="block budget"):
        await (await host.start(job)).result()
