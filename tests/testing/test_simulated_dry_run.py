"""A deploy can be checked within a simulation, against its virtual disk."""

import asyncio

import pytest

from regrow import Flow, Runtime, StoreError, workflow
from regrow.testing import simulate


@workflow(name="job")
async def before(flow: Flow) -> None:
    await asyncio.sleep(1)
    await asyncio.sleep(3_600)


@workflow(name="job")
async def after(flow: Flow) -> None:
    await flow.uuid()


def test_a_runtime_that_is_not_open_checks_the_simulated_store(tmp_path):
    def runtime_of(job):
        return Runtime(store=tmp_path / "runs.db", workflows=[job])

    async def main():
        with pytest.raises(StoreError, match="no store"):
            await runtime_of(before).dry_run()
        async with runtime_of(before) as runtime:
            await runtime.run(before, "r").start()
            await asyncio.sleep(60)
            assert await runtime_of(before).dry_run() == []
        return [run.id for run in await runtime_of(after).dry_run()]

    assert simulate(main) == ["r"]
    assert not list(tmp_path.iterdir())
