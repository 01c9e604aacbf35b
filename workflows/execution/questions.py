"""A run's questions that have no answer yet, and the askers who wait for each.

A question is queued, then taken by a call of the body, and is deleted with its answer. The answer
leaves by stored message in the commit that records it, so it is given once.
"""

from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import TypeAlias

from regrow.actors.errors import Conflict, MailboxFull
from regrow.actors.mail.delivery import Answer, Delivery, ReturnAddress
from regrow.actors.mail.router import PROCESS, MailRouter
from regrow.storage.codec import encode_error, pack, unpack
from regrow.storage.errors import EncodingError
from regrow.storage.tables.actors import ONCE, OnceRow
from regrow.storage.tables.questions import QUESTIONS, QuestionRow
from regrow.workflows.execution.state import RunState
from regrow.workflows.store.names import RUN
from regrow.workflows.store.questions import AskCommand, TakenQuestion, ended_first

MOST_QUESTIONS = 10_000  # without an answer, for one run
MOST_ASKERS = 100  # who wait for one question, by repeating its key

_Askers: TypeAlias = list[ReturnAddress]


class Questions:
    def __init__(self, state: RunState, router: MailRouter, rows: Iterable[QuestionRow]) -> None:
        self._state, self._router, self._writer = state, router, router.writer
        self._open: dict[str, QuestionRow] = {}
        self._askers: dict[str, _Askers] = {}
        self._queued: dict[str, deque[str]] = {}  # by name
        self._taken: dict[str, None] = {}
        self._impatient: dict[str, None] = {}  # with an asker who is told if the run is stuck
        # A repeat looks for its key in the store before its turn, and would miss these.
        self._just_answered: dict[str, Answer] = {}
        for row in rows:
            try:
                askers = unpack(row.askers, f"A question for run {row.run!r}", list[ReturnAddress])
            except EncodingError as damage:  # it can still be answered, and its key be repeated
                router.warn_once(str(damage))
                askers = []
            self._add(row, askers)

    def _add(self, row: QuestionRow, askers: _Askers) -> None:
        self._open[row.id], self._askers[row.id] = row, askers
        if any(kind == PROCESS for kind, _, _ in askers):
            self._impatient[row.id] = None
        if row.call is None:
            self._queued.setdefault(row.name, deque()).append(row.id)
        else:
            self._taken[row.id] = None

    # Asking

    def receive(self, delivery: Delivery, asked: AskCommand, number: int) -> None:
        """Queue it, or join the one that has its key. The store has no answer under that key."""
        state, keyed = self._state, asked.key is not None
        id = asked.once_key() if keyed else delivery.row.id
        answer = self._just_answered.get(id)
        self._just_answered.clear()
        if answer is not None:
            self._router.settle(delivery, answer.value, answer.failure())
        elif state.final:
            raise ended_first(state.id, state.status, asked.name)
        elif id in self._open:
            self._join(id, self._router.defer(delivery))
        elif len(self._open) >= MOST_QUESTIONS:
            raise MailboxFull(
                f"Run {state.id!r} has {MOST_QUESTIONS:,} questions that it has not answered yet. "
                "Ask again once it has answered some."
            )
        else:
            askers = [asker] if (asker := self._router.defer(delivery)) else []
            now, blob = self._router.system.clock.wall(), pack(askers)
            row = QuestionRow(
                state.id, number, asked.name, id, int(keyed), now, None, asked.value, blob
            )
            state.note_questions()
            self._writer.put(QUESTIONS, row)
            self._add(row, askers)

    def _join(self, id: str, asker: ReturnAddress | None) -> None:
        if asker is None:
            return
        askers = [*self._askers[id], asker]
        if len(askers) > MOST_ASKERS:  # the earliest has most likely given up, and asked again
            error = MailboxFull(
                f"The question {self._open[id].name!r} to run {self._state.id!r} has been repeated "
                f"{MOST_ASKERS} times since this call. It stays open: ask again with the same key."
            )
            self._tell([askers.pop(0)], error)
        self._impatient[id] = None
        self._set_askers(id, askers)

    def _set_askers(self, id: str, askers: _Askers) -> None:
        if askers != self._askers[id]:
            self._askers[id] = askers
            key = self._state.id, self._open[id].number
            self._writer.update(QUESTIONS, key, askers=pack(askers))

    def _tell(self, askers: _Askers, error: BaseException) -> None:
        for asker in askers:
            self._router.reply(asker, None, encode_error(error))

    # Answering

    def first(self, is_awaited: Callable[[str], object]) -> QuestionRow | None:
        """The earliest that is queued under a name that the body waits for."""
        heads = (self._open[ids[0]] for name, ids in self._queued.items() if is_awaited(name))
        return min(heads, key=lambda row: row.number, default=None)

    def take(self, row: QuestionRow, call: int) -> TakenQuestion:
        """`row` is the `first`."""
        self._queued[row.name].popleft()
        if not self._queued[row.name]:
            del self._queued[row.name]
        self._open[row.id], self._taken[row.id] = row._replace(call=call), None
        self._writer.update(QUESTIONS, (row.run, row.number), call=call)
        return TakenQuestion(row.id, bool(row.keyed), row.value)

    def answer(self, id: str, keyed: bool, value: bytes | None, error: bytes | None) -> None:
        """After a retry, this may be for one that was given up. Then only its key gets it."""
        state = self._state
        if keyed:
            answer = self._just_answered[id] = Answer(None, value, error)
            now = self._router.system.clock.wall()
            kept = OnceRow(RUN, state.id, id, state.shard, "ask", pack(answer), now)
            self._writer.put(ONCE, kept)
        if id in self._open:
            for asker in self._remove(id):
                self._router.reply(asker, value, error)

    def _remove(self, id: str) -> _Askers:
        row = self._open.pop(id)
        self._taken.pop(id, None)
        self._impatient.pop(id, None)
        self._writer.delete(QUESTIONS, row.run, row.number)
        return self._askers.pop(id)

    # Those that get no answer

    def give_up(self, answering: Container[str], may_come_back: Callable[[int], bool]) -> None:
        """The body is at rest and goes on, so one whose handler has ended will get no answer."""
        for row in [self._open[id] for id in self._taken if id not in answering]:
            if not may_come_back(row.call or 0):
                error = Conflict(
                    f"Run {row.run!r} took the question {row.name!r}, and went on without an "
                    "answer: its handler failed or was cancelled. To ask anew, use another key."
                )
                self.answer(row.id, bool(row.keyed), None, encode_error(error))

    def tell_stuck(self) -> None:
        """The questions stay. Another run's body waits on, as it does for a result."""
        impatient, self._impatient = self._impatient, {}
        for id in impatient:
            askers = self._askers[id]
            self._set_askers(id, [asker for asker in askers if asker[0] != PROCESS])
            for asker in askers:
                if asker[0] == PROCESS:
                    self._router.reply(asker, None, self._state.outcome)

    def end(self, *, resumable: bool) -> None:
        """The run has ended. A retry may yet finish the handlers of those that it had taken."""
        state = self._state
        self._queued.clear()
        for row in list(self._open.values()):
            self._tell(self._askers[row.id], ended_first(state.id, state.status, row.name))
            if resumable and row.call is not None:
                self._set_askers(row.id, [])
            else:
                self._remove(row.id)
