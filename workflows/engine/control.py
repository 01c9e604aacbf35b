"""Carries out the commands that a run is sent: start, signal, pause and the rest."""

from typing import TYPE_CHECKING, Any

from regrow.actors.errors import Conflict
from regrow.actors.mail.delivery import REPLY, Answer
from regrow.storage.codec import encode_error, pack
from regrow.storage.tables.actors import ONCE, MailRow, OnceRow
from regrow.workflows.execution.children import PARENT
from regrow.workflows.execution.execution import Execution
from regrow.workflows.replay.endings import Ending
from regrow.workflows.store.commands import check_join, has_effect, once_key, other_workflow
from regrow.workflows.store.names import RUN
from regrow.workflows.store.reading import missing
from regrow.workflows.store.records import CommandOptions, Signalled, StartCommand, Watcher

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine


def is_from_parent(payload: object) -> bool:
    return isinstance(payload, CommandOptions) and payload.by == PARENT


class Control:
    """Each method runs with the run in memory, and commits together with the command's answer."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def carry_out(self, row: MailRow, payload: Any, run: Execution | None) -> None:
        """Raises the run's refusal."""
        id, command = row.key, row.message
        if command == "start":
            self.start(id, run, payload, row.baggage)
        elif command == "watch":
            self._watch(id, run, payload)
        elif run is None:
            if command not in (REPLY, "wake") and not is_from_parent(payload):
                raise missing(id)
        elif command == REPLY:
            run.launcher.reply(payload.token, payload.value, payload.error)
        elif command == "wake":
            run.poke()
        else:
            if command == "cancel":
                run.limits.check_deadline()
            try:
                if has_effect(run.state.facts(), command, payload):
                    getattr(self, command)(run, payload)
            except Conflict:
                if not is_from_parent(payload):  # a child may have moved on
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
