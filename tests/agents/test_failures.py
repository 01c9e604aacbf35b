"""An agent whose provider fails, whose limits are reached, or whose run is stopped."""

import asyncio

import pytest
from pydantic_ai.capabilities import ModelFallback, RetryOnModelErrors
from pydantic_ai.exceptions import (
    AgentRunError,
    FallbackExceptionGroup,
    ModelAPIError,
    ModelHTTPError,
)
from pydantic_ai.messages import AgentStreamEvent
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.usage import UsageLimits

from examples.agent_service.mock_model import Refusal
from regrow import Flow, Limit, Retry, RunCancelled, RunFailed, RunStuck, Stream, workflow
from tests.agents.support import asking, calls, go, result_after_replay, result_of
from tests.waiting import until
from tests.workflows.support import ONCE, QUICK, Declined, do

pytestmark = pytest.mark.slow
events = Stream[AgentStreamEvent]("events")


def catching(agent, **options):
    """Each error that left the agent, live and on replay, and a workflow that notes them."""
    caught = []

    @workflow
    async def ask(flow: Flow) -> None:
        try:
            await agent.run("hi", **options)
        except Exception as error:
            caught.append(error)
        await flow.wait(go)

    return caught, ask


async def test_a_429_is_waited_out_in_the_store_and_uses_no_attempt(host, provider):
    provider.script = [Refusal(429, {"retry-after": "600"})]
    await host.start(asking(provider.agent(durability={"model": {"retry": ONCE}}), "hi"))
    await host.says("try again in 600 s")
    await host.down_for(500)
    await host.says("backs off")
    assert len(provider.asked) == 1
    await host.down_for(101)
    assert await host.run().result() == ["HI"]


async def test_a_429_holds_back_all_who_share_the_models_limit(host, provider):
    provider.script = [Refusal(429, {"retry-after": "600"})]
    agent = provider.agent(durability={"model": {"limits": [Limit("provider", concurrency=5)]}})
    await host.start(asking(agent, "hi"))
    await host.says("try again in 600 s")
    await host.run("other").start()
    await host.says("'provider'", "other")
    await host.down_for(500)
    assert len(provider.asked) == 1
    await host.down_for(101)
    assert await host.run("other").result() == ["HI"]


@pytest.mark.parametrize(
    ("refusal", "retry", "requests", "name"),
    [
        (Refusal(500), QUICK, 3, "ModelServerError"),
        (Refusal(401), QUICK, 1, "ModelAuthenticationError"),
        (Refusal(500), Retry(on=(OSError,)), 1, "ModelServerError"),
        (
            Refusal(429, {"retry-after": "600"}),
            Retry(when=lambda error: error.status_code != 429),
            1,
            "ModelRateLimitError",
        ),
        (
            Refusal(429, {"retry-after": "600"}),
            Retry(attempts=1, interruptions=1),
            1,
            "ModelRateLimitError",
        ),
    ],
)
async def test_a_providers_error_reaches_the_body_as_itself_once_retries_are_over(
    host, provider, refusal, retry, requests, name
):
    provider.script = [refusal] * 3
    caught, ask = catching(provider.agent(durability={"model": {"retry": retry}}))
    await result_after_replay(host, ask)
    assert len(provider.asked) == requests and len(caught) == 3
    for error in caught:
        assert isinstance(error, ModelHTTPError) and type(error).__name__ == name
        assert (error.status_code, error.model_name) == (refusal.status, "gpt-4o")
        assert str(refusal.status) in str(error)


async def test_a_run_that_a_providers_error_stopped_goes_on_after_a_retry(host, provider):
    provider.script = [Refusal(401)] * 2
    agent = provider.agent()
    with pytest.raises(RunStuck, match="401"):
        await result_of(host, asking(agent, "hi"))
    await host.restart(asking(agent, "hi", fail_on=(AgentRunError,)))
    await host.reaches("failed")
    await host.run().retry()
    with pytest.raises(RunFailed, match="401"):
        await host.run().result()
    await host.run().retry()
    assert await host.run().result() == ["HI"]


async def test_an_agent_with_a_fallback_moves_on_at_once(host, provider):
    provider.script, spare = [Refusal(429, {"retry-after": "600"})], provider.model()
    agent = provider.agent(ModelFallback(spare), durability={"models": {"spare": spare}})
    assert await result_after_replay(host, asking(agent, "hi", waits=True)) == ["HI"]
    assert [status for _, status in await host.outline()] == ["failed", "completed"]


