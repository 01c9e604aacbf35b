"""The log that tells the readers in every process which streams have changed.

The database numbers its rows in the order of their commits. So one query finds all that is new,
however many streams are followed.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress

from regrow.actors.system import System
from regrow.storage.errors import StoreError
from regrow.storage.table import Query
from regrow.storage.tables.streams import STREAM_NEWS, StreamNewsRow
from regrow.storage.writer import Writer

END = ""  # in place of a stream's name: the run has ended
KEPT = 5_000  # a process that falls further behind wakes all its readers
_PRUNE_EVERY = 1_000
_PRUNED_AT_ONCE = 5_000

NEWEST = Query(STREAM_NEWS, order=("number",), descending=True, limit=1)


def subject_of(run: str, stream: str) -> int:
    """Part of the store's format. Two that are equal only cost a reader a look."""
    return zlib.crc32(f"{run}\0{stream}".encode())


class StreamNews:
    """Whoever appends also prunes, so that a runtime with no streams has nothing to do."""

    def __init__(self, system: System, writer: Writer) -> None:
        self._system = system
        self._writer = writer
        self.on_commit: Callable[[], object] | None = None
        self._batch = 0
        self._in_batch: set[tuple[str, str]] = set()
        self._until_pruning = 1
        self._pruning = False

    def append(self, run: str, stream: str) -> None:
        """Call it after handing over the write that it tells of."""
        writer = self._writer
        if self._batch != writer.handed:
            self._batch, self._in_batch = writer.handed, set()
            writer.after(self._committed)
        if (run, stream) not in self._in_batch:
            self._in_batch.add((run, stream))
            writer.append(STREAM_NEWS, StreamNewsRow(0, subject_of(run, stream)))
            self._until_pruning -= 1

    def _committed(self) -> None:
        if self.on_commit is not None:
            self.on_commit()
        if self._until_pruning <= 0 and not (self._pruning or self._system.closing):
            self._until_pruning, self._pruning = _PRUNE_EVERY, True
            self._system.task(self._prune())

    async def _prune(self) -> None:
        writer = self._writer
        with suppress(StoreError):  # the writer reports an outage
            for newest in await writer.select(NEWEST):
                old = Query(
                    STREAM_NEWS, [("number", "<=", newest.number - KEPT)], ("number",),
                    limit=_PRUNED_AT_ONCE,
                )  # fmt: skip
                rows = await writer.select(old)
                for row in rows:
                    writer.delete(STREAM_NEWS, row.number)
                if len(rows) == _PRUNED_AT_ONCE:
                    self._until_pruning = 0
        self._pruning = False
