"""A connection on a thread of aiosqlite's.

This file alone uses aiosqlite's private `_execute` and `_thread`, and so its version is capped. The
public way to run a function there adds about 7% to a small commit.
"""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import aiosqlite

from regrow.storage.errors import StoreError
from regrow.storage.sqlite.database import Database

FORK_WAIT_SECONDS = 2.0

T = TypeVar("T")

_started: set["ConnectionThread"] = set()  # those of this process, and not of its parent
_forking = threading.local()


class ConnectionThread:
    """Runs a whole transaction in one hop, so that a cancellation cannot cut it in half."""

    def __init__(self, connect: Callable[[], Database]) -> None:
        self._connect = connect
        self._database: Database | None = None
        self._running = threading.Lock()
        self._connection: Any = aiosqlite.Connection(cast(Any, self._open), iter_chunk_size=64)
        self._thread: threading.Thread = self._connection._thread
        self._thread.name = "regrow-store"
        self._thread.daemon = True  # a store that is never closed must not hold up the exit

    def _open(self) -> Database:
        self._database = self._connect()
        return self._database

    async def start(self, give_up: Callable[[], object] = bool) -> "ConnectionThread":
        """After a failure or a cancellation, `give_up` is called to make `connect` end soon."""
        try:
            await self._connection
        except (Exception, asyncio.CancelledError):
            give_up()
            if self._thread.is_alive():
                self._thread.join()
            if self._database is not None:  # aiosqlite forgets one that arrives after a cancel
                self._database.close()
            raise
        _started.add(self)
        return self

    def run(self, job: Callable[[Database], T]) -> Awaitable[T]:
        if self not in _started:
            raise StoreError(
                "This store is closed, or was opened before a fork. Open it in each process."
            )
        result: Awaitable[T] = self._connection._execute(self._run, job)
        return result

    def _run(self, job: Callable[[Database], T]) -> T:
        assert self._database is not None
        with self._running:
            return job(self._database)

    async def end(self) -> None:
        if self in _started:
            try:
                await self._connection.close()
            finally:
                _started.discard(self)
            self._thread.join()


def _pause_jobs() -> None:
    """In a child forked in mid-job, SQLite would wait for that job's locks for ever."""
    deadline = time.monotonic() + FORK_WAIT_SECONDS
    _forking.held = [
        each._running
        for each in _started.copy()
        if each._running.acquire(timeout=max(0, deadline - time.monotonic()))
    ]


def _resume_jobs() -> None:
    for lock in vars(_forking).pop("held", ()):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_pause_jobs, after_in_parent=_resume_jobs, after_in_child=_started.clear
    )
