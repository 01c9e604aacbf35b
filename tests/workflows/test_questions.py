"""`run.ask` and `flow.answer`."""

import asyncio
from dataclasses import dataclass

import pytest

from regrow import (
    Conflict,
    Deadlock,
    DefinitionError,
    DurableActor,
    EncodingError,
    Flow,
    MailboxFull,
    NotFound,
    Question,
    Rejected,
    RunFailed,
    RunStuck,
    Runtime,
    Signal,
    StepFailed,
    step,
    workflow,
)
from regrow.runtime.inspection.questions import open_questions
from regrow.storage.opening import make_store
from regrow.storage.table import Query
from regrow.storage.tables.actors import ONCE as ONCE_KEYS
from regrow.storage.tables.questions import QUESTIONS
from regrow.testing import Process, explore_crashes
from regrow.workflows.execution import questions
from tests.waiting import now, simulated
from tests.workflows.support import ONCE, Declined, do
from tests.workflows.test_time_in_a_body import HOUR, serving, work

approve = Question[str, str]("approve")
go = Signal[None]("go")


@step
async def vet(value: str) -> str:
    if value.startswith("bad"):
        raise Declined(value)
    return value.upper()


@workflow
async def desk(flow: Flow, count: int = 1, gated: bool = False) -> list[str]:
    if gated:
        await flow.wait(go)
    return [await flow.answer(approve, vet) for _ in range(count)]


async def asking(run, value, key=None):
    """An ask that has reached its run, in virtual time."""
    task = asyncio.create_task(run.ask(approve, value, key=key))
    await asyncio.sleep(1)
    return task


@simulated
async def test_the_handlers_result_goes_to_the_asker_and_to_the_body_in_its_declared_type():
    @dataclass
    class Receipt:
        amounts: tuple[int, ...]

    pay = Question[tuple[int, ...], Receipt]("pay")

    @workflow
    async def job(flow: Flow) -> int:
        async def handle(amounts):
            await work("charge")
            return Receipt(amounts)

        return sum((await flow.answer(pay, handle)).amounts)

    async with serving(job) as runtime:
        run = await runtime.run(job).start()
        await asyncio.sleep(HOUR)
        assert await run.status() == "waiting"
        assert "It waits for question 'pay' at " in await run.explain()
        assert await run.ask(pay, (1, 2)) == Receipt((1, 2))
        assert await run.result() == 3


@simulated
async def test_questions_queue_until_the_body_answers_and_each_is_taken_once_in_order():
    async with serving(desk) as runtime:
        run = await runtime.run(desk).start(3, gated=True)
        asks = [await asking(run, value) for value in "abc"]
        assert "Question 'approve' is queued (3)." in await run.explain()
        await run.signal(go, None)
        assert await asyncio.gather(*asks) == await run.result() == ["A", "B", "C"]


@simulated
async def test_a_rejection_goes_to_the_asker_alone_and_the_wait_goes_on_to_the_same_timeout():
    @workflow
    async def job(flow: Flow) -> str:
        return await flow.answer(approve, vet, timeout=3 * HOUR)

    began = now()
    for _ in range(2):
        async with serving(job) as runtime:
            run = await runtime.run(job, "r").start()
            await asyncio.sleep(HOUR)
            with pytest.raises(Declined, match="bad"):
                await run.ask(approve, "bad")
    async with serving(job) as runtime:
        run = runtime.run(job, "r")
        with pytest.raises(RunFailed, match="got no question 'approve' in time"):
            await run.result()
        assert now() - began == pytest.approx(3 * HOUR, abs=1)
        await run.retry()
        await asyncio.sleep(2 * HOUR)
        assert await run.ask(approve, "a") == await run.result() == "A"


@simulated
async def test_a_rejection_in_a_task_group_of_the_handler_is_a_rejection():
    @workflow
    async def job(flow: Flow) -> str:
        async def handle(value):
            async with asyncio.TaskGroup() as group:
                task = group.create_task(vet(value))
            return task.result()

        return await flow.answer(approve, handle)

    async with serving(job) as runtime:
        run = await runtime.run(job).start()
        with pytest.raises(Declined):
            await run.ask(approve, "bad")
        assert await run.ask(approve, "a") == "A"


@simulated
async def test_a_repeat_of_a_key_gets_the_first_answer_before_and_after_the_run_has_ended():
    async with serving(desk) as runtime:
        run = await runtime.run(desk, "r").start(2, gated=True)
        asks = [await asking(run, value, "k") for value in "ab"]
        await run.signal(go, None)
        assert await asyncio.gather(*asks) == ["A", "A"]
        for value in "bad", "good":
            with pytest.raises(Declined, match="bad"):
                await run.ask(approve, value, key="rejected")
        assert await run.ask(approve, "c", key="k") == "A"
        assert await run.ask(approve, "d") == "D"
    async with serving(desk) as runtime:
        assert await runtime.run(desk, "r").result() == ["A", "D"]
        assert await runtime.run(desk, "r").ask(approve, "e", key="k") == "A"


