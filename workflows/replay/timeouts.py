"""The timers of a body's event loop that are no sleeps: timeouts, and `call_later`.

Most are cancelled before they fire, and the body learns nothing from those. So their records are
owed by no replay and have no outcome to deliver, and a deploy may add or remove them. One that
has fired is an outcome like any other, and fires at the same point of every replay.
"""

import asyncio
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import Context
from typing import TYPE_CHECKING, Any

from regrow.actors.compat import move_deadline
from regrow.workflows.replay.matching import traits_of
from regrow.workflows.replay.request import Request
from regrow.workflows.replay.sites import is_users
from regrow.workflows.store.journal import OPEN, Call

if TYPE_CHECKING:
    from regrow.workflows.replay.body import Body

_LIBRARIES = ("asyncio.", "anyio.")

# What a timer and its record may agree in, from the strongest on. A deploy that adds a timeout
# moves the lines of the others, so the length counts for more than the line.
_TRAITS = [
    (*task, *timer)
    for task in (("branch",), ("frozen",), ())
    for timer in (("delay", "site"), ("delay",), ("site",), ())
]
_MADE_TOGETHER = [("name", "after", *by) for by in _TRAITS]
_EQUALLY_LONG = [by for by in _MADE_TOGETHER if "delay" in by]
_TWINS: list[tuple[str, ...]] = [("name", "after", "delay", "site")]
_MOVED = [("name", *by) for by in _TRAITS if "delay" in by]


class Timeout(Request):
    """It is also the handle that `call_at` returns, so its cancel takes effect at once."""

    __slots__ = ("_when", "_callback", "_args", "_context", "twin")

    def __init__(
        self,
        body: "Body",
        site: str | None,
        when: float,
        callback: Callable[..., object],
        args: tuple[Any, ...],
        context: Context,
    ) -> None:
        name = "timeout" if _is_of_a_library(getattr(callback, "__module__", None)) else "timer"
        super().__init__(body, "timeout", name, site, delay=when - body.loop.now)
        self._when, self._callback, self._args, self._context = when, callback, args, context
        self.twin: Call | None = None  # its record, if that says that it was cancelled

    def when(self) -> float:
        return self._when

    def cancel(self, msg: object = None) -> bool:
        if not self.withdrawn:
            self.withdrawn = True
            if (timeouts := self.body.timeouts) is not None:
                timeouts.remove(self)
        return True

    def cancelled(self) -> bool:
        return self.withdrawn

    def launch(self) -> bool:
        return not (self.withdrawn and self.call is None) and super().launch()

    def fire(self) -> None:
        self.body.loop.call_soon(self._call_back, context=self._context)

    def _call_back(self) -> None:
        # It keeps the time at which it was set, though a deploy may have made it longer since.
        now = self.body.loop.now
        if self._when <= now or not move_deadline(self._callback, now):
            self._callback(*self._args)


