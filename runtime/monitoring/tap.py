"""Surrounds each handler, while variables are carried or anything is monitored."""

from collections.abc import Awaitable, Sequence
from contextvars import Context
from typing import TYPE_CHECKING, Any

from regrow.actors.ambient import current
from regrow.actors.baggage import ABSENT, Laden, Values, Variable
from regrow.actors.cell import Cell
from regrow.actors.errors import ActorCrashed
from regrow.actors.log import contained
from regrow.actors.mail.delivery import Delivery
from regrow.actors.messages.message import Message
from regrow.actors.system import System
from regrow.runtime.monitoring.listener import MonitorListener, label_of, outcome_of
from regrow.workflows.execution.cells import RunCell, StepCell

if TYPE_CHECKING:
    from regrow.runtime.monitoring.spans import OpenSpan, Spans

_HOOKS = ("on_start", "on_stop")


class Tap:
    def __init__(
        self,
        system: System,
        variables: Sequence[Variable],
        spans: "Spans | None",
        listeners: Sequence[MonitorListener],
    ) -> None:
        self._baggage = system.baggage
        self._at_start = [
            (each.variable, system.variables.get(each.variable, ABSENT)) for each in variables
        ]
        self._spans = spans
        self._listeners = listeners
        self._now = system.clock.monotonic

    async def follow(self, cell: Cell, message: Message, handler: Awaitable[Any]) -> Any:
        tokens = [(each, each.set(value)) for each, value in self._carried(cell, message)]
        span = None
        if self._spans is not None and message[0] not in _HOOKS:
            with contained("a span could not be started"):  # the host's sampler and processors
                span = self._spans.open(cell, message)
        began = self._now()
        try:
            result = await handler
        except GeneratorExit:  # collected, in whichever context the collector ran
            raise
        except BaseException as error:
            self._land(cell, message, began, span, tokens, error)
            raise
        self._land(cell, message, began, span, tokens, None)
        return result

    def _carried(self, cell: Cell, message: Message) -> Values:
        if (baggage := self._baggage) is None:
            return ()
        if isinstance(message[1], Laden):
            return message[1].values
        if isinstance(message[3], Delivery):
            return baggage.decode(message[3].row.baggage)
        if isinstance(cell, StepCell):
            return baggage.decode(cell.owner.run.state.baggage)
        return baggage.decode(cell.run.state.baggage) if isinstance(cell, RunCell) else ()

    def _land(
        self,
        cell: Cell,
        message: Message,
        began: float,
        span: "OpenSpan | None",
        tokens: list[Any],
        error: BaseException | None,
    ) -> None:
        if cell.message is not message:
            error = ActorCrashed(f"{cell.path} went on without this handler.")
        elif cell.fault is not None:
            error = cell.fault
        if span is not None:
            with contained("a message could not be reported"):
                span.close(error)
        if self._listeners and cell.role not in ("run", "step") and message[0] not in _HOOKS:
            report = label_of(cell), message[0], outcome_of(error), self._now() - began
            with contained("a message could not be reported"):
                for listener in self._listeners:
                    listener.handled(*report)
        if outcome_of(error) == "error":
            return  # the context goes with the instance, and the log of the crash needs its values
        for passenger, token in tokens:
            passenger.reset(token)
        if self._at_start:
            self._sweep(cell)

    def _sweep(self, cell: Cell) -> None:
        """A carried variable that the handler set itself must not reach the next message."""
        strays = []
        for variable, at_start in self._at_start:
            if variable.get(ABSENT) is not at_start:
                if at_start is ABSENT:
                    strays.append(variable)
                else:
                    variable.set(at_start)
        if not strays:
            return
        # Nothing but its token unsets a variable, so the actor moves to a context without it. The
        # turn then ends, as it does when the actor has restarted within it.
        fresh = Context()
        for variable, value in cell.context.items():
            if variable not in strays:
                fresh.run(variable.set, value)
        cell.move_to(fresh)
        current.set(None)
