"""Declaring steps, and what their attempts come to."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import msgspec
import pytest

from regrow import (
    Actor,
    Backoff,
    Budget,
    DefinitionError,
    DurableActor,
    Flow,
    Retry,
    RunFailed,
    Runtime,
    StepFailed,
    context,
    step,
    workflow,
)
from tests.internals import committed_calls, writer_of
from tests.waiting import until
from tests.workflows.support import ONCE, QUICK, Declined, World, do


def calling(work):
    @workflow(name="job")
    async def job(flow: Flow, name: str) -> str:
        return await work(name)

    return job


async def test_outside_a_workflow_a_step_is_a_plain_call():
    class Double(Actor):
        async def run(self, n: int) -> int:
            return 2 * n

    assert await step(lambda n: n + 1, name="inc")(1) == 2
    assert await step(Double)(4) == 8
    with pytest.raises(DefinitionError, match=r"runtime\.run"):
        await calling(do)("a")


class Client:
    async def fetch(self) -> None: ...


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda: step(Client.fetch), "is a method"),
        (lambda: step(Client().fetch), "is a method"),
        (lambda: step(Client), "async def run"),
        (lambda: step(do), "using"),
        (lambda: step(retries=3), "Did you mean 'retry'"),
        (lambda: do.using(budget=Budget(time=None)), "never end"),
        (lambda: do.using(rate=5), "starts, period"),
        (lambda: Retry(attempts=0), "attempts"),
        (lambda: workflow(lambda flow: None), "async def"),
        (lambda: Runtime(store=":memory:", workflows=[calling(do), calling(do)]), "Two workflows"),
        (lambda: Runtime(store=":memory:", workflows=[do]), "not a workflow"),
        (lambda: Runtime(store=":memory:").run(calling(do)), r"workflows=\[job\]"),
    ],
)
def test_a_declaration_that_cannot_work_says_why(declare, words):
    with pytest.raises(DefinitionError, match=words):
        declare()


async def test_each_attempt_has_the_same_key_and_fresh_arguments(host):
    seen = []

    @step(retry=QUICK)
    async def flaky(items: list[int]) -> None:
        items.append(0)
        seen.append((context().key, context().attempt, items))
        if context().attempt < 3:
            raise ConnectionError("reset")

    @workflow
    async def job(flow: Flow) -> None:
        await flaky([1])

    await (await host.start(job)).result()
    assert seen == [(seen[0][0], attempt, [1, 0]) for attempt in (1, 2, 3)]
    [record] = await host.run().history()
    assert (record.status, record.attempts, record.error) == ("completed", 3, None)
    assert record.errors == ("ConnectionError: reset",) * 2


@pytest.mark.parametrize(
    ("error", "on", "attempts"),
    [
        (ValueError("no"), (Exception,), 3),
        (ValueError("no"), (OSError,), 1),
        (asyncio.CancelledError(), (Exception,), 3),
        (SystemExit(3), (Exception,), 3),
        (TimeoutError(), (Exception,), 3),
    ],
)
async def test_out_of_attempts_a_step_fails_its_run(host, error, on, attempts):
    host.world.failures["a"] = [error] * 3
    run = await host.start(calling(do.using(retry=Retry(3, Backoff(0), on))), "a")
    with pytest.raises(RunFailed) as raised:
        await run.result()
    failure = raised.value.__cause__
    assert isinstance(failure, StepFailed)
    assert (failure.step, failure.attempts) == ("do", attempts)
    assert failure.error_type == type(error).__name__
    assert host.world.starts("a") == attempts


async def test_a_rejection_is_not_retried_and_looks_the_same_on_replay(host):
    seen = []

    @workflow
    async def job(flow: Flow) -> None:
        try:
            await do("a")
        except Declined as error:
            seen.append((error.args, error.code))
            await do("b")
            raise

    declined = Declined("no funds")
    declined.code = 51
    host.world.failures["a"] = [declined]
    host.world.hold("b")
    await host.start(job)
    await host.world.begun("b")
    await host.crash()
    host.world.release()
    with pytest.raises(Declined, match="no funds"):
        await host.run().result()
    assert seen == [(("no funds",), 51)] * 2 and host.world.starts("a") == 1


async def test_a_back_off_outlives_a_restart_and_is_explained(host):
    host.world.failures["a"] = [OSError("down")]
    await host.start(calling(do.using(retry=Retry(backoff=Backoff(3600, 3600)))), "a")
    await host.says("backs off")
    await host.crash()
    await host.says("Attempt 1")
    assert "OSError: down" in await host.run().explain()
    assert host.world.starts("a") == 1


async def test_a_step_starts_only_when_its_start_and_all_before_it_are_committed(host):
    @step
    def look(name: str) -> str:
        assert threading.current_thread() is not threading.main_thread()
        return repr([call.status for call in committed_calls(host.store)])

    @workflow
    async def job(flow: Flow) -> str:
        return await look(await do("a"))

    assert await (await host.start(job)).result() == "['completed', 'running']"


async def test_a_lone_chain_takes_one_commit_a_step(host):
    @workflow
    async def job(flow: Flow) -> None:
        for _ in range(50):
            await do("a")

    runtime = await host.open(job)
    writer = writer_of(runtime)
    before = writer.confirmed
    await host.run().execute()
    assert writer.confirmed - before <= 60


class Boxes(msgspec.Struct):
    packed: int = 0


class Packer(DurableActor[Boxes]):
    async def run(self, count: int) -> int:
        while self.state.packed < count:
            await self.ctx.resource(World).do(f"box {self.state.packed}")
            self.state.packed += 1
            await self.ctx.save()
        return self.state.packed


async def test_an_actor_class_step_carries_on_from_what_it_saved(host):
    pack = step(Packer, retry=QUICK)

    @workflow
    async def job(flow: Flow) -> list[int]:
        return [await pack(3), await pack(1)]

    host.world.failures["box 1"] = [OSError()]
    host.world.hold("box 2")
    await host.start(job)
    await host.world.begun("box 2")
    await host.crash()
    host.world.release()
    assert await host.run().result() == [3, 1]
    assert [host.world.starts(f"box {n}") for n in range(3)] == [2, 2, 2]
    with closing(sqlite3.connect(host.store)) as database:
        assert database.execute("select count(*) from states").fetchone() == (0,)


async def test_an_actor_class_step_has_its_hooks_and_a_failed_start_is_an_attempt(host):
    log = []

    class Careful(Actor):
        async def on_start(self):
            log.append("start")
            if self.ctx.attempt == 1:
                raise OSError

        async def run(self, name: str) -> str:
            return name

        async def on_stop(self, error):
            log.append("stop")

    assert await (await host.start(calling(step(Careful, retry=QUICK)), "a")).result() == "a"
    assert log == ["start", "start", "stop"]


async def test_a_cached_result_is_reused_across_runs_and_restarts_for_its_lifetime(host):
    await (await host.start(calling(do.using(cache=3600)), "a")).result()
    await host.restart()
    assert await host.run("again").execute("a") == "a"
    assert await host.run("other").execute("b") == "b"
    assert host.world.done == ["a", "b"]
    assert (await host.run("again").history())[0].attempts == 0
    await host.restart(calling(do.using(cache=1e-6)))
    await host.run("late").execute("a")
    assert host.world.done == ["a", "b", "a"]


@pytest.mark.parametrize("kind", ["step", "run"])
async def test_killing_the_actor_of_a_step_or_a_run_does_no_harm(host, kind):
    host.world.hold("a")
    run = await host.start(calling(do.using(retry=ONCE)), "a")
    for kills in range(6):
        await until(lambda: host.world.starts("a") > kills * (kind == "step"))  # noqa: B023
        [info] = [info for info in host.runtime.actors() if info.kind == kind]
        info.ref.kill()
    host.world.release()
    assert await run.result() == "a"
    assert host.world.starts("a") == (7 if kind == "step" else 1)
    await until(lambda: not host.runtime.actors())


async def test_observers_follow_a_run_and_a_substitute_stands_in_for_a_step(host):
    runtime = await host.open(calling(do))
    events = []
    runtime._plan.observers.append(events.append)
    runtime._plan.substitutes["do"] = str.upper
    assert await host.run().execute("a") == "A"
    assert [(event.kind, event.step, event.status) for event in events] == [
        ("run_started", None, "running"),
        ("step_started", "do", "running"),
        ("step_ended", "do", "completed"),
        ("run_ended", None, "completed"),
    ]
