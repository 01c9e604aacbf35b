"""A support agent, whose refunds wait for a person."""

import os
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from mock_model import Answer, MockModel
from openai import AsyncOpenAI
from pydantic_ai import Agent, RunContext
from pydantic_ai.exceptions import AgentRunError
from pydantic_ai.messages import AgentStreamEvent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from regrow import Flow, Limit, Signal, Stream, context, step, workflow
from regrow.pydantic_ai import RegrowDurability

events = Stream[AgentStreamEvent]("events")
provider = Limit("provider", rate=(60, 60))  # over all workers


def slowly(text: str) -> Iterator[str]:
    for word in re.findall(r"\s*\S+", text):
        yield word
        time.sleep(float(os.environ.get("MOCK_PAUSE", "0.2")))


def pretend(messages: list[dict[str, Any]]) -> Answer:
    last = messages[-1]
    if last["role"] == "tool":
        return Answer(slowly(f"{last['content']} Is there anything else that I can do for you?"))
    if order := re.search(r"refund\D*(\d{1,9})", last["content"], re.IGNORECASE):
        return Answer(slowly("I will ask a colleague."), [("refund", {"order": int(order[1])})])
    return Answer(slowly("I am only a stand-in for a model. Ask me to refund order 17."))


mock = MockModel(pretend)
# The run does the retrying, so that each request takes a permit and each wait is stored.
if name := os.environ.get("AGENT_MODEL"):
    client = AsyncOpenAI(max_retries=0)
else:
    client = AsyncOpenAI(base_url=mock.url, api_key="none", max_retries=0)

agent = Agent(
    OpenAIChatModel(name or "mock", provider=OpenAIProvider(openai_client=client)),
    name="support",
    instructions="You answer the customers of a tea shop, briefly.",
    capabilities=[RegrowDurability(model={"limits": [provider]}, stream=events)],
)


def approval(call: str) -> Signal[bool]:
    """One for each tool call, so that a decision cannot go to another refund."""
    return Signal[bool](f"approval of {call}")


@step
async def pay_back(order: int) -> str:
    context().log.info("refunded", order=order, key=context().key)
    return f"Order {order} is refunded."


@agent.tool(durable=False)  # it is part of the body, so it can wait
async def refund(ctx: RunContext[None], order: int) -> str:
    """Refund an order, if a colleague approves."""
    flow = Flow.current()
    assert flow is not None and ctx.tool_call_id is not None
    try:
        approved = await flow.wait(approval(ctx.tool_call_id), timeout=timedelta(days=1))
    except TimeoutError:
        return "Nobody has answered."
    return await pay_back(order) if approved else "My colleague has refused."


@workflow(fail_on=(AgentRunError,))
async def answer(flow: Flow, question: str) -> str:
    return (await agent.run(question)).output