async def test_an_agent_with_retries_of_its_own_gets_no_others(host, provider):
    provider.script = [Refusal(500)] * 9
    caught, ask = catching(provider.agent(RetryOnModelErrors(max_attempts=2, initial_delay=0.01)))
    await result_after_replay(host, ask)
    assert [error.status_code for error in caught] == [500] * 3
    assert len(provider.asked) == 2


async def test_the_errors_of_a_fallback_model_come_back_as_their_group(host, provider):
    provider.script = [Refusal(500), Refusal(401)]
    both = FallbackModel(provider.model(), provider.model())
    agent = provider.agent(durability={"models": {"both": both}, "model": {"retry": ONCE}})
    caught, ask = catching(agent, model="both")
    await result_after_replay(host, ask)
    assert {type(group) for group in caught} == {FallbackExceptionGroup}
    assert [error.status_code for error in caught[-1].exceptions] == [500, 401]


async def test_a_usage_limit_fails_and_undoes_a_run_that_fails_on_it(host, provider):
    provider.script = [calls("nothing")] * 9
    agent = provider.agent()

    @agent.tool_plain
    async def nothing() -> None: ...

    @workflow(fail_on=(AgentRunError,))
    async def ask(flow: Flow) -> None:
        flow.undo(lambda: do("refund"))
        await agent.run("hi", usage_limits=UsageLimits(request_limit=2))

    with pytest.raises(RunFailed, match="UsageLimitExceeded"):
        await result_of(host, ask)
    assert (host.world.done, len(provider.asked)) == (["refund"], 2)


@pytest.mark.parametrize(
    ("outcome", "raised", "reason", "attempts"),
    [
        (OSError("no disk"), RunFailed, "OSError: no disk", 3),
        (Declined("no"), Declined, "no", 1),
        (asyncio.Lock(), RunStuck, "cannot be stored", 1),
    ],
)
async def test_a_tool_fails_as_any_step_does(host, provider, outcome, raised, reason, attempts):
    provider.script = [calls("work")]
    agent = provider.agent(durability={"tools": {"retry": QUICK}})

    @agent.tool_plain
    async def work():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    with pytest.raises(raised, match=reason):
        await result_of(host, asking(agent, "hi"))
    assert (await host.run().history())[-1].attempts == attempts


async def test_a_cancel_in_mid_answer_hangs_up_and_undoes_the_run(host, provider):
    provider.script = [provider.endless()]
    agent = provider.agent(durability={"stream": events})

    @workflow
    async def ask(flow: Flow) -> None:
        flow.undo(lambda: do("refund"))
        await agent.run("hi")

    run = await host.start(ask)
    await until(lambda: run.latest(events))
    await run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    await until(lambda: provider.hung_up)
    assert await host.outline() == [("bot__model.request_stream", "cancelled"), ("do", "completed")]


async def test_a_pause_in_mid_call_lets_the_call_finish(host, provider):
    provider.script = [calls("act")]
    agent = provider.agent()

    @agent.tool_plain
    async def act() -> str:
        return await do("a")

    host.world.hold("a")
    run = await host.start(asking(agent, "hi"))
    await host.world.begun("a")
    await run.pause()
    host.world.release()
    await until(lambda: host.world.done)
    await run.resume()
    assert await run.result() == ["A"]
    assert (host.world.starts("a"), len(provider.asked)) == (1, 2)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"timeout": 0.3}, "RunTimedOut"),
        ({"model_settings": {"request_timeout": 0.3}}, "ModelRequestTimeout"),
    ],
)
async def test_a_timeout_of_the_agent_ends_its_request_and_fires_again_on_replay(
    host, provider, options, name
):
    provider.script = [provider.endless()]
    caught, ask = catching(provider.agent(durability={"stream": events}), **options)
    await result_after_replay(host, ask)
    assert [type(error).__name__ for error in caught] == [name] * 3
    assert len(provider.asked) <= 1


async def test_timeouts_that_do_not_fire_change_nothing(host, provider):
    options = {"timeout": 60, "model_settings": {"request_timeout": 60}}
    ask = asking(provider.agent(), "a", "b", waits=True, **options)
    assert await result_after_replay(host, ask) == ["A", "B"]


async def test_a_provider_that_cannot_be_reached_is_a_model_error(host, provider):
    caught, ask = catching(provider.agent(durability={"model": {"retry": QUICK}}))
    provider.verify_request = lambda *connection: False
    await result_after_replay(host, ask)
    assert all(isinstance(error, ModelAPIError) for error in caught) and len(caught) == 3
    assert (await host.run().history())[0].attempts == 3
