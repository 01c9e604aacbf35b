"""One rule of promises 3 and 4 at a time, with a crash at every commit. They need no luck."""

import asyncio
from functools import partial

import pytest

from regrow import Rejected, RunFailed, Runtime
from regrow.testing import Process, explore_crashes
from tests.simulation.entities import Ledger
from tests.simulation.programs import Outside, Stock, hasty, interpret, news


async def once_then_audit(request):
    """Whether `request` was confirmed before any crash, and a runtime on the same store."""
    make_runtime = partial(
        Runtime,
        store="app.db",
        workflows=[interpret, hasty],
        entities=[Ledger, Stock],
        resources={Outside: Outside()},
    )
    tried, confirmed = [], []

    async def service():
        async with make_runtime() as runtime:
            if not tried:
                tried.append(True)
                await request(runtime)
                confirmed.append(True)
            await asyncio.sleep(10)

    await Process(service)
    return bool(confirmed), make_runtime()


@pytest.mark.parametrize("how", ["ask", "send"])
def test_a_confirmed_message_and_the_mail_that_it_sent_are_kept_together(how):
    async def request(runtime):
        await getattr(runtime.entity(Ledger, "a"), how)(Ledger.enter, "x", "pass on", "b")

    async def scenario():
        confirmed, runtime = await once_then_audit(request)
        async with runtime:
            books = [await runtime.entity(Ledger, key).ask(Ledger.read) for key in "ab"]
        assert books == [["x"], ["x echo"]] or (books == [[], []] and not confirmed)

    explore_crashes(scenario)


def test_a_confirmed_signal_is_kept():
    async def request(runtime):
        run = await runtime.run(interpret, "run").start([["hear"]])
        await asyncio.sleep(1)
        await run.signal(news, 7)

    async def scenario():
        confirmed, runtime = await once_then_audit(request)
        async with runtime:
            assert not confirmed or await runtime.run(interpret, "run").result() == ([], [7])

    explore_crashes(scenario)


async def execute(workflow, program):
    outside = Outside()

    async def service():
        needs = {"resources": {Outside: outside}, "capacity": {"slot": 1}}
        runtime = Runtime(store="app.db", workflows=[workflow], **needs)
        async with runtime, asyncio.timeout(100):
            try:
                return await runtime.run(workflow, "run").execute([program])
            except (Rejected, RunFailed) as error:
                return error

    return await Process(service), outside


def test_identical_calls_each_have_a_record():
    async def scenario():
        (tokens, _), outside = await execute(interpret, ["in turn", ["twins", "a"], ["sleep", 1]])
        assert len(set(tokens)) == len(outside.keys["a"]) == 2

    explore_crashes(scenario)


def test_undo_goes_last_first():
    async def scenario():
        acts = [["act", label, "reject" if label == "d" else "well"] for label in "abcd"]
        _, outside = await execute(interpret, ["in turn", *acts])
        assert list(outside.undone["run"].values()) == ["c", "b", "a"]

    explore_crashes(scenario)


def test_a_run_that_waits_for_ever_fails_at_its_deadline():
    async def scenario():
        error, _ = await execute(hasty, ["for ever"])
        assert "deadline" in str(error)

    explore_crashes(scenario)
