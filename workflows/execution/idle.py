"""How long a run that only waits stays in memory, and which of them go first when many do."""

from collections import OrderedDict
from collections.abc import Iterator

from regrow.workflows.store.journal import Journal

# Any run stays for a moment, since the next signal is often close behind.
LINGER = 0.2
LINGER_PER_CALL = 0.001
MOST_IDLE = 1_000
# One whose replay is costly stays much longer, if there is room.
COSTLY_CALLS = 100
COSTLY_LINGER_PER_CALL = 1.0
LONGEST_LINGER = 3_600.0
MOST_COSTLY_BYTES = 50_000_000
# What a run holds beside its values. An open call has a task of the body waiting for it, at worst.
_RUN_BYTES, _CALL_BYTES, _OPEN_CALL_BYTES = 10_000, 500, 3_500


class IdleRuns:
    """Their ids, the longest idle first. A flood of cheap runs pushes out no costly one."""

    def __init__(self) -> None:
        self._cheap: OrderedDict[str, None] = OrderedDict()
        self._costly: OrderedDict[str, int] = OrderedDict()  # with an estimate of their bytes
        self._bytes = 0

    def add(self, id: str, journal: Journal, tasks: int) -> float:
        """Returns the seconds for which the run may stay.

        A library in a body may make dozens of `tasks` and futures for each call that is recorded.
        """
        calls = max(len(journal.calls), tasks)
        size = _RUN_BYTES + journal.size + calls * _CALL_BYTES
        size += len(journal.open) * _OPEN_CALL_BYTES
        if calls < COSTLY_CALLS or size > MOST_COSTLY_BYTES:
            self._cheap[id] = None
            return LINGER + LINGER_PER_CALL * calls
        self._costly[id] = size
        self._bytes += size
        return min(COSTLY_LINGER_PER_CALL * calls, LONGEST_LINGER)

    def discard(self, id: str) -> None:
        self._cheap.pop(id, None)
        self._bytes -= self._costly.pop(id, 0)

    def take_excess(self) -> Iterator[str]:
        """Remove those that there is no room for, one by one."""
        while len(self._cheap) > MOST_IDLE or self._bytes > MOST_COSTLY_BYTES:
            id = next(iter(self._cheap if len(self._cheap) > MOST_IDLE else self._costly))
            self.discard(id)
            yield id

    def clear(self) -> None:
        self._cheap.clear()
        self._costly.clear()
        self._bytes = 0
