"""The `cpu` and `fuel` of one message. Only a handler that has such a limit is run through this."""

import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import nullcontext
from typing import Any

from regrow.actors.cell import Cell
from regrow.actors.errors import BudgetPart
from regrow.actors.messages.message import Message, name_of
from regrow.runtime.fuel import Fuel
from regrow.runtime.watchdog.safety import exceeded
from regrow.runtime.watchdog.trap import debugger_attached


def describe(cell: Cell, message: Message | None) -> str:
    """The subject of a sentence about an overrun."""
    if cell.role == "step":
        return f"Step {cell.labels['step']!r}"
    if cell.role == "run":
        return f"The body of run {cell.name!r}"
    return cell.path if message is None else f"{cell.path} ({name_of(message)})"


class Meters:
    def __init__(self, cpu_clock: Callable[[], float], simulated: bool) -> None:
        # The reading of `_charged` at which the running handler's `cpu` runs out, if it has one.
        self._runs_out: float | None = None
        self._excluded = 0.0
        self._debugged = False  # the watchdog saw a debugger at its last look
        self._cpu_clock = cpu_clock
        self._simulated = simulated  # real CPU time would make a simulation unrepeatable

    def exclude(self, cpu: float, *, debugged: bool) -> None:
        """Charge nobody for so many seconds of the loop's CPU time."""
        self._excluded += cpu
        self._debugged = debugged

    def _charged(self) -> float:
        return self._cpu_clock() - self._excluded

    def cpu_over(self) -> float | None:
        """By how much the running handler is over its `cpu`, if it has one."""
        runs_out = self._runs_out
        return None if runs_out is None else self._charged() - runs_out

    @types.coroutine
    def run(self, cell: Cell, handler: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await `handler`, counting only the stretches in which it runs."""
        limits, message = cell.settings.limits, cell.message
        assert message is not None
        cpu_left = None if self._simulated else limits.cpu
        fuel = None if limits.fuel is None else Fuel(limits.fuel)
        steps: Any = handler if hasattr(handler, "send") else handler.__await__()
        resume, value = steps.send, None
        while True:
            if cpu_left is not None:
                self._runs_out = self._charged() + cpu_left
            try:
                with fuel or nullcontext():
                    waiting = resume(value)
            except StopIteration as stop:
                return stop.value
            finally:
                over: BudgetPart | None = None
                # A debugger may have halted the watchdog before that could exclude this stretch.
                counts = cpu_left is not None and not (self._debugged or debugger_attached())
                if counts and (cpu_over := self.cpu_over()) is not None:
                    cpu_left, over = -cpu_over, "cpu" if cpu_over > 0 else None
                self._runs_out = None
                if cell.message is message:
                    if fuel is not None:
                        cell.burnt(fuel.used)
                        over = "fuel" if fuel.empty else over
                    if over is not None:
                        cell.interrupt(exceeded(describe(cell, message), over, limits))
            try:
                resume, value = steps.send, (yield waiting)
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as error:
                resume, value = steps.throw, error