@pytest.mark.parametrize("passes", range(0, 24, 2))
@simulated
async def test_a_repeat_that_comes_as_the_answer_is_given_is_no_new_question(passes):
    @workflow
    async def job(flow: Flow) -> None:
        async def handle(value):
            return value

        while True:
            await flow.answer(approve, handle)

    async def later(run, count, value):
        for _ in range(count):
            await asyncio.sleep(0)
        return await run.ask(approve, value, key="k")

    async with serving(job) as runtime:
        run = await runtime.run(job).start()
        asks = [later(run, count, str(count)) for count in (0, passes, passes + 1)]
        assert await asyncio.gather(*asks) == ["0"] * 3


@simulated
async def test_a_signal_and_a_question_share_neither_a_name_nor_a_key_but_keep_their_order():
    signal = Signal[str]("approve")

    @workflow
    async def job(flow: Flow) -> list[str]:
        async def handle(value):
            return value

        await flow.wait(go)
        return [await flow.race(flow.wait(signal), flow.answer(approve, handle)) for _ in range(3)]

    async with serving(job) as runtime:
        run = await runtime.run(job).start()
        await run.signal(signal, "1", key="k")
        ask = await asking(run, "2", "k")
        await run.signal(signal, "3")
        await run.signal(go, None)
        assert await run.result() == ["1", "2", "3"]
        assert await ask == "2"


@pytest.mark.parametrize("end", ["cancel", "abandon", "complete"])
@simulated
async def test_the_asker_gets_a_conflict_if_the_run_ends_first(end):
    async with serving(desk) as runtime:
        run = await runtime.run(desk).start(0, gated=True)
        ask = await asking(run, "a")
        await (run.signal(go, None) if end == "complete" else getattr(run, end)())
        with pytest.raises(Conflict, match="cannot answer the question 'approve'"):
            await ask
        with pytest.raises(Conflict):
            await run.ask(approve, "b", key="k")
        with pytest.raises(NotFound):
            await runtime.run(desk, "other").ask(approve, "c")


def sometimes_broken(broken):
    @workflow(name="job")
    async def job(flow: Flow) -> list[str]:
        async def handle(value):
            assert broken != "in the handler"
            return await vet(value)

        await flow.wait(go)
        assert broken != "before"
        answers = [await flow.answer(approve, handle)]
        assert broken != "after"
        return [*answers, await flow.answer(approve, handle)]

    return job


@pytest.mark.parametrize("broken", ["before", "in the handler"])
@simulated
async def test_a_stuck_run_says_so_and_answers_the_same_questions_once_it_is_mended(broken):
    async with serving(job := sometimes_broken(broken)) as runtime:
        run = await runtime.run(job, "r").start()
        ask = await asking(run, "a", "first")
        await run.signal(go, None)
        with pytest.raises(RunStuck, match="AssertionError"):
            await ask
        with pytest.raises(RunStuck):
            await run.ask(approve, "b")
    async with serving(job := sometimes_broken(None)) as runtime:
        run = runtime.run(job, "r")
        assert await run.ask(approve, "other", key="first") == "A"
        assert await run.result() == ["A", "B"]


@simulated
async def test_an_answer_is_given_though_the_next_line_has_a_bug():
    async with serving(job := sometimes_broken("after")) as runtime:
        run = await runtime.run(job).start()
        await run.signal(go, None)
        assert await run.ask(approve, "a") == "A"


@simulated
async def test_a_run_whose_child_is_stuck_says_so():
    child = sometimes_broken("before")

    @workflow
    async def parent(flow: Flow) -> None:
        await child()

    async with serving(parent, child) as runtime:
        run = await runtime.run(parent, "r").start()
        ask = await asking(run, "a")
        await runtime.run(child, "r~1.1").signal(go, None)
        for each in ask, run.ask(approve, "b"):
            with pytest.raises(RunStuck, match="its child is stuck"):
                await each


async def test_a_failed_handler_fails_the_run_and_a_retry_answers_its_key(host):
    @workflow
    async def job(flow: Flow) -> str:
        return await flow.answer(approve, do.using(retry=ONCE))

    host.world.failures["a"] = [OSError()]
    run = await host.start(job)
    with pytest.raises(Conflict, match="is failed"):
        await run.ask(approve, "a", key="k")
    await host.restart()
    await host.run().retry()
    assert await host.run().ask(approve, "other", key="k") == await host.run().result() == "a"


