"""Stored timers. Only the next few thousand are in memory, however many the store holds."""

import asyncio
import heapq
import math
from typing import TYPE_CHECKING, TypeAlias

from regrow.actors.clock import Cancellable
from regrow.actors.mail.delivery import Delivery
from regrow.storage.retry import FOREVER
from regrow.storage.table import Query
from regrow.storage.tables.actors import MAIL, MailRow

if TYPE_CHECKING:
    from regrow.actors.mail.router import MailRouter

_WINDOW = 2_000
_MOST_FIRED = 20_000  # later ones wait in the store until some of these have been handled
_FIRED_AT_ONCE = 100  # then the host's loop gets a pass
_CLOCK_SKEW = 60.0  # between hosts, and so not worth a word

_Position: TypeAlias = tuple[float, int, str]
_START: _Position = (0.0, 2**62, "")  # after all mail that is no timer
_END: _Position = (math.inf, 0, "")


def _position(row: MailRow) -> _Position:
    return row.due, row.position, row.id


class StoredTimers:
    def __init__(self, router: "MailRouter") -> None:
        self._router = router
        self._clock = router.system.clock
        self._waiting: dict[str, Delivery] = {}  # every timer up to the horizon that has not fired
        self._fired: dict[str, Delivery] = {}  # and is not consumed yet
        self._heap: list[_Position] = []  # may hold positions that `_waiting` no longer does
        self._horizon = _END  # timers beyond this position are only in the store
        self._alarm: Cancellable | None = None
        self._alarm_due = math.inf
        self._loading: asyncio.Task[None] | None = None
        self._changed: set[str] = set()  # while loading: rows that the read may be too old for
        self._acquired = 0.0  # when our shards last changed
        router.system.health_checks.append(self._problems)

    def _problems(self) -> list[str]:
        """A timer that repeats is never further off than its period, unless the clock went back."""
        now = self._clock.wall() + _CLOCK_SKEW
        rows = (delivery.row for delivery in self._waiting.copy().values())
        late = {each.message for each in rows if each.period and each.due > now + each.period}
        return [
            f"A repeating timer for {message} waits for a time that the clock had reached before it"
            " was set back. If the clock is right, cancel the timer and arm it again."
            for message in sorted(late)
        ]

    def waiting_for(self, kind: str, key: str) -> list[MailRow]:
        """One actor's timers, of those that are in memory."""
        rows = (delivery.row for delivery in self._waiting.values())
        return [row for row in rows if row.key == key and row.kind == kind]

    def add(self, delivery: Delivery) -> None:
        self.cancel(delivery.row.id)
        position = _position(delivery.row)
        if position <= self._horizon or self._loading is not None:
            self._waiting[delivery.row.id] = delivery
            heapq.heappush(self._heap, position)
            if len(self._heap) > 2 * _WINDOW and self._loading is None:
                self._trim(self._horizon)
            self._arm()

    def cancel(self, id: str) -> None:
        if self._waiting.pop(id, None) is not None and not self._waiting:
            self._heap.clear()
            self._disarm()
            self._arm()
        if (fired := self._fired.get(id)) is not None:
            fired.void, fired.call = True, None
            self.forget_fired(fired)
        if self._loading is not None:
            self._changed.add(id)

    def forget_fired(self, delivery: Delivery) -> None:
        """`delivery` is no longer on its way to a handler."""
        if self._fired.get(delivery.row.id) is delivery:
            del self._fired[delivery.row.id]
            if len(self._fired) == _MOST_FIRED - 1:
                self._arm()

    def consumed(self, delivery: Delivery) -> None:
        if delivery.void:
            return
        row = delivery.row
        self.forget_fired(delivery)
        if row.period is None:
            self._router.cancel(row.kind, row.key, row.id)
        else:  # ticks that were missed count as this one
            missed = max(0.0, (self._clock.wall() - row.due) // row.period)
            due = row.due + row.period * (missed + 1)
            self._router.send(row._replace(due=due, deliveries=0))

    def reload(self) -> None:
        """Our shards have changed."""
        self.stop()
        self._horizon, self._acquired = _START, self._clock.wall()
        self._arm()

    def clear(self) -> None:
        self.stop()
        self._fired = {}

    def stop(self) -> None:
        """Fire no more. Those that have fired can still be cancelled."""
        self._disarm()
        if self._loading is not None:
            self._loading.cancel()
        self._waiting, self._heap = {}, []
        self._horizon, self._loading = _END, None

    def _trim(self, horizon: _Position) -> None:
        positions = sorted(_position(delivery.row) for delivery in self._waiting.values())
        self._horizon = (
            min(horizon, positions[_WINDOW - 1]) if len(positions) > _WINDOW else horizon
        )
        self._heap = [position for position in positions if position <= self._horizon]
        self._waiting = {position[2]: self._waiting[position[2]] for position in self._heap}

    def _disarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm, self._alarm_due = None, math.inf

    def _arm(self) -> None:
        router = self._router
        if router.sealed or self._loading is not None or len(self._fired) >= _MOST_FIRED:
            return
        if not self._heap:
            if self._horizon != _END and router.local:
                self._changed = set()
                self._loading = router.system.task(self._load())
        elif self._heap[0][0] < self._alarm_due:
            self._disarm()
            self._alarm_due = self._heap[0][0]
            delay = self._clock.nap_until(self._alarm_due, router.system.simulated)
            self._alarm = self._clock.call_later(delay, self._fire)

    def _fire(self) -> None:
        self._disarm()
        try:
            self._deliver_due(self._clock.wall())
        finally:  # one timer that cannot be delivered must not stop the rest
            self._arm()

    def _deliver_due(self, now: float) -> None:
        for _ in range(min(_FIRED_AT_ONCE, _MOST_FIRED - len(self._fired))):
            if not self._heap or self._heap[0][0] > now or self._loading is not None:
                break
            position = heapq.heappop(self._heap)
            delivery = self._waiting.get(position[2])
            if delivery is not None and _position(delivery.row) == position:
                self._fired[position[2]] = self._waiting.pop(position[2])
                self._router.deliver(delivery)

    async def _load(self) -> None:
        router = self._router
        mine = [("due", ">", 0.0), ("shard", "in", sorted(router.local))]
        query = Query(MAIL, mine, ("due", "position", "id"), after=self._horizon, limit=_WINDOW)  # type: ignore[arg-type]
        rows = await router.writer.select(query, retry=FOREVER)
        for row in rows:
            if row.id not in self._changed and row.id not in self._fired:
                delivery = self._waiting[row.id] = Delivery(router, row, stored=True)
                delivery.uncounted = row.due <= self._acquired
        self._loading = None
        self._trim(_position(rows[-1]) if len(rows) == _WINDOW else _END)
        self._disarm()
        self._arm()
        for problem in self._problems():
            router.warn_once(problem)
