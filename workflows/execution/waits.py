"""A run's queued signals, its questions and its timers, and which of them ends a wait next.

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
from regrow.actors.mail.delivery import Delivery
from regrow.storage.codec import Codec, encode_error, pack, plain
from regrow.storage.errors import EncodingError
from regrow.storage.tables.questions import QuestionRow
from regrow.storage.tables.runs import SIGNALS, SignalRow
from regrow.workflows.execution.questions import Questions
from regrow.workflows.replay.request import Request
from regrow.workflows.store import audit
from regrow.workflows.store.journal import Call
from regrow.workflows.store.kinds import ATTEMPT, WAIT
from regrow.workflows.store.questions import AskCommand
from regrow.workflows.store.records import Signalled

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

MOST_SIGNALS = 10_000  # queued for one run


class Waits:
    __slots__ = ("_run", "_queued", "_count", "_number", "_listening", "timers", "questions")

    def __init__(self, run: "Execution", signals: Iterable[SignalRow]) -> None:
        self._run = run
        self._queued: dict[str, deque[SignalRow]] = {}
        self._count = self._number = 0
        # By name, and by whether that is a question's.
        self._listening: dict[tuple[str, bool], deque[Request]] = {}
        self.questions: Questions | None = None  # until it has one
        self.timers: list[tuple[float, int]] = []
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
        number, now = self._number + 1, run.host.wall()
        row = SignalRow(
            run.id, number, signal.name, signal.value, int(signal.plain), now, signal.audit
        )
        run.host.writer.put(SIGNALS, row)
        audit.record(run.host.writer, row.audit, "queued")
        self._queue(row)
        self._wake_for(row.name)

    def _wake_for(self, name: str) -> None:
        run = self._run
        if run.body is not None or any(c.name == name for c in run.journal.open.values()):
            run.poke()

    def load_questions(self, rows: list[QuestionRow]) -> None:
        self.questions = Questions(self._run.state, self._run.host.router, rows)
        self._number = max([self._number, *(row.number for row in rows)])

    def open_questions(self) -> Questions:
        if self.questions is None:
            self.questions = Questions(self._run.state, self._run.host.router, ())
        return self.questions

    def receive_question(self, delivery: Delivery, asked: AskCommand) -> None:
        state = self._run.state
        self._number += 1
        self.open_questions().receive(delivery, asked, self._number)
        if state.detail.stuck_on is not None:
            self.tell_stuck()
        elif state.status == "stuck":  # on a child, or until now: its next rest decides
            self._run.poke()
        elif not state.final:
            self._wake_for(asked.name)

    def tell_stuck(self) -> None:
        if self.questions is not None:
            self.questions.tell_stuck()

    def discard_signals(self) -> None:
        if self._count:
            writer = self._run.host.writer
            writer.delete(SIGNALS, self._run.id)
            for row in chain(*self._queued.values()):
                audit.record_unwanted(writer, row.audit)
            self._queued.clear()
            self._count = 0

    def forget_body(self) -> None:
        self._listening.clear()
        self.timers.clear()

    def begin(self, request: Request, call: Call) -> None:
        """Set its timer, unless an earlier replay has, and listen for what it takes."""
        journal = self._run.journal
        timed = request.delay is not None or request.until is not None
        retried = call.detail is not None and (timed or call.detail.branch is None)
        if call.started is None or (call.due is None and retried):
            now = self._run.host.wall()
            due = request.until
            # A wait with both goes on to an earlier one's timeout, unless a retry has reopened it.
            if request.delay is not None and (due is None or call.started is not None):
                due = now + request.delay
            call.set_timer(now, due, request.site)
            journal.write(call)
        elif call.site != request.site:  # a deploy has moved the line
            call.set_timer(call.started, call.due, request.site)
            journal.write(call)
        self.arm(call)
        if call.kind.takes_signal or call.kind.takes_question:
            key = request.name, call.kind.takes_question
            self._listening.setdefault(key, deque()).append(request)
            self._first_listening(*key)

    def _first_listening(self, name: str, question: bool = False) -> Request | None:
        listening = self._listening.get((name, question))
        while listening and listening[0].done():
            listening.popleft()
        return listening[0] if listening else None

    def arm(self, call: Call) -> None:
        if call.due is not None:
            heapq.heappush(self.timers, (call.due, call.number))

    def next_due(self) -> float | None:
        run, timers = self._run, self.timers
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

    def end_one(self) -> bool:
        """False if no signal, question or timer ends a wait."""
        if self.questions is not None and self._take_question(self.questions):
            return True
        return bool((self._queued and self._take_signal()) or (self.timers and self._fire_timer()))

    def _take_question(self, questions: Questions) -> bool:
        """Unless a signal that is waited for has come before it."""
        run = self._run
        if run.body is not None and run.body.ending is None:
            questions.give_up(run.body.answering, self._is_loose)
        if (row := questions.first(lambda name: self._first_listening(name, True))) is None:
            return False
        if (signal := self._first_signal()) is not None and signal[0].number < row.number:
            return False
        request = self._listening[row.name, True][0]
        assert request.call is not None
        try:
            enter(request.target.decode, (row.value, f"Question {row.name!r}"), {})
        except EncodingError as error:
            questions.take(row, request.call.number)
            questions.answer(row.id, False, None, encode_error(error))
            run.state.note("question refused", str(error))
            return True
        self._listening[row.name, True].popleft()
        run.close(request.call, "completed", pack(questions.take(row, request.call.number)))
        return True

    def _is_loose(self, number: int) -> bool:
        return (call := self._run.journal.calls.get(number)) is not None and call.loose

    def _first_signal(self) -> tuple[SignalRow, Request] | None:
        first: tuple[SignalRow, Request] | None = None
        for name, rows in self._queued.items():
            request = self._first_listening(name)
            if request is not None and (first is None or rows[0].number < first[0].number):
                first = rows[0], request
        return first

    def _take_signal(self) -> bool:
        """Give the earliest signal that is waited for to the first who waits. False if none is."""
        if (first := self._first_signal()) is None:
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
        run.host.writer.delete(SIGNALS, run.id, row.number)
        if refusal is not None:
            run.state.note("signal refused", refusal)
            audit.record(run.host.writer, row.audit, "refused", refusal)
            run.log().warning("a signal was refused", signal=row.name, reason=refusal)
            return True
        self._listening[row.name, False].popleft()
        audit.record(run.host.writer, row.audit, "taken")
        assert request.call is not None
        run.close(request.call, "completed", value)
        return True

    def _fire_timer(self) -> bool:
        """End the earliest sleep, wait or retry delay that is due. False if none is."""
        run = self._run
        # One reading decides and is recorded, since the clock may be set back between two.
        if (due := self.next_due()) is None or due > (now := run.host.wall()):
            return False
        call = run.journal.open[heapq.heappop(self.timers)[1]]
        if call.kind.launch is ATTEMPT:
            call.postpone(None)
            if run.body is not None and (request := run.body.waiting.get(call.number)) is not None:
                request.ask_again()
        elif not (call.kind.takes_signal or call.kind.takes_question):
            run.close(call, "completed", None, now=now)
        else:
            what = "signal" if call.kind.takes_signal else "question"
            error = TimeoutError(f"Run {run.id!r} got no {what} {call.name!r} in time.")
            run.close(call, "failed", encode_error(error), now=now)
        return True

    def cancel_all(self) -> bool:
        """A run that is past its deadline waits for nothing more.

        A timeout holds while there is a call that it may be about, and then fires at once.
        """
        run = self._run
        open = [call for call in run.journal.open.values() if not call.loose]
        if open and all(call.kind.is_timeout for call in open):
            return self._fire_first(open)
        calls = [
            call
            for call in run.journal.open.values()
            if call.kind.launch is WAIT and not call.kind.is_timeout
        ]
        for call in calls:
            run.close(call, "cancelled", None)
        return bool(calls)

    def _fire_first(self, timeouts: list[Call]) -> bool:
        self._run.close(min(timeouts, key=lambda call: call.due or 0.0), "completed", None)
        return True


def _converted(row: SignalRow, codec: Codec) -> bytes:
    what = f"Signal {row.name!r}"
    if row.plain:
        value = enter(codec.from_plain, (plain(row.value, what), what), {})
        return enter(codec.encode, (value, what), {})
    enter(codec.decode, (row.value, what), {})
    return row.value
