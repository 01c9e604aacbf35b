"""Carries out the commands that a run is sent: start, signal, pause and the rest."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from regrow.actors.errors import Conflict
from regrow.actors.mail.delivery import REPLY, Answer, Delivery
from regrow.storage.codec import encode_error, pack, unpack
from regrow.storage.errors import EncodingError, RegrowError
from regrow.storage.tables.actors import ONCE, MailRow, OnceRow
from regrow.workflows.admission.messages import PERMIT
from regrow.workflows.engine.deletion import Deletion
from regrow.workflows.engine.grants import take_grant
from regrow.workflows.engine.relayed import OutboxLookups, RelayedCommands, is_relayed
from regrow.workflows.execution.cells import Errand
from regrow.workflows.execution.children import PARENT
from regrow.workflows.execution.execution import Execution
from regrow.workflows.replay.endings import Ending
from regrow.workflows.store import audit
from regrow.workflows.store.commands import check_join, has_effect, once_key, other_workflow
from regrow.workflows.store.names import RUN
from regrow.workflows.store.outboxes import tell_of_deleted
from regrow.workflows.store.questions import AskCommand, kept_answer
from regrow.workflows.store.reading import missing
from regrow.workflows.store.records import CommandOptions, Signalled, StartCommand, Watcher

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine

_PAYLOADS: dict[str, Any] = {
    "start": StartCommand,
    "signal": Signalled,
    "ask": AskCommand,
    "watch": Watcher,
    REPLY: Answer,
    "wake": Any,
    **dict.fromkeys(("pause", "resume", "cancel", "retry", "abandon", "delete"), CommandOptions),
}


class Control:
    """Each method runs with the run in memory, and commits together with the command's answer."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._relayed = RelayedCommands(engine.router)
        self._lookups = OutboxLookups(engine.router, self._take_again, engine.loaded.visit)

    def forget(self, evicted: Callable[[str], bool]) -> None:
        self._relayed.forget(evicted)
        self._lookups.forget(evicted)

    def _take_again(self, delivery: Delivery) -> None:
        self._engine.release_held(delivery.row.key)
        self.take(delivery, looked=True)

    def take(self, delivery: Delivery, *, looked: bool = False) -> None:
        engine, row = self._engine, delivery.row
        if row.message == PERMIT:
            take_grant(engine, delivery)
            return
        try:
            if (kind := _PAYLOADS.get(row.message)) is None:
                raise EncodingError(f"A run takes no command {row.message!r}.")
            payload = unpack(row.arguments, f"A command for run {row.key!r}", kind)
        except EncodingError as error:
            if not is_relayed(row):
                delivery.set_exception(error)
                return
            payload = error  # it is refused in its turn, so that its repeats are dropped
        if isinstance(payload, AskCommand):
            self._ask(delivery, payload)
            return
        seen: list[object] = []
        deletion = None
        if row.message == "delete":
            deletion = Deletion(engine, engine.loaded, engine.release_held, row.key)

        async def look_for_key() -> None:
            fetch = partial(engine.writer.fetch, ONCE, RUN, row.key, once_key(payload))
            seen.extend(filter(None, [await engine.writer.retry.repeating(fetch)]))

        async def look_for_repeat() -> None:
            seen.extend(filter(None, [await self._relayed.is_repeat(row)]))

        def act(run: Execution | None) -> None:
            if relayed:
                if seen:
                    engine.router.settle(delivery)
                    return
                self._relayed.begin(row)
            elif engine.system.outboxes and not looked and getattr(payload, "by", "") != PARENT:
                if self._lookups.hold(delivery, unknown=run is None):
                    return
            if run and type(payload) is StartCommand and self._compare(delivery, payload, run):
                return
            record = getattr(payload, "audit", None)
            audit.record(engine.writer, record, "taken")  # unless what follows says otherwise
            try:
                if deletion is None:
                    self._carry_out(row, payload, run, bool(seen))
                else:
                    deletion.carry_out()
                    if engine.system.outboxes and delivery.future is None:  # else its caller does
                        engine.system.task(tell_of_deleted(engine.router, [row.key]))
            except RegrowError as error:
                if record is None:
                    self._answer(delivery, error)
                else:
                    audit.record(engine.writer, record, "refused", str(error))
                    engine.router.settle(delivery)
            else:
                self._answer(delivery, None)

        keyed = isinstance(payload, Signalled) and payload.key is not None
        first = look_for_key if keyed else deletion.prepare if deletion else None
        if relayed := is_relayed(row):
            first = look_for_repeat
        engine.loaded.visit(row.key, act, deep=row.message == "retry", first=first)

    def _answer(self, delivery: Delivery, error: BaseException | None) -> None:
        if is_relayed(delivery.row):
            self._relayed.finish(delivery)
        if error is None:
            self._engine.router.settle(delivery)
        else:
            delivery.set_exception(error)

    def _ask(self, delivery: Delivery, asked: AskCommand) -> None:
        """Unlike the other commands, it is answered when the body has dealt with it."""
        engine, id = self._engine, delivery.row.key
        kept: OnceRow | None = None

        async def look_for_key() -> None:
            nonlocal kept
            fetch = partial(engine.writer.fetch, ONCE, RUN, id, asked.once_key())
            kept = await engine.writer.retry.repeating(fetch)

        def act(run: Execution | None) -> None:
            try:
                if run is None:
                    raise missing(id)
                if kept is not None:
                    answer = kept_answer(kept)
                    engine.router.settle(delivery, answer.value, answer.failure())
                elif run.state.damage is not None:
                    raise run.state.damage
                else:
                    run.waits.receive_question(delivery, asked)
            except RegrowError as error:
                delivery.set_exception(error)

        engine.loaded.visit(id, act, first=None if asked.key is None else look_for_key)

    def _carry_out(self, row: MailRow, payload: Any, run: Execution | None, seen: bool) -> None:
        id, command = row.key, row.message
        if isinstance(payload, EncodingError):
            raise payload
        if command == "start":
            self.start(id, run, payload, row.baggage)
        elif command == "watch":
            self._watch(id, run, payload)
        elif run is None:
            if command not in (REPLY, "wake") and getattr(payload, "by", "") != PARENT:
                raise missing(id)
        elif command == REPLY:
            run.launcher.reply(payload.token, payload.value, payload.error)
        elif command == "wake":
            run.poke()
        elif not seen:
            if command == "cancel":
                run.limits.check_deadline()
            try:
                if has_effect(run.state.facts(), command, payload):
                    getattr(self, command)(run, payload)
            except Conflict:
                if getattr(payload, "by", "") != PARENT:  # a child may have moved on
                    raise
            if command != "signal":
                run.lifecycle.publish()

    def start(
        self, id: str, run: Execution | None, start: StartCommand, baggage: bytes | None
    ) -> None:
        if run is None:
            self._engine.loaded.create(id, start, baggage, None)
        else:
            check_join(run.state.facts(), start, None)

    def _compare(self, delivery: Delivery, start: StartCommand, run: Execution) -> bool:
        """Whether answering a second start takes the user's code, and is left to an `Errand`."""
        facts, engine = run.state.facts(), self._engine
        if run.workflow is None or facts.first_input == start.input:
            return False

        check = partial(check_join, facts, start, run.workflow.signature(engine.codecs))
        Errand(engine.system, run.id, check, partial(self._answer, delivery))
        return True

    def _watch(self, id: str, run: Execution | None, watcher: Watcher) -> None:
        if run is None or watcher.workflow not in (None, run.name):
            error = other_workflow(id, run.name, watcher.workflow or "") if run else missing(id)
            self._engine.send(watcher.run, REPLY, Answer(watcher.token, None, encode_error(error)))
        elif run.state.final:
            self._engine.answer_watcher(watcher, run.state)
        else:
            run.state.add_watcher(watcher)

    def signal(self, run: Execution, signal: Signalled) -> None:
        if run.state.damage is not None:
            raise run.state.damage
        run.waits.receive(signal)
        if signal.plain:
            run.state.note("signal", signal.name)
        if signal.key is not None:
            key, now = once_key(signal), self._engine.wall()
            row = OnceRow(RUN, run.id, key, run.state.shard, "signal", pack(None), now)
            self._engine.writer.put(ONCE, row)

    def pause(self, run: Execution, options: CommandOptions) -> None:
        if not run.state.detail.paused:
            run.state.set_paused(True, options.by)
            if run.state.started is None:
                run.lifecycle.leave_gate()
            for each in list(self._engine.loaded.runs.values()) if run.residency.pins else [run]:
                if each.paused and each.held:
                    each.hold()
                    each.poke()

    def resume(self, run: Execution, options: CommandOptions) -> None:
        if run.state.detail.paused and options.by != PARENT:
            run.state.set_paused(False, options.by)
        for call in run.children.running():
            run.children.command(call, "resume")
        run.poke()

    def cancel(self, run: Execution, options: CommandOptions) -> None:
        if not run.journal.stopped_by("cancel"):
            run.state.note("cancel", options.by)
            run.lifecycle.stop("cancel", None)

    def abandon(self, run: Execution, options: CommandOptions) -> None:
        run.state.note("abandon", options.by)
        run.lifecycle.finish(Ending("cancelled", reason="abandoned"), "abandon")

    def retry(self, run: Execution, options: CommandOptions) -> None:
        if run.state.damage is not None:
            raise run.state.damage
        run.lifecycle.retry(options)
