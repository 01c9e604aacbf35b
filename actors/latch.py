"""A one-time outcome that many may wait for, and that a cancelled waiter cannot spoil."""

import asyncio
from collections.abc import Callable, Generator
from typing import Any, TypeAlias

Outcome: TypeAlias = BaseException | None


class Latch:
    """Opens once, with an error or `None`. The error is returned to waiters, never raised."""

    __slots__ = ("_callbacks", "outcome")

    def __init__(self) -> None:
        self._callbacks: dict[Callable[[Outcome], object], None] | None = {}
        self.outcome: Outcome = None

    @classmethod
    def opened(cls, outcome: Outcome) -> "Latch":
        latch = cls()
        latch.open(outcome)
        return latch

    def open(self, outcome: Outcome = None) -> None:
        callbacks, self._callbacks = self._callbacks, None
        if callbacks is not None:
            self.outcome = outcome
            for callback in callbacks:
                callback(outcome)

    def then(self, callback: Callable[[Outcome], object]) -> None:
        if self._callbacks is None:
            callback(self.outcome)
        else:
            self._callbacks[callback] = None

    def forget(self, callback: Callable[[Outcome], object]) -> None:
        if self._callbacks is not None:
            self._callbacks.pop(callback, None)

    def future(self) -> asyncio.Future[Outcome]:
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

        def resolve(outcome: Outcome) -> None:
            if not future.done():
                future.set_result(outcome)

        self.then(resolve)
        if not future.done():
            future.add_done_callback(lambda _: self.forget(resolve))
        return future

    def __await__(self) -> Generator[Any, None, Outcome]:
        return (yield from self.future().__await__())


async def passed(latch: Latch | None) -> Outcome:
    """Wait for `latch`. `None` stands for a change that went through at once."""
    return None if latch is None else await latch
