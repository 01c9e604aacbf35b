"""Each branch gets its own outcomes and its own cancel.

A list that is reversed between two starts stands for a set under another hash seed.
"""

import asyncio
import dataclasses
import functools
from datetime import UTC, datetime, timedelta, timezone
from uuid import UUID, uuid4

import anyio
import pytest

from regrow import Flow, RunCancelled, RunFailed, RunStuck, Signal, step, workflow
from tests.waiting import until
from tests.workflows.support import do

go = Signal[None]("go")


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def replayed(host, job, order):
    await host.start(job)
    await host.says("'go'")
    order.reverse()
    await host.restart()
    await host.run().signal(go, None)
    return await host.run().result()


@dataclasses.dataclass
class Job:
    priority: int
    item: str = dataclasses.field(compare=False)


@step
async def show(value: Job | datetime) -> str:
    return str(value)


def fetcher(table):
    calls = []

    @step
    async def fetch(id: int) -> str:
        calls.append(id)
        return table

    return fetch


async def select(table: str, id: int) -> str:
    return table


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
LOOKALIKES = {
    "a field that is not compared": [(show, Job(1, "a")), (show, Job(1, "b"))],
    "two zones": [(show, NOON), (show, NOON.astimezone(timezone(timedelta(hours=9))))],
    "one factory": [(fetcher(table), 7) for table in "ab"],
    "two partials": [(step(functools.partial(select, table), name="select"), 7) for table in "ab"],
}


@pytest.mark.parametrize("case", LOOKALIKES)
async def test_calls_that_only_look_alike_keep_their_own_results(host, case):
    order, calls = [0, 1], [functools.partial(*each) for each in LOOKALIKES[case]]

    @workflow
    async def job(flow: Flow) -> dict[int, str]:
        results = await asyncio.gather(*(calls[at]() for at in order))
        await flow.wait(go)
        return dict(zip(order, results, strict=True))

    assert await replayed(host, job, order) == {at: await calls[at]() for at in order}


async def test_a_field_that_is_not_compared_may_differ_on_replay(host):
    order = ["a", "b"]

    @workflow
    async def job(flow: Flow) -> str:
        result = await show(Job(1, order[0]))
        await flow.wait(go)
        return result

    assert await replayed(host, job, order) == str(Job(1, "a"))


class Plain:
    def __init__(self, name):
        self.name = name


@pytest.mark.parametrize("how", ["model", "object", "closure", "beside a counter"])
async def test_a_branch_keeps_its_id_whatever_it_is_given(host, how):
    import pydantic

    order, seen = ["ann", "bob"], set()
    model = pydantic.create_model("User", name=(str, ...))

    @workflow
    async def job(flow: Flow) -> None:
        count = 0

        async def given(user):
            seen.add((user.name, await flow.uuid()))

        async def counting(name):
            nonlocal count
            count += 1
            seen.add((name, await flow.uuid()))

        def closing_over(name):
            async def branch():
                seen.add((name, await flow.uuid()))

            return branch()

        branch = {
            "model": lambda name: given(model(name=name)),
            "object": lambda name: given(Plain(name)),
            "closure": closing_over,
            "beside a counter": counting,
        }[how]
        await asyncio.gather(*map(branch, order))
        await flow.wait(go)

    await replayed(host, job, order)
    assert len(seen) == 2


def one_at_a_time(delays):
    @workflow
    async def job(flow: Flow) -> None:
        turn = asyncio.Semaphore(1)

        async def remind(name, delay):
            async with turn:
                await flow.sleep(delay)
                await do(name)

        await asyncio.gather(*(remind(*each) for each in delays))
        await flow.wait(go)

    return job


async def test_a_branch_behind_a_semaphore_does_not_take_anothers_timer(host):
    await host.start(one_at_a_time(delays := [("ann", 3600), ("bob", 86_400)]))
    await host.reaches("waiting")
    delays.reverse()
    await host.down_for(3700)
    with pytest.raises(RunStuck, match="order of its calls"):
        await host.run().result()
    assert host.world.done == []


async def test_branches_behind_a_semaphore_that_have_all_ended_replay_in_any_order(host):
    delays = [("ann", 0.001), ("bob", 0.002)]
    await replayed(host, one_at_a_time(delays), delays)
    assert host.world.done == ["ann", "bob"]


