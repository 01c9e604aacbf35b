"""A run's queued signals and its timers, and which of them ends a wait next.

A wait is ended only while the body is at rest with nothing else to see. So a signal is never
promised to a branch that an earlier outcome is about to cancel.
"""

import heapq
from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING

from regrow.actors.errors import MailboxFull
from regrow.actors.interrupt import enter
from regrow.storage.codec import Codec, encode_error, plain
from regrow.storage.errors import EncodingError
from regrow.storage.tables.runs import SIGNALS, SignalRow
from regrow.workflows.replay.request import Request
from regrow.workflows.store import audit
from regrow.workflows.store.journal import Call
from regrow.workflows.store.records import Signalled

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

MOST_SIGNALS = 10_000  # queued for one run


class Waits:
    __slots__ = ("_run", "_queued", "_count", "_number", "_listening", "_timers")

    def __init__(self, run: "Execution", signals: Iterable[SignalRow]) -> None:
        self._run = run
        self._queued: dict[str, deque[SignalRow]] = {}
        self._count = self._number = 0
        self._listening: dict[str, deque[Request]] = {}
        self._timers: list[tuple[float, int]] = []
        for row in signals:
            self._queue(row)

    def _queue(self, row: SignalRow) -> None:
        self._queued.setdefault(row.name, deque()).append(row)
        self._count += 1
        self._number = row.number

    def receive(self, signal: Signalled) -> None:
        run = self._run
        if self._count >= MOST_SIGNALS:
            raise MailboxFull(
                f"Run {run.id!r} has {MOST_SIGNALS:,} signals that it has not waited for yet. "
                "Send this one again once it has taken some."
            )
        number, now = self._number + 1, run.engine.wall()
        row = SignalRow(
            run.id, number, signal.name, signal.value, int(signal.plain), now, signal.audit
        )
        run.engine.writer.put(SIGNALS, row)
        audit.record(run.engine.writer, row.audit, "queued")
        self._queue(row)
        if run.body is not None or any(c.name == row.name for c in run.journal.open.values()):
            run.poke()

    def discard_signals(self) -> None:
        if self._count:
            writer = self._run.engine.writer
            writer.delete(SIGNALS, self._run.id)
            for row in chain(*self._queued.values()):
                audit.record_unwanted(writer, row.audit)
            self._queued.clear()
            self._count = 0

    def forget_body(self) -> None:
        self._listening.clear()
        self._timers.clear()

    def listen(self, request: Request) -> None:
        listening = self._listening.setdefault(request.name, deque())
        while listening and listening[0].done():
            listening.popleft()
        listening.append(request)

    def arm(self, call: Call) -> None:
        if call.due is not None:
            heapq.heappush(self._timers, (call.due, call.number))

    def next_due(self) -> float | None:
        run, timers = self._run, self._timers
        calls = run.journal.open
        if run.body is None:
            dues = (c.due for c in calls.values() if c.due is not None and not c.loose)
            return min(dues, default=None)
        while timers:
            due, number = timers[0]
            if number in calls and calls[number].due == due:
                return due
            heapq.heappop(timers)
        return None

    def take_signal(self) -> bool:
        """Give the earliest signal that is waited for to the first who waits. False if none is."""
        first: tuple[SignalRow, Request] | None = None
        for name, rows in self._queued.items():
            listening = self._listening.get(name)
            while listening and listening[0].done():
                listening.popleft()
            if listening and (first is None or rows[0].number < first[0].number):
                first = rows[0], listening[0]
        if first is None:
            return False
        run, (row, request) = self._run, first
        refusal = None
        try:  # first, so that a validator which spins and is interrupted loses no signal
            value = _converted(row, request.target)
        except EncodingError as error:
            refusal = str(error)
        self._queued[row.name].popleft()
        if not self._queued[row.name]:
            del self._queued[row.name]
        self._count -= 1
        run.engine.writer.delete(SIGNALS, run.id, row.number)
        if refusal is not None:
            run.note("signal refused", refusal)
            audit.record(run.engine.writer, row.audit, "refused", refusal)
            run.log().warning("a signal was refused", signal=row.name, reason=refusal)
            return True
        self._listening[row.name].popleft()
        audit.record(run.engine.writer, row.audit, "taken")
        assert request.call is not None
        run.close(request.call, "completed", value)
        return True

    def fire_timer(self) -> bool:
        """End the earliest sleep, wait or back-off that is due. False if none is."""
        run = self._run
        if not self._timers or (due := self.next_due()) is None or due > run.engine.wall():
            return False
        call = run.journal.open[heapq.heappop(self._timers)[1]]
        if call.kind == "step":
            run.try_again(call)
        elif call.kind == "sleep":
            run.close(call, "completed", None)
        else:
            error = TimeoutError(f"Run {run.id!r} got no signal {call.name!r} in time.")
            run.close(call, "failed", encode_error(error))
        return True

    def cancel_all(self) -> bool:
        """A run that is past its deadline waits for nothing more."""
        run = self._run
        calls = [call for call in run.journal.open.values() if call.kind in ("sleep", "wait")]
        for call in calls:
            run.close(call, "cancelled", None)
        return bool(calls)


def _converted(row: SignalRow, codec: Codec) -> bytes:
    what = f"Signal {row.name!r}"
    if row.plain:
        value = enter(codec.from_plain, (plain(row.value, what), what), {})
        return enter(codec.encode, (value, what), {})
    enter(codec.decode, (row.value, what), {})
    return row.value
