"""What a body's event loop assumes of asyncio and anyio, which neither promises."""

import asyncio
import gc
from contextlib import suppress

import anyio
import pytest

from regrow.actors import compat


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_the_running_loop_can_be_replaced_and_put_back():
    host = compat.running_loop()
    compat.set_running_loop(None)
    meanwhile = compat.running_loop()
    compat.set_running_loop(host)
    assert meanwhile is None and asyncio.get_running_loop() is host


async def test_the_current_task_can_be_left_and_entered_again():
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    compat.leave_task(loop, task)
    meanwhile = asyncio.current_task()
    compat.enter_task(loop, task)
    assert meanwhile is None and asyncio.current_task() is task


async def test_a_task_shows_the_future_that_it_waits_for():
    future = asyncio.get_running_loop().create_future()

    async def wait():
        await future

    task = asyncio.create_task(wait())
    assert compat.awaited_by(task) is None
    await asyncio.sleep(0)
    assert compat.awaited_by(task) is future
    future.set_result(None)
    await task


async def test_a_cancelled_gather_takes_its_message_from_a_task_that_went_on_to_return():
    async def swallow():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    task = asyncio.create_task(swallow())
    gathered = asyncio.gather(task)
    await asyncio.sleep(0)
    gathered.cancel()
    compat.set_cancel_message(task, "why")
    with pytest.raises(asyncio.CancelledError, match="why"):
        await gathered


async def test_a_forgotten_task_is_collected_without_a_complaint(monkeypatch):
    loop, complaints = asyncio.get_running_loop(), []
    monkeypatch.setattr(loop, "call_exception_handler", complaints.append)
    tasks = [asyncio.create_task(asyncio.Event().wait(), name=name) for name in ("one", "other")]
    await asyncio.sleep(0)
    compat.forget_task(tasks[0])
    tasks.clear()
    gc.collect()
    assert {each["task"].get_name() for each in complaints} & {"one", "other"} == {"other"}


async def test_a_scopes_cancel_is_known_by_its_message_and_by_its_callback(monkeypatch):
    loop, callbacks = asyncio.get_running_loop(), []
    call_soon = loop.call_soon

    def watched(callback, *args, **options):
        callbacks.append(callback)
        return call_soon(callback, *args, **options)

    monkeypatch.setattr(loop, "call_soon", watched)
    with anyio.CancelScope() as scope:
        scope.cancel()
        with pytest.raises(asyncio.CancelledError) as raised:
            await asyncio.Event().wait()
    assert compat.is_from_scope(raised.value.args[0])
    assert any(map(compat.is_delivery, callbacks))


async def test_a_task_is_shielded_in_any_scope_within_a_shielded_one():
    task = asyncio.current_task()
    with anyio.CancelScope():
        assert not compat.is_shielded(task)
        with anyio.CancelScope(shield=True), anyio.CancelScope():
            assert compat.is_shielded(task)


async def test_a_sleep_and_a_scopes_deadline_are_known_by_their_callbacks(monkeypatch):
    loop, timers = asyncio.get_running_loop(), []
    call_at = loop.call_at

    def watched(when, callback, *args, **options):
        timers.append((callback, args))
        return call_at(when, callback, *args, **options)

    monkeypatch.setattr(loop, "call_at", watched)
    with anyio.move_on_after(3600) as scope:
        await asyncio.sleep(0.001, "result")
        (deadline, _), (sleep, (future, result)) = timers
        assert compat.is_sleep(sleep) and future.result() == result == "result"
        assert not compat.is_sleep(deadline) and not compat.move_deadline(sleep, 0)
        assert compat.scope_message(asyncio.current_task()) is None
        assert compat.move_deadline(deadline, loop.time()) and scope.cancel_called
        assert compat.is_from_scope(compat.scope_message(asyncio.current_task()))
