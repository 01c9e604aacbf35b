"""Line fuel: a budget in Python lines, which comes out the same however loaded the machine is.

Lines of regrow, asyncio, logging and imports are free, and so is whatever they call, since their
number depends on timing and on what ran before.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from regrow.actors.interrupt import Interrupt
from regrow.runtime.watchdog.compat import AfterTraceError
from regrow.runtime.watchdog.debuggers import has_client, settrace, will_stop
from regrow.runtime.watchdog.safety import (
    ASYNC,
    ENTRY,
    is_line,
    is_machinery,
    trace_silent_loops,
)
from regrow.runtime.watchdog.trap import Trap


class Fuel:
    """Counts the lines that this thread runs inside `with`, which may be entered many times.

    Past `limit` it calls `on_empty` and raises `Interrupt`, at every safe place from then on.
    """

    __slots__ = (
        *("limit", "used", "_on_empty", "_previous", "_active"),
        *("_thread_tracer", "_tracer", "_trap", "_armed"),
    )

    def __init__(self, limit: int, on_empty: Callable[[], object] = lambda: None) -> None:
        self.limit = limit
        self.used = 0
        self._on_empty = on_empty
        self._previous: Any = None
        self._active = False
        self._thread_tracer = self._call  # bound once, since `settrace` needs it to be kept
        self._tracer = self._line
        self._trap: Trap | None = None
        self._armed: set[int] = set()  # the code objects that the trap watches, by id

    @property
    def empty(self) -> bool:
        return self.used > self.limit

    def __enter__(self) -> None:
        self._previous = previous = sys.gettrace()
        if not will_stop(previous) and not has_client():
            self._active = True
            settrace(self._thread_tracer)

    def __exit__(self, *exc_info: object) -> None:
        if self._active:
            self._active = False
            if self._trap is not None:
                self._trap.unhook()
                self._armed.clear()
            if not will_stop(sys.gettrace()):  # `breakpoint()` may have taken over
                settrace(self._previous)

    def _call(self, frame: FrameType, event: str, arg: object) -> Any:
        if not self._active:  # a trap that stood in for this has put it back too late
            settrace(self._previous)
            return None
        if is_machinery(frame):
            return None
        trace_silent_loops(frame)
        caller = frame.f_back
        if caller is None or frame.f_code.co_flags & ASYNC:
            return self._tracer
        return self._tracer if caller.f_trace is self._tracer or caller.f_code is ENTRY else None

    def _line(self, frame: FrameType, event: str, arg: object) -> None:
        if (event == "line" or is_line(frame, event)) and self._active:
            self.used += 1
        if self.used > self.limit and self._active:
            self._stop(frame, event)

    def _stop(self, frame: FrameType, event: str) -> None:
        if self._trap is None:
            if has_client():  # it has attached since `__enter__`
                self.used = 0
                return
            self._trap = Trap(threading.get_ident(), self._claim, counted=True)
        if sys.version_info >= (3, 12):
            # There, an error raised for a loop on one line can skip the enclosing `with`'s exit.
            if id(frame.f_code) not in self._armed:
                self._armed.add(id(frame.f_code))
                self._trap.arm(frame)
        else:
            frame.f_trace_opcodes = True
            if event == "opcode" and (interrupt := self._trap.at_instruction(frame)):
                frame.f_trace = AfterTraceError(lambda: self._resume(frame))
                raise interrupt

    def _claim(self) -> Interrupt:
        self._armed.clear()
        self._on_empty()
        return Interrupt(f"out of fuel after {self.limit:,} lines")

    def _resume(self, frame: FrameType) -> None:
        frame.f_trace = self._tracer
        settrace(self._thread_tracer)
