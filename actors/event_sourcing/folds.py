"""Stores an event-sourced actor as its events, with a snapshot of its state now and then."""

import operator
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from regrow.actors.actor import DurableActor
from regrow.actors.durable.cell import DurableCell
from regrow.actors.durable.event_log import EventLog
from regrow.actors.durable.state_store import StateStore
from regrow.actors.durable.transaction import MOST_EFFECTS
from regrow.actors.errors import ResourceExhausted
from regrow.actors.interrupt import enter
from regrow.actors.topics.catalog import Catalog
from regrow.actors.topics.topic import Topic
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.storage.paging import pages
from regrow.storage.retry import THROUGH_OUTAGES
from regrow.storage.table import shard_of
from regrow.storage.tables.actors import STATES
from regrow.storage.tables.histories import ACTOR_EVENTS, HISTORIES, ActorEventRow, HistoryRow
from regrow.storage.tables.topics import EventRow

_PAGE = 256


class Sourcing(NamedTuple):
    catalog: Catalog
    topic: Topic[Any] | None
    snapshot_every: int


def _log_of(actor: DurableActor[Any]) -> EventLog:
    return DurableCell.of(actor.ctx._cell).services.log


class Folds(StateStore):
    """`blob` is the last snapshot. That and the events since are what a restart begins from."""

    __slots__ = ("_covered", "_since", "_pending")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._covered = 0  # how many events the snapshot holds
        self._since: list[ActorEventRow] = []
        self._pending: list[tuple[ActorEventRow, EventRow]] = []  # of the running message

    @property
    def length(self) -> int:
        return self._covered + len(self._since)

    @property
    def _sourcing(self) -> Sourcing:
        return self.actor_class._regrow_sourcing  # type: ignore[attr-defined,no-any-return]

    # Reading

    async def load(self, actor: DurableActor[Any]) -> None:
        self._pending.clear()
        if self.blob is None:
            await self._read_back()
        actor.state = self._refold(self._since)

    async def _read_back(self) -> None:
        writer, version = self.router.writer, self.actor_class._regrow_stored.version
        history = writer.fetch(HISTORIES, self.kind, self.key)
        row, head = await writer.fetch(STATES, self.kind, self.key), await history
        if row is not None and head is None:
            raise EncodingError(
                f"{self.what} was stored without events, by a class that was not event-sourced."
                " Give this class another `name`; the stored state is untouched."
            )
        state, covered = None, 0
        if row is not None and row.version > version:
            self._read(row)  # which refuses it
        elif row is not None and head is not None and row.version == version:
            with suppress(EncodingError):  # the events are the truth
                state, covered = self._decode(row.state), head.length
        if not covered:
            state = self.first_state()
        since: list[ActorEventRow] = []
        self._stale = head is not None and not covered
        if head is not None:
            async for rows in self._pages(covered):
                since += rows
                if len(since) >= self._sourcing.snapshot_every:
                    state, covered = self._fold(state, since), covered + len(since)
                    since, self._stale = [], True
            if covered + len(since) < head.length:
                raise self._gap(covered + len(since) + 1)
        self.blob = self._encode(state)
        self._covered, self._since = covered, since

    async def _pages(self, after: int) -> AsyncIterator[list[ActorEventRow]]:
        query = self.history_query(ACTOR_EVENTS, after, _PAGE)
        async for rows in pages(partial(self.router.writer.select, retry=THROUGH_OUTAGES), query):
            for row in rows:
                if row.number != (after := after + 1):
                    raise self._gap(after)
            yield rows

    def _gap(self, number: int) -> EncodingError:
        return EncodingError(f"{self.what} has lost its event {number}. Restore it from a backup.")

    async def state_at(self, position: int) -> Any:
        if position >= self._covered:
            return self._refold(self._since[: position - self._covered])
        state = self.first_state()
        async for rows in self._pages(0):
            state = self._fold(state, [row for row in rows if row.number <= position])
            if rows[-1].number >= position:
                break
        return state

    # Folding

    def decode(self, row: ActorEventRow) -> Any:
        return self._sourcing.catalog.decode(self.codecs, row.type, row.payload, row.number)

    def _apply(self, state: Any, event: Any) -> Any:
        state = enter(self.actor_class.apply, (state, event), {})  # type: ignore[attr-defined]
        if state is None:
            raise DefinitionError(f"{self.actor_class.__name__}.apply must return the state.")
        return state

    def _fold(self, state: Any, rows: Iterable[ActorEventRow]) -> Any:
        for row in rows:
            event = self.run_hooks(self.what, "cannot be rebuilt", self.decode, row)
            fails = f"cannot be rebuilt until apply() is mended, which failed on event {row.number}"
            state = self.run_hooks(self.what, fails, self._apply, state, event)
        return state

    def _refold(self, rows: Iterable[ActorEventRow]) -> Any:
        assert self.blob is not None
        return self._fold(self._decode(self.blob), rows)

    # Writing

    def emit(self, actor: DurableActor[Any], event: object) -> None:
        if len(self._pending) >= MOST_EFFECTS:
            raise ResourceExhausted(
                f"One message may emit {MOST_EFFECTS:,} events. Call ctx.save() between batches."
            )
        catalog, topic, _ = self._sourcing
        type, blob = catalog.encode(self.codecs, event)
        entry = _log_of(actor).event(topic.name if topic else "", type, blob, self.key)
        number = self.length + len(self._pending) + 1
        row = ActorEventRow(self.kind, self.key, number, entry.id, type, entry.time, blob)
        try:
            actor.state = self._apply(actor.state, self.decode(row))
        except BaseException:  # it may have changed half of the state
            actor.state = self._refold([*self._since, *(each for each, _ in self._pending)])
            raise
        self._pending.append((row, entry))

    def write(self, actor: DurableActor[Any]) -> None:
        if not self._pending and not self._stale:
            return
        _, topic, every = self._sourcing
        rows = [row for row, _ in self._pending]
        # The first event gets a snapshot too, by which the actor is listed.
        if self._stale or not self.length or len(self._since) + len(rows) >= every:
            self._snapshot(actor, [*self._since, *rows])
        else:
            self._since += rows
        for row, entry in self._pending:
            self.router.writer.put(ACTOR_EVENTS, row)
            if topic is not None:
                _log_of(actor).append(topic._row, entry)
        self._pending.clear()

    def _snapshot(self, actor: DurableActor[Any], rows: list[ActorEventRow]) -> None:
        """Folded afresh, so that it holds nothing that the events do not."""
        state = self._refold(rows)
        blob = self._encode(state)
        if blob != self._encode(actor.state) and not self._equal(state, actor.state):
            actor.ctx.log.error("the state was changed outside apply(), and that is dropped")
            actor.state = state
        self._put(blob)
        self._covered, self._since = self._covered + len(rows), []
        head = HistoryRow(self.kind, self.key, shard_of(self.kind, self.key), self._covered, None)
        self.router.writer.put(HISTORIES, head)

    def _equal(self, one: object, other: object) -> bool:
        """Equal states may be encoded differently. Some, such as arrays, cannot be compared."""
        with suppress(EncodingError):
            return self.run_hooks(self.what, "cannot be compared", operator.contains, [one], other)
        return False

    def roll_back(self, actor: DurableActor[Any]) -> None:
        if self._pending:
            self._pending.clear()
            actor.state = self._refold(self._since)

    def delete(self) -> None:
        self.router.writer.delete(HISTORIES, self.kind, self.key)
        self.router.writer.delete(ACTOR_EVENTS, self.kind, self.key)
        super().delete()
