"""Waiting for a run to end or get stuck, in this process or in another."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from regrow.actors.errors import ActorStopped, NotFound
from regrow.storage.errors import EncodingError, Fenced, StoreError
from regrow.storage.table import shard_of
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.execution.state import RunState
from regrow.workflows.store.journal import Call
from regrow.workflows.store.kinds import CHILDREN
from regrow.workflows.store.names import RUN
from regrow.workflows.store.outboxes import look_in_outboxes
from regrow.workflows.store.reading import missing, read_calls
from regrow.workflows.store.records import FINAL
from regrow.workflows.store.sending import after_deletes, has_mail
from regrow.workflows.streams.feed import StreamFeed

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine

_FIRST_POLL, _LONGEST_POLL = 0.002, 0.1
_POLLS_A_SECOND = 4_000  # for all who wait together, or their polling would crowd out the work


class RunResult(Struct, gc=False):
    workflow: str
    status: str
    blob: bytes | None


_Waiter = asyncio.Future[RunResult | None]  # None: look again


def _resolve(waiters: list[_Waiter], result: RunResult | None) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(result)


class RunResults:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.waiters: dict[str, dict[_Waiter, None]] = {}
        self.feed = StreamFeed(engine.router, engine.stream_news, self.row)
        self._closed = False

    def announce(self, state: RunState) -> None:
        if self.feed.tails and state.final:
            self._engine.writer.after(partial(self.feed.run_ended, state.id))
        if waiters := self.waiters.get(state.id):
            result = RunResult(state.workflow, state.status, state.outcome)
            self._engine.writer.after(partial(_resolve, list(waiters), result))

    def wake_all(self, *, closing: bool = False) -> None:
        """Shards have moved, so whoever waits must find out afresh where to look."""
        self._closed = self._closed or closing
        (self.feed.close if closing else self.feed.shards_moved)()
        for waiters in list(self.waiters.values()):
            _resolve(list(waiters), None)

    async def row(self, id: str) -> RunRow | None:
        """Its committed row, once this process has done what it can for it.

        None if its start is stored and not yet taken. Raises `NotFound`.
        """
        try:
            row = await self._row(id)
        except NotFound:
            if not self._engine.system.outboxes:
                raise
            await look_in_outboxes(self._engine.router, id)
            row = await self._row(id)
        if row is not None and row.status == "stuck":
            # It may be stuck on a child, which is tried again at each start and may have healed.
            stuck = [
                call.detail.child
                for call in await self._children(id)
                if call.detail and call.detail.child and call.detail.child_status == "stuck"
            ]
            for child in stuck:
                with suppress(NotFound):
                    await self.row(child)
            return await self._row(id)
        return row

    async def _children(self, id: str) -> list[Call]:
        try:
            return await read_calls(self._engine.writer, id, CHILDREN, ("status", "=", "running"))
        except EncodingError:
            return []

    async def _row(self, id: str) -> RunRow | None:
        engine = self._engine
        engine.release_held(id)
        if (behind := engine.loaded.catch_up(id)) is not None:
            engine.writer.watch(behind)
            await behind
        row = await engine.writer.get(RUNS, id)
        if row is None:
            on_its_way = await has_mail(engine.writer, id)
            if (row := await engine.writer.get(RUNS, id)) is None and not on_its_way:
                raise missing(id)
        elif row.status in FINAL and engine.router.client:  # whose delete may only be stored
            row = await after_deletes(engine.writer, id)
        await engine.writer.committed()
        return row

    async def wait(self, id: str) -> RunResult:
        engine, pause = self._engine, _FIRST_POLL
        while True:
            waiter: _Waiter = engine.system.loop.create_future()
            waiters = self.waiters.setdefault(id, {})
            waiters[waiter] = None
            timer, unstarted = None, False
            try:
                run = engine.loaded.runs.get(id)
                if run is None or run.state.final or run.state.status == "stuck":
                    try:
                        row = await self.row(id)
                    except StoreError:
                        if not self._closed:
                            raise
                        row = None
                    if row is not None and (row.status in FINAL or row.status == "stuck"):
                        return RunResult(row.workflow, row.status, row.outcome)
                    unstarted = row is None  # what is on its way may turn out to be no start
                if self._closed:
                    raise ActorStopped(
                        f"The runtime was closed before run {id!r} ended. It goes on at the next "
                        "start, where result() can be awaited again."
                    )
                if unstarted or not engine.router.owns(shard_of(RUN, id)):
                    engine.router.warn_if_unserved()
                    delay = max(pause, len(self.waiters) / _POLLS_A_SECOND)
                    timer = engine.clock.call_later(delay, partial(_resolve, [waiter], None))
                    pause = min(pause * 1.5, _LONGEST_POLL)
                if (result := await waiter) is not None:
                    return result
            except Fenced:
                pass  # this process has lost its shards, which says nothing about the run
            finally:
                if timer is not None:
                    timer.cancel()
                del waiters[waiter]
                if not waiters:
                    del self.waiters[id]
