"""What actors assume of asyncio's and anyio's private parts."""

import asyncio
import types

import anyio
import pytest

from regrow.actors import compat


async def settled():
    for _ in range(5):
        await asyncio.sleep(0)


async def waiting_for(future):
    await future


async def ended(task):
    task.cancel()
    await asyncio.wait([task])


def test_outside_a_loop_the_running_loop_is_none():
    assert compat.running_loop() is None


async def test_a_future_that_is_yielded_by_hand_needs_only_its_blocking_flag():
    @types.coroutine
    def by_hand(future):
        future._asyncio_future_blocking = True
        yield future

    future = asyncio.Future()
    asyncio.get_running_loop().call_soon(future.set_result, 1)
    await by_hand(future)
    assert future.done()


async def test_the_task_that_awaits_a_future_can_be_woken_by_hand():
    task = asyncio.create_task(waiting_for(future := asyncio.Future()))
    await settled()
    compat.wake_waiter(future)
    await asyncio.sleep(0)
    assert task.result() is None


async def test_a_task_with_empty_slotnames_has_its_other_attributes_as_its_state():
    class Slotted(asyncio.Task):
        __slots__ = ("own",)
        __slotnames__ = []  # noqa: RUF012

    await (task := Slotted(settled()))
    task.own = 1
    assert object.__getstate__(task) is None
    task.foreign = 2
    assert object.__getstate__(task) == {"foreign": 2}


async def test_an_asyncio_task_group_can_be_cancelled_from_inside_its_block():
    async with asyncio.TaskGroup() as group:
        task = group.create_task(waiting_for(asyncio.Future()))
        await settled()
        compat.cancel_task_group(group)
    assert task.cancelled()


async def test_an_anyio_task_group_can_be_cancelled_from_inside_its_block():
    async with anyio.create_task_group() as group:
        group.start_soon(waiting_for, future := asyncio.Future())
        await settled()
        compat.cancel_task_group(group)
    assert future.cancelled()


async def in_a_task_group(future):
    async with asyncio.TaskGroup() as group:
        group.create_task(waiting_for(future))


async def in_an_anyio_group(future):
    async with anyio.create_task_group() as group:
        group.start_soon(waiting_for, future)


async def as_completed(future):
    await next(iter(asyncio.as_completed([future])))


def first_of(*futures):
    return asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)


WAYS = {
    "await": (True, lambda future: future),
    "a task": (True, lambda future: asyncio.create_task(waiting_for(future))),
    "gather": (True, lambda future: asyncio.gather(future, asyncio.Future())),
    "shield": (True, asyncio.shield),
    "wait": (True, lambda future: asyncio.wait([future, asyncio.Future()])),
    "wait_for": (True, lambda future: asyncio.wait_for(future, 60)),
    "as_completed": (True, as_completed),
    "TaskGroup": (True, in_a_task_group),
    "anyio": (True, in_an_anyio_group),
    "the first of one": (True, first_of),
    "the first of two": (False, lambda future: first_of(future, asyncio.Future())),
    "something else": (False, lambda future: asyncio.Future()),
}


@pytest.mark.parametrize("way", WAYS)
async def test_a_futures_callbacks_show_whether_it_holds_up_a_task(way):
    (holds, wait), future = WAYS[way], asyncio.Future()

    async def main():
        await wait(future)

    task = asyncio.create_task(main())
    await settled()
    assert compat.holds_up(future, task) is holds
    await ended(task)
    future.cancel()


async def test_the_running_task_can_be_read_and_replaced():
    loop, own = asyncio.get_running_loop(), asyncio.current_task()
    other = asyncio.create_task(settled())
    assert compat.current_tasks[loop] is own
    compat.current_tasks[loop] = other
    seen, compat.current_tasks[loop] = asyncio.current_task(), own
    assert seen is other
    await other
