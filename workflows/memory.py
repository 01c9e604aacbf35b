"""What is remembered of steps across runs: cached results, and how long they take."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress

from regrow.actors.clock import Clock
from regrow.storage.codec import Signature
from regrow.storage.errors import EncodingError
from regrow.storage.table import Query
from regrow.storage.tables.runs import CACHE, DURATIONS, CacheRow, DurationRow
from regrow.storage.writer import Writer
from regrow.workflows.journal import Call
from regrow.workflows.steps import StepSpec

_WEIGHT = 0.3  # of the latest attempt in a step's average
_SAVE_EVERY = 10.0
_MOST_STEPS = 10_000  # names made on the fly must not fill the memory


class Cache:
    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer = writer
        self._clock = clock

    def look_up(
        self,
        step: StepSpec,
        signature: Signature,
        call: Call,
        then: Callable[[CacheRow | None], object],
    ) -> None:
        def fetched(future: "asyncio.Future[CacheRow | None]") -> None:
            row = None if future.cancelled() or future.exception() else future.result()
            if row is not None and self._clock.wall() < min(row.expires, row.created + lifetime):
                with suppress(EncodingError):  # a result that no longer fits is a miss
                    signature.result.decode(row.result, "A cached result")
                    then(row)
                    return
            then(None)

        lifetime = step.cache or 0.0
        found = self._writer.fetch(CACHE, _digest(step, signature, call))
        found.add_done_callback(fetched, context=self._clock.context)

    def keep(self, step: StepSpec, signature: Signature, call: Call, result: bytes) -> None:
        now = self._clock.wall()
        digest = _digest(step, signature, call)
        self._writer.put(CACHE, CacheRow(digest, step.name, result, now, now + (step.cache or 0.0)))


def _digest(step: StepSpec, signature: Signature, call: Call) -> str:
    """The same in every process, which a fingerprint's hash is not."""
    text = _spell((step.name, signature.fingerprint(call.arguments or b"")))
    return hashlib.sha256(text.encode()).hexdigest()


def _spell(mark: object) -> str:
    if isinstance(mark, frozenset):
        return "{" + ",".join(sorted(map(_spell, mark))) + "}"
    if isinstance(mark, tuple):
        return "(" + ",".join(map(_spell, mark)) + ")"
    return hex(mark) if type(mark) is int else ascii(mark)


class Durations:
    """A moving average of each step's successful attempts, in seconds."""

    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer = writer
        self._clock = clock
        self._seconds: dict[str, float] = {}
        self._changed: dict[str, None] = {}
        self._saved = -_SAVE_EVERY

    async def load(self) -> None:
        rows = await self._writer.select(Query(DURATIONS, limit=_MOST_STEPS), patient=True)
        self._seconds = {row.step: row.seconds for row in rows} | self._seconds

    def get(self, step: str) -> float | None:
        return self._seconds.get(step)

    def add(self, step: str, seconds: float) -> None:
        before = self._seconds.get(step)
        if before is not None or len(self._seconds) < _MOST_STEPS:
            self._seconds[step] = (
                seconds if before is None else before + _WEIGHT * (seconds - before)
            )
            self._changed[step] = None

    def save(self, *, now: bool = False) -> None:
        if self._changed and (now or self._clock.monotonic() - self._saved >= _SAVE_EVERY):
            self._saved = self._clock.monotonic()
            for step in self._changed:
                self._writer.put(DURATIONS, DurationRow(step, self._seconds[step]))
            self._changed.clear()