class Timeouts:
    """Those of one body, and which record each of them has."""

    def __init__(self, body: "Body", records: Iterable[Call] = ()) -> None:
        self._body = body
        self.live: dict[Timeout, None] = {}
        self._new: list[Timeout] = []  # since the body was last at rest
        self._unclaimed: dict[int, dict[Call, None]] = {}  # by `made_after`
        # Open records whose timer, of the same length, has ended. As a rule only that end has yet
        # to be stored, so no timer of another length may take one.
        self._ended: set[Call] = set()
        for call in records:
            self._release(call)
        self._caught_up = not self._unclaimed
        self._fired: dict[str | None, int] = {}  # the number of the latest at each site

    def _release(self, call: Call) -> None:
        self._unclaimed.setdefault(call.made_after, {})[call] = None

    def add(self, timeout: Timeout) -> None:
        self.live[timeout] = None
        self._body.fresh.append(timeout)
        if not self._caught_up:
            self._new.append(timeout)

    def remove(self, timeout: Timeout) -> None:
        if self.live.pop(timeout, True) or (call := timeout.call) is None:
            return
        del self._body.waiting[call.number]
        if self._caught_up:
            self._body.withdrawn.append(timeout)
        else:  # the record says otherwise, so it may be another's
            timeout.call = None
            self._release(call)
            if call.status in OPEN and traits_of(call)["delay"] == traits_of(timeout)["delay"]:
                self._ended.add(call)

    def cancel_all(self) -> None:
        for timeout in list(self.live):
            timeout.cancel()

    def match(self) -> None:
        """The body is at rest. Find the records of those that it has set since it last was."""
        if self._caught_up:
            return
        new, self._new = [one for one in self._new if one in self.live], []
        if new and (records := self._unclaimed.get(new[0].made_after)):
            self._claim(new, list(records), _MADE_TOGETHER)
        if self._body.outcomes:
            return
        self._claim_elsewhere(self._open_records())
        self._caught_up = True
        for call in self._open_records():  # a deploy has removed them
            removed = Request(self._body, call.kind.name, call.name, call.site)
            removed.call, removed.launched = call, True
            self._body.withdrawn.append(removed)
        self._unclaimed.clear()
        self._ended.clear()

    def _open_records(self) -> list[Call]:
        return [call for some in self._unclaimed.values() for call in some if call.status in OPEN]

    def _claim(self, timers: list[Timeout], calls: list[Call], by: list[tuple[str, ...]]) -> None:
        for timeout, call in _pairs(timers, calls, by):
            del self._unclaimed[call.made_after][call]
            if call.status == "cancelled":
                timeout.twin = call
            else:
                timeout.bind(call)

    def _claim_elsewhere(self, calls: list[Call]) -> None:
        """For records that went to a timer which looks the same, or whose timer has moved."""
        for among, has_twin, by in (
            ([call for call in calls if call in self._ended], False, _EQUALLY_LONG),
            ([call for call in calls if call not in self._ended], False, _MADE_TOGETHER),
            (calls, True, _TWINS),
            (calls, False, _MOVED),
        ):
            left = [call for call in among if call in self._unclaimed[call.made_after]]
            free = [one for one in self.live if one.call is None and bool(one.twin) == has_twin]
            self._claim(free, left, by)

    def take(self, call: Call) -> Timeout | None:
        """The timer to fire for this outcome. None if the body has not set it."""
        waiting = self._body.waiting
        if call.number not in waiting:
            self._claim_elsewhere([call])
        if not isinstance(timeout := waiting.pop(call.number, None), Timeout):
            return None
        del self.live[timeout]
        self._fired[timeout.site] = call.number
        return timeout

    def behind(self, error: BaseException) -> int | None:
        """The number of the timeout that `error` reports, or 0 for one that was over when set."""
        if type(error) is not TimeoutError:
            return None
        lines = list(traceback.walk_tb(error.__traceback__))
        if not lines or not _is_of_a_library(lines[-1][0].f_globals.get("__name__")):
            return None
        site = None  # as `user_site` gave it for the timer
        for frame, line in lines:
            if is_users(frame.f_globals.get("__name__")):
                site = f"{frame.f_code.co_filename}:{line}"
        return self._fired.get(site) or max(self._fired.values(), default=0)


def _is_of_a_library(module: str | None) -> bool:
    return f"{module}.".startswith(_LIBRARIES)


def _traits(one: Call | Request) -> dict[str, Hashable]:
    return traits_of(one) | {"name": one.name, "after": one.made_after}


def _pairs(
    timers: list[Timeout], calls: list[Call], preferences: list[tuple[str, ...]]
) -> Iterator[tuple[Timeout, Call]]:
    """All at once, so that none takes the record that another fits better."""
    if not timers or not calls:
        return
    wanting = {timeout: _traits(timeout.twin or timeout) for timeout in timers}
    free = {call: _traits(call) for call in calls}
    for by in preferences:
        index: dict[Hashable, deque[Call]] = {}
        for call, traits in free.items():
            index.setdefault(tuple(map(traits.get, by)), deque()).append(call)
        for timeout, traits in list(wanting.items()):
            if agreeing := index.get(tuple(map(traits.get, by))):
                call = agreeing.popleft()
                del wanting[timeout], free[call]
                yield timeout, call
        if not wanting or not free:
            return


def wake_sleeper(sleeper: "asyncio.Future[Any]", result: object, sleep: Request) -> None:
    """End an `asyncio.sleep` as its recorded sleep has ended."""
    if sleep.cancelled():
        sleeper.cancel()
    elif not sleeper.done():
        sleeper.set_result(result)


def first_time(stored: float | None, calls: Iterable[Call], now: float) -> float:
    """What a body's clock says before its first outcome. It is stored once a body has read it."""
    if (first := next(iter(calls), None)) is None:
        return now
    return stored or first.started or first.ended or now
