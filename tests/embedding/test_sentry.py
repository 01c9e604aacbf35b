"""What reaches Sentry, set up as the manual says, with a transport that keeps the events."""

import logging

import pytest

from regrow import (
    Backoff,
    Budget,
    Rejected,
    Retry,
    RunFailed,
    RunStuck,
    Runtime,
    Signal,
    context,
    step,
    workflow,
)
from tests.waiting import until

QUICK = Retry(attempts=3, backoff=Backoff(first=0.001))
go = Signal[None]("go")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def events():
    import sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration

    sent = []

    class Keep(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            sent.extend(filter(None, [envelope.get_event()]))

    # The integrations for other libraries would patch those for the rest of the test run.
    sentry_sdk.init(
        "http://key@127.0.0.1/1",
        transport=Keep,
        auto_enabling_integrations=False,
        integrations=[LoggingIntegration(event_level=logging.ERROR)],
    )
    yield sent
    sentry_sdk.get_client().close()
    sentry_sdk.get_global_scope().set_client(None)


def errors_in(event):
    """Sentry puts an error's notes below its message."""
    return [(each["type"], each["value"].split("\n")[0]) for each in event["exception"]["values"]]


def functions_in(event):
    traces = (each.get("stacktrace") or {} for each in event["exception"]["values"])
    return {frame["function"] for trace in traces for frame in trace.get("frames", ())}


@step(retry=QUICK)
async def charge(failures: int) -> None:
    if context().attempt <= failures:
        raise ConnectionError("the bank is down")


@step(retry=QUICK)
def charge_in_a_thread() -> None:
    raise ConnectionError("the bank is down")


@workflow
async def checkout(flow, failures: int) -> None:
    await charge(failures)


@workflow
async def threaded(flow) -> None:
    await charge_in_a_thread()


@workflow
async def parent(flow, forgiving: bool) -> None:
    try:
        await checkout(3)
    except RunFailed:
        if not forgiving:
            raise


@workflow
async def declined(flow) -> None:
    raise Rejected("no funds")


@workflow
async def buggy(flow) -> None:
    await charge(0)
    raise KeyError("typo")


@workflow
async def buggy_parent(flow) -> None:
    await buggy()


@workflow
async def patient(flow) -> None:
    flow.log.error("said once")
    await flow.wait(go)
    await charge(3)


def service(store=":memory:"):
    workflows = [checkout, threaded, parent, declined, buggy, buggy_parent, patient]
    return Runtime(store=store, workflows=workflows)


async def test_a_failed_run_is_one_event_with_the_steps_error_and_the_runs_id(events):
    async with service() as runtime:
        with pytest.raises(RunFailed):
            await runtime.run(checkout, "order-1").execute(3)
    [event] = events
    assert ("ConnectionError", "the bank is down") in errors_in(event)
    assert "checkout" in functions_in(event)
    assert "in charge\n" in event["exception"]["values"][0]["value"]
    assert (event["extra"]["run"], event["extra"]["workflow"]) == ("order-1", "checkout")


async def test_a_step_in_a_thread_adds_no_event_of_its_own(events):
    async with service() as runtime:
        with pytest.raises(RunFailed):
            await runtime.run(threaded).execute()
    [event] = events
    assert "in charge_in_a_thread\n" in event["exception"]["values"][0]["value"]


async def test_retries_that_succeed_and_a_rejection_are_no_event(events, caplog):
    async with service() as runtime:
        await runtime.run(checkout).execute(2)
        with pytest.raises(Rejected):
            await runtime.run(declined).execute()
    assert events == []
    attempts = [record for record in caplog.records if record.exc_info]
    assert [record.levelno for record in attempts] == [logging.WARNING] * 2


async def test_a_failed_child_is_one_event_if_it_fails_its_parent_and_else_none(events):
    async with service() as runtime:
        await runtime.run(parent).execute(True)
        assert events == []
        with pytest.raises(RunFailed):
            await runtime.run(parent, "order-1").execute(False)
    [event] = events
    assert event["extra"]["run"] == "order-1"
    assert ("ConnectionError", "the bank is down") in errors_in(event)


@pytest.mark.parametrize("body", [buggy, buggy_parent])
async def test_a_stuck_run_is_one_event_however_often_the_service_restarts(events, store, body):
    for _ in range(3):
        async with service(store) as runtime:
            with pytest.raises(RunStuck):
                await runtime.run(body, "order-1").execute()
    [event] = events
    assert errors_in(event) == [("KeyError", "'typo'")]


async def test_a_retry_that_gets_stuck_again_is_a_new_event(events):
    async with service() as runtime:
        run = await runtime.run(buggy).start()
        for _ in range(2):
            with pytest.raises(RunStuck):
                await run.result()
            count = len(events)
            await run.retry()
    assert count == 2


async def test_a_replay_repeats_no_event(events, store):
    async with service(store) as runtime:
        run = await runtime.run(patient, "order-1").start()
        await until(lambda: events)
        assert await run.status() == "waiting"
    for signalled in (False, True):
        async with service(store) as runtime:
            run = runtime.run(patient, "order-1")
            if not signalled:
                await run.signal(go, None)
            with pytest.raises(RunFailed):
                await run.result()
    assert ["exception" in event for event in events] == [False, True]


async def test_a_body_that_spins_is_one_event(events, monkeypatch):
    from regrow.workflows.execution.cells import RunActor

    quick = type("Quick", (RunActor,), {}, budget=Budget(time=None, block=0.05))
    monkeypatch.setattr("regrow.workflows.execution.cells.RunActor", quick)

    @workflow
    async def spinning(flow) -> None:
        while True:
            pass

    async with Runtime(store=":memory:", workflows=[spinning]) as runtime:
        with pytest.raises(RunStuck):
            await runtime.run(spinning).execute()
    assert len(events) == 1
