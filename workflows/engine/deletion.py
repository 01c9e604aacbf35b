"""Deletes a run that has ended and its children, from memory and from the store, in one commit."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from regrow.actors.errors import Conflict, NotFound
from regrow.storage.table import Key, Table
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.execution.execution import Execution
from regrow.workflows.execution.host import RunHost
from regrow.workflows.store import deleting
from regrow.workflows.store.commands import check_ended
from regrow.workflows.store.reading import missing
from regrow.workflows.store.records import FINAL
from regrow.workflows.store.removal import remove_run


class RunsInMemory(Protocol):
    """`LoadedRuns` says what each method does."""

    @property
    def runs(self) -> Mapping[str, Execution]: ...

    async def next_change(self) -> None: ...

    def catch_up(self, id: str) -> asyncio.Future[None] | None: ...

    def unpinned(self, id: str) -> AbstractContextManager[None]: ...


class Deletion:
    """Both methods run within one visit of the run, so no other command comes between them."""

    def __init__(
        self, host: RunHost, loaded: RunsInMemory, release_held: Callable[[str], None], id: str
    ) -> None:
        self._host, self._loaded, self._release_held, self._id = host, loaded, release_held, id
        self._refusal: Conflict | NotFound | None = None
        self._ids: list[str] = []
        self._mentions: list[tuple[Table[Any], Key]] = []

    async def prepare(self) -> None:
        while (run := self._loaded.runs.get(self._id)) is not None and run.busy:
            await self._loaded.next_change()
        try:
            await self._host.writer.retry.repeating(self._read)
        except (Conflict, NotFound) as refusal:
            self._refusal = refusal

    async def _read(self) -> None:
        id, writer = self._id, self._host.writer
        if (row := await writer.fetch(RUNS, id)) is None:
            raise missing(id)
        check_ended(id, row.status)
        await deleting.check_parent(writer, id)
        with self._loaded.unpinned(id):
            below = await self._descendants_at_rest()
        deleting.check_descendants(id, below)
        self._ids = [id, *(each.id for each in below)]
        self._mentions = await deleting.mentions(writer, self._ids)

    async def _descendants_at_rest(self) -> list[RunRow]:
        """An `abandon` may still be on its way down, from each run to its children."""
        live_before: list[str] = []
        while True:
            below = await deleting.descendants(self._host.writer, self._id)
            for row in below:
                self._release_held(row.id)
            await asyncio.gather(*filter(None, [self._loaded.catch_up(row.id) for row in below]))
            live = [row.id for row in below if row.status not in FINAL]
            if not live or live == live_before:
                return below
            live_before = live

    def carry_out(self) -> None:
        if self._refusal is not None:
            raise self._refusal
        host = self._host
        for id in reversed(self._ids):
            if (run := self._loaded.runs.get(id)) is not None:
                run.residency.evict()
            host.set_alarm(id, None)
            remove_run(host.writer, id)
        for table, key in self._mentions:
            host.writer.delete(table, *key)
