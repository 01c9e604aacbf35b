"""Raising an exception in a running thread, at a safe point and only while it is still deserved.

`PyThreadState_SetAsyncExc` lands wherever the thread happens to be by then, which may be inside
`logging` or in the next job. A trap instead has the thread itself run a check at each instruction,
so the decision and the raise are one step. Nothing is traced until a trap is armed.
"""

import sys
import threading
import time
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from regrow.actors.interrupt import Interrupt
from regrow.runtime.watchdog.compat import AfterTraceError, TraceHook, top_frames
from regrow.runtime.watchdog.debuggers import debugging, debugging_any, frames, settrace
from regrow.runtime.watchdog.landings import landings
from regrow.runtime.watchdog.safety import InterruptTiming, is_machinery, trace_silent_loops


def top_frame(thread: int) -> FrameType | None:
    return top_frames().get(thread)


class Trap:
    """Interrupts one thread. `claim` runs there, and returns what to raise or `None` for not now.

    Call `arm` every few milliseconds until the code has ended, and then `disarm`. A `counted` trap
    does not read the clock, so it lands at the same place every time.
    """

    def __init__(
        self, thread: int, claim: Callable[[], Interrupt | None], counted: bool = False
    ) -> None:
        self.thread = thread
        self.live = True
        self.timing = InterruptTiming(claim, counted)

    def arm(self, frame: FrameType | None = None) -> None:
        frame = frame or top_frame(self.thread)
        if self.live and frame is not None and not debugging(frame):
            _hooks.arm(self, frame)

    def unhook(self) -> None:
        """Do nothing until the next `arm`."""
        _hooks.disarm(self)

    def disarm(self) -> None:
        self.live = False
        self.unhook()

    def at_instruction(self, frame: FrameType) -> Interrupt | None:
        return self.timing.at_landing(frame) if self.live else None

    def in_call(self, frame: FrameType) -> Interrupt | None:
        return self.timing.in_call(frame) if self.live else None


class ThreadCall(Trap):
    """Has a thread call `action` at its next landing or before, once for each `arm`."""

    def __init__(self, thread: int, action: Callable[[], None]) -> None:
        super().__init__(thread, lambda: None)
        self.action = action

    def at_instruction(self, frame: FrameType) -> None:
        self.unhook()
        self.action()


if sys.version_info >= (3, 12):

    class _Hooks:
        """Watches the code on the thread's stack through `sys.monitoring`."""

        def __init__(self) -> None:
            self._lock = threading.RLock()
            self._traps: dict[Trap, set[CodeType]] = {}
            self._threads: set[int] = set()  # of those traps
            self._tool: int | None = None

        def arm(self, trap: Trap, top: FrameType) -> None:
            monitoring, each = sys.monitoring, sys.monitoring.events.INSTRUCTION
            with self._lock:
                if not trap.live:
                    return
                if self._tool is None:
                    free = [tool for tool in (4, 3, 5, 2) if monitoring.get_tool(tool) is None]
                    if not free:
                        return
                    self._tool = free[0]
                    monitoring.use_tool_id(self._tool, "regrow")
                    monitoring.register_callback(self._tool, each, self._event)
                codes = self._traps.setdefault(trap, set())
                self._threads.add(trap.thread)
                for frame in frames(top):
                    if not is_machinery(frame):
                        codes.add(frame.f_code)
                        monitoring.set_local_events(self._tool, frame.f_code, each)

        def disarm(self, trap: Trap) -> None:
            with self._lock:
                codes = self._traps.pop(trap, set())
                self._threads = {each.thread for each in self._traps}
                if self._tool is None:
                    return
                for code in codes.difference(*self._traps.values()):
                    sys.monitoring.set_local_events(self._tool, code, 0)
                if not self._traps:
                    sys.monitoring.free_tool_id(self._tool)
                    self._tool = None

        def _event(self, code: CodeType, offset: int) -> object:
            # Every thread that runs this code pays, for as long as an abandoned one is blocked.
            if offset not in landings(code):
                return sys.monitoring.DISABLE
            if (thread := threading.get_ident()) not in self._threads:
                return None
            for trap in list(self._traps):
                if trap.thread == thread and (interrupt := trap.at_instruction(sys._getframe(1))):
                    self.disarm(trap)
                    raise interrupt
            return None

