"""What a turn of a conversation costs in CPU and in the store, early and late."""

import statistics
from pathlib import Path
from time import process_time

from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models import Model

from benchmarks.measure import Stopwatch, check, scratch_file
from regrow import Flow, Runtime, step, workflow
from regrow.pydantic_ai import RegrowDurability

ANSWER = "x" * 2_000
AROUND = 10  # turns on each side of the one that is measured


def _early_and_late(seconds, n):
    """Milliseconds for a turn at a tenth of `n`, and at `n`."""
    around = (seconds[max(turn - AROUND, 0) : turn + AROUND] for turn in (n // 10, n))
    return [statistics.median(each) * 1e3 for each in around]


async def _durably(converse, turns):
    @workflow
    async def conversation(flow: Flow) -> None:
        await converse()

    with scratch_file() as store:
        async with Runtime(store=store, workflows=[conversation]) as runtime:
            watch = Stopwatch()
            await runtime.run(conversation).execute()
            rate = watch.rate(turns)
        size = sum(file.stat().st_size for file in Path(store).parent.iterdir())
    return rate | {"stored_mb": size / 1e6}


@step(match=lambda history: len(history))
async def reply(history: list[str]) -> str:
    return ANSWER


async def matched_turns(n):
    """A step that is given the whole history."""
    seconds = []

    async def converse():
        history = []
        for _ in range(n + AROUND):
            began = process_time()
            history.append(await reply(history))
            seconds.append(process_time() - began)

    figures = await _durably(converse, n + AROUND)
    early, late = _early_and_late(seconds, n)
    return figures | {"early_ms": early, "late_ms": late, "growth": late / early}


class Instant(Model):
    """pydantic-ai's own test models count the words of the whole history for each answer."""

    model_name = system = "instant"

    async def request(self, messages, model_settings, model_request_parameters):
        return ModelResponse([TextPart(ANSWER)])


async def agent_turns(n):
    """pydantic-ai itself goes through the history at each turn, so it is also measured alone.

    `growth` is the cost of a late turn, less that increase, over the cost of an early one.
    """
    agent = Agent(Instant(), name="bot", capabilities=[RegrowDurability()])
    plain = Agent(Instant(), name="bot")

    async def converse(agent, seconds):
        history = []
        for _ in range(n + AROUND):
            began = process_time()
            history = (await agent.run("more", message_history=history)).all_messages()
            seconds.append(process_time() - began)
        check(len(history), 2 * (n + AROUND))

    with_regrow, alone = [], []
    await converse(plain, alone)
    figures = await _durably(lambda: converse(agent, with_regrow), n + AROUND)
    early, late = _early_and_late(with_regrow, n)
    plain_early, plain_late = _early_and_late(alone, n)
    return figures | {
        "early_ms": early,
        "late_ms": late,
        "plain_early_ms": plain_early,
        "plain_late_ms": plain_late,
        "growth": (late - (plain_late - plain_early)) / early,
    }
