"""Reads by key that see the writes still on their way, many to one trip to the store."""

import asyncio
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from regrow.storage.batch import Batch
from regrow.storage.errors import StoreError
from regrow.storage.retry import StoreRetry
from regrow.storage.store import Store
from regrow.storage.table import Key, Row, Table

MOST_KEYS = 2048  # for one trip, so that one table's reads do not hold up another's for long


def _overlay(batch: Batch | None, table: Table[Any], key: Key, row: Any) -> tuple[bool, Any]:
    """Apply `batch` and its successors to `row`. Also tells whether `row` made no difference."""
    decided = False
    while batch is not None:
        if (changes := batch.changes.get(table)) is not None:
            decided = decided or changes.decides(key)
            row = changes.applied_to(key, row)
        batch = batch.next
    return decided, row


class Fetcher:
    def __init__(self, store: Store, retry: StoreRetry, oldest: Callable[[], Batch]) -> None:
        self._store = store
        self._retry = retry
        self._oldest = oldest  # the first batch that is not confirmed
        self._wanted: dict[Table[Any], dict[Key, list[asyncio.Future[Any]]]] = {}
        self._asked: dict[Key, list[asyncio.Future[Any]]] = {}
        self._wake = asyncio.Event()

    def fetch(self, table: Table[Row], key: Key, future: asyncio.Future[Row | None]) -> None:
        if len(key) != table.key:
            raise ValueError(f"{key!r} is not a key of table {table.name}.")
        decided, row = _overlay(self._oldest(), table, key, None)
        if decided:
            future.set_result(row)
        else:
            self._wanted.setdefault(table, {}).setdefault(key, []).append(future)
            self._wake.set()

    def fail(self, error: Exception) -> None:
        """End every fetch that is waiting."""
        for waiting in (self._asked, *self._wanted.values()):
            _fail(waiting, error)
        self._wanted.clear()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._wanted:
                table = next(iter(self._wanted))
                waiting = self._wanted.pop(table)
                self._asked = {key: waiting.pop(key) for key in list(islice(waiting, MOST_KEYS))}
                if waiting:
                    self._wanted[table] = waiting
                await self._serve(table)

    async def _serve(self, table: Table[Any]) -> None:
        try:
            await self._retry.retrying(partial(self._read, table, list(self._asked)))
        except Exception as error:
            if len(self._asked) == 1:
                _fail(self._asked, error)
            for key, futures in self._asked.items():  # one bad key or row must not fail the rest
                try:
                    if not all(future.done() for future in futures):
                        await self._retry.retrying(partial(self._read, table, [key]))
                except Exception as own:
                    _fail({key: futures}, own)
        self._asked = {}

    async def _read(self, table: Table[Any], keys: list[Key]) -> None:
        # The store may answer from before or after any of these batches. Applying one a second
        # time changes nothing, so the result is the latest row either way.
        oldest = self._oldest()
        for key, stored in zip(keys, await self._store.get(table, keys), strict=True):
            _, row = _overlay(oldest, table, key, stored)
            for future in self._asked[key]:
                if not future.done():
                    future.set_result(row)


def _fail(waiting: dict[Key, list[asyncio.Future[Any]]], error: Exception) -> None:
    for futures in waiting.values():
        for future in futures:
            fail(future, error)


def fail(future: asyncio.Future[Any], error: Exception) -> None:
    if not future.done():
        # An error that many raise would gather all their tracebacks.
        future.set_exception(type(error)(*error.args) if isinstance(error, StoreError) else error)
        future.exception()  # its waiter may be gone, which is not worth a log line
