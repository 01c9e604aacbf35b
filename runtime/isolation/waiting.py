"""Waiting on the event loop for work that runs elsewhere."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from regrow.actors.errors import BudgetPart

_T = TypeVar("_T")


def settle(future: "asyncio.Future[_T]", value: _T) -> None:
    if not future.done():
        future.set_result(value)


def settle_from_thread(future: "asyncio.Future[_T]", value: _T) -> None:
    try:
        future.get_loop().call_soon_threadsafe(settle, future, value)
    except RuntimeError:
        pass  # the loop has closed, so nobody waits


async def wait(done: "asyncio.Future[Any]", seconds: float) -> None:
    """Wait for `done`, for at most `seconds`. Being cancelled does not cancel it."""
    if done.done():
        return
    loop = done.get_loop()
    woken: asyncio.Future[None] = loop.create_future()

    def wake(_: object = None) -> None:
        settle(woken, None)

    timer = loop.call_later(seconds, wake)
    done.add_done_callback(wake)
    try:
        await woken
    finally:
        timer.cancel()
        done.remove_done_callback(wake)


async def supervise(
    done: "asyncio.Future[Any]",
    allowed: float | None,
    inspect: Callable[[], BudgetPart | None] = lambda: None,
    every: float = 0.1,
    paused: Callable[[], bool] = bool,
) -> BudgetPart | None:
    """Wait for `done`, or return the limit that ran out first: "time", or what `inspect` finds.

    Time is added up in short ticks, and a tick that comes very late counts for little, so a process
    that was suspended charges that to nobody. Nor does a tick count while `paused`, which is
    called at each one, before `inspect`.
    """
    left = float("inf") if allowed is None else allowed
    tick = min(every, max(left / 10, 0.005))
    last = time.monotonic()
    while True:
        await wait(done, max(min(tick, left), 0.001))
        if done.done():
            return None
        before, last = last, time.monotonic()
        if paused():
            continue
        left -= min(last - before, 2 * tick + 0.02)
        if limit := inspect():
            return limit
        if left <= 0:
            return "time"
