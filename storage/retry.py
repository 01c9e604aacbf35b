"""Repeats calls while the store fails, and tells those who have waited too long.

The store fails in two ways. In an outage it is locked, full or unreachable, and every caller waits.
A refusal is any other `StoreError`, such as a damaged page. It may concern one read alone, so it
goes to the caller at once. Background work has no caller, and repeats that too.
"""

import asyncio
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

T = TypeVar("T")
log = logging.getLogger("regrow.store")


async def _repeat(call: Callable[[], Awaitable[T]], failed: Callable[[StoreError, int], None]) -> T:
    """Call until it works, at growing intervals, or until `failed` raises."""
    failures, delay = 0, FIRST_DELAY_SECONDS
    while True:
        try:
            return await call()
        except StoreError as error:
            failed(error, failures := failures + 1)
        await asyncio.sleep(delay)
        delay = min(delay * 2, LONGEST_DELAY_SECONDS)


class StoreRetry:
    def __init__(self, name: str) -> None:
        self.on_outage: list[Callable[[], None]] = []
        self.opening = False
        self.closed = False
        self._name = name
        self._watched: dict[asyncio.Future[Any], float] = {}  # oldest first
        self._failures: dict[object, StoreError] = {}  # of the calls that are failing now
        # Of the work that is being repeated, each with the time at which it lapses.
        self._refusals: dict[object, tuple[StoreError, float]] = {}
        self._time = asyncio.get_running_loop().time

    @property
    def failure(self) -> StoreError | None:
        return next(iter(self._failures.values()), None)

    @property
    def refusal(self) -> StoreError | None:
        refusals = self._refusals.copy().values()  # any thread may ask
        return next((error for error, until in refusals if self._time() < until), None)

    def watch(self, future: asyncio.Future[Any]) -> None:
        if not future.done() and future not in self._watched:
            self._watched[future] = future.get_loop().time()
            future.add_done_callback(self._watched.pop)

    async def retrying(
        self, call: Callable[[], Awaitable[T]], through: type[StoreError] = StoreUnavailable
    ) -> T:
        """Repeat one call on the store for as long as it raises `through`."""
        loop, token = asyncio.get_running_loop(), object()
        timer: asyncio.TimerHandle

        def failed(error: StoreError, failures: int) -> None:
            if isinstance(error, Fenced | BatchRefused) or not isinstance(error, through):
                raise error
            self._note(token, error)

        def overdue() -> None:
            nonlocal timer
            if token not in self._failures:
                self._note(token, StoreUnavailable(f"The store {self._name} does not answer."))
            timer = loop.call_later(self._expire(loop.time(), self._failures[token]), overdue)

        timer = loop.call_later(TIMEOUT_SECONDS, overdue)
        try:
            result = await _repeat(call, failed)
            if token in self._failures and len(self._failures) == 1:
                log.info("The store %s works again.", self._name)
            return result
        finally:
            timer.cancel()
            self._failures.pop(token, None)

    async def repeating(self, work: Callable[[], Awaitable[T]], *, briefly: bool = False) -> T:
        """Repeat `work`, which may take any time, for as long as it raises a `StoreError`.

        With `briefly`, and while the store is being opened, somebody waits to be told in the end.
        """

        def failed(error: StoreError, failures: int) -> None:
            if self.closed or ((briefly or self.opening) and failures >= BRIEF_TRIES):
                raise error
            if self.refusal is None and not self._failures:
                log.warning("Background work waits, and regrow keeps trying. %s", error)
            self._refusals[failed] = error, self._time() + _RECOVERED_SECONDS

        try:
            return await _repeat(work, failed)
        finally:
            self._refusals.pop(failed, None)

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
            if left > 0.001:  # timers can fire a little early
                return max(left, 0.01)
            if not future.done():
                error = StoreError(
                    f"Not confirmed after {TIMEOUT_SECONDS:g} s, though a write may still land. "
                    f"{cause}"
                )
                error.__cause__ = cause
                future.set_exception(error)
        return TIMEOUT_SECONDS
