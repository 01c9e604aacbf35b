"""`run.delete()` takes all of a run that has ended, and nothing else."""

import asyncio

import msgspec
import pytest

from regrow import Conflict, DurableActor, Flow, NotFound, Runtime, Signal, workflow
from regrow.runtime.admin import commands
from regrow.storage.table import Query
from regrow.storage.tables import TABLES
from regrow.testing import until_idle
from regrow.workflows.store import pruning
from tests.internals import writer_of
from tests.waiting import simulated, until
from tests.workflows.support import ONCE, World, do

go = Signal[int]("go")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@workflow
async def echo(flow: Flow, value: int) -> int:
    return value


@workflow
async def waiter(flow: Flow, depth: int = 0) -> int:
    return await (waiter(depth - 1) if depth else flow.wait(go))


@workflow
async def busy(flow: Flow, rounds: int) -> None:
    await echo(rounds)
    await flow.run(echo, "other").execute(1)
    if rounds:
        flow.continue_as_new(rounds - 1)
    await flow.wait(go)
    await do.using(retry=ONCE)("fragile")


@workflow
async def tidy(flow: Flow) -> int:
    run = flow.run(echo, "scratch")
    first = await run.execute(1)
    await run.delete()
    await flow.sleep(3600)
    return first + await run.execute(2)


class Nothing(msgspec.Struct):
    pass


class Clerk(DurableActor[Nothing]):
    async def nudge(self, id: str) -> None:
        await self.ctx.run(busy, id).signal(go, 0)

    async def erase(self, id: str) -> None:
        await self.ctx.run(echo, id).delete()


def service(store="a.db", **options):
    world = World()
    world.failures["fragile"] = [OSError()]
    workflows = [echo, waiter, busy, tidy]
    return Runtime(
        store=store, workflows=workflows, entities=[Clerk], resources={World: world}, **options
    )


async def tables_that_mention(runtime, text):
    select = writer_of(runtime).select
    return {table.name for table in TABLES if text in repr(await select(Query(table)))}


async def ids(runtime):
    return sorted(info.id for info in await runtime.runs())


async def test_a_client_deletes_all_that_is_stored_of_a_run_and_its_children(location):
    async with service(location) as runtime, Runtime(store=location) as client:
        run = client.run(busy, "doomed", labels={"who": "ann"}, group="acme")
        await run.start(1)
        await commands.signal(writer_of(client), "doomed", "unheard", 1, "an operator", 0)
        await run.signal(go, 1, key="k")
        await until(lambda: runtime.runs(status="failed"))
        await runtime.entity(Clerk, "c").ask(Clerk.nudge, "doomed")
        await until(runtime.stored_dead_letters)
        await runtime.run(echo, "doomed~cousin").execute(1)
        kept = {"runs", "run_labels", "run_holds", "call_changes", "signals", "once", "audit"}
        assert await tables_that_mention(runtime, "doomed") >= kept | {"dead_letters"}
        await run.delete()
        assert await ids(client) == ["doomed~cousin", "other"]
        await client.run(echo, "doomed~cousin").delete()
        assert await tables_that_mention(runtime, "doomed") == set()


@simulated
async def test_a_live_run_is_refused_and_goes_on():
    async with service() as runtime:
        for id, options in (("waiting", {}), ("delayed", {"delay": 60})):
            run = await runtime.run(waiter, id, **options).start()
            with pytest.raises(Conflict, match="only a run that has ended"):
                await run.delete()
            await run.signal(go, 7)
            assert await run.result() == 7


@simulated
async def test_a_deleted_run_is_not_found_and_its_id_is_free():
    async with service() as runtime:
        for value in range(3):
            run = runtime.run(echo, "r", labels={f"round {value}": "yes"})
            assert await run.execute(value) == value
            assert [info.labels for info in await runtime.runs()] == [{f"round {value}": "yes"}]
            await run.delete()
        for call in (run.status, run.result, run.history, run.delete):
            with pytest.raises(NotFound):
                await call()


@pytest.mark.parametrize("evicted", [False, True])
@simulated
async def test_an_abandoned_family_can_be_deleted_at_once(evicted):
    async with service() as runtime:
        run = await runtime.run(waiter, "doomed").start(3)
        await asyncio.sleep(3600 if evicted else 0.1)
        await asyncio.gather(run.abandon(), run.delete())
        await until_idle(runtime)
        assert await tables_that_mention(runtime, "doomed") == set()


