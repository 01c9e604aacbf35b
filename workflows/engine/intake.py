"""Takes the commands that runs are sent: reads what each needs, gives it its turn, and answers."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from regrow.actors.mail.delivery import REPLY, Answer, Delivery
from regrow.storage.codec import unpack
from regrow.storage.errors import EncodingError, RegrowError
from regrow.storage.tables.actors import ONCE, MailRow, OnceRow
from regrow.storage.writer import Writer
from regrow.workflows.admission.messages import PERMIT
from regrow.workflows.engine.control import Control, is_from_parent
from regrow.workflows.engine.deletion import Deletion
from regrow.workflows.engine.grants import take_grant
from regrow.workflows.engine.relayed import OutboxLookups, RelayedCommands, is_relayed
from regrow.workflows.execution.cells import Errand
from regrow.workflows.execution.execution import Execution
from regrow.workflows.store import audit
from regrow.workflows.store.commands import check_join, once_key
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

_Read = Callable[[], Awaitable[None]]
_Act = Callable[[Execution | None], None]


def _payload_of(row: MailRow) -> Any:
    if (kind := _PAYLOADS.get(row.message)) is None:
        raise EncodingError(f"A run takes no command {row.message!r}.")
    return unpack(row.arguments, f"A command for run {row.key!r}", kind)


class _Earlier:
    """What a run kept of an earlier signal or question with the same key, once that is read."""

    def __init__(self, writer: Writer, id: str, key: str) -> None:
        self._writer, self._id, self._key = writer, id, key
        self.row: OnceRow | None = None

    async def read(self) -> None:
        fetch = partial(self._writer.fetch, ONCE, RUN, self._id, self._key)
        self.row = await self._writer.retry.repeating(fetch)


class CommandIntake:
    """A command is one visit of its run, so no other comes between its read and its effect."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._control = Control(engine)
        self._relayed = RelayedCommands(engine.router)
        self._lookups = OutboxLookups(engine.router, self._take_again, engine.loaded.visit)

    def forget(self, evicted: Callable[[str], bool]) -> None:
        self._relayed.forget(evicted)
        self._lookups.forget(evicted)

    def take(self, delivery: Delivery, *, looked: bool = False) -> None:
        """`looked` says that the outboxes have been looked in for its run."""
        engine, row = self._engine, delivery.row
        if row.message == PERMIT:
            take_grant(engine, delivery)
            return
        if is_relayed(row):
            self._take_relayed(delivery)
            return
        try:
            payload = _payload_of(row)
        except EncodingError as error:
            delivery.set_exception(error)
            return
        read, act = self._plan(delivery, payload)
        if engine.system.outboxes and not looked and not is_from_parent(payload):
            act = partial(self._unless_held, delivery, act)
        if type(payload) is StartCommand:
            engine.loaded.visit_new(row.key, act)
        else:
            engine.loaded.visit(row.key, act, deep=row.message == "retry", first=read)

    def _plan(self, delivery: Delivery, payload: Any) -> tuple[_Read | None, _Act]:
        """What to read when its turn has come, and what then to do with the run."""
        engine, id = self._engine, delivery.row.key
        if type(payload) is StartCommand:
            return None, partial(self._start, delivery, payload)
        if type(payload) is Signalled and payload.key is not None:
            earlier = _Earlier(engine.writer, id, once_key(payload))
            return earlier.read, partial(self._signal_once, delivery, payload, earlier)
        if type(payload) is AskCommand:
            if payload.key is None:
                return None, partial(self._ask, delivery, payload, None)
            earlier = _Earlier(engine.writer, id, payload.once_key())
            return earlier.read, partial(self._ask, delivery, payload, earlier)
        if delivery.row.message == "delete":
            deletion = Deletion(engine, engine.loaded, engine.release_held, id)
            delete = partial(self._delete, delivery, deletion)
            return deletion.prepare, lambda _: self._attempt(delivery, payload, delete)
        return None, partial(self._carry_out, delivery, payload)

    # Each kind of command

    def _carry_out(self, delivery: Delivery, payload: Any, run: Execution | None) -> None:
        self._attempt(delivery, payload, self._control.carry_out, delivery.row, payload, run)

    def _start(self, delivery: Delivery, start: StartCommand, run: Execution | None) -> None:
        if run is None or run.workflow is None or run.state.facts().first_input == start.input:
            self._carry_out(delivery, start, run)
            return
        # Whether the two inputs are equal is for the user's code to say.
        engine = self._engine
        check = partial(check_join, run.state.facts(), start, run.workflow.signature(engine.codecs))
        Errand(engine.system, run.id, check, partial(self._answer, delivery))

    def _signal_once(
        self, delivery: Delivery, signal: Signalled, earlier: _Earlier, run: Execution | None
    ) -> None:
        if run is None or earlier.row is None:
            self._carry_out(delivery, signal, run)
        else:
            self._attempt(delivery, signal, lambda: None)

    def _ask(
        self, delivery: Delivery, asked: AskCommand, earlier: _Earlier | None, run: Execution | None
    ) -> None:
        """Unlike the other commands, it is answered when the body has dealt with it."""
        try:
            if run is None:
                raise missing(delivery.row.key)
            if earlier is not None and earlier.row is not None:
                answer = kept_answer(earlier.row)
                self._engine.router.settle(delivery, answer.value, answer.failure())
            elif run.state.damage is not None:
                raise run.state.damage
            else:
                run.waits.receive_question(delivery, asked)
        except RegrowError as error:
            delivery.set_exception(error)

    def _delete(self, delivery: Delivery, deletion: Deletion) -> None:
        engine = self._engine
        deletion.carry_out()
        if engine.system.outboxes and delivery.future is None:  # else its caller does
            engine.system.task(tell_of_deleted(engine.router, [delivery.row.key]))

    # Answers

    def _attempt(
        self, delivery: Delivery, payload: object, effect: Callable[..., None], *args: object
    ) -> None:
        """An operator's command is refused in its audit record, and any other to its sender."""
        engine, record = self._engine, getattr(payload, "audit", None)
        audit.record(engine.writer, record, "taken")  # unless what follows says otherwise
        try:
            effect(*args)
        except RegrowError as error:
            audit.record(engine.writer, record, "refused", str(error))
            self._answer(delivery, error if record is None else None)
        else:
            self._answer(delivery, None)

    def _answer(self, delivery: Delivery, error: BaseException | None) -> None:
        if is_relayed(delivery.row):
            self._relayed.finish(delivery)
        if error is None:
            self._engine.router.settle(delivery)
        else:
            delivery.set_exception(error)

    # Outboxes

    def _take_relayed(self, delivery: Delivery) -> None:
        """It is decoded in its turn, so that the repeats of an unreadable one are dropped too."""
        row, is_repeat = delivery.row, False

        async def read() -> None:
            nonlocal is_repeat
            is_repeat = await self._relayed.is_repeat(row)

        def act(run: Execution | None) -> None:
            if is_repeat:
                self._engine.router.settle(delivery)
                return
            self._relayed.begin(row)
            try:
                payload = _payload_of(row)
            except EncodingError as error:
                self._answer(delivery, error)
            else:
                take = self._start if type(payload) is StartCommand else self._carry_out
                take(delivery, payload, run)

        self._engine.loaded.visit(row.key, act, first=read)

    def _unless_held(self, delivery: Delivery, act: _Act, run: Execution | None) -> None:
        if not self._lookups.hold(delivery, unknown=run is None):
            act(run)

    def _take_again(self, delivery: Delivery) -> None:
        self._engine.release_held(delivery.row.key)
        self.take(delivery, looked=True)
