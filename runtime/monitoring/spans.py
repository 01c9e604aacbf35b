"""OpenTelemetry spans for messages, runs and steps.

A span that lasted as long as its run would die with the process, and leave the steps without a
parent. So a run's start is a span of its own, which ends at once. Its context is stored with the
run, and whichever process takes the run on hangs the later spans from it.
"""

from typing import Any, NamedTuple

from opentelemetry import context, trace
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from regrow.actors.baggage import ABSENT
from regrow.actors.cell import Cell
from regrow.actors.log import contained
from regrow.actors.messages.message import Message, name_of, receipt_of
from regrow.actors.system import System
from regrow.runtime.monitoring.listener import label_of, outcome_of
from regrow.runtime.monitoring.options import Tracing
from regrow.storage.codec import pack, unpack
from regrow.storage.table import storable
from regrow.workflows.engine.engine import Engine
from regrow.workflows.execution.cells import Halted, StepCell
from regrow.workflows.execution.observing import RunEvent
from regrow.workflows.replay.endings import summary

_W3C = TraceContextTextMapPropagator()


def _under(parent: SpanContext) -> context.Context:
    return trace.set_span_in_context(NonRecordingSpan(parent), context.Context())


class ParentSpan:
    """The sender's span, as a passenger."""

    name = "regrow.trace"

    def get(self) -> object:
        found = trace.get_current_span().get_span_context()
        return found if found.is_valid else ABSENT

    def set(self, value: SpanContext) -> object:
        return context.attach(_under(value))

    def reset(self, token: Any) -> None:
        context.detach(token)

    def encode(self, value: SpanContext) -> bytes:
        headers: dict[str, str] = {}
        _W3C.inject(headers, _under(value))
        return pack(headers)

    def decode(self, blob: bytes) -> SpanContext:
        headers = unpack(blob, "A trace's context", dict[str, str])
        return trace.get_current_span(_W3C.extract(headers)).get_span_context()


class OpenSpan(NamedTuple):
    spans: "Spans"
    span: Span
    token: Any

    def close(self, error: BaseException | None) -> None:
        context.detach(self.token)
        outcome = "cancelled" if isinstance(error, Halted) else outcome_of(error)
        self.spans.end(self.span, outcome, error)


class Spans:
    def __init__(self, tracing: Tracing, system: System) -> None:
        self.parent = ParentSpan()
        self._system = system
        self._tracer = trace.get_tracer("regrow", tracer_provider=tracing._provider)
        # A span around the service's start-up is no parent to all that the service ever does.
        system.variables.run(context.attach, context.Context())

    def _now(self) -> int:
        return _nanoseconds(self._system.clock.wall())

    def open(self, cell: Cell, message: Message) -> OpenSpan | None:
        """Messages join the trace that they came with, and begin none."""
        if cell.role == "run":
            return None
        attributes: dict[str, str | int]
        if isinstance(cell, StepCell) and receipt_of(message) is cell.owner:
            attempt = cell.owner
            name = f"step {attempt.call.name}"
            attributes = {
                "regrow.run": attempt.run.id,
                "regrow.workflow": attempt.run.name,
                "regrow.step": storable(attempt.call.name),
                "regrow.key": attempt.key,
                "regrow.attempt": attempt.call.attempts,
            }
        elif self.parent.get() is ABSENT:
            return None
        else:
            name = f"{label_of(cell)}.{name_of(message)}"
            attributes = {"regrow.actor": storable(cell.path), "regrow.message": name_of(message)}
        span = self._tracer.start_span(
            name, kind=SpanKind.CONSUMER, attributes=attributes, start_time=self._now()
        )
        return OpenSpan(self, span, context.attach(trace.set_span_in_context(span)))

    def end(self, span: Span, outcome: str, error: BaseException | None) -> None:
        now = self._now()
        try:
            span.set_attribute("regrow.outcome", outcome)
            if (
                error is not None
                and outcome in ("error", "failed", "stuck")
                and span.is_recording()
            ):
                span.set_status(StatusCode.ERROR, summary(error))
                span.record_exception(error, timestamp=now)
        finally:
            span.end(now)

    def progressed(self, engine: Engine, event: RunEvent) -> None:
        if event.step is None:
            with contained("a run's span could not be made", run=event.run):
                self._span_of_run(engine, event)

    def _span_of_run(self, engine: Engine, event: RunEvent) -> None:
        baggage = self._system.baggage
        assert baggage is not None
        parent: Any = dict(baggage.decode(event.baggage)).get(self.parent)
        verb = {"run_started": "start", "run_stuck": "stuck", "run_ended": "run"}[event.kind]
        span = self._tracer.start_span(
            f"{verb} {event.workflow}",
            context.Context() if parent is None else _under(parent),
            SpanKind.PRODUCER if verb == "start" else SpanKind.INTERNAL,
            {"regrow.run": event.run, "regrow.workflow": event.workflow},
            start_time=_nanoseconds(event.started if verb == "run" else event.time),
        )
        if verb != "start":
            refused = outcome_of(event.error) == "rejected"
            self.end(span, "rejected" if refused else event.status, event.error)
            return
        span.end(self._now())
        if (anchor := span.get_span_context()).is_valid:
            state = engine.loaded.runs[event.run].state
            state.set_baggage(baggage.amend(state.baggage, self.parent, anchor))


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
