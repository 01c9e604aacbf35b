import asyncio
import contextvars
import io
import logging
import threading

import pytest

from regrow.runtime.isolation.threads import Threads
from regrow.storage.errors import DefinitionError
from tests.budgets import work
from tests.budgets.support import job, overrun
from tests.waiting import until


def step_threads():
    return {thread for thread in threading.enumerate() if thread.name == "regrow-step"}


async def test_a_thread_sees_a_copy_of_the_callers_context(isolation):
    colour = contextvars.ContextVar("colour")
    colour.set("red")

    def repaint():
        seen = colour.get()
        colour.set("blue")
        return seen

    assert await isolation.run(job("thread", repaint)) == "red"
    assert colour.get() == "red"


@pytest.mark.parametrize("limit", [{"time": 0.02}, {"cpu": 0.02}, {"fuel": 1000}], ids=str)
@pytest.mark.parametrize(
    "function", [work.spin, work.spin_on_one_line, work.recurse, work.swallow_three_interrupts]
)
async def test_a_runaway_is_interrupted_and_its_thread_ends(isolation, function, limit):
    before = step_threads()
    assert await overrun(isolation.run(job("thread", function, **limit))) in limit
    await isolation.close()
    await until(lambda: step_threads() <= before)


async def test_fuel_counts_the_same_lines_every_time(isolation):
    jobs = [job("thread", work.count, 100, fuel=203) for _ in range(3)]
    assert await asyncio.gather(*map(isolation.run, jobs)) == [4950] * 3
    assert {each.usage.fuel for each in jobs} == {203}
    assert await overrun(isolation.run(job("thread", work.count, 100, fuel=202))) == "fuel"


async def test_waiting_uses_no_cpu_budget(isolation):
    sleeper = job("thread", work.sleep, 0.1, cpu=0.05)
    await isolation.run(sleeper)
    assert sleeper.usage.cpu < 0.05 < sleeper.usage.wall


async def test_abandoned_threads_do_not_drain_the_pool_and_stop_when_they_wake(caplog):
    before, pool, gate = step_threads(), Threads(size=2), threading.Lock()
    gate.acquire()

    def block_then_spin():
        with gate:
            pass
        work.spin()

    blocked = [overrun(pool.run(job("thread", block_then_spin, time=0.05))) for _ in range(2)]
    assert await asyncio.gather(*blocked) == ["time", "time"]
    assert "abandoned" in caplog.text
    assert await pool.run(job("thread", work.add, 1, 2)) == 3
    gate.release()
    await until(lambda: len(step_threads() - before) == 1)
    await pool.close()


async def test_a_loop_that_logs_under_a_lock_is_stopped_with_no_lock_held(isolation):
    lock, logger = threading.Lock(), logging.Logger("chatty")
    logger.addHandler(handler := logging.StreamHandler(io.StringIO()))

    def chatter():
        while True:
            with lock:
                for _ in range(3):
                    try:
                        logger.warning("again")
                    except ValueError:
                        pass

    for _ in range(10):
        assert await overrun(isolation.run(job("thread", chatter, time=0.005))) == "time"
        assert lock.acquire(timeout=30) and handler.lock.acquire(timeout=30)
        lock.release(), handler.lock.release()


async def test_cancelling_the_caller_interrupts_the_thread(isolation):
    began, ended = threading.Event(), threading.Event()

    def spin():
        try:
            began.set()
            work.spin()
        finally:
            ended.set()

    task = asyncio.create_task(isolation.run(job("thread", spin)))
    await until(began.is_set)
    task.cancel()
    await until(ended.is_set)
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.mark.parametrize("limit", [{"memory": "1MB"}, {"files": 3}], ids=str)
async def test_a_thread_refuses_limits_that_it_cannot_enforce(isolation, limit):
    with pytest.raises(DefinitionError, match="isolation='process'"):
        await isolation.run(job("thread", work.add, 1, **limit))


def test_a_mistyped_isolation_gets_a_suggestion():
    from regrow.runtime.isolation import Isolation

    with pytest.raises(DefinitionError, match="Did you mean 'process'"):
        Isolation({}).check("proces", "add", work.add)
