"""A workflow with an agent that streams and calls a tool, and with steps away from the loop."""

import asyncio
import uuid

from pydantic_ai import Agent
from pydantic_ai.messages import AgentStreamEvent
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from regrow import Flow, Stream, context, workflow
from regrow.pydantic_ai import RegrowDurability
from tests.chaos.isolated import RETRY, render, square
from tests.chaos.ledger import note

events = Stream[AgentStreamEvent]("events")


async def _model(messages, info):
    ctx = context()
    if len(messages) == 1:
        note("think", ctx.run_id, ctx.key)
        yield {0: DeltaToolCall("look_up", "{}")}
        return
    note("answer", ctx.run_id, ctx.key)
    receipt = uuid.uuid4().hex
    for number in range(3):
        yield f"{receipt} {number};"
        await asyncio.sleep(0.01)


_durability = RegrowDurability(model={"retry": RETRY}, tools={"retry": RETRY}, stream=events)
agent = Agent(FunctionModel(stream_function=_model), name="adviser", capabilities=[_durability])


@agent.tool_plain
async def look_up() -> str:
    note("look up", context().run_id, context().key)
    await asyncio.sleep(0.01)
    return "found"


@workflow
async def advise(flow: Flow) -> tuple[str, str, int]:
    return (await agent.run("what now?")).output, await render(), await square(12)
