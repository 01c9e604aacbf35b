"""An overrun lets clean-up await, however the handler reaches it."""

import asyncio

import pytest

from regrow import Budget, Runtime
from tests.budgets import work
from tests.budgets.support import overrun
from tests.budgets.test_watchdog import Worker


async def rows(log):
    try:
        work.spin()
        yield
    finally:
        await asyncio.sleep(0.01)
        log.append("closed")


async def by_loop(log):
    async for _ in rows(log):
        pass


async def by_anext(log):
    await anext(rows(log), None)


class ByAwaitable:
    def __init__(self, log):
        self.log = log

    def __await__(self):
        return by_loop(self.log).__await__()


@pytest.mark.parametrize("limit", [{"block": 0.02}, {"fuel": 100}], ids=str)
@pytest.mark.parametrize("read", [by_loop, by_anext, ByAwaitable])
async def test_clean_up_in_an_async_generator_may_await(read, limit):
    log = []
    async with Runtime() as runtime:
        worker = await runtime.spawn(Worker, budget=Budget(**limit))
        assert await overrun(worker.ask(Worker.wait_for, read, log)) in limit
    assert log == ["closed"]