@pytest.mark.parametrize("how", ["fails", "is cancelled", "continues as new"])
@simulated
async def test_the_asker_gets_a_conflict_if_the_body_goes_on_without_an_answer(how):
    @step(retry=ONCE)
    async def fail() -> str:
        raise OSError

    @workflow
    async def job(flow: Flow, first: bool = True) -> str:
        async def handle(value):
            if how == "continues as new":
                flow.continue_as_new(False)
            return await (fail() if how == "fails" else flow.sleep(9 * HOUR))

        try:
            if first:
                await asyncio.wait_for(flow.answer(approve, handle), HOUR)
        except (StepFailed, TimeoutError):
            pass
        return await flow.answer(approve, vet)

    async with serving(job) as runtime:
        run = await runtime.run(job).start()
        for _ in range(2):
            with pytest.raises(Conflict, match="went on without an answer"):
                await run.ask(approve, "a", key="k")
        assert await run.ask(approve, "b") == await run.result() == "B"


@simulated
async def test_a_handler_whose_step_outlasts_a_cancel_still_answers():
    @workflow
    async def job(flow: Flow) -> None:
        await flow.answer(approve, lambda value: work(value, 60))
        await flow.wait(go)

    async with serving(job) as runtime:
        run = await runtime.run(job).start()
        ask = await asking(run, "a")
        assert "Question 'approve' is being answered (1)." in await run.explain()
        await run.cancel()
        assert await ask == "a"
        await asyncio.sleep(1)
        assert await run.status() == "cancelled"


@simulated
async def test_handlers_side_by_side_answer_their_own_askers_though_the_run_is_evicted():
    @workflow
    async def job(flow: Flow) -> None:
        async def handle(value):
            await asyncio.sleep(int(value) * HOUR)
            return value

        await asyncio.gather(*(flow.answer(approve, handle) for _ in range(3)))

    async with serving(job) as runtime:
        run = await runtime.run(job).start()
        assert await asyncio.gather(*(run.ask(approve, n) for n in "312")) == ["3", "1", "2"]


@simulated
async def test_queued_questions_and_keys_outlast_continue_as_new():
    @workflow
    async def job(flow: Flow, got: str = "") -> str:
        if not got:
            await flow.wait(go)
        got += await flow.answer(approve, vet)
        return got if len(got) == 3 else flow.continue_as_new(got)

    async with serving(job) as runtime:
        run = await runtime.run(job).start()
        asks = [await asking(run, value, value) for value in "ab"]
        await run.signal(go, None)
        assert await asyncio.gather(*asks) == ["A", "B"]
        assert await run.ask(approve, "other", key="a") == "A"
        await run.ask(approve, "c")
        assert await run.result() == "ABC"


@simulated
async def test_a_question_outlasts_its_asker_and_waits_through_a_pause():
    async with serving(desk) as runtime:
        run = await runtime.run(desk).start()
        await run.pause()
        (await asking(run, "a")).cancel()
        await run.resume()
        assert await run.result() == ["A"]


@simulated
async def test_a_value_of_another_type_is_refused_and_the_wait_goes_on():
    async with serving(desk) as runtime:
        run = await runtime.run(desk).start()
        with pytest.raises(EncodingError, match="Question 'approve'"):
            await run.ask(approve, 1)
        with pytest.raises(EncodingError, match="Question 'approve'"):
            await run.ask(Question[int, str]("approve"), 1, key="k")
        with pytest.raises(TypeError, match="Give a Question"):
            await run.ask(go, None)
        with pytest.raises(EncodingError, match="A question's key"):
            await run.ask(approve, "a", key="k" * 513)
        assert await run.ask(approve, "a", key="k") == "A"


@simulated
async def test_past_the_limits_an_ask_is_refused_and_nothing_queued_is_lost(monkeypatch):
    monkeypatch.setattr(questions, "MOST_QUESTIONS", 2)
    monkeypatch.setattr(questions, "MOST_ASKERS", 2)
    async with serving(desk) as runtime:
        run = await runtime.run(desk).start(2, gated=True)
        earliest, *others = [await asking(run, value, value) for value in "abaa"]
        with pytest.raises(MailboxFull, match="ask again with the same key"):
            await earliest
        with pytest.raises(MailboxFull, match="2 questions that it has not answered"):
            await run.ask(approve, "c")
        await run.signal(go, None)
        assert await asyncio.gather(*others) == ["B", "A", "A"]


@simulated
async def test_a_body_asks_once_and_waits_through_a_restart_and_a_stuck_run():
    def versions(broken):
        job = sometimes_broken(broken)

        @workflow(name="asker")
        async def asker(flow: Flow) -> list[str]:
            other = await flow.run(job, "other").start()
            await other.signal(go, None)
            try:
                await other.ask(approve, "bad")
            except Rejected:
                return [await other.ask(approve, value) for value in "ab"]
            return []

        return asker, job

    async with serving(*(both := versions("before"))) as runtime:
        run = await runtime.run(both[0], "r").start()
        await asyncio.sleep(HOUR)
        assert "It waits for the answer to approve of run other" in await run.explain()
    async with serving(*(both := versions(None))) as runtime:
        assert await runtime.run(both[0], "r").result() == ["A", "B"]
        assert await runtime.run(both[1], "other").result() == ["A", "B"]


