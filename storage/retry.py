"""Repeats calls while the store fails, and tells those who have waited too long.

The store fails in two ways. In an outage it is locked, full or unreachable, and every caller waits.
A refusal is any other `StoreError`, such as a damaged page. It may concern one read alone, so it
goes to the caller at once. Background work has no caller, and repeats that too.
"""

import asyncio
import contextvars
import logging
from collections.abc import Awaitable, Callable
from typing import Any, Final, Literal, TypeAlias, TypeVar

from regrow.storage.errors import BatchRefused, Fenced, StoreError, StoreUnavailable

Persistence: TypeAlias = Literal["until_timeout", "through_outages", "forever"]
UNTIL_TIMEOUT: Final = "until_timeout"  # for a user's call
THROUGH_OUTAGES: Final = "through_outages"  # with no timeout, but a refusal is raised
FOREVER: Final = "forever"  # for background work: it fails only once the store is closed

TIMEOUT_SECONDS = 30.0
FIRST_DELAY_SECONDS = 0.01
LONGEST_DELAY_SECONDS = 0.5
BRIEF_TRIES = 6  # which take a third of a second
# Repeated work may go on for days. Once it has lasted this long, it counts as no longer refused.
_RECOVERED_SECONDS = LONGEST_DELAY_SECONDS + 1.0
_EARLY_SECONDS = 0.001  # by which a timer may fire too soon
_LATE_SECONDS = 0.1  # a timer that is later than this shows that the loop was held
_CATCH_UP_SECONDS = 1.0

T = TypeVar("T")
log = logging.getLogger("regrow.store")


def _delay(failures: int) -> float:
    return min(FIRST_DELAY_SECONDS * 2.0 ** min(failures - 1, 16), LONGEST_DELAY_SECONDS)


class StoreRetry:
    def __init__(self, name: str) -> None:
        self.on_outage: list[Callable[[], None]] = []
        self.opening = False
        self._closed = False
        self._name = name
        self._watched: dict[asyncio.Future[Any], float] = {}  # oldest first
        self._failures: dict[object, StoreError] = {}  # of the calls that are failing now
        # Of the work that is being repeated, each with the time at which it lapses.
        self._refusals: dict[object, tuple[StoreError, float]] = {}
        self._calls: dict[object, float] = {}  # when each that is under way began, oldest first
        self._timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()  # never a caller's, which may be an actor's
        self._time = self._loop.time

    @property
    def failure(self) -> StoreError | None:
        return next(iter(self._failures.values()), None)

    @property
    def refusal(self) -> StoreError | None:
        refusals = self._refusals.copy().values()  # any thread may ask
        return next((error for error, until in refusals if self._time() < until), None)

    def latest_call(self) -> object:
        """What stands for the latest of the calls on the store that are under way, or None."""
        return next(reversed(self._calls), None)

    def watch(self, future: asyncio.Future[Any]) -> None:
        if not future.done() and future not in self._watched:
            self.begin_watch(future)
            future.add_done_callback(self.end_watch, context=self._context)

    def begin_watch(self, future: asyncio.Future[Any]) -> None:
        """`watch`, for whoever awaits `future` and so can end the watch without a callback."""
        self._watched[future] = self._time()

    def end_watch(self, future: asyncio.Future[Any]) -> None:
        self._watched.pop(future, None)

    async def retrying(
        self, call: Callable[[], Awaitable[T]], through: type[StoreError] = StoreUnavailable
    ) -> T:
        """Repeat one call on the store for as long as it raises `through`."""
        token, failures = object(), 0
        self._calls[token] = self._time()
        if self._timer is None:
            self._look_in(TIMEOUT_SECONDS)
        try:
            while True:
                try:
                    result = await call()
                except StoreError as error:
                    if isinstance(error, Fenced | BatchRefused) or not isinstance(error, through):
                        raise
                    self._note(token, error)
                else:
                    if token in self._failures and len(self._failures) == 1:
                        log.info("The store %s works again.", self._name)
                    return result
                await asyncio.sleep(_delay(failures := failures + 1))
        finally:
            del self._calls[token]
            self._failures.pop(token, None)

    async def repeating(self, work: Callable[[], Awaitable[T]], *, briefly: bool = False) -> T:
        """Repeat `work`, which may take any time, for as long as it raises a `StoreError`.

        With `briefly`, and while the store is being opened, somebody waits to be told in the end.
        """
        token, failures = object(), 0
        try:
            while True:
                try:
                    return await work()
                except StoreError as error:
                    failures += 1
                    if self._closed or ((briefly or self.opening) and failures >= BRIEF_TRIES):
                        raise
                    if self.refusal is None and not self._failures:
                        log.warning("Background work waits, and regrow keeps trying. %s", error)
                    self._refusals[token] = error, self._time() + _RECOVERED_SECONDS
                await asyncio.sleep(_delay(failures))
        finally:
            self._refusals.pop(token, None)

    def close(self) -> None:
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()

    def _look_in(self, seconds: float) -> None:
        due = self._time() + seconds
        self._timer = self._loop.call_later(seconds, self._wake, due, context=self._context)

    def _wake(self, due: float) -> None:
        if self._time() - due > _LATE_SECONDS:  # the store's answer may be waiting for its turn
            self._timer = self._loop.call_later(
                _CATCH_UP_SECONDS, self._look, context=self._context
            )
        else:
            self._look()

    def _look(self) -> None:
        """Deal with overdue calls. They share a timer, since one each would slow every commit."""
        self._timer = None
        now, waits = self._time(), []
        for token, began in self._calls.items():
            if (left := began + TIMEOUT_SECONDS - now) > _EARLY_SECONDS:
                waits.append(left)
                break
            if token not in self._failures:
                self._note(token, StoreUnavailable(f"The store {self._name} does not answer."))
            waits.append(self._expire(now, self._failures[token]))
        if waits:
            self._look_in(min(waits))

    def _note(self, token: object, error: StoreError) -> None:
        if not self._failures:
            log.warning("%s regrow keeps trying.", error)
            for observer in self.on_outage:
                observer()
        self._failures[token] = error

    def _expire(self, now: float, cause: StoreError) -> float:
        """Fail the futures that are old enough, and return the seconds until the next may be."""
        for future, since in self._watched.items():
            left = since + TIMEOUT_SECONDS - now
            if left > _EARLY_SECONDS:
                return max(left, 0.01)
            if not future.done():
                error = StoreError(
                    f"Not confirmed after {TIMEOUT_SECONDS:g} s, though a write may still land. "
                    f"{cause}"
                )
                error.__cause__ = cause
                future.set_exception(error)
        return TIMEOUT_SECONDS
