"""The capability that users give an agent, and what it changes about a run in a body."""

import asyncio
import uuid
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
)
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic_ai import Agent, AgentRunResult, RunContext
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    CombinedCapability,
    Instrumentation,
    WrapRunHandler,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    JournalOperationNamer,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import (
    AgentStreamEvent,
    FinalResultEvent,
    ModelMessage,
    ModelResponse,
    PartDeltaEvent,
    PartEndEvent,
    PartStartEvent,
    ThinkingPartDelta,
)
from pydantic_ai.tools import AgentDepsT

from regrow import Budget, Context, DefinitionError, EncodingError, Flow, Stream, context
from regrow.pydantic_ai.backend import TOOL_KEY, StepBackend, Steps, checked
from regrow.pydantic_ai.matching import AgentRuns

if TYPE_CHECKING:
    from regrow.workflows.specs import StepOptions

_T = TypeVar("_T")
_FROM_THE_MODEL = (PartStartEvent, PartDeltaEvent, PartEndEvent, FinalResultEvent)
# Providers' clients give up after ten minutes. An answer that nobody waits for only costs money.
_MODEL: "StepOptions" = {"budget": Budget(time=900), "interruptible": True}


def _unstorable(error: Exception) -> UserError:
    return UserError(f"A result cannot be stored: {error}. Return what pydantic can dump as JSON.")


class RegrowDurability(BaseDurabilityCapability[AgentDepsT]):
    """A capability of an `Agent`. In a body, it makes each model request and tool call a step.

    `model` and `tools` are the options of those steps. The run's events, and the model's tokens as
    they come, are written to `stream`. It also takes what pydantic-ai's own engines do: `name`,
    `models` and `event_stream_handler`.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="regrow",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        serialization_failure=_unstorable,
        # A body can hold no connection, so each step opens what it needs.
        toolset_lifecycles={
            "function": "enter-outside-durable",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=TOOL_KEY,
        thread_wakeable_loop=False,
    )

    def __init__(
        self,
        *,
        model: "StepOptions | None" = None,
        tools: "StepOptions | None" = None,
        stream: Stream[AgentStreamEvent] | None = None,
        **others: Any,
    ) -> None:
        self._model_steps = Steps(_MODEL | checked(model, "RegrowDurability(model=...)"))
        self._tool_steps = Steps(checked(tools, "RegrowDurability(tools=...)"))
        self._body_writes_to = None
        if stream is not None:
            if not isinstance(stream, Stream):
                raise DefinitionError(
                    f"RegrowDurability(stream=...) is {stream!r}. "
                    "Give a Stream[AgentStreamEvent]('name')."
                )
            handler = others.get("event_stream_handler")
            others["event_stream_handler"] = partial(_write_events, stream, handler)
            # A handler gets a step for each event. Without one, the body can write them itself.
            self._body_writes_to = stream if handler is None else None
        super().__init__(**others)

    @property
    def in_durable_context(self) -> bool:
        return Flow.current() is not None

    def get_durable_operation_backend(self) -> StepBackend:
        namer = JournalOperationNamer(
            self.name, default_model_id=self.default_model_id or "default"
        )
        return StepBackend(namer, self._model_steps, self._tool_steps)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        return CombinedCapability([_QuietReplay(), super().for_agent(agent)])

    def get_default_run_id(self) -> str | None:
        if (flow := Flow.current()) is None:
            return None
        # The time tells apart two runs of one id.
        parts = flow.id, flow.generation, _body_time().isoformat(), AgentRuns.here().next_id()
        return str(uuid.uuid5(uuid.NAMESPACE_OID, repr(parts)))

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return _body_time if self.in_durable_context else None

    async def durable_sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        began = _body_time()
        with AgentRuns.here().running(), Agent.using_thread_executor(_Inline()):
            result = await super().wrap_run(ctx, handler=handler)
        _stamp(result.new_messages(), began)
        return result

    async def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        flow, output = Flow.current(), self._body_writes_to
        if flow is None or output is None:
            stream = super().wrap_run_event_stream(ctx, stream=stream)
        try:
            async for event in stream:
                # The model's own were written by its step, as they came.
                if flow is not None and output is not None:
                    if not isinstance(event, _FROM_THE_MODEL):
                        with _left_out_if_unstorable(flow, event):
                            flow.write(output, event)
                yield event
        finally:
            if isinstance(stream, AsyncGenerator):
                await stream.aclose()


class _QuietReplay(AbstractCapability[Any]):
    """Keeps replays and evictions out of traces and metrics, so it is outside the run's span."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if (flow := Flow.current()) is None:
            return await handler()
        with replay_scope(is_replaying=lambda: flow.replaying):
            return await handler()


class _Inline(Executor):
    """For `def` instructions, validators and hooks, since a body has no threads."""

    def submit(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        future: Future[_T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def _body_time() -> datetime:
    return datetime.fromtimestamp(asyncio.get_running_loop().time(), UTC)


def _stamp(messages: Iterable[ModelMessage], time: datetime) -> None:
    """Date each request by what came before it, so that a replay gives a step the same history."""
    for message in messages:
        if isinstance(message, ModelResponse):
            time = message.timestamp
            continue
        for dated in (message, *message.parts):
            if hasattr(dated, "timestamp"):
                dated.timestamp = time


@contextmanager
def _left_out_if_unstorable(writer: Flow | Context[Any], event: AgentStreamEvent) -> Iterator[None]:
    """A tool's result may be larger than an item of a stream, and the run needs no events."""
    try:
        yield
    except EncodingError as error:
        writer.log.warning(
            "an agent's event is left out of its stream", kind=event.event_kind, reason=str(error)
        )


def _as_data(event: AgentStreamEvent) -> AgentStreamEvent:
    """A reasoning model's delta may hold a function, which only serves to merge it."""
    if isinstance(event, PartDeltaEvent) and isinstance(delta := event.delta, ThinkingPartDelta):
        if callable(delta.provider_details):
            return replace(event, delta=replace(delta, provider_details=None))
    return event


async def _write_events(
    output: Stream[AgentStreamEvent],
    handler: EventStreamHandler[Any] | None,
    ctx: RunContext[Any],
    events: AsyncIterable[AgentStreamEvent],
) -> None:
    step = None
    with suppress(DefinitionError):  # outside a workflow the agent is an ordinary one
        step = context() if context().run_id is not None else None

    async def written() -> AsyncIterator[AgentStreamEvent]:
        async for event in events:
            if step is not None:
                with _left_out_if_unstorable(step, event):
                    await step.write(output, _as_data(event))
            yield event

    passing = written()
    if handler is not None:
        await handler(ctx, passing)
    async for _ in passing:  # what the handler has left
        pass
