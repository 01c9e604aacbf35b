"""Repeating calls while the store fails, and telling those who have waited too long."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from regrow.storage.errors import BatchRefused, Fenced, StoreError, StoreUnavailable

PATIENCE_SECONDS = 30.0
FIRST_PAUSE_SECONDS = 0.01
LONGEST_PAUSE_SECONDS = 0.5

T = TypeVar("T")
log = logging.getLogger("regrow.store")


class Patience:
    def __init__(self, name: str) -> None:
        self.on_outage: list[Callable[[], None]] = []
        self._name = name
        self._watched: dict[asyncio.Future[Any], float] = {}  # oldest first
        self._failures: dict[object, StoreError] = {}  # of the calls that are failing now

    @property
    def failure(self) -> StoreError | None:
        return next(iter(self._failures.values()), None)

    def watch(self, future: asyncio.Future[Any]) -> None:
        if not future.done() and future not in self._watched:
            self._watched[future] = future.get_loop().time()
            future.add_done_callback(self._watched.pop)

    async def persist(
        self, call: Callable[[], Awaitable[T]], through: type[StoreError] = StoreUnavailable
    ) -> T:
        """Repeat `call` for as long as it raises `through`."""
        loop, token, pause = asyncio.get_running_loop(), object(), FIRST_PAUSE_SECONDS

        timer: asyncio.TimerHandle

        def overdue() -> None:
            nonlocal timer
            if token not in self._failures:
                self._note(token, StoreUnavailable(f"The store {self._name} does not answer."))
            timer = loop.call_later(self._expire(loop.time(), self._failures[token]), overdue)

        timer = loop.call_later(PATIENCE_SECONDS, overdue)
        try:
            while True:
                try:
                    result = await call()
                except (Fenced, BatchRefused):
                    raise
                except through as error:
                    self._note(token, error)
                else:
                    if token in self._failures and len(self._failures) == 1:
                        log.info("The store %s works again.", self._name)
                    return result
                await asyncio.sleep(pause)
                pause = min(pause * 2, LONGEST_PAUSE_SECONDS)
        finally:
            timer.cancel()
            self._failures.pop(token, None)

    def _note(self, token: object, error: StoreError) -> None:
        if not self._failures:
            log.warning("%s regrow keeps trying.", error)
            for observer in self.on_outage:
                observer()
        self._failures[token] = error

    def _expire(self, now: float, cause: StoreError) -> float:
        """Fail the futures that are old enough, and return the seconds until the next may be."""
        for future, since in self._watched.items():
            left = since + PATIENCE_SECONDS - now
            if left > 0.001:  # timers can fire a little early
                return max(left, 0.01)
            if not future.done():
                error = StoreError(
                    f"Not confirmed after {PATIENCE_SECONDS:g} s, though a write may still land. "
                    f"{cause}"
                )
                error.__cause__ = cause
                future.set_exception(error)
        return PATIENCE_SECONDS
