"""Users' code that regrow calls around a step or a start has a budget too."""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Annotated

import pytest

from regrow import Budget, BudgetExceeded, Flow, RunFailed, StoredAs, step, workflow
from regrow.workflows.execution import cells
from tests.workflows.support import ONCE


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


@dataclass
class Value:
    n: int
    cost = 0

    def __post_init__(self):
        spin(self.cost)


async def test_a_class_that_spins_as_a_second_start_is_compared_is_stopped(host, monkeypatch):
    @workflow
    async def job(flow: Flow, value: Value) -> int:
        return value.n

    run, other = await host.start(job, Value(1)), Value(2)
    await run.result()
    monkeypatch.setattr(cells, "_CODING", replace(cells._CODING, block=0.05))
    caller, finished = asyncio.current_task(), []

    def cost(self):
        if asyncio.current_task() is not caller:
            finished.append(spin(5))
        return 0

    monkeypatch.setattr(Value, "cost", property(cost))
    with pytest.raises(BudgetExceeded):
        await run.start(other)
    assert await run.result() == 1 and not finished


async def test_the_text_of_a_thread_steps_error_is_read_within_its_budget(host):
    class Slow(Exception):
        def __str__(self):
            spin(5)
            return "slow"

    @step(budget=Budget(block=0.05), retry=ONCE)
    def fetch() -> None:
        raise Slow

    @workflow
    async def job(flow: Flow) -> None:
        await fetch()

    with pytest.raises(RunFailed, match="block budget"):
        await (await host.start(job)).result()


@pytest.mark.parametrize("own", [0, 5])
async def test_a_tight_block_budget_counts_the_steps_own_code_alone(host, monkeypatch, own):
    class Rows(list):
        def __iter__(self):
            spin(0.2)
            return super().__iter__()

    value = Value(1)
    monkeypatch.setattr(Value, "cost", 0.2)

    @step(budget=Budget(block=0.05), retry=ONCE)
    async def count(value: Value) -> Annotated[Rows, StoredAs(list[int], list, Rows)]:
        spin(own)
        return Rows([value.n])

    @workflow
    async def job(flow: Flow) -> int:
        return len(await count(value))

    run = await host.start(job)
    if own:
        with pytest.raises(RunFailed, match=r"block budget of 0\.05"):
            await run.result()
    else:
        assert await run.result() == 1
