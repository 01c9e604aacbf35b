"""Steps and bodies under decorators, and annotations that only some values fit."""

import asyncio
import contextvars
import functools
import threading
from dataclasses import dataclass
from typing import Never, NoReturn, Optional, Union

import pytest

from regrow import Budget, Flow, Rejected, RunFailed, RunStuck, Signal, step, workflow
from tests.workflows.support import ONCE, do

go = Signal[int]("go")
tenant = contextvars.ContextVar("tenant")


def traced(function):
    from opentelemetry import trace

    return trace.get_tracer("shop").start_as_current_span("span")(function)


def bare(function):
    return function


def wrapped(call):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return call(functools.partial(function, *args, **kwargs))

        return wrapper

    return decorate


def with_db(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return await function("db", *args, **kwargs)

    return wrapper


def calling(work, *args, **kwargs):
    @workflow
    async def job(flow: Flow):
        await do("charge")
        flow.undo(lambda: do("refund"))
        return await work(*args, **kwargs)

    return job


@pytest.mark.parametrize("target", ["step", "body"])
@pytest.mark.parametrize(("before", "after"), [(traced, bare), (bare, traced)])
async def test_a_deploy_may_add_or_remove_a_decorator(host, target, before, after):
    def deploy(decorate):
        async def charge(price: float, count: int) -> float:
            return price * count

        charging = step(decorate(charge) if target == "step" else charge)

        async def job(flow: Flow, count: int) -> float:
            return await charging(5, count=count) + await flow.wait(go)

        return workflow(decorate(job) if target == "body" else job)

    await host.open(deploy(before))
    await host.run().start(count=2)
    await host.says("signal")
    await host.restart(deploy(after))
    await host.run().signal(go, 1)
    assert await host.run().result() == 11


async def ship(order: str, address: str) -> str:
    return address


def blocking_ship(order: str, address: str) -> str:
    return address


@pytest.mark.parametrize(("work", "kwargs"), [(ship, {"adress": "x"}), (blocking_ship, {})])
async def test_a_wrong_call_under_a_decorator_is_stuck_until_it_is_mended(host, work, kwargs):
    shipping = step(traced(work))
    run = await host.start(calling(shipping, "o", **kwargs))
    for _ in range(2):
        with pytest.raises(RunStuck, match=r"called wrongly.*ad+ress"):
            await run.result()
        await run.retry()
    await host.restart(calling(shipping, "o", address="x"))
    assert await host.run().result() == "x"
    assert host.world.done == ["charge"]


async def test_a_run_that_is_stuck_on_a_wrong_call_can_be_cancelled(host):
    run = await host.start(calling(step(traced(ship)), "o"))
    await host.reaches("stuck")
    await run.cancel()
    await host.reaches("cancelled")
    assert host.world.done == ["charge", "refund"]


async def test_any_other_type_error_under_a_decorator_fails_its_step(host):
    @step(retry=ONCE)
    @with_db
    async def count(db, items) -> int:
        return len(items)

    with pytest.raises(RunFailed, match="TypeError"):
        await (await host.start(calling(count, 5))).result()


@dataclass
class Made:
    id: int


@with_db
async def bill(db, price: float, quantity: int = 1) -> str:
    return repr((price, quantity))


@with_db
async def rank(db, weights: list[float], ids: list[int]) -> str:
    return repr((weights, ids))


@with_db
async def pack(db, made: Made, price: float, quantity: int = 1) -> str:
    return repr((made, price, quantity))


@pytest.mark.parametrize(
    ("work", "args"),
    [(bill, (9.5, 3)), (bill, (9, 3)), (rank, ([0.5], [7, 2**53])), (pack, (Made(1), 9.5, 3))],
)
async def test_an_argument_is_not_converted_by_its_neighbours_annotation(host, work, args):
    assert await (await host.start(calling(step(work), *args))).result() == await work(*args)


async def where() -> tuple[bool, str]:
    return threading.current_thread() is threading.main_thread(), tenant.get("")


@pytest.mark.parametrize("how", ["own loop", "host's loop", "task", "variable"])
async def test_a_plain_wrapper_of_an_async_function_may_block_or_need_the_loop(host, how):
    loop = asyncio.get_running_loop()
    call = {
        "own loop": lambda work: asyncio.run(work()),
        "host's loop": lambda work: asyncio.run_coroutine_threadsafe(work(), loop).result(5),
        "task": lambda work: asyncio.get_running_loop().create_task(work()),
        "variable": lambda work: (tenant.set("acme"), work())[1],
    }[how]
    run = await host.start(calling(step(wrapped(call)(where), retry=ONCE)))
    assert await run.result() == (how != "own loop", "acme" * (how == "variable"))


async def test_what_a_plain_wrapper_returns_is_awaited_within_the_steps_time(host):
    @step(retry=ONCE, budget=Budget(time=0.05))
    @wrapped(lambda work: work())
    async def hang() -> None:
        await asyncio.Event().wait()

    with pytest.raises(RunFailed, match="time budget"):
        await (await host.start(calling(hang))).result()


@dataclass
class Team:
    members: list["Missing"]  # noqa: F821
    leader: Optional["Missing"] = None  # noqa: F821


def returning(annotation, value):
    async def work():
        await do("work")
        if isinstance(value, Rejected):
            raise value
        return value

    work.__annotations__ = {"return": annotation}
    call = step(work)

    @workflow
    async def job(flow: Flow) -> bool:
        try:
            return await call() == value
        except Rejected:
            return True

    return job


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (NoReturn, Rejected("declined")),
        (Never, Rejected("declined")),
        (tuple[int, list[Exception]], (1, [])),
        (Team, Team([])),
    ],
)
async def test_a_step_runs_if_it_can_do_without_what_cannot_be_stored(host, annotation, value):
    assert await (await host.start(returning(annotation, value))).result()


@pytest.mark.parametrize("annotation", [Union["Missing", int], tuple[int, Exception]])  # noqa: F821
async def test_a_missing_name_or_a_hopeless_result_is_found_before_the_step_runs(host, annotation):
    with pytest.raises(RunStuck, match="can never be stored"):
        await (await host.start(returning(annotation, Made(1)))).result()
    assert host.world.done == []
