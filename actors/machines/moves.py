"""Stores a machine's transitions, and the timer of its state, together with that state."""

import hashlib
from typing import Any

from regrow.actors.actor import DurableActor
from regrow.actors.durable.state_store import StateStore
from regrow.actors.machines.chart import Chart, Label, Transition, label_of, name_of
from regrow.storage.codec import pack
from regrow.storage.table import Condition, Query, shard_of
from regrow.storage.tables.histories import HISTORIES, TRANSITIONS, HistoryRow, TransitionRow
from regrow.storage.writer import Writer

TIMED_OUT = "!timeout"
_PRUNED_AT_ONCE = 200


class Moves(StateStore):
    __slots__ = ("length", "_pending")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.length = 0  # of the history that has been handed to the writer
        self._pending: list[tuple[Transition, bytes]] = []

    @property
    def _chart(self) -> Chart:
        return self.actor_class._regrow_chart  # type: ignore[attr-defined,no-any-return]

    def first_state(self) -> Any:
        return self.actor_class.initial  # type: ignore[attr-defined]

    async def load(self, actor: DurableActor[Any]) -> None:
        if self.blob is not None:
            return self.roll_back(actor)
        head = await self.router.writer.fetch(HISTORIES, self.kind, self.key)
        self.length = 0 if head is None else head.length
        await super().load(actor)
        if head is None and self._chart.timeout(label_of(actor.state)) is not None:
            self._enter(label_of(actor.state))

    def note(self, transition: Transition, payload: bytes) -> None:
        self._pending.append((transition, payload))

    def write(self, actor: DurableActor[Any]) -> None:
        self._stale |= bool(self._pending)  # so that it is listed, even if it has not moved on
        super().write(actor)
        if not self._pending:
            return
        pending, self._pending = self._pending, []
        router, now = self.router, self.router.system.clock.wall()
        if self._chart.timeout(pending[0][0]._source) is not None:
            router.cancel(self.kind, self.key, self._timer_id())
        for row, payload in pending:
            self.length += 1
            source, event, target = map(name_of, (row._source, row._event, row._target))
            move = (self.length, now, source, event, target, payload)
            router.writer.put(TRANSITIONS, TransitionRow(self.kind, self.key, *move))
        self._enter(pending[-1][0]._target)

    def _enter(self, state: Label) -> None:
        router, kind, key = self.router, self.kind, self.key
        now = router.system.clock.wall()
        ended = now if self._chart.is_final(state) else None
        router.writer.put(HISTORIES, HistoryRow(kind, key, shard_of(kind, key), self.length, ended))
        if (timeout := self._chart.timeout(state)) is not None:
            due, stay = now + timeout.total_seconds(), pack({"length": self.length})
            router.send(router.compose(kind, key, TIMED_OUT, stay, due=due, id=self._timer_id()))

    def _timer_id(self) -> str:
        stay = f"{self.kind}\0{self.key}\0{self.length}".encode()
        return hashlib.blake2b(stay, digest_size=16).hexdigest()

    def roll_back(self, actor: DurableActor[Any]) -> None:
        self._pending.clear()
        super().roll_back(actor)

    def delete(self) -> None:
        self.router.writer.delete(HISTORIES, self.kind, self.key)
        self.router.writer.delete(TRANSITIONS, self.kind, self.key)
        super().delete()


async def prune_transitions(writer: Writer, before: float, shards: list[int]) -> int:
    """Delete the histories of a batch of machines that ended before `before`."""
    old: list[Condition] = [("ended", "<", before), ("shard", "in", shards)]
    heads = await writer.select(Query(HISTORIES, old, limit=_PRUNED_AT_ONCE))
    for head in heads:
        # One may have been deleted and begun anew, and only a fetch sees writes on their way.
        if await writer.fetch(HISTORIES, head.kind, head.key) == head:
            writer.delete(TRANSITIONS, head.kind, head.key)
            writer.update(HISTORIES, (head.kind, head.key), ended=None)
    return len(heads)
