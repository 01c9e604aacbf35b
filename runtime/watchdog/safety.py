"""Where an interrupt may land.

An exception raised at an arbitrary instruction can fall between `acquire()` and `try`, or just
before a `with` block's exit, and leave a lock held. Code that runs without end must go round a loop
or enter a function, so those two are the only landing places, and only in the user's own code.
"""

import dis
import sys
from collections.abc import Callable
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from regrow.actors.errors import BudgetExceeded, Limit
from regrow.actors.interrupt import enter
from regrow.actors.policies import Limits

_IMPORT = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"}
_MACHINERY = _IMPORT | {"logging", "structlog", "coverage", "regrow", "asyncio", "anyio", "uvloop"}
_CLEANUP = frozenset({"__exit__", "__aexit__", "__del__", "release", "close", "aclose"})
_DEBUGGERS = ("bdb", "pdb", "ipdb", "pudb", "pydevd", "_pydevd", "debugpy")
ENTRY = enter.__code__
ASYNC = CO_COROUTINE | CO_ASYNC_GENERATOR


def exceeded(who: str, limit: Limit, limits: Limits) -> BudgetExceeded:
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


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_machinery(frame: FrameType) -> bool:
    return _package(frame) in _MACHINERY


def may_unwind(frame: FrameType) -> bool:
    """Whether an exception raised in `frame` would cut short only the user's code.

    Whoever awaits a coroutine expects it to raise, so the search ends at the first.
    """
    below: FrameType | None = frame
    while below is not None:
        if below.f_code is ENTRY and below is not frame:
            return True
        if is_machinery(below):
            return False
        if below.f_code.co_flags & ASYNC:
            return True
        below = below.f_back
    return False


def at_landing(frame: FrameType, entries: bool) -> bool:
    """Whether `frame` is at the turn of a loop or, with `entries`, at its first line."""
    loops, first = _landings(frame.f_code)
    if frame.f_lasti in loops:
        return True
    return entries and frame.f_lasti == first and frame.f_code.co_name not in _CLEANUP


@lru_cache(maxsize=512)
def _landings(code: CodeType) -> tuple[frozenset[int], int]:
    bytecode: Any = dis.Bytecode(code)
    listing = list(bytecode)
    following = {this.offset: after for this, after in pairwise(listing)}
    at = {instruction.offset: instruction for instruction in listing}

    def guarded(offset: int) -> bool:
        return any(entry.start <= offset < entry.end for entry in bytecode.exception_entries)

    loops = set()
    for jump in listing:
        if "BACKWARD" not in jump.opname or "NO_INTERRUPT" in jump.opname:
            continue
        # The compiler leaves a `try:` line, and some jumps, outside the enclosing `with` block.
        head = at[jump.argval]
        while head.opname == "NOP" and not guarded(head.offset) and bytecode.exception_entries:
            head = following[head.offset]
        loops.add(head.offset)
        if guarded(jump.offset) or not guarded(head.offset):
            loops.add(jump.offset)
    first = next((following[i.offset].offset for i in listing if i.opname == "RESUME"), -1)
    return frozenset(loops), first


@lru_cache(maxsize=4096)
def silent_loops(code: CodeType) -> frozenset[int]:
    """Jumps to themselves (`while True: pass`), for which Python 3.11 reports no line."""
    if sys.version_info >= (3, 12):
        return frozenset()
    jump, raw = bytes([dis.opmap["JUMP_BACKWARD"], 1]), code.co_code
    if jump not in raw:
        return frozenset()
    return frozenset(at for at in range(0, len(raw), 2) if raw[at : at + 2] == jump)


def is_line(frame: FrameType, event: str) -> bool:
    return event == "line" or (event == "opcode" and frame.f_lasti in silent_loops(frame.f_code))


def trace_silent_loops(frame: FrameType) -> None:
    if silent_loops(frame.f_code):
        frame.f_trace_opcodes = True


def is_debugger(tracer: object) -> bool:
    owner = getattr(tracer, "__self__", tracer)
    modules = [getattr(tracer, "__module__", ""), *(c.__module__ for c in type(owner).__mro__)]
    return any(str(module).startswith(_DEBUGGERS) for module in modules)


def debugging(frame: FrameType | None) -> bool:
    """Whether a debugger is attached to the thread whose innermost frame is `frame`."""
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        return True
    pydevd = sys.modules.get("pydevd")
    if pydevd is not None and getattr(pydevd, "get_global_debugger", lambda: None)() is not None:
        return True
    while frame is not None:
        if _package(frame) in _DEBUGGERS or (frame.f_trace and is_debugger(frame.f_trace)):
            return True
        frame = frame.f_back
    return False


class Afterwards:
    """Set as `f_trace` just before a trace function raises, to run `action` just after.

    Python answers such an exception by switching tracing off and then dropping `f_trace`, which
    makes this finalizer the first chance to switch it on again.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, frame: FrameType, event: str, arg: object) -> None:
        return None

    def __del__(self) -> None:
        self._action()
