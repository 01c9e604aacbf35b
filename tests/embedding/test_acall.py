"""`Portal.acall`, for callers on an event loop of their own."""

import asyncio
import threading
from contextvars import ContextVar

import pytest

from regrow import Actor, ActorStopped, Runtime

request_id = ContextVar("request_id", default="-")


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Echo(Actor):
    async def request(self):
        return request_id.get()


async def test_acall_runs_on_the_runtimes_loop_with_the_callers_variables():
    runtime = Runtime(carry=[request_id])
    with runtime.portal() as portal:
        echo = await portal.acall(runtime.spawn, Echo, name="echo")
        request_id.set("r-1")
        assert await portal.acall(echo.ask, Echo.request) == "r-1"


async def test_acall_on_the_runtimes_own_loop_is_a_plain_await():
    async with Runtime() as runtime:
        assert await runtime.portal().acall(asyncio.sleep, 0, "done") == "done"


async def test_acall_raises_the_calls_own_error_even_a_timeout():
    async def fail():
        raise TimeoutError("the call's own")

    with Runtime().portal() as portal, pytest.raises(TimeoutError, match="the call's own"):
        await portal.acall(fail)


async def test_acall_leaves_the_callers_loop_free_and_passes_a_cancel_on():
    began, cancelled = threading.Event(), threading.Event()

    async def wait_for_ever():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    with Runtime().portal() as portal:
        caller = asyncio.create_task(portal.acall(wait_for_ever))
        assert await asyncio.to_thread(began.wait, 60)
        caller.cancel()
        assert await asyncio.to_thread(cancelled.wait, 60)
        assert caller.cancelled()


async def test_closing_the_runtime_ends_an_acall_with_an_error_and_not_a_cancel():
    with Runtime().portal() as portal:
        caller = asyncio.create_task(portal.acall(asyncio.sleep, 1e6))
        await portal.acall(asyncio.sleep, 0)
        await portal.acall(asyncio.sleep, 0)
    with pytest.raises(ActorStopped):
        await caller
    with pytest.raises(ActorStopped):
        await portal.acall(asyncio.sleep, 0)