async def test_a_delay_that_a_branch_is_given_may_change(host):
    await host.start(one_at_a_time([("ann", 100), ("bob", 100)]))
    await host.reaches("waiting")
    await host.restart(one_at_a_time([("ann", 500), ("bob", 0)]))
    await host.down_for(101)
    await host.says("'go'")
    assert host.world.done == ["ann", "bob"]


@pytest.mark.parametrize("kind", [list, tuple])
async def test_a_branch_reads_little_of_a_large_argument(host, kind):
    reads = []

    @dataclasses.dataclass(frozen=True)
    class Row:
        n: int

        def __getattribute__(self, name):
            reads.append(name)
            return super().__getattribute__(name)

    @dataclasses.dataclass(frozen=True)
    class Batch:
        rows: list[Row]

    @workflow
    async def job(flow: Flow) -> None:
        async def handle(batch, rows, at):
            await do(str(at))

        rows = kind(map(Row, range(2000)))
        batch = Batch(kind(rows[at : at + 10] for at in range(0, 400, 10)))
        await asyncio.gather(*(handle(batch, rows, at) for at in range(5)))

    await (await host.start(job)).result()
    assert len(reads) < 1000


@pytest.mark.parametrize("how", ["main", "task", "gather", "map", "TaskGroup", "anyio"])
@pytest.mark.parametrize("goes_on", [False, True])
async def test_the_cancel_of_a_run_spares_a_wait_in_a_shielded_scope(host, how, goes_on):
    @workflow
    async def job(flow: Flow) -> None:
        async def transfer(_=None):
            with anyio.CancelScope(shield=True):
                await do("debit")
                await flow.wait(go)
                await do("credit")
            if goes_on:
                await do("never")

        if how == "main":
            await transfer()
        elif how == "task":
            await asyncio.create_task(transfer())
        elif how == "gather":
            await asyncio.gather(transfer(), flow.sleep(3600))
        elif how == "map":
            await flow.map(transfer, [1])
        elif how == "anyio":
            async with anyio.create_task_group() as group:
                group.start_soon(transfer)
        else:
            async with asyncio.TaskGroup() as group:
                group.create_task(transfer())
        await do("never")

    await host.start(job)
    await host.says("'go'")
    await host.run().cancel()
    await host.restart()
    await host.run().signal(go, None)
    with pytest.raises(RunCancelled):
        await host.run().result()
    assert host.world.done == ["debit", "credit"]


async def test_a_deadline_ends_a_branch_that_waits_in_a_shielded_scope(host):
    @workflow(deadline=60)
    async def job(flow: Flow) -> None:
        async def branch():
            with anyio.CancelScope(shield=True):
                await flow.wait(go)

        await asyncio.gather(branch())

    await host.start(job)
    await host.says("'go'")
    await host.down_for(3600)
    with pytest.raises(RunFailed):
        await host.run().result()


async def test_a_task_may_leave_many_cancelled_scopes_between_two_steps(host):
    @workflow
    async def job(flow: Flow) -> str:
        async def finds(scope):
            scope.cancel()

        for _ in range(250):
            async with anyio.create_task_group() as group:
                group.start_soon(finds, group.cancel_scope)
                await anyio.Event().wait()
        return await do("end")

    assert await (await host.start(job)).result() == "end"


async def test_a_field_from_a_factory_is_the_same_for_a_step_that_was_running(host):
    keys, field = [], ("key", UUID, dataclasses.field(default_factory=uuid4))
    old = dataclasses.make_dataclass("Order", [("n", int)])
    new = dataclasses.make_dataclass("Order", [("n", int), field])

    def shop(order_class):
        @step
        async def ship(order: order_class) -> None:
            keys.append(getattr(order, "key", None))
            await do("ship")

        @workflow
        async def job(flow: Flow, order: order_class) -> UUID:
            await ship(order)
            return order.key

        return job

    host.world.hold("ship")
    await host.start(shop(old), old(1))
    await host.world.begun("ship")
    await host.crash(shop(new))
    await until(lambda: len(keys) == 2)
    await host.crash()
    host.world.release()
    assert [await host.run().result()] * 2 == keys[1:]
