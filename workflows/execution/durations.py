"""How long each step usually takes, by which a graph starts its longest path first."""

from regrow.actors.clock import Clock
from regrow.storage.retry import FOREVER
from regrow.storage.table import Query
from regrow.storage.tables.runs import DURATIONS, DurationRow
from regrow.storage.writer import Writer

_WEIGHT = 0.3  # of the latest attempt in a step's average
_SAVE_EVERY = 10.0
_MOST_STEPS = 10_000  # names made on the fly must not fill the memory


class Durations:
    """A moving average of each step's successful attempts, in seconds."""

    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer = writer
        self._clock = clock
        self._seconds: dict[str, float] = {}
        self._changed: dict[str, None] = {}
        self._saved = -_SAVE_EVERY

    async def load(self) -> None:
        rows = await self._writer.select(Query(DURATIONS, limit=_MOST_STEPS), retry=FOREVER)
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
