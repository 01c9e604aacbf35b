import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from regrow import (
    Budget,
    CircuitBreaker,
    CircuitOpen,
    Flow,
    Graph,
    Rejected,
    Retry,
    RunStuck,
    Runtime,
    Subscription,
    step,
    workflow,
)
from tests.shapes.support import Placed, caught_up, orders, publish
from tests.waiting import simulated

# Shared on purpose: each simulation must find it closed.
breaker = CircuitBreaker("rates", failures=2, reset=30, on=(OSError,))


async def call(error=None, takes=0):
    with suppress(type(error) if error else ()), breaker.guard():
        await asyncio.sleep(takes)
        if error is not None:
            raise error


@simulated
async def test_only_failures_in_a_row_open_it():
    for error in (OSError(), None, OSError(), Rejected(), OSError(), KeyError()):
        await call(error)
        assert breaker.state == "closed"
    await call(OSError())
    await asyncio.sleep(10)
    with pytest.raises(CircuitOpen, match="'rates' is open for 20 s more") as refusal:
        await call()
    assert refusal.value.retry_after == pytest.approx(20, abs=0.01)


@simulated
async def test_after_its_reset_one_trial_decides():
    await asyncio.gather(call(OSError()), call(OSError()), call(takes=5))
    assert breaker.state == "open"  # the late success had begun before it opened
    await asyncio.sleep(26)
    assert breaker.state == "half_open"
    await call(OSError())
    assert breaker.state == "open"
    await asyncio.sleep(31)
    trial = asyncio.create_task(call(takes=5))
    await asyncio.sleep(1)
    with pytest.raises(CircuitOpen, match="while one call is tried"):
        await call()
    trial.cancel()
    await asyncio.wait([trial])
    await call()
    assert breaker.state == "closed"


@simulated
async def test_a_step_that_hangs_opens_it_and_later_runs_fall_back_at_once():
    calls = []

    @step(retry=Retry(5), budget=Budget(time=1))
    async def fetch(n: int) -> str:
        with breaker.guard():
            calls.append(n)
            await asyncio.sleep(100)
        return "fresh"

    @step
    async def cached(n: int) -> str:
        return "cached"

    @workflow
    async def body(flow: Flow) -> str:
        try:
            return await fetch(9)
        except CircuitOpen as refusal:
            return refusal.breaker

    graph = Graph[int]("quote")
    graph.add("rate", fetch, graph.input, fallback=cached)
    async with Runtime(store="a.db", workflows=[graph, body]) as runtime:
        for n in range(2):
            assert await runtime.run(graph).execute(n) == {"rate": "cached"}
        assert await runtime.run(body).execute() == "rates"
    assert calls == [0, 0]


@simulated
async def test_a_subscription_waits_out_an_open_circuit():
    sent = []

    async def relay(event):
        with breaker.guard():
            sent.append(event.payload)

    await asyncio.gather(call(OSError()), call(OSError()))
    async with Runtime(Subscription("r", orders, relay, retry=Retry(1)), store="a.db") as runtime:
        await publish(runtime, Placed(1))
        await caught_up(runtime)
        assert (sent, await runtime.stored_dead_letters()) == ([Placed(1)], [])


@simulated
async def test_a_body_may_not_use_it():
    @workflow
    async def body(flow: Flow) -> None:
        with breaker.guard():
            pass

    async with Runtime(store="a.db", workflows=[body]) as runtime:
        with pytest.raises(RunStuck, match="inside the step"):
            await runtime.run(body).execute()


def test_threads_share_its_state():
    shared = CircuitBreaker("shared", failures=3, reset=1_000)

    def fail(_):
        with suppress(OSError), shared.guard():
            raise OSError

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(fail, range(3)))
    assert shared.state == "open"
