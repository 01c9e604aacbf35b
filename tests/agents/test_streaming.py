"""An agent's events, on their way to a stream and to a handler."""

import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, CustomEvent, RunContext
from pydantic_ai.messages import (
    AgentStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    ThinkingPartDelta,
)
from pydantic_ai.models.test import TestModel
from pydantic_ai.models.wrapper import WrapperModel

from examples.agent_service.mock_model import Answer
from regrow import Flow, Stream, workflow
from regrow.pydantic_ai import RegrowDurability
from tests.agents.support import asking, calls, go, result_after_replay, result_of
from tests.waiting import until
from tests.workflows.support import QUICK

pytestmark = pytest.mark.slow
events = Stream[AgentStreamEvent]("events")


class Weather(BaseModel):
    degrees: int


@dataclass(kw_only=True)
class LookedEvent(CustomEvent):
    where: str


async def look(ctx: RunContext) -> Weather:
    await ctx.emit(LookedEvent(where="outside"))
    return Weather(degrees=21)


def text_of(items):
    text = ""
    for item in items:
        match item.value:
            case PartStartEvent(part=TextPart(content=content)):
                text += content
            case PartDeltaEvent(delta=delta):
                text += getattr(delta, "content_delta", "")
    return text


async def all_of(run):
    return [item async for item in run.read(events)]


async def test_tokens_can_be_read_while_the_model_is_still_answering(host, provider):
    seen = threading.Event()

    def pieces():
        yield "One"
        seen.wait(30)
        yield " two"

    provider.script = [Answer(pieces())]
    run = await host.start(asking(provider.agent(durability={"stream": events}), "hi"))
    items = []
    async for item in run.read(events):
        if not items:
            assert await host.outline() == [("bot__model.request_stream", "running")]
            seen.set()
        items.append(item)
    assert [text_of(items)] == await run.result() == ["One two"]


@pytest.mark.parametrize("with_handler", [False, True])
async def test_the_stream_has_each_event_of_an_ordinary_run_once(host, provider, with_handler):
    ordinary, handled = [], []

    def noting(seen):
        async def handler(ctx, stream):
            seen.extend([type(event) async for event in stream])

        return handler

    provider.script = [calls("look"), Answer("It is warm")] * 2
    await provider.agent(tools=[look]).run("hi", event_stream_handler=noting(ordinary))
    durability = {
        "stream": events,
        "event_stream_handler": (with_handler and noting(handled)) or None,
    }
    agent = provider.agent(tools=[look], durability=durability)
    await result_after_replay(host, asking(agent, "hi", waits=True))
    items = await all_of(host.run())
    assert [type(item.value) for item in items] == ordinary and LookedEvent in ordinary
    assert handled == ordinary * with_handler
    assert text_of(items) == "It is warm"


async def test_a_handler_that_stops_early_takes_nothing_from_the_stream(host, provider):
    async def first_only(ctx, stream):
        await anext(aiter(stream))

    agent = provider.agent(durability={"stream": events, "event_stream_handler": first_only})
    await result_of(host, asking(agent, "one two three"))
    assert text_of(await all_of(host.run())) == "ONE TWO THREE"


@pytest.mark.parametrize("restarts", [False, True])
async def test_an_answer_that_breaks_off_is_voided_by_the_next(host, provider, restarts):
    def breaking():
        yield "Half"
        raise ConnectionError

    provider.script = [provider.endless() if restarts else Answer(breaking())]
    agent = provider.agent(durability={"stream": events, "model": {"retry": QUICK}})
    run = await host.start(asking(agent, "the whole"), shutdown=0.01)
    if restarts:
        await until(lambda: run.latest(events))
        await host.restart()
    assert await host.run().result() == ["THE WHOLE"]
    items = await all_of(host.run())
    assert (text_of(items), {item.attempt for item in items}) == ("THE WHOLE", {2})


async def test_an_event_too_large_for_the_stream_is_left_out_and_logged(host, provider, caplog):
    async def dump() -> str:
        return "x" * 2_000_000

    provider.script = [calls("dump"), Answer("Read it")]
    await result_of(host, asking(provider.agent(tools=[dump], durability={"stream": events}), "hi"))
    assert text_of(await all_of(host.run())) == "Read it"
    assert "left out of its stream" in caplog.text


async def test_reasoning_whose_deltas_hold_functions_is_streamed(host):
    class Reasoning(WrapperModel):
        @asynccontextmanager
        async def request_stream(self, *args, **kwargs):
            async with self.wrapped.request_stream(*args, **kwargs) as response:
                answer = response._get_event_iterator

                async def after_thought():
                    delta = ThinkingPartDelta(content_delta="Hm. ", provider_details=dict)
                    yield PartDeltaEvent(index=0, delta=delta)
                    async for event in answer():
                        yield event

                response._get_event_iterator = after_thought
                yield response

    model = Reasoning(TestModel(custom_output_text="Yes"))
    agent = Agent(model, name="bot", capabilities=[RegrowDurability(stream=events)])
    await result_of(host, asking(agent, "hi"))
    assert text_of(await all_of(host.run())) == "Hm. Yes"


async def test_run_stream_and_iter_work_in_a_body(host, provider):
    agent = provider.agent()

    @workflow
    async def ask(flow: Flow) -> list[str]:
        async with agent.run_stream("one two") as streamed:
            texts = [text async for text in streamed.stream_text()]
        async with agent.iter("three") as run:
            async for _ in run:
                pass
        await flow.wait(go)
        return [texts[-1], run.result.output]

    assert await result_after_replay(host, ask) == ["ONE TWO", "THREE"]
    assert len(provider.asked) == 2


async def test_outside_a_workflow_an_agent_with_a_stream_writes_nothing(provider):
    assert (await provider.agent(durability={"stream": events}).run("hi")).output == "HI"
