"""A run's labels, group, priority, delay and deadline."""

import asyncio
import itertools
import math
import random
from datetime import UTC, datetime, timedelta
from enum import StrEnum

import msgspec
import pytest

from regrow import (
    DefinitionError,
    DurableActor,
    EncodingError,
    Flow,
    RunCancelled,
    RunFailed,
    Runtime,
    Signal,
    workflow,
)
from regrow.storage.tables.runs import RUNS
from regrow.testing import until_idle
from tests.internals import engine_of, writer_of
from tests.waiting import now, simulated

START = datetime(2030, 1, 1, tzinfo=UTC)  # of every simulation
go = Signal[int]("go")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@workflow
async def clock(flow: Flow) -> float:
    return round(((await flow.now()) - START).total_seconds())


@workflow(concurrency=1, deadline=1000)
async def waiter(flow: Flow) -> int:
    return await flow.wait(go)


@workflow
async def family(flow: Flow, depth: int) -> None:
    if depth:
        await family(depth - 1)


@workflow
async def starter(flow: Flow) -> float:
    await flow.sleep(100)
    return await flow.run(clock, "started", labels={"by": "a body"}, delay=3600).execute()


class Nothing(msgspec.Struct):
    pass


class Clerk(DurableActor[Nothing]):
    async def begin(self) -> None:
        await self.ctx.run(clock, "started", group="acme", delay=60).start()


def service(store="a.db", workflows=(clock, waiter, family, starter)):
    return Runtime(store=store, workflows=workflows, entities=[Clerk])


@simulated
async def test_options_belong_to_the_first_start():
    async with service() as runtime:
        await runtime.run(clock, "r", labels={"plan": "free"}, group="acme", delay=60).start()
        (before,) = await runtime.runs()
        again = runtime.run(clock, "r", labels={"plan": "paid"}, group="other", deadline=1)
        assert await again.execute() == 60
        (info,) = await runtime.runs(labels={"plan": "free"}, group="acme")
        assert (info.labels, info.group) == ({"plan": "free"}, "acme")
        assert info.deadline == before.deadline
        assert await runtime.runs(labels={"plan": "paid"}) == []
        assert await runtime.runs(group="other") == []


@simulated
async def test_children_have_the_group_and_the_priority_and_none_of_the_labels():
    async with service() as runtime:
        await runtime.run(family, "r", labels={"a": "b"}, group="acme", priority=-3).execute(2)
        found = {info.id: info.labels for info in await runtime.runs(group="acme")}
        assert found == {"r": {"a": "b"}, "r~1.1": {}, "r~1.1~1.1": {}}
        assert (await writer_of(runtime).get(RUNS, "r~1.1~1.1")).priority == -3


@pytest.mark.parametrize(
    ("delay", "begins"),
    [(0, 0), (90, 90), (timedelta(days=40), 40 * 86_400), (START.replace(hour=1), 3600),
     (START.replace(year=2000), 0)],
)  # fmt: skip
@simulated
async def test_a_run_begins_at_the_end_of_its_delay_whatever_restarts(delay, begins):
    async with service() as runtime:
        await runtime.run(clock, "r", delay=delay).start()
    async with service() as runtime:
        assert await runtime.run(clock, "r").result() == begins


@simulated
async def test_a_delayed_run_is_pending_and_waits_in_the_store_with_no_slot():
    async with service() as runtime:
        await runtime.run(waiter, "later", delay=600).start()
        await until_idle(runtime)
        assert not engine_of(runtime).loaded.runs
    async with service() as runtime:
        later, sooner = runtime.run(waiter, "later"), runtime.run(waiter, "sooner")
        assert not engine_of(runtime).loaded.recovering
        await later.signal(go, 2)
        await (await sooner.start()).signal(go, 1)
        assert await sooner.result() == 1
        assert await later.status() == "pending"
        assert "It is delayed until 2030-01-01 00:10:00 UTC." in await later.explain()
        assert (await later.result(), round(now())) == (2, 600)


@simulated
async def test_after_its_delay_a_run_waits_for_a_slot_through_a_restart():
    async with service() as runtime:
        await runtime.run(waiter, "first").start()
        await runtime.run(waiter, "later", delay=60).start()
        await asyncio.sleep(61)
    async with service() as runtime:
        assert "delayed" not in await runtime.run(waiter, "later").explain()
        assert await runtime.run(waiter, "later").status() == "pending"
        for id in ("later", "first"):
            await runtime.run(waiter, id).signal(go, 1)
        assert await runtime.run(waiter, "later").result() == 1


@pytest.mark.parametrize(("resumed", "begins"), [(30, 60), (90, 90)])
@simulated
async def test_a_pause_neither_shortens_nor_restarts_a_delay(resumed, begins):
    async with service() as runtime:
        run = await runtime.run(clock, "r", delay=60).start()
        await run.pause()
        await asyncio.sleep(resumed)
        await run.resume()
        assert await run.result() == begins


@simulated
async def test_a_delayed_run_is_cancelled_at_once():
    async with service() as runtime:
        run = await runtime.run(clock, "r", delay=60).start()
        await run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
        assert now() < 1


