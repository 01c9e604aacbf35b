"""What the layers below the watchdog know of it: its interrupt, and the clean-up that it spares.

Bytecode has no mark for a `finally`. But the compiler makes one copy of it for exceptions, which
the exception table shows, and the other copies have the same line numbers.
"""

import asyncio
import dis
import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from regrow.actors.clock import Cancellable, Clock
from regrow.actors.compat import awaited_by
from regrow.actors.errors import BudgetExceeded

GRACE = 1.0  # seconds that clean-up has to finish in

_T = TypeVar("_T")
_MOST_CODES = 2048
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_WRAPPERS = frozenset({"async_generator_asend", "anext_awaitable", "coroutine_wrapper"})
_EXITS = frozenset({"__exit__", "__aexit__", "__del__", "release", "close", "aclose"})


class Interrupt(BaseException):
    """Raised in code that is over its budget. `except Exception` does not catch it."""

    def __init__(self, reason: BudgetExceeded | str) -> None:
        super().__init__(str(reason))
        self.overrun = reason if isinstance(reason, BudgetExceeded) else None


def enter(function: Callable[..., _T], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> _T:
    """Call plain user code. This frame marks the place down to which an interrupt may unwind."""
    return function(*args, **kwargs) if kwargs else function(*args)  # which copies no dict


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_installed(frame: FrameType) -> bool:
    """Whether it is of an installed package or of the standard library."""
    file = str(frame.f_globals.get("__file__"))
    if "site-packages" in file or "dist-packages" in file:
        return True
    return file.startswith(_STANDARD_LIBRARY) and package(frame) in sys.stdlib_module_names


def once_per_code(analyse: Callable[[CodeType], _T]) -> Callable[[CodeType], _T]:
    """A cache by identity, since hashing a code object reads all of it."""
    known: dict[int, tuple[CodeType, _T]] = {}

    def cached(code: CodeType) -> _T:
        if (found := known.get(id(code))) is None:
            if len(known) >= _MOST_CODES:
                known.clear()
            found = known[id(code)] = code, analyse(code)
        return found[1]

    return cached


def disassemble(code: CodeType) -> tuple[dict[int, dis.Instruction], dict[int, int]]:
    """The instructions by offset, and the offset to which an exception in each one goes."""
    bytecode: Any = dis.Bytecode(code)
    handlers = {
        offset: entry.target
        for entry in bytecode.exception_entries
        for offset in range(entry.start, entry.end, 2)
    }
    return {instruction.offset: instruction for instruction in bytecode}, handlers


class Lines(NamedTuple):
    handling: frozenset[int]  # those of `finally` and `except` blocks
    managing: frozenset[int]  # those on which a `with` enters and leaves its manager


@once_per_code
def cleanup_lines(code: CodeType) -> Lines:
    if not code.co_exceptiontable:
        return Lines(frozenset(), frozenset())
    at, handlers = disassemble(code)
    exits = [offset for offset in at if at[offset].opname == "WITH_EXCEPT_START"]
    of_with = {offset - 2 for offset in exits} | {handlers.get(offset) for offset in exits}

    def is_handling(offset: int) -> bool:
        # The handler of a `try` starts with PUSH_EXC_INFO, and has one of its own that starts with
        # COPY. Code from which an exception reaches the second without the first is in the first.
        depth = 0
        while depth >= 0 and offset in handlers:
            offset = handlers[offset]
            if offset not in of_with:
                depth += {"PUSH_EXC_INFO": 1, "COPY": -1}.get(at[offset].opname, 0)
        return depth < 0

    def lines(offsets: Any) -> frozenset[int]:
        places = (at[offset].positions for offset in offsets)
        return frozenset(place.lineno for place in places if place and place.lineno)

    return Lines(lines(filter(is_handling, at)), lines(exits))


def is_cleaning(frame: FrameType, line: int | None = None) -> bool:
    """Whether `frame` is in a `finally` or an `except` block, or in a method such as `close`."""
    code = frame.f_code
    if code.co_name in _EXITS:
        return True
    handling = cleanup_lines(code).handling
    return bool(handling) and (line or frame.f_lineno) in handling


def is_managing(frame: FrameType) -> bool:
    """Whether `frame` is making, entering or leaving the manager of a `with`."""
    managing = cleanup_lines(frame.f_code).managing
    return bool(managing) and frame.f_lineno in managing


def _first(work: object, *names: str) -> Any:
    return next(filter(None, (getattr(work, name, None) for name in names)), None)


def _frame_of(work: object) -> FrameType | None:
    frame: FrameType | None = _first(work, "cr_frame", "gi_frame", "ag_frame")
    return frame


def stack_of(outermost: object) -> Iterator[tuple[Any, FrameType]]:
    """A suspended coroutine and all that it awaits, outermost first, each with its frame."""
    work = outermost
    seen: set[FrameType] = set()
    while (frame := _frame_of(work)) is not None and frame not in seen:
        yield work, frame
        seen.add(frame)
        awaited = _first(work, "cr_await", "gi_yieldfrom", "ag_await")
        if awaited is None:  # the scheduler and the meter step a handler by hand, from a variable
            kinds = type(work), type(outermost)
            awaited = next((each for each in frame.f_locals.values() if type(each) in kinds), None)
        while type(awaited).__name__ in _WRAPPERS:  # only the garbage collector sees into these
            awaited = gc.get_referents(awaited)[0]
        work = awaited


def _awaits_cleanup(task: "asyncio.Task[Any]") -> bool:
    return any(is_cleaning(frame) for _, frame in stack_of(task.get_coro()))


class AfterCleanup:
    """Calls `action` once `task` waits outside clean-up or is done, and within `GRACE` seconds."""

    def __init__(self, task: "asyncio.Task[Any]", clock: Clock, action: Callable[[], None]) -> None:
        self._task = task
        self._clock = clock
        self._action: Callable[[], None] | None = action
        self._limit: Cancellable = clock.call_later(GRACE, self._act)

    def start(self) -> None:
        if asyncio.current_task(self._clock.loop) is self._task:
            self._clock.call_soon(self._look)  # where it will wait is not known yet
        else:
            self._look()

    def _look(self, _: object = None) -> None:
        if self._action is None:
            return
        if not _awaits_cleanup(self._task):
            self._act()
        # Either way, this runs right after the task's next step, which was asked for first.
        elif (waiter := awaited_by(self._task)) is not None:
            waiter.add_done_callback(self._look, context=self._clock.context)
        else:
            self._clock.call_soon(self._look)

    def _act(self) -> None:
        action = self._action
        self.cancel()
        if action is not None:
            action()

    def cancel(self) -> None:
        self._action = None
        self._limit.cancel()
