"""Where an interrupt may land, and how long it holds out for a better place.

The best place is the turn of a loop in the user's own code. A library keeps its pools and locks in
order only if its calls run to their end, and clean-up is worth nothing in part. But any code can
spin, so each worse place is accepted once the thread has spent long enough in such places.
"""

import sys
import time
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from types import FrameType
from typing import Literal

from regrow.actors.errors import BudgetExceeded, BudgetPart
from regrow.actors.interrupt import (
    GRACE,
    Interrupt,
    enter,
    is_cleaning,
    is_installed,
    is_managing,
    package,
)
from regrow.actors.policies import Limits
from regrow.runtime.watchdog import debuggers
from regrow.runtime.watchdog.debuggers import frames
from regrow.runtime.watchdog.landings import landings, silent_loops

PlaceKind = Literal["loop", "call", "library", "cleanup"]

# Seconds that a thread may spend at each kind of place before it is interrupted there.
WAITS: dict[PlaceKind, float] = {"loop": 0.0, "call": 0.03, "library": 0.1, "cleanup": GRACE}
_COUNTED = 20e-6  # what one place counts for under `fuel`, which must not depend on the clock
_SWALLOWED = 3  # interrupts after which one may land between a loop's test and its `try:`

_IMPORT = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"}
_MACHINERY = _IMPORT | {"logging", "structlog", "coverage", "regrow", "asyncio", "anyio", "uvloop"}
_MACHINERY |= debuggers.PACKAGES | {"gevent", "eventlet"}
_CODEC = "regrow.storage.codec"
_BOOKKEEPING = frozenset({"contextlib", "weakref", "_weakrefset"})  # of exits and finalizers
_SETUP = frozenset({"__enter__", "__aenter__", "acquire"})
ENTRY = enter.__code__
ASYNC = CO_COROUTINE | CO_ASYNC_GENERATOR


def exceeded(who: str, limit: BudgetPart, limits: Limits) -> BudgetExceeded:
    allowed = getattr(limits, limit)
    if limit == "block":
        return BudgetExceeded(
            f"{who} held the event loop for more than its block budget of {allowed:g} s."
            " Await cooperate() in long loops, or move the work to a thread or a process.",
            limit,
        )
    units = {"fuel": "", "memory": " bytes", "files": " open files"}
    amount = f"{allowed:,}{units[limit]}" if limit in units else f"{allowed:g} s"
    return BudgetExceeded(
        f"{who} went over its {limit} budget of {amount}."
        f" Raise Budget({limit}=...) if it needs more.",
        limit,
    )


def is_machinery(frame: FrameType) -> bool:
    return package(frame) in _MACHINERY


def _in_greenlet() -> bool:
    current = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    return current is not None and current().parent is not None


def place_of(
    top: FrameType, best: PlaceKind = "call", line: int | None = None, blocked: bool = False
) -> PlaceKind | None:
    """What an exception in `top` would cut short. `None` if that is more than the user's code."""
    cleanup = (blocked and is_managing(top)) or package(top) in _BOOKKEEPING
    outermost, awaited = top, False
    for frame in frames(top):
        code = frame.f_code
        if code is ENTRY and frame is not top:
            break
        if is_machinery(frame):
            # The codec holds no state, and calls getters and validators that may spin.
            if frame is not top and frame.f_globals["__name__"].startswith(_CODEC):
                continue
            if not awaited:
                return None
            if not code.co_flags & ASYNC:
                break
            continue
        outermost = frame
        awaited = awaited or bool(code.co_flags & ASYNC)  # whoever awaits expects an exception
        if not cleanup:
            managing = code.co_name in _SETUP or (frame is not top and is_managing(frame))
            cleanup = managing or is_cleaning(frame, line if frame is top else None)
    else:
        if not awaited:
            # A greenlet, as under SQLAlchemy's asyncio, hides what its parent is in the middle of.
            return "cleanup" if _in_greenlet() else None
    if cleanup:
        return "cleanup"
    # The user's own package may be installed too.
    return "library" if package(top) != package(outermost) and is_installed(top) else best


class InterruptTiming:
    """Decides, at each place that one overrunning thread passes, whether to interrupt it there.

    A `counted` one goes by the number of places, so it decides the same way every time.
    """

    def __init__(self, claim: Callable[[], Interrupt | None], counted: bool) -> None:
        self._claim = claim
        self.passed = 0  # landings, so far
        self._counted = counted
        self._waits = WAITS | {"call": 0.0} if counted else dict(WAITS)
        self._waited = dict.fromkeys(WAITS, 0.0)
        self._since = self._last = time.monotonic()
        self._interrupts = 0

    def at_landing(self, frame: FrameType) -> Interrupt | None:
        if (landing := landings(frame.f_code).get(frame.f_lasti)) is None:
            return None
        # A thread is always found just past a jump, so the turn there must give way to the jump.
        best = "jump" if self._interrupts >= _SWALLOWED else "turn"
        if not (place := place_of(frame, "loop" if landing.kind == best else "call", landing.line)):
            return None
        self.passed += 1
        return None if landing.kind == "jump" != best else self._at(place)

    def in_call(self, frame: FrameType) -> Interrupt | None:
        place = place_of(frame, blocked=True)
        return None if place is None else self._at(place)

    def _at(self, place: PlaceKind) -> Interrupt | None:
        wait, last, self._last = self._waits[place], self._last, time.monotonic()
        if self._counted:
            self._waited[place] += _COUNTED
        elif place == "call":  # it does no harm, so code back from a slow call goes no further
            self._waited[place] = self._last - self._since
        else:  # one slow call, or one wait for the processor, must not use up all of it
            self._waited[place] += min(self._last - last, wait / 10)
        if self._waited[place] < wait or (interrupt := self._claim()) is None:
            return None
        self._interrupts += 1
        self._since = self._last
        self._waited = dict.fromkeys(WAITS, 0.0)
        if place == "cleanup":  # the clean-up around it gets half as long, so that all of it ends
            self._waits[place] /= 2
        return interrupt


def is_line(frame: FrameType, event: str) -> bool:
    return event == "line" or (event == "opcode" and frame.f_lasti in silent_loops(frame.f_code))


def trace_silent_loops(frame: FrameType) -> None:
    if silent_loops(frame.f_code):
        frame.f_trace_opcodes = True
