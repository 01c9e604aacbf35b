"""Group commit: one writer for each process, which commits all that waits in one transaction."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from regrow.storage.batch import Batch
from regrow.storage.errors import BatchRefused, Fenced, StoreError
from regrow.storage.fetcher import Fetcher, fail
from regrow.storage.retry import FOREVER, UNTIL_TIMEOUT, Persistence, StoreRetry, log
from regrow.storage.store import Store
from regrow.storage.table import Key, Query, Row, Table
from regrow.storage.tasks import LostTasks

# Enough to keep the store busy, and little enough that one commit stays well under a second.
CROWDED_ROWS = 20_000
CROWDED_BYTES = 32 << 20

T = TypeVar("T")


class Writer:
    """Takes writes without waiting. Those handed over with no `await` between commit together."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.handed = 0  # the batch that holds the latest write
        self.confirmed = 0
        self.busy = False
        self.crowded = False
        self.on_commit: list[Callable[[float, int], None]] = []
        # Called when what was pending had to be dropped. Nothing commits until `resume()`.
        self.on_fenced: Callable[[], None] | None = None
        self._pending = self._oldest = Batch(1)
        self._callbacks: dict[int, list[Callable[[], object]]] = {}
        self._waiters: dict[int, list[asyncio.Future[None]]] = {}
        self._dropped: list[range] = []
        self._fenced: StoreError | None = None
        self._ended: StoreError | None = None
        self.lost_tasks = LostTasks()
        self.retry = StoreRetry(store.name)
        self.on_outage = self.retry.on_outage  # called as the store begins to fail
        self._fetcher = Fetcher(store, self.retry, lambda: self._oldest)
        self._parked: asyncio.Future[None] | None = None  # the committing Task waits on it
        self._tasks: set[asyncio.Task[Any]] = set()
        self._reads: dict[asyncio.Future[Any], asyncio.Task[None]] = {}
        self._committing: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        self._committing = self._spawn(self._commit_for_ever())
        self._spawn(self._fetcher.run())

    async def close(self) -> None:
        """Commit what is left and stop. `StoreError` if the store fails for 30 s."""
        try:
            while self.busy and self._committing is not None and self._ended is None:
                if self._fenced is not None:
                    raise StoreError(*self._fenced.args)
                await self.committed()
        finally:
            self.abort()
            if self._tasks:
                await asyncio.wait(self._tasks)

    def abort(self) -> None:
        """Drop all that is not confirmed, and write nothing more."""
        error = self._ended = StoreError(f"The store {self.store.name} has been closed.")
        self.retry.close()
        for task in self._tasks:
            task.cancel()
        self._drop(error)
        self._fetcher.fail(error)
        for read in self._reads:
            fail(read, error)
        self.busy = False

    @property
    def failure(self) -> StoreError | None:
        """Why the store is failing now, if it is."""
        return self.retry.failure or self._fenced

    @property
    def halted(self) -> bool:
        """Whether it will never commit again: it was aborted, or a host cancelled every Task."""
        cancelled = self._committing is not None and self._committing.cancelling() > 0
        return self._ended is not None or (cancelled and self._fenced is None)

    def put(self, table: Table[Row], row: Row) -> None:
        """Insert `row`, or replace the one with its key."""
        self._pending.put(table, row)
        self._handed()

    def update(self, table: Table[Any], key: Key, /, **columns: Any) -> None:
        """Change some columns, outside the key, of a row if it exists."""
        self._pending.update(table, key, columns)
        self._handed()

    def delete(self, table: Table[Any], *key: Any) -> None:
        """Delete a row, or all whose key starts with `key`."""
        self._pending.delete(table, key)
        self._handed()

    def append(self, table: Table[Row], row: Row) -> None:
        """Add a row to a serial table, which replaces its first column with the next number."""
        self._pending.append(table, row)
        self._handed()

    def gather(self, table: Table[Any], owner: str, number: int) -> list[object]:
        """A list for plain data, which becomes the one row that `owner` gets in this commit.

        That row is `owner`, `number` and the packed list. The list is emptied once it can take no
        more. Tell `weigh` of any large part.
        """
        batch = self._pending
        batch.rows = rows = batch.rows + 1
        if rows == 1 or rows > CROWDED_ROWS:
            self._handed()
        return batch.gathered[table].setdefault(owner, (number, []))[1]

    def weigh(self, size: int) -> None:
        """So many more bytes have been gathered."""
        self._pending.size += size
        self._handed()

    def _handed(self) -> None:
        batch = self._pending
        self.handed = batch.number
        if not self.busy:
            self.busy = True
            if self._parked is not None and not self._parked.done():
                self._parked.set_result(None)
        if batch.rows > CROWDED_ROWS or batch.size > CROWDED_BYTES:
            self.crowded = True

    def after(self, callback: Callable[[], object], number: int | None = None) -> None:
        """Call back once batch `number` is confirmed, and never if it is dropped."""
        if number is None:
            number = self.handed
        if self._dropped and any(number in dropped for dropped in self._dropped):
            return
        if (waiting := self._callbacks.get(number)) is not None:
            waiting.append(callback)  # also while they are being called, to keep the order
        elif number > self.confirmed:
            self._callbacks[number] = [callback]
        else:
            _call([callback])

    async def committed(self) -> None:
        """Wait until all that has been handed over is confirmed."""
        if self._ended is not None:
            raise StoreError(*self._ended.args)
        if self.handed > self.confirmed:
            self.retry.begin_watch(waiter := self._waiter())
            try:
                await waiter
            finally:
                self.retry.end_watch(waiter)

    def _waiter(self) -> asyncio.Future[None]:
        waiter = self._loop.create_future()
        waiters = self._waiters.setdefault(self.handed, [])
        if len(waiters) % 1024 == 1023 and waiters[0].done():  # callers give up in an outage
            waiters[:] = [each for each in waiters if not each.done()]
        waiters.append(waiter)
        return waiter

    def watch(self, future: asyncio.Future[Any]) -> None:
        """Fail `future` with `StoreError` once the store has failed for 30 s of its life."""
        self.retry.watch(future)

    def fetch(self, table: Table[Row], *key: Any) -> asyncio.Future[Row | None]:
        """The row at `key`, as the writes handed over so far leave it. Outlasts an outage."""
        future: asyncio.Future[Row | None] = self._loop.create_future()
        if self._ended is None:
            self._fetcher.fetch(table, key, future)
        else:
            fail(future, self._ended)
        return future

    async def get(
        self, table: Table[Row], *key: Any, retry: Persistence = UNTIL_TIMEOUT
    ) -> Row | None:
        return await self._wait(partial(self.fetch, table, *key), retry)

    async def select(self, query: Query[Row], *, retry: Persistence = UNTIL_TIMEOUT) -> list[Row]:
        """Read, after what has been handed over is confirmed."""
        return await self._read(partial(self.store.select, query), retry)

    async def count(
        self, query: Query[Any], by: Sequence[str] = (), *, retry: Persistence = UNTIL_TIMEOUT
    ) -> dict[Key, int]:
        return await self._read(partial(self.store.count, query, by), retry)

    async def _read(self, call: Callable[[], Awaitable[T]], retry: Persistence) -> T:
        async def read() -> T:
            if self.handed > self.confirmed:
                with suppress(StoreError):  # what was dropped will never be there to read
                    await self._waiter()
            return await self.retry.retrying(call)

        return await self._wait(partial(self._begin, read), retry)

    async def retrying(
        self, call: Callable[[], Awaitable[T]], *, retry: Persistence = UNTIL_TIMEOUT
    ) -> T:
        """Make another call on the store, repeating it while the store is unavailable."""
        return await self._wait(partial(self._begin, partial(self.retry.retrying, call)), retry)

    async def _wait(self, begin: Callable[[], asyncio.Future[T]], retry: Persistence) -> T:
        if retry == FOREVER:
            return await self.retry.repeating(begin)
        answer = begin()
        if retry == UNTIL_TIMEOUT:
            self.watch(answer)
        return await answer

    def _begin(self, work: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Do `work` in a Task of the writer's, for as long as its answer is wanted."""
        if self._ended is not None:
            raise StoreError(*self._ended.args)
        answer: asyncio.Future[T] = self._loop.create_future()

        async def perform() -> None:
            try:
                result = await work()
            except Exception as error:
                if not answer.done():
                    answer.set_exception(error)
            else:
                if not answer.done():
                    answer.set_result(result)

        self._reads[answer] = self._spawn(perform())
        answer.add_done_callback(lambda _: self._reads.pop(answer).cancel())
        return answer

    def fence(self, error: StoreError) -> None:
        """Drop all that is not confirmed, because memory no longer agrees with the store."""
        if self._fenced is not None or self._ended is not None:
            return
        self._fenced = error
        if self._committing is not None:
            self._committing.cancel()
        self._drop(error)
        self.crowded = True  # so that senders wait for the error, and do not write into the void
        self._fetcher.fail(error)
        _call([self.on_fenced or self.resume])

    def resume(self) -> None:
        """Commit again. What was handed over since the fence rests on lost state, and goes too."""
        if self._fenced is not None and self._ended is None:
            self._drop(self._fenced)
            self._fenced = None
            self.confirmed = self.handed = self._pending.number
            self._pending = self._oldest = Batch(self.handed + 1)
            self.busy = False
            self._committing = self._spawn(self._commit_for_ever())

    def _drop(self, error: StoreError) -> None:
        last = self._pending.number
        self._dropped.append(range(self._oldest.number, last + 1))
        self._pending = self._oldest = Batch(last + 1)
        self.handed = last + 1  # so that nothing counts as confirmed meanwhile
        self.crowded = False
        for callbacks in self._callbacks.values():
            callbacks.clear()
        self._callbacks.clear()
        for waiters in self._waiters.values():
            for waiter in waiters:
                fail(waiter, error)
        self._waiters.clear()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        # Never in the caller's context, which may be an actor's.
        task = self._loop.create_task(work, name="regrow-store", context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self.lost_tasks.note)
        return task

    async def _commit_for_ever(self) -> None:
        while True:
            while not self._pending.rows:
                self._parked = self._loop.create_future()
                await self._parked
            await asyncio.sleep(0)  # those whom the last commit or the first write woke join in
            batch = self._pending
            self._pending = batch.next = Batch(batch.number + 1)
            self.crowded = False
            began = self._loop.time()
            try:
                batch.close()
                await self.retry.retrying(partial(self.store.commit, batch), StoreError)
            except Fenced as error:
                self.fence(error)
            except Exception as error:
                # Leaving out the bad row would break the promise that writes commit together.
                log.exception("A batch of %d writes cannot be stored, and is dropped.", batch.rows)
                self.fence(BatchRefused(f"A write was dropped with its batch. {error}"))
            if self._oldest is not batch:  # dropped
                return
            self._confirm(batch, began)
            del batch  # or an idle writer would keep its rows

    def _confirm(self, batch: Batch, began: float) -> None:
        self._oldest = self._pending
        self.confirmed = number = batch.number
        self.busy = self.handed > number
        for observer in self.on_commit:
            _call([partial(observer, self._loop.time() - began, batch.rows)])
        for waiter in self._waiters.pop(number, ()):
            if not waiter.done():
                waiter.set_result(None)
        _call(self._callbacks.get(number, ()))
        self._callbacks.pop(number, None)


def _call(callbacks: Iterable[Callable[[], object]]) -> None:
    for callback in callbacks:
        try:
            callback()
        except Exception:
            log.exception("A callback of the store's writer failed.")
