"""Follows streams for all the readers of a process.

One task reads the news, and wakes only the readers that it concerns. Those at the same position of
a stream share the query for its next items.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from functools import partial
from typing import TypeVar

from regrow.actors.errors import ActorStopped, NotFound
from regrow.actors.mail.router import MailRouter
from regrow.storage.errors import Fenced, StoreError
from regrow.storage.retry import FOREVER
from regrow.storage.table import Condition, Query, Row, shard_of
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.storage.tables.streams import STREAM_NEWS, StreamItemRow
from regrow.workflows.store.names import RUN
from regrow.workflows.store.reading import LARGE
from regrow.workflows.store.records import FINAL
from regrow.workflows.streams.news import END, NEWEST, StreamNews, subject_of
from regrow.workflows.streams.reading import items_after

_FIRST_PAGE, _LARGEST_PAGE = 16, 512
_PAGE_BYTES = 4 << 20
_AT_ONCE = 1_000  # rows of news, or runs that are asked after
_PAUSE = 0.2  # between two looks, in case a notice was lost
# Behind a pooler no notice comes. News that a look finds unprompted brings quick looks for a while.
_QUICK_PAUSE, _QUICK_FOR = 0.008, 2.0
# A run that has no stream ends without news, so those of other processes are asked after.
_RUNS_A_SECOND = 1_000
_LIVE: list[Condition] = [("status", "!=", status) for status in FINAL]  # which uses no index

_T = TypeVar("_T")


class _Tail:
    """One stream of one run, while it has readers."""

    def __init__(self, run: str, stream: str) -> None:
        self.run, self.stream = run, stream
        self.shard = shard_of(RUN, run)
        self.subjects = {subject_of(run, stream), subject_of(run, END)}
        self.readers = 0
        self.ends = 0  # how often there was reason to think that the run has ended
        self.news = asyncio.Event()
        # The queries that are under way, and began after the last news, by position and size.
        self.pages: dict[tuple[int, int], asyncio.Task[list[StreamItemRow]]] = {}

    def wake(self, *, ended: bool) -> None:
        self.ends += ended
        self.news.set()
        self.news, self.pages = asyncio.Event(), {}


class StreamFeed:
    def __init__(
        self,
        router: MailRouter,
        news: StreamNews,
        row_of: Callable[[str], Awaitable[RunRow | None]],  # None while its start is on its way
    ) -> None:
        self._router, self._system, self._writer = router, router.system, router.writer
        self._row_of = row_of
        self.tails: dict[tuple[str, str], _Tail] = {}
        self._by_subject: dict[int, dict[_Tail, None]] = {}
        self._task: asyncio.Task[None] | None = None
        self._due = asyncio.Event()
        self._prompted = self._moved = self._closed = False
        news.on_commit = router.ownership.on_stream_news = self._prompt

    # Its readers

    async def follow(
        self, run: str, stream: str, after: int
    ) -> AsyncGenerator[list[StreamItemRow]]:
        """Pages of the items beyond `after`, until the run has ended."""
        tail = self._join(run, stream)
        try:
            ends, limit = tail.ends, _FIRST_PAGE
            row = await self._outlasting(run, partial(self._row_of, run))
            while True:
                news, ended = tail.news, row is not None and row.ended is not None
                page = partial(self._page, tail, after, limit, shared=not ended)
                if rows := await self._outlasting(run, page):
                    yield rows
                    after = rows[-1].position
                if len(rows) == limit:
                    fitting = limit * _PAGE_BYTES // sum(len(each.value) for each in rows)
                    limit = max(2, min(_LARGEST_PAGE, limit * 4, fitting))
                elif ended or ends != tail.ends:
                    ends, before = tail.ends, row
                    row = await self._outlasting(run, partial(self._row_of, run))
                    if before is not None and (row is None or row.nonce != before.nonce):
                        raise NotFound(f"Run {run!r} was deleted while its stream was being read.")
                    if ended and before and row and row.ended == before.ended:  # not retried since
                        return
                else:
                    await news.wait()
        finally:
            self._leave(tail)

    async def _outlasting(self, run: str, read: Callable[[], Awaitable[_T]]) -> _T:
        """That this process has lost its shards says nothing about the run."""
        while not self._closed:
            try:
                return await read()
            except Fenced:
                await self._system.clock.sleep(_QUICK_PAUSE)
            except StoreError:
                if not self._closed:
                    raise
        raise ActorStopped(
            f"The runtime was closed before the end of a stream of run {run!r}. Read on from "
            "another, with the last position as `after`."
        )

    async def _page(
        self, tail: _Tail, after: int, limit: int, *, shared: bool
    ) -> list[StreamItemRow]:
        # Not `writer.select`, which would first wait for writes that are nothing to the reader.
        query, key = items_after(tail.run, tail.stream, after, limit), (after, limit)
        read = partial(self._writer.retrying, partial(self._writer.store.select, query))
        if not shared or tail.readers == 1:
            return await read()
        if (task := (pages := tail.pages).get(key)) is None or task.done():
            task = pages[key] = self._system.task(read(), awaited=True)
            task.add_done_callback(partial(_forget, pages, key))
        await asyncio.wait([task])  # which leaves it running if this reader is cancelled
        return [] if task.cancelled() else task.result()

    def _join(self, run: str, stream: str) -> _Tail:
        if (tail := self.tails.get((run, stream))) is None:
            tail = self.tails[run, stream] = _Tail(run, stream)
            for subject in tail.subjects:
                self._by_subject.setdefault(subject, {})[tail] = None
            if not (self._writer.store.polled or self._router.owns(tail.shard)):
                self._due.set()  # it may be resting with no timer
        tail.readers += 1
        if self._task is None and not self._closed:
            self._task = self._system.task(self._watch())
        return tail

    def _leave(self, tail: _Tail) -> None:
        tail.readers -= 1
        if not tail.readers:
            del self.tails[tail.run, tail.stream]
            for subject in tail.subjects:
                del self._by_subject[subject][tail]
                if not self._by_subject[subject]:
                    del self._by_subject[subject]
            if not self.tails:
                self._due.set()

    # What it is told

    def run_ended(self, run: str) -> None:
        """A run of this process has ended, and that is committed."""
        for tail in self._by_subject.get(subject_of(run, END), ()):
            tail.wake(ended=True)

    def shards_moved(self) -> None:
        self._moved = True
        self._due.set()

    def close(self) -> None:
        self._closed = True
        self._wake_all()

    def _prompt(self) -> None:
        self._prompted = True
        self._due.set()

    def _wake_all(self) -> None:
        for tail in self.tails.values():
            tail.wake(ended=True)

    # Its task

    async def _select(self, query: Query[Row]) -> list[Row]:
        return await self._writer.retrying(partial(self._writer.store.select, query), retry=FOREVER)

    async def _watch(self) -> None:
        clock, polled = self._system.clock, self._writer.store.polled
        quick_until = next_asking = 0.0
        try:
            seen = next((row.number for row in await self._select(NEWEST)), 0)
            for tail in self.tails.values():  # they may have read before that
                tail.wake(ended=False)
            while self.tails and not self._closed:
                self._due.clear()
                prompted, self._prompted = self._prompted, False
                seen, woken = await self._look(seen)
                now = clock.monotonic()
                if woken and polled and not (prompted or self._prompted):
                    quick_until = now + _QUICK_FOR
                if self._moved or now >= next_asking:
                    next_asking = now + max(_PAUSE, await self._ask_after_runs() / _RUNS_A_SECOND)
                timer = None
                if polled or not all(self._router.owns(t.shard) for t in self.tails.values()):
                    pause = _QUICK_PAUSE if now < quick_until else _PAUSE
                    timer = clock.call_later(pause, self._due.set)
                try:
                    await self._due.wait()
                finally:
                    if timer is not None:
                        timer.cancel()
        except StoreError:  # the writer has been closed
            self.close()
        finally:
            self._task = None

    async def _look(self, seen: int) -> tuple[int, bool]:
        """Read the news beyond `seen`. Gives the last number, and whether any had readers."""
        query = Query(STREAM_NEWS, [("number", ">=", seen)], ("number",), limit=_AT_ONCE)
        rows = await self._select(query)
        # The last row is never pruned, so with none the server has lost commits in a failover.
        if rows[0].number > max(seen, 1) if rows else seen:  # news may have been missed
            self._wake_all()
        if len(rows) == _AT_ONCE:
            self._due.set()
        woken = False
        for subject in dict.fromkeys(row.subject for row in rows if row.number > seen):
            for tail in self._by_subject.get(subject, ()):
                tail.wake(ended=subject == subject_of(tail.run, END))
                woken = True
        return rows[-1].number if rows else 0, woken

    async def _ask_after_runs(self) -> int:
        """Find those that have ended with no word to this process. Gives how many it asked for."""
        everyone, self._moved = self._moved, False
        owns, writer = self._router.owns, self._writer
        ids = [*{t.run: None for t in self.tails.values() if everyone or not owns(t.shard)}]
        for start in range(0, len(ids), _AT_ONCE):
            some = ids[start : start + _AT_ONCE]
            live = Query(RUNS, [("id", "in", some), *_LIVE], without=LARGE)
            count = await writer.retrying(partial(writer.store.count, live), retry=FOREVER)
            if count[()] < len(some):
                found = {row.id for row in await self._select(live)}
                for id in some:
                    if id not in found:
                        self.run_ended(id)
        return len(ids)


def _forget(
    pages: dict[tuple[int, int], asyncio.Task[_T]], key: tuple[int, int], task: asyncio.Task[_T]
) -> None:
    if pages.get(key) is task:
        del pages[key]
    if not task.cancelled():
        task.exception()  # its readers may all have gone
