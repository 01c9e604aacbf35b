"""What the journal keeps of an agent's call, to know it again on replay.

It takes the same time at any length of conversation, and leaves out what differs between replays:
times, ids that the body made up, and what functions add to the instructions.
"""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary

from pydantic_ai.durable_exec import (
    DynamicToolsetCallToolParams,
    ModelRequestParams,
    ToolsetCallToolParams,
)
from pydantic_ai.messages import (
    ModelResponse,
    RunInstructionSource,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_core import to_json

_number: ContextVar[int | None] = ContextVar("regrow.agent_run", default=None)
_bodies: "WeakKeyDictionary[asyncio.AbstractEventLoop, AgentRuns]" = WeakKeyDictionary()


class AgentRuns:
    """Counts the agent runs of one pass through a body."""

    def __init__(self) -> None:
        self._ids = self._begun = self._going = 0
        self._overlapped = False

    @staticmethod
    def here() -> "AgentRuns":
        """Each pass has its own event loop."""
        return _bodies.setdefault(asyncio.get_running_loop(), AgentRuns())

    def next_id(self) -> int:
        self._ids += 1
        return self._ids

    @contextmanager
    def running(self) -> Iterator[None]:
        self._overlapped |= self._going > 0
        self._begun, self._going = self._begun + 1, self._going + 1
        token = _number.set(self._begun)
        try:
            yield
        finally:
            self._going -= 1
            _number.reset(token)

    def number(self) -> int | None:
        """That of the current run, unless runs have gone side by side: their order may vary."""
        return None if self._overlapped else _number.get()


def match_of(params: object) -> object:
    if isinstance(params, ModelRequestParams):
        text = to_json([*_asked(params)], bytes_mode="base64", fallback=lambda one: None)
        return {"run": AgentRuns.here().number(), "prompt": hashlib.sha256(text).hexdigest()[:16]}
    if isinstance(params, ToolsetCallToolParams | DynamicToolsetCallToolParams):
        # The model's recorded answer gave the id along with the arguments.
        return {"tool": params.name, "call": params.ctx.tool_call_id}
    return None


def _asked(params: ModelRequestParams) -> Iterator[object]:
    """The run's own instructions, and the conversation from the model's last answer on."""
    for given in params.model_request_parameters.instruction_parts or ():
        if not given.dynamic and (
            not given.id or isinstance(given.id.source, RunInstructionSource)
        ):
            yield given.content
    for message in reversed(params.messages):
        for part in message.parts:
            if isinstance(part, UserPromptPart | TextPart):
                yield part.content
            elif isinstance(part, ToolCallPart):
                yield part.tool_name, part.args
        if isinstance(message, ModelResponse):
            return
