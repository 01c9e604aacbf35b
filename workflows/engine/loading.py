"""Reads the journals of the runs that are wanted in memory, many to one trip to the store."""

import asyncio
from functools import partial
from itertools import islice
from typing import Any, TypeAlias

from regrow.actors.system import System
from regrow.storage.paging import read_all
from regrow.storage.retry import FOREVER
from regrow.storage.table import Condition, Query, Row, Table
from regrow.storage.tables.runs import (
    CALL_CHANGES,
    CALLS,
    SIGNALS,
    CallChangesRow,
    CallRow,
    SignalRow,
)
from regrow.storage.writer import Writer

_RUNS_A_TRIP = 128
_TABLES: tuple[Table[Any], ...] = (CALLS, CALL_CHANGES, SIGNALS)

Rows: TypeAlias = tuple[list[CallRow], list[CallChangesRow], list[SignalRow]]


class RunLoader:
    """It never gives up: a run that could not be read would wait for the next restart."""

    def __init__(self, writer: Writer, system: System) -> None:
        self._writer = writer
        self._system = system
        self._wanted: dict[str, asyncio.Future[Rows]] = {}
        self._reader: asyncio.Task[None] | None = None

    async def all(self, query: Query[Row]) -> list[Row]:
        return await read_all(partial(self._writer.select, retry=FOREVER), query)

    def journal(self, id: str) -> asyncio.Future[Rows]:
        future = self._wanted[id] = self._system.loop.create_future()
        if self._reader is None:
            self._reader = self._system.task(self._read())
        return future

    async def _read(self) -> None:
        while self._wanted:
            asked = {id: self._wanted.pop(id) for id in list(islice(self._wanted, _RUNS_A_TRIP))}
            found: dict[str, Rows] = {id: ([], [], []) for id in asked}
            where: list[Condition] = [("run", "in", list(asked))]
            order = ("run", "number")
            for at, table in enumerate(_TABLES):
                for row in await self.all(Query(table, where, order)):
                    found[row.run][at].append(row)
            for id, future in asked.items():
                if not future.done():
                    future.set_result(found[id])
        self._reader = None

    def abort(self) -> None:
        if self._reader is not None:
            self._reader.cancel()
            self._reader = None
        self._wanted.clear()
