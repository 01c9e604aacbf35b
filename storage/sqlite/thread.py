"""A connection on a thread of aiosqlite's, through its public API alone."""

import asyncio
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Self, TypeVar, cast

import aiosqlite

from regrow.storage.errors import StoreError
from regrow.storage.sqlite.database import Database

FORK_WAIT_SECONDS = 2.0

T = TypeVar("T")

_job_locks: set[threading.Lock] = set()  # one for each connection, held while a job runs
_forking = threading.local()


class _Jobs:
    """What aiosqlite is given as its connection. The "parameters" of a statement are a function.

    So a whole transaction takes one hop, and a cancellation cannot cut it in half.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._results: list[object] = []
        self.fetchall = self._results.pop  # it is the cursor too
        _job_locks.add(self._lock)

    def execute(self, sql: str, job: Callable[[Database], object]) -> Self:
        with self._lock:
            self._results.append(job(self._database))
        return self

    def close(self) -> None:
        _job_locks.discard(self._lock)
        self._database.close()


def _pause_jobs() -> None:
    """In a child forked in mid-job, SQLite would wait for that job's locks for ever."""
    deadline = time.monotonic() + FORK_WAIT_SECONDS
    _forking.held = [
        lock
        for lock in _job_locks.copy()
        if lock.acquire(timeout=max(0, deadline - time.monotonic()))
    ]


def _resume_jobs() -> None:
    for lock in vars(_forking).pop("held", ()):
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_pause_jobs, after_in_parent=_resume_jobs, after_in_child=_job_locks.clear
    )


def _unstarted(factory: Callable[..., _Jobs]) -> aiosqlite.Connection:
    """One with a daemon thread, so that a store that is never closed does not hold up the exit.

    aiosqlite has no option for that, but a thread takes after the one that makes it.
    """
    made: list[aiosqlite.Connection] = []
    maker = threading.Thread(
        target=lambda: made.append(aiosqlite.connect("", factory=factory)), daemon=True
    )
    maker.start()
    maker.join()
    return made[0]


class ConnectionThread:
    def __init__(self, connection: aiosqlite.Connection, thread: threading.Thread) -> None:
        self._connection = connection
        self._thread = thread
        self._pid = os.getpid()

    @classmethod
    async def start(
        cls, connect: Callable[[], Database], give_up: Callable[[], object] = bool
    ) -> Self:
        """On a cancellation, `give_up` is called to make `connect` end soon."""
        thread: Future[threading.Thread] = Future()
        made: list[_Jobs] = []

        def factory(*_: object, **__: object) -> _Jobs:
            threading.current_thread().name = "regrow-store"
            thread.set_result(threading.current_thread())
            made.append(_Jobs(connect()))
            return made[0]

        connection = _unstarted(factory)
        try:
            await connection
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError):
                give_up()
            elif not thread.done():  # it could not be started
                raise
            thread.result().join()
            for jobs in made:  # aiosqlite forgets one that arrives after a cancel
                jobs.close()
            raise
        return cls(connection, thread.result())

    def run(self, job: Callable[[Database], T]) -> Awaitable[T]:
        if self._pid != os.getpid():
            raise StoreError("This store was opened before a fork. Open it in each process.")
        return cast(Awaitable[T], self._connection.execute_fetchall("", cast(Any, job)))

    async def end(self) -> None:
        if self._pid == os.getpid():
            await self._connection.close()
            self._thread.join()
