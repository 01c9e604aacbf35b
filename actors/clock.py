"""Time, in one replaceable place, and timers that never fire early."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from typing import Protocol

# uvloop counts whole milliseconds, and runs a shorter timer at once.
_TICK = 0.001
# No loop takes an arbitrarily distant timer, so a long one goes in stages.
_LONGEST_STAGE = 365 * 86_400.0
_LONGEST_NAP = 30.0  # the wall clock may be set forward meanwhile


class Cancellable(Protocol):
    """A timer, task or subscription. Cancelling one twice, or after its end, does nothing."""

    def cancel(self) -> None: ...


class Clock:
    """The machine's time. A simulation overrides its readings."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.wall: Callable[[], float] = time.time  # seconds since 1970; it may be set back
        self.monotonic: Callable[[], float] = time.monotonic
        self.ticks: Callable[[], float] = time.perf_counter  # measures slices
        # A callback must not run as, or keep alive, whichever actor happened to arm it.
        self.context = contextvars.copy_context()

    def stamp(self) -> int:
        """Microseconds since 1970, by which the mail of different processes is put in order."""
        return int(self.wall() * 1e6)

    def nap_until(self, wall: float, simulated: bool) -> float:
        """How long to sleep before looking again whether the time `wall` has come."""
        left = max(0.0, wall - self.wall())
        # Seconds since 1970 are coarser than a short delay, which could otherwise never pass.
        return left + 1e-6 if simulated else min(left, _LONGEST_NAP)

    def call_soon(self, callback: Callable[[], object]) -> Cancellable:
        return self.loop.call_soon(callback, context=self.context)

    def call_later(self, delay: float, callback: Callable[[], object]) -> Cancellable:
        return _Timer(self, delay, callback)

    async def sleep(self, delay: float) -> None:
        due = self.monotonic() + delay
        await asyncio.sleep(min(delay, _LONGEST_STAGE))
        while (left := due - self.monotonic()) > 0:
            await asyncio.sleep(min(max(left, _TICK), _LONGEST_STAGE))

    async def sleep_idle(self, delay: float) -> None:
        """The pause of upkeep that never ends, and that a simulation does not go on for."""
        await self.sleep(delay)


class _Timer:
    __slots__ = ("_clock", "_due", "_callback", "_handle")

    def __init__(self, clock: Clock, delay: float, callback: Callable[[], object]) -> None:
        self._clock = clock
        self._due = clock.monotonic() + delay
        self._callback = callback
        self._arm(delay)

    def _arm(self, delay: float) -> None:
        clock = self._clock
        stage = min(delay, _LONGEST_STAGE)
        self._handle = clock.loop.call_later(stage, self._fire, context=clock.context)

    def _fire(self) -> None:
        left = self._due - self._clock.monotonic()
        if left > 0:
            self._arm(max(left, _TICK))
        else:
            self._callback()

    def cancel(self) -> None:
        self._handle.cancel()
