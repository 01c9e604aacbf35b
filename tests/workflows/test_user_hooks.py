"""Whatever the user's values and errors do when regrow reads them, no run is left running."""

import asyncio
from dataclasses import dataclass, replace

import pytest

from regrow import (
    Budget,
    Flow,
    Graph,
    Rejected,
    Retry,
    RunFailed,
    RunStuck,
    StepFailed,
    step,
    workflow,
)
from regrow.workflows.execution import cells
from tests.internals import engine_of
from tests.workflows.support import ONCE, do

TIGHT = Budget(block=0.05)


def spin():
    while True:
        pass


def calling(work, *args):
    @workflow
    async def job(flow: Flow) -> None:
        await work(*args)

    return job


async def failure_of(host, work, *args):
    run = await host.start(calling(work, *args))
    with pytest.raises(RunFailed) as failed:
        await run.result()
    assert isinstance(failed.value.__cause__, StepFailed)
    return failed.value.__cause__


async def test_a_row_whose_session_has_closed_fails_its_step(host):
    import sqlmodel

    class Customer(sqlmodel.SQLModel, table=True):
        id: int | None = sqlmodel.Field(default=None, primary_key=True)
        name: str

    database = sqlmodel.create_engine("sqlite://")
    Customer.__table__.create(database)

    @step
    async def enrol() -> Customer:
        with sqlmodel.Session(database) as session:
            session.add(row := Customer(name="tea"))
            session.commit()
        return row

    try:
        failure = await failure_of(host, enrol)
    finally:
        database.dispose()
        sqlmodel.SQLModel.metadata.remove(Customer.__table__)
        sqlmodel.main.default_registry.dispose()
    assert failure.attempts == 1


@dataclass
class Lazy:
    total: int

    def __getattribute__(self, name):
        if name == "total":
            object.__getattribute__(self, "read")()
        return object.__getattribute__(self, name)


def leave():
    raise SystemExit


@pytest.mark.parametrize("isolation", ["loop", "thread"])
@pytest.mark.parametrize("read", [lambda: 1 / 0, leave], ids=["error", "exit"])
async def test_a_result_whose_getter_raises_fails_its_step(host, read, isolation):
    @step(retry=ONCE, isolation=isolation)
    def load() -> Lazy:
        value = Lazy(1)
        value.read = read
        return value

    await failure_of(host, load)


async def test_a_result_whose_getter_spins_meets_the_steps_budget(host, monkeypatch):
    monkeypatch.setattr(cells, "_CODING", replace(cells._CODING, block=0.1))

    @step(retry=ONCE, budget=TIGHT)
    async def load() -> Lazy:
        value = Lazy(1)
        value.read = spin
        return value

    assert (await failure_of(host, load)).error_type == "BudgetExceeded"


class Unprintable(Exception):
    def __str__(self):
        raise ValueError

    __repr__ = __str__


class Secretive(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class Falsy(Exception):
    def __len__(self):
        return 0


class Endless(Exception):
    def __str__(self):
        spin()


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (Unprintable(), "Unprintable"),
        (Secretive(), "Secretive"),
        (Falsy(), "Falsy"),
        (ValueError("\udc80"), "ValueError"),
        (Endless(), "BudgetExceeded"),
    ],
    ids=["unprintable", "secretive", "falsy", "surrogate", "endless"],
)
async def test_an_error_that_resists_being_read_fails_its_step(host, error, kind, caplog):
    caplog.set_level("CRITICAL", "regrow")  # pytest-xdist cannot send a log with a lone surrogate

    @step(retry=ONCE, budget=TIGHT)
    async def fail() -> None:
        raise error

    assert (await failure_of(host, fail)).error_type == kind


async def test_a_body_whose_error_cannot_be_logged_is_stuck(host):
    @workflow
    async def job(flow: Flow) -> None:
        await do("a")
        raise Secretive

    with pytest.raises(RunStuck, match="Secretive"):
        await (await host.start(job)).result()


async def test_a_rejection_that_cannot_be_printed_still_reaches_the_caller(host):
    class Refused(Rejected):
        def __str__(self):
            raise ValueError

    @step
    async def refuse() -> None:
        raise Refused

    with pytest.raises(Refused):
        await (await host.start(calling(refuse))).result()


@pytest.mark.parametrize(
    ("check", "kind"),
    [(lambda: 1 / 0, "OSError"), (spin, "BudgetExceeded")],
    ids=["raises", "spins"],
)
async def test_a_class_in_retry_on_that_cannot_judge_an_error_fails_the_step(host, check, kind):
    class Judging(type):
        def __instancecheck__(cls, error):
            return isinstance(error, OSError) and check()

    class Passing(Exception, metaclass=Judging):
        pass

    @step(retry=Retry(on=(Passing,)), budget=TIGHT)
    async def fail() -> None:
        raise OSError

    assert (await failure_of(host, fail)).error_type == kind


async def test_a_when_that_raises_leaves_a_graph_stuck_while_other_nodes_run(host):
    import numpy

    @dataclass
    class Scores:
        values: list[float]

        def __bool__(self):
            return bool(numpy.array(self.values))

    @step
    async def score() -> Scores:
        return Scores([1.0, 2.0])

    graph = Graph[None]("scoring")
    graph.add("slow", do, "slow")
    graph.add("gated", do, "gated", when=graph.add("score", score))
    host.world.hold("slow")
    run = await host.start(graph)
    with pytest.raises(RunStuck, match="truth value"):
        await run.result()


@pytest.mark.parametrize("part", ["durations.add", "cache.keep", "runs_inline"])
async def test_an_error_in_the_engines_own_work_leaves_the_run_stuck_until_a_restart(
    host, monkeypatch, part
):
    runtime = await host.open(calling(do.using(cache=60, isolation="thread"), "a"))
    engine = engine_of(runtime)
    owner, _, name = part.rpartition(".")
    monkeypatch.setattr(getattr(engine, owner) if owner else engine, name, lambda *_: 1 / 0)
    with pytest.raises(RunStuck, match="ZeroDivisionError"):
        await host.run().execute()
    await host.restart()
    await host.run().result()
    assert host.world.done == ["a"]


async def test_a_runtime_closes_though_a_run_cannot_even_be_put_to_rest(host, monkeypatch, caplog):
    from tests.waiting import until

    runtime = await host.open(calling(do, "a"))
    monkeypatch.setattr(engine_of(runtime).deadlocks, "review", lambda run: 1 / 0)
    await host.run().start()
    await until(lambda: "is evicted" in caplog.text)
    assert await host.run().status() == "stuck"
    await asyncio.wait_for(host.restart(), 20)
    await host.run().result()