else:

    class _Hooks:
        """Python 3.11 lets only a thread itself call `sys.settrace`.

        So another thread gives it a hook through the C API, which lasts for one event and makes
        that call.
        """

        def __init__(self) -> None:
            self._waiting: dict[int, Trap] = {}
            self._calls: dict[int, ThreadCall] = {}

        def arm(self, trap: Trap, top: FrameType) -> None:
            if isinstance(trap, ThreadCall):
                self._calls[trap.thread] = trap
            elif trap.thread == threading.get_ident():
                return _Tracer.install(trap, top, sys.gettrace())
            else:
                self._waiting[trap.thread] = trap
            trace_silent_loops(top)
            if hook := _threads.get(trap.thread):
                hook.set()

        def disarm(self, trap: Trap) -> None:
            if self._waiting.get(trap.thread) is trap:
                self._waiting.pop(trap.thread, None)
            tracer = getattr(sys.gettrace(), "__self__", None)
            if isinstance(tracer, _Tracer) and tracer.trap is trap:
                tracer.remove()

        def entered(self, *event: object) -> int:
            previous = sys.gettrace()
            settrace(previous)
            if call := self._calls.pop(threading.get_ident(), None):
                call.action()
            trap = self._waiting.pop(threading.get_ident(), None)
            if trap is not None and trap.live:
                _Tracer.install(trap, sys._getframe(1), previous)
            return 0

    class _Tracer:
        """Stands in for the thread's trace function, such as coverage's, until the trap is done."""

        def __init__(self, trap: Trap, previous: Any) -> None:
            self.trap = trap
            self._previous = previous
            self._replaced: list[tuple[FrameType, Any]] = []
            self.event = self._event  # a cycle, which keeps it for as long as `settrace` needs

        @classmethod
        def install(cls, trap: Trap, top: FrameType, previous: Any) -> None:
            tracer = getattr(previous, "__self__", None)
            if not isinstance(tracer, cls):
                tracer = cls(trap, previous)
            tracer.trap = trap
            for frame in frames(top):
                if not is_machinery(frame) and frame.f_trace != tracer.event:
                    tracer._replaced.append((frame, frame.f_trace))
                    frame.f_trace = tracer.event
                    frame.f_trace_opcodes = True
            settrace(tracer.event)

        def remove(self) -> None:
            while self._replaced:
                frame, tracer = self._replaced.pop()
                frame.f_trace = tracer
            if sys.gettrace() in (None, self.event):
                settrace(self._previous)

        def _event(self, frame: FrameType, event: str, arg: object) -> Any:
            if not self.trap.live:
                self.remove()
            elif event == "call":
                if not is_machinery(frame):
                    frame.f_trace_opcodes = True
                    return self.event
            elif event == "opcode" and (interrupt := self.trap.at_instruction(frame)):
                frame.f_trace = AfterTraceError(self.remove)
                raise interrupt
            return None


class _Registration:
    """Kept in thread-local storage, so that a thread's entry goes when the thread does."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._threads = _threads
        _threads[self._thread] = None
        if sys.version_info < (3, 12):
            _threads[self._thread] = TraceHook(_hooks.entered)

    def __del__(self) -> None:
        self._threads.pop(self._thread, None)


def enrol() -> None:
    """Let other threads set traps in this one."""
    if not hasattr(_local, "enrolment"):
        _local.enrolment = _Registration()


def debugger_attached() -> bool:
    """Whether one is attached to any thread that runs handlers or steps."""
    global _found_at
    now = time.monotonic()
    if attached := _attached(now // 0.02):  # every running step asks, so they share an answer
        _found_at = now
    return attached


def debugged_since(moment: float) -> bool:
    """Whether one is attached, or any thread has found one since that `time.monotonic`."""
    return debugger_attached() or _found_at >= moment


@lru_cache(maxsize=1)
def _attached(moment: float) -> bool:
    return debugging_any(list(_threads))


_found_at = float("-inf")
_threads: dict[int, TraceHook | None] = {}
_local = threading.local()
_hooks = _Hooks()