@simulated
async def test_a_body_that_asks_its_own_run_and_does_nothing_else_meets_a_deadlock():
    @workflow
    async def job(flow: Flow) -> str:
        try:
            return await flow.run(job, flow.id).ask(approve, "a")
        except Deadlock as error:
            return str(error)

    async with serving(job) as runtime:
        assert "waits for the answer to approve of 'r'" in await runtime.run(job, "r").execute()


@dataclass
class Nothing:
    pass


class Clerk(DurableActor[Nothing]):
    async def enquire(self) -> str:
        try:
            return await self.ctx.run(desk, "r").ask(approve, "a")
        except DefinitionError as error:
            return str(error)


async def test_a_durable_actor_cannot_wait_for_an_answer(host):
    await host.start(desk, entities=[Clerk])
    assert "cannot wait for run 'r'" in await host.runtime.entity(Clerk, "c").ask(Clerk.enquire)


async def test_a_client_asks_through_the_store_and_gets_its_answer_from_a_later_worker(host, store):
    await host.start(desk, 2)
    async with Runtime(store=store) as client:
        run = client.run(desk, "r")
        assert await run.ask(approve, "a", key="k") == "A"
        host.world.release()
        await host.close()
        ask = asyncio.create_task(run.ask(approve, "b"))
        await host.open()
        assert await ask == "B"


async def test_with_no_worker_a_client_is_told_what_the_rows_say(host, store):
    job = sometimes_broken("before")
    run = await host.start(desk, also=[job])
    await run.ask(approve, "a", key="k")
    await run.result()
    await (await host.run("stuck", job).start()).signal(go, None)
    await host.reaches("stuck", "stuck")
    await host.close()
    async with Runtime(store=store) as client:
        assert await client.run(desk, "r").ask(approve, "b", key="k") == "A"
        for id, error in ("r", Conflict), ("none", NotFound), *[("stuck", RunStuck)] * 2:
            with pytest.raises(error):
                await client.run(desk, id).ask(approve, "b")
    await host.open(job := sometimes_broken(None))
    assert await host.run("stuck").result() == ["B", "B"]


async def test_a_dry_run_replays_handlers_and_timeouts_and_gives_no_answer(host, store):
    def version(handler):
        @workflow(name="job")
        async def job(flow: Flow) -> None:
            async with asyncio.timeout(HOUR):
                while True:
                    await flow.answer(approve, handler)

        return job

    run = await host.start(version(vet))
    with pytest.raises(Declined):
        await run.ask(approve, "bad")
    await run.ask(approve, "a")
    await host.close()
    assert await Runtime(store=store, workflows=[version(vet)]).dry_run() == []
    [stuck] = await Runtime(store=store, workflows=[version(do)]).dry_run()
    assert "once called step vet" in stuck.reason


async def test_open_questions_are_listed_and_none_of_their_rows_outlasts_the_run(host, store):
    @workflow
    async def job(flow: Flow) -> None:
        await flow.answer(approve, vet)
        await asyncio.gather(flow.answer(approve, do), flow.answer(Question("other"), do, HOUR))

    host.world.hold("b")
    run = await host.start(job)
    await run.ask(approve, "a", key="k")
    asks = [asyncio.create_task(run.ask(approve, value)) for value in "bc"]
    await host.says("is queued (1)")
    await host.world.begun("b")
    reader = make_store(store, read_only=True)
    await reader.open()
    try:
        found = await open_questions(reader, "r")
        assert [(one.value, one.taken) for one in found.unanswered] == [("b", True), ("c", False)]
        assert [(one.name, bool(one.until)) for one in found.awaited] == [("other", True)]
        assert (await open_questions(reader, "r", limit=1)).total == 2
        await run.abandon()
        assert all(
            isinstance(e, Conflict) for e in await asyncio.gather(*asks, return_exceptions=True)
        )
        await run.delete()
        assert not await reader.select(Query(QUESTIONS)) + await reader.select(Query(ONCE_KEYS))
    finally:
        await reader.close()


@pytest.mark.slow
def test_each_question_is_answered_once_wherever_the_process_dies():
    async def service():
        async with serving(desk) as runtime:
            run = await runtime.run(desk, "r").start(2)
            assert await run.ask(approve, "a", key="a") == "A"
            with pytest.raises(Declined):
                await run.ask(approve, "bad", key="bad")
            assert await run.ask(approve, "b", key="b") == "B"
            assert await run.result() == ["A", "B"]
            assert len(await run.history()) == 3

    async def scenario():
        await Process(service)

    explore_crashes(scenario)
