"""The letters that a run takes: start, signals, replies, and the orders of its operator."""

from functools import partial
from typing import TYPE_CHECKING, Any

from regrow.actors.errors import Conflict
from regrow.actors.mail.delivery import REPLY, Answer, Delivery
from regrow.storage.codec import encode_error, pack, unpack
from regrow.storage.errors import EncodingError, RegrowError
from regrow.storage.tables.actors import ONCE, MailRow, OnceRow
from regrow.workflows.execution import children, limits, state
from regrow.workflows.execution.execution import Execution
from regrow.workflows.execution.launching import token_of
from regrow.workflows.replay.endings import Ending
from regrow.workflows.store import audit
from regrow.workflows.store.commands import Standing, check_join, has_effect, once_key
from regrow.workflows.store.names import RUN
from regrow.workflows.store.reading import missing
from regrow.workflows.store.records import CommandOptions, Signalled, Start, Watcher

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine

_PAYLOADS: dict[str, Any] = {
    "start": Start,
    "signal": Signalled,
    "watch": Watcher,
    REPLY: Answer,
    "wake": Any,
    **dict.fromkeys(("pause", "resume", "cancel", "retry", "abandon"), CommandOptions),
}


def _standing(run: Execution) -> Standing:
    detail = run.detail
    input = detail.first_input or run.input
    return Standing(run.id, run.name, run.status, run.parent_id, detail.undone, input)


class Control:
    """Each method runs with the run in memory, and commits together with the letter's answer."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def take(self, delivery: Delivery) -> None:
        engine, letter = self._engine, delivery.row
        try:
            if (kind := _PAYLOADS.get(letter.message)) is None:
                raise EncodingError(f"A run takes no letter {letter.message!r}.")
            payload = unpack(letter.arguments, f"A letter for run {letter.key!r}", kind)
        except EncodingError as error:
            delivery.set_exception(error)
            return
        seen: list[object] = []

        async def look_for_key() -> None:
            fetch = partial(engine.writer.fetch, ONCE, RUN, letter.key, once_key(payload))
            seen.extend(filter(None, [await engine.writer.retry.repeating(fetch)]))

        def act(run: Execution | None) -> None:
            record = getattr(payload, "audit", None)
            audit.record(engine.writer, record, "taken")  # unless what follows says otherwise
            try:
                self._obey(letter, payload, run, bool(seen))
            except RegrowError as error:
                if record is None:
                    delivery.set_exception(error)
                else:
                    audit.record(engine.writer, record, "refused", str(error))
                    engine.router.settle(delivery)
            else:
                engine.router.settle(delivery)

        keyed = isinstance(payload, Signalled) and payload.key is not None
        first = look_for_key if keyed else None
        engine.loaded.visit(letter.key, act, deep=letter.message == "retry", first=first)

    def _obey(self, letter: MailRow, payload: Any, run: Execution | None, seen: bool) -> None:
        id, message = letter.key, letter.message
        if message == "start":
            self.start(id, run, payload, letter.baggage)
        elif run is None:
            if message == "watch":
                answer = Answer(payload.token, None, encode_error(missing(id)))
                self._engine.send(payload.run, REPLY, answer)
            elif message not in (REPLY, "wake") and getattr(payload, "by", "") != children.PARENT:
                raise missing(id)
        elif message == REPLY:
            self.reply(run, payload.token, payload.value, payload.error)
        elif message == "wake":
            run.poke()
        elif message == "watch":
            self.watch(run, payload)
        elif not seen:
            if message == "cancel":
                limits.check_deadline(run)
            try:
                if has_effect(_standing(run), message, payload):
                    getattr(self, message)(run, payload)
            except Conflict:
                if getattr(payload, "by", "") != children.PARENT:  # a child may have moved on
                    raise
            if message != "signal":
                state.publish(run)

    def start(self, id: str, run: Execution | None, start: Start, baggage: bytes | None) -> None:
        if run is None:
            self._engine.loaded.create(id, start, baggage, None)
        else:
            signature = run.workflow.signature(self._engine.codecs) if run.workflow else None
            check_join(_standing(run), start, signature)

    def signal(self, run: Execution, signal: Signalled) -> None:
        if run.damage is not None:
            raise run.damage
        run.waits.receive(signal)
        if signal.plain:
            run.note("signal", signal.name)
        if signal.key is not None:
            key, now = once_key(signal), self._engine.wall()
            row = OnceRow(RUN, run.id, key, run.shard, "signal", pack(None), now)
            self._engine.writer.put(ONCE, row)

    def watch(self, run: Execution, watcher: Watcher) -> None:
        if run.final:
            self._engine.answer_watcher(watcher, run)
        elif watcher not in run.detail.watchers:
            run.detail.watchers.append(watcher)
            run.save()

    def reply(self, run: Execution, token: str, value: bytes | None, error: bytes | None) -> None:
        call = run.journal.open.get(int(token.split(".")[1]))
        if call is not None and token == token_of(run, call):
            run.close(call, "completed" if error is None else "failed", error or value)

    def pause(self, run: Execution, order: CommandOptions) -> None:
        if not run.detail.paused:
            run.detail.paused = True
            run.note("pause", order.by)
            if run.started is None and (gate := self._engine.gates.get(run.name)) is not None:
                gate.leave(run.id)
            for each in list(self._engine.loaded.runs.values()) if run.pins else [run]:
                if each.paused and each.halted:
                    each.halt()
                    each.poke()

    def resume(self, run: Execution, order: CommandOptions) -> None:
        if run.detail.paused and order.by != children.PARENT:
            run.detail.paused = False
            run.note("resume", order.by)
        for call in children.running(run):
            children.tell(run, call, "resume")
        run.poke()

    def cancel(self, run: Execution, order: CommandOptions) -> None:
        if not run.journal.stopped_by("cancel"):
            run.note("cancel", order.by)
            run.stop("cancel", None)

    def abandon(self, run: Execution, order: CommandOptions) -> None:
        run.note("abandon", order.by)
        state.finish(run, Ending("cancelled", reason="abandoned"), "abandon")

    def retry(self, run: Execution, order: CommandOptions) -> None:
        if run.damage is not None:
            raise run.damage
        self.take_up(run, order)

    def take_up(self, run: Execution, order: CommandOptions) -> None:
        detail, ended = run.detail, run.final
        if ended:
            self._reopen(run)
        run.accepting = order.accept_changes
        run.drop_body()
        run.journal.rewind(detail.culprits, stops=ended)
        for call in list(run.journal.open.values()):
            if call.detail is None:
                continue
            if call.detail.interruptions:
                call.detail.interruptions = 0
                run.journal.write(call)
            if call.detail.child_status == "stuck":
                call.detail.child_status = "running"
                run.journal.write(call)
                children.tell(run, call, "retry", order.accept_changes)
        detail.stuck_on, detail.culprits = None, []
        run.note("retry, accepting changes" if order.accept_changes else "retry", order.by)
        run.poke()

    def _reopen(self, run: Execution) -> None:
        now = self._engine.wall()
        if run.parent is not None:
            run.deadline = run.parent.deadline
        elif run.deadline <= now:
            allowed = run.deadline - run.created if run.workflow is None else run.workflow.deadline
            run.deadline = now + allowed
        run.status, run.started, run.outcome = "pending", None, None
        run.save(status="pending", started=None, ended=None, outcome=None, deadline=run.deadline)
        state.seek_place(run)