@simulated
async def test_a_child_is_refused_while_its_parent_may_need_it():
    async with service() as runtime:
        await runtime.run(busy, "r").start(1)
        await until_idle(runtime)
        await runtime.run(echo, "r~1.1").delete()  # of a generation that is over
        with pytest.raises(Conflict, match="Delete the parent"):
            await runtime.run(echo, "r~2.1").delete()
        assert await ids(runtime) == ["other", "r", "r~2.1"]


@workflow
async def slow_to_undo(flow: Flow) -> None:
    flow.undo(lambda: flow.sleep(60))
    await flow.wait(go)


@workflow(name="hasty")
async def with_a_child(flow: Flow) -> None:
    await asyncio.gather(slow_to_undo(), flow.sleep(10))


@simulated
async def test_a_run_is_refused_while_a_child_of_it_is_live():
    @workflow(name="hasty")
    async def without_it(flow: Flow) -> None:
        pass

    async with Runtime(store="a.db", workflows=[with_a_child, slow_to_undo]) as runtime:
        await runtime.run(with_a_child, "r").start()
        await until_idle(runtime)
    async with Runtime(store="a.db", workflows=[without_it, slow_to_undo]) as runtime:
        run = runtime.run(without_it, "r")
        await asyncio.sleep(11)
        await run.retry(accept_changes=True)
        await run.result()
        with pytest.raises(Conflict, match=r"its child 'r~1\.1' is undoing"):
            await run.delete()
        await asyncio.sleep(61)
        await run.delete()
        assert await ids(runtime) == []


@simulated
async def test_a_body_deletes_once_however_often_it_is_replayed():
    async with service() as runtime:
        await runtime.run(tidy, "t").start()
        await until_idle(runtime)
        assert await ids(runtime) == ["t"]
    async with service() as runtime:
        assert await runtime.run(tidy, "t").result() == 3


@simulated
async def test_a_durable_actor_deletes_with_its_message():
    async with service() as runtime:
        await runtime.run(echo, "r").execute(1)
        await runtime.entity(Clerk, "c").ask(Clerk.erase, "r")
        await until_idle(runtime)
        assert await ids(runtime) == []


@simulated
async def test_with_no_worker_up_a_delete_and_a_new_start_wait_in_their_order():
    async with service() as runtime:
        for id in ("ended", "live"):
            await runtime.run(waiter, id).start(0)
        await runtime.run(waiter, "ended").signal(go, 1, key="k")
        await until_idle(runtime)
    async with Runtime(store="a.db") as client:
        with pytest.raises(Conflict):
            await client.run(waiter, "live").delete()
        run = client.run(waiter, "ended")
        await run.delete()
        with pytest.raises(NotFound):
            await run.delete()
        await run.start()
        await run.signal(go, 2, key="k")
    async with service() as runtime:
        assert await runtime.run(waiter, "ended").result() == 2


@simulated
async def test_pruning_spares_a_run_that_took_the_id_of_one_it_had_chosen():
    async with service() as runtime:
        run, writer = runtime.run(echo, "r", delay=60), writer_of(runtime)
        await run.execute(1)
        select = writer.select

        async def select_slowly(query, **options):
            rows = await select(query, **options)
            if query.order == ("ended", "id"):
                await run.delete()
                await run.start(2)
            return rows

        writer.select = select_slowly
        batches = pruning.prune_runs(writer, lambda _: False, float("inf"), list(range(256)))
        assert [len(ids) async for ids in batches] == [0]
        writer.select = select
        assert await run.result() == 2


@simulated
async def test_with_no_worker_up_a_client_never_reads_the_run_that_it_has_deleted():
    async with service() as runtime:
        await runtime.run(echo, "r").execute(1)
    async with Runtime(store="a.db") as client:
        run = client.run(echo, "r")
        await run.delete()
        with pytest.raises(NotFound):
            await run.result()
        await run.start(2)
        assert await run.status() == "pending"
        result = asyncio.create_task(run.result())
        await asyncio.sleep(1)
        async with service():
            assert await result == 2


@pytest.mark.parametrize("seconds_apart", [0, 0.123_456_7])
@pytest.mark.parametrize("filters", [{}, {"labels": {"customer": "7"}}])
@simulated
async def test_runs_can_be_deleted_page_by_page(filters, seconds_apart):
    async with service() as runtime:
        for number in range(7):
            await asyncio.sleep(seconds_apart or 0.000_000_3 * (number == 0))
            await runtime.run(echo, f"r{number}", labels={"customer": "7"}).execute(number)
        seen, last = [], None
        while page := await runtime.runs(**filters, after=last, limit=2):
            seen += [info.id for info in page]
            last = page[-1]
            await runtime.run(echo, last.id).delete()
        assert seen == [f"r{number}" for number in reversed(range(7))]