@simulated
async def test_a_delay_counts_from_the_start_though_no_worker_is_up():
    async with Runtime(store="a.db") as client:
        await client.run(clock, "r", delay=60, labels={"by": "a client"}).start()
    await asyncio.sleep(45)
    async with service() as runtime:
        assert await runtime.run(clock, "r").result() == 60
        assert len(await runtime.runs(labels={"by": "a client"})) == 1


@pytest.mark.parametrize("deadline", [10, 5000])
@simulated
async def test_its_own_deadline_counts_from_the_end_of_the_delay_and_again_from_a_retry(deadline):
    async with service() as runtime:
        run = await runtime.run(waiter, "r", delay=60, deadline=deadline).start()
        for round_ in (1, 2):
            with pytest.raises(RunFailed, match="deadline"):
                await run.result()
            assert round(now()) == 60 + round_ * deadline
            await run.retry()


@simulated
async def test_a_body_gives_options_and_a_deploy_may_change_them():
    @workflow(name="starter")
    async def changed(flow: Flow) -> float:
        await flow.sleep(100)
        return await flow.run(clock, "started", group="new").execute()

    async with service() as runtime:
        await runtime.run(starter, "r").start()
        await asyncio.sleep(200)
    async with service(workflows=[clock, changed]) as runtime:
        assert await runtime.dry_run() == []
        assert await runtime.run(changed, "r").result() == 3700
        assert [info.id for info in await runtime.runs(labels={"by": "a body"})] == ["started"]


@simulated
async def test_a_durable_actor_gives_options():
    async with service() as runtime:
        await runtime.entity(Clerk, "c").ask(Clerk.begin)
        assert await runtime.run(clock, "started").result() == 60
        assert len(await runtime.runs(group="acme")) == 1


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"label": {}}, DefinitionError, "Did you mean 'labels'"),
        ({"labels": ["urgent"]}, DefinitionError, "Give a mapping"),
        ({"labels": {"customer": 7}}, EncodingError, "label 'customer' must be a str"),
        ({"labels": {"": "a"}}, EncodingError, "name is empty"),
        ({"labels": {"a" * 65: ""}}, EncodingError, "limit is 64"),
        ({"labels": {"a": "é" * 129}}, EncodingError, "limit is 256"),
        ({"labels": {"a": "\0"}}, EncodingError, "cannot keep"),
        ({"labels": dict.fromkeys(map(str, range(33)), "")}, EncodingError, "32 labels at most"),
        ({"group": ""}, EncodingError, "group is empty"),
        ({"group": "a" * 257}, EncodingError, "limit is 256"),
        ({"priority": 1.5}, DefinitionError, "whole number"),
        ({"priority": 2**63}, DefinitionError, "to 1,000,000,000"),
        ({"delay": -1}, DefinitionError, "not a negative"),
        ({"delay": math.nan}, DefinitionError, "number of seconds"),
        ({"delay": math.inf}, DefinitionError, "infinite"),
        ({"delay": datetime(2030, 1, 1)}, DefinitionError, "no time zone"),
        ({"deadline": 0}, DefinitionError, "zero"),
    ],
)
def test_a_bad_option_is_refused_with_the_handle(options, error, text):
    with pytest.raises(error, match=text):
        service().run(clock, **options)


async def test_labels_are_kept_as_they_were_given_up_to_their_limits(location):
    plan = StrEnum("plan", ["free"])
    labels = {f"{n:064}": "é" * 128 for n in range(29)} | {"'%\"": "", "Σ": "a\nb", "p": plan.free}
    async with service(location) as runtime:
        run = runtime.run(family, "Größe", labels=(given := dict(labels)), group=None)
        given.clear()
        await run.execute(0)
        (info,) = await runtime.runs(labels=labels, search="GRÖ")
        assert (info.labels, info.group) == (labels, None)
        assert info in {info}
        assert await runtime.runs(labels={"p": "FREE"}) == []


async def test_any_filters_give_in_pages_what_going_through_all_runs_would(location):
    chosen = random.Random(1)
    async with service(location) as runtime:

        def start(number):
            shares = {"most": 0.9, "half": 0.5, "few": 0.1}
            labels = {name: "y" for name, share in shares.items() if chosen.random() < share}
            options = {"labels": labels, "group": chosen.choice(["a", "b", None])}
            if chosen.random() < 0.2:
                return runtime.run(clock, f"r{number}", delay=3600, **options).start()
            return runtime.run(family, f"r{number}", **options).execute(0)

        await asyncio.gather(*map(start, range(80)))
        everything = await runtime.runs()
        middle = everything[40].created + (everything[39].created - everything[40].created) / 2
        others = [
            {},
            {"status": "pending"},
            {"status": ["completed", "pending", "failed"], "workflow": family},
            {"search": "R1"},
            {"since": middle},
        ]
        names = [["most"], ["few", "most"], ["most", "half"], ["none"], []]
        for wanted, group, more in itertools.product(names, ["a", None], others):
            labels, found = dict.fromkeys(wanted, "y"), []
            while page := await runtime.runs(
                labels=labels, group=group, after=found[-1] if found else None, limit=15, **more
            ):
                found += page
            assert found == [
                info
                for info in await runtime.runs(**more)
                if labels.items() <= info.labels.items() and group in (None, info.group)
            ]
