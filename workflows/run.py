"""A handle on one run, for use anywhere: outside, in an actor, in a step, or in another body."""

import sys
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, cast

from regrow.actors.ambient import current, current_transaction
from regrow.actors.settings import check_key
from regrow.storage.codec import Codecs, Signature, decode_error, pack
from regrow.storage.errors import DefinitionError
from regrow.storage.tables.runs import HOLDS, HoldRow
from regrow.workflows.execution.cells import StepCell
from regrow.workflows.questions import Question, check_question
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.request import BODY, Operation, Request
from regrow.workflows.replay.sites import user_site
from regrow.workflows.run_options import StartOptions
from regrow.workflows.signals import Signal
from regrow.workflows.specs import WorkflowSpec
from regrow.workflows.store import reading, sending
from regrow.workflows.store.asking import ask
from regrow.workflows.store.commands import other_workflow
from regrow.workflows.store.explain import explain
from regrow.workflows.store.names import ANSWER_TO, RESULT_OF, RUN, call_of_child, check_run_id
from regrow.workflows.store.questions import AskCommand
from regrow.workflows.store.reading import Progress, Reader, StepRecord
from regrow.workflows.store.records import (
    CommandOptions,
    ResourceUsage,
    RunStatus,
    Signalled,
    StartCommand,
    Watcher,
)
from regrow.workflows.streams.reading import last_items
from regrow.workflows.streams.stream import Stream, StreamItem, check_after, check_stream

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine

_P = ParamSpec("_P")
_R_co = TypeVar("_R_co", covariant=True)
_T = TypeVar("_T")
_R = TypeVar("_R")


def new_id(engine: "Engine | None") -> str:
    """The same on a replay of a body, or on another delivery of a durable actor's message."""
    if (body := BODY.get()) is not None:
        return body.derive_id()
    if (transaction := current_transaction()) is not None:
        return transaction.derive_id()
    return uuid.uuid4().hex if engine is None else f"{engine.random.getrandbits(128):032x}"


class Run(Generic[_P, _R_co]):
    """A handle on one run, started or not. Making one touches nothing.

    In a workflow's body each operation is recorded. In a durable actor's handler, those that
    change the run commit with the message.
    """

    __slots__ = ("_open", "_workflow", "_id", "_options")

    def __init__(
        self,
        engine: "Callable[[], Engine]",
        workflow: WorkflowSpec,
        id: str,
        options: StartOptions | None = None,
    ) -> None:
        self._open = engine
        self._workflow = workflow
        self._id = check_run_id(id)
        self._options = options

    @property
    def id(self) -> str:
        """The id that it was given, or a new one."""
        return self._id

    def __repr__(self) -> str:
        return f"<run {self._id!r} of {self._workflow.name}>"

    async def start(self, *args: _P.args, **kwargs: _P.kwargs) -> Self:
        """Return once the run is stored.

        The same id and arguments join the run that there is, whatever the options. Other arguments
        are a `Conflict`.
        """
        workflow = self._workflow
        if call_of_child(self._id) is not None:
            raise DefinitionError(f"Ids that end as {self._id!r} does are kept for child runs.")
        signature = workflow.signature(self._codecs())
        input = signature.encode(args, kwargs, f"The input of {workflow.name}")
        start = workflow.start_command(input)
        if (body := BODY.get()) is None:
            await self._send("start", self._with_options(start), signature)
        else:
            await self._record(body, "start", "start", start, arguments=input, signature=signature)
        return self

    async def execute(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co:
        """`start`, then `result`."""
        self._refuse_in_a_transaction()
        await self.start(*args, **kwargs)
        return await self.result()

    async def result(self) -> _R_co:
        """Wait for the body's result. Cancelling the caller does not touch the run.

        Raises the body's `Rejected`, else `RunFailed`, `RunCancelled` or `RunStuck`. In another
        workflow's body it waits through being stuck.
        """
        name = self._workflow.name
        decode = self._workflow.signature(self._codecs()).result.decode
        if (body := BODY.get()) is not None:
            watch = Operation(post=partial(self._watch, body), watches=True)
            return cast(_R_co, await self._submit(body, RESULT_OF, watch, decode=decode))
        self._refuse_in_a_transaction()
        engine = self._open()
        if current.get() is None:
            result = await engine.results.wait(self._id)
        else:
            with engine.router.poison.awaiting_run(self._id):
                result = await engine.results.wait(self._id)
        if result.workflow != name:
            raise other_workflow(self._id, result.workflow, name)
        if result.status != "completed":
            raise decode_error(result.blob or b"")
        return cast(_R_co, decode(result.blob or b"", f"The result of run {self._id!r}"))

    async def status(self) -> RunStatus:
        """Where it stands. Raises `NotFound` if it was never started, as all that follow do."""

        async def read() -> RunStatus:
            row = await self._open().results.row(self._id)
            return "pending" if row is None else cast(RunStatus, row.status)

        return await self._recorded("the status of", read, RunStatus)

    async def history(self) -> list[StepRecord]:
        """Its calls of steps and child workflows, in the order in which they were made."""
        return await self._read("the history of", reading.history, list[StepRecord], [])

    async def progress(self) -> Progress:
        """How many of its steps are running, and how many have ended in each way."""
        return await self._read("the progress of", reading.progress, Progress, Progress())

    async def usage(self) -> ResourceUsage:
        """What it has used in all, with its child runs and earlier generations."""
        return await self._read("the usage of", reading.usage, ResourceUsage, ResourceUsage())

    async def usage_over_time(self, points: int = 100) -> list[tuple[datetime, ResourceUsage]]:
        """Its totals as its calls ended, oldest first, thinned to `points` at most."""
        return await self._read(
            "the usage over time of",
            lambda reader, id: reading.usage_over_time(reader, id, points),
            list[tuple[datetime, ResourceUsage]],
            [],
        )

    async def explain(self) -> str:
        """What it waits for, at which line and until when; or why it ended or is stuck."""
        waiting = f"Run {self._id!r} waits for a process that has its code to take its start."
        return await self._read("the explanation of", explain, str, waiting)

    def read(self, stream: Stream[_T], after: int = 0) -> AsyncIterator[StreamItem[_T]]:
        """The stream's items beyond the position `after`: those stored, then each as it comes.

        It ends when the run does, however that is. `result` says how.
        """
        if BODY.get() is not None or current_transaction() is not None:
            raise DefinitionError(
                f"A workflow's body or a durable handler cannot follow a stream of run "
                f"{self._id!r}. Use latest(), or read it in a step or a task."
            )
        return self._follow(check_stream(stream, "read()"), check_after(after))

    async def _follow(self, stream: Stream[_T], after: int) -> AsyncIterator[StreamItem[_T]]:
        engine = self._open()
        engine.system.check_loop("A run's stream")
        codec = stream._codec(engine.codecs)
        async with aclosing(engine.results.feed.follow(self._id, stream.name, after)) as pages:
            async for rows in pages:
                for row in rows:
                    yield stream._item(codec, row)

    async def latest(self, stream: Stream[_T]) -> _T | None:
        """The value of the stream's last item, or `None` if it has none."""
        codec = check_stream(stream, "latest()")._codec(self._codecs())
        what = f"the latest {stream.name} of"

        async def read() -> bytes | None:
            engine = self._open()
            if body is not None:
                self._hold(body)
            await engine.results.row(self._id)
            rows = await engine.writer.select(last_items(self._id, stream.name, 1))
            return rows[0].value if rows else None

        if (body := BODY.get()) is not None:
            operation = Operation(perform=read, watches=True)
            return cast(_T | None, await self._submit(body, what, operation, decode=codec.decode))
        if (blob := await read()) is None:
            return None
        return cast(_T, codec.decode(blob, f"The last item of stream {stream.name!r}"))

    async def signal(self, signal: Signal[_T], value: _T, *, key: str | None = None) -> None:
        """Store `value` for the run's next wait for `signal`. A repeat of `key` does nothing.

        Raises `Conflict` if the run has ended.
        """
        if not isinstance(signal, Signal):
            raise TypeError(f"signal() was given {signal!r}. Give a Signal[...]('name').")
        if key is not None:
            check_key(key, "A signal's key")
        codecs = self._codecs()
        codec = signal._codec(codecs)
        payload = Signalled(signal.name, codec.encode(value, f"Signal {signal.name!r}"), key=key)
        if (body := BODY.get()) is None:
            await self._send("signal", payload)
            return
        signature = signal._signature(codecs)
        blob = signature.encode((value, key), {}, f"Signal {signal.name!r}")
        verb = f"signal {signal.name} to"
        await self._record(body, verb, "signal", payload, arguments=blob, signature=signature)

    async def ask(self, question: Question[_T, _R], value: _T, *, key: str | None = None) -> _R:
        """Store `value` for the run's next `flow.answer` of `question`, and wait for the answer.

        A repeat of `key` gets the first answer. Raises the handler's `Rejected`, `Conflict` if the
        run ends first, or `RunStuck`. The question stays queued then, and if the caller is
        cancelled. In another workflow's body it waits through being stuck.
        """
        check_question(question, "ask()")
        if key is not None:
            check_key(key, "A question's key")
        codecs, name = self._codecs(), question.name
        codec, answered = question._codecs(codecs)
        asked = AskCommand(name, codec.encode(value, f"Question {name!r}"), key)
        if (body := BODY.get()) is not None:
            signature = question._signature(codecs)
            blob = signature.encode((value, key), {}, f"Question {name!r}")
            operation = Operation(partial(self._post, body, "ask", asked), watches=True)
            more = {"arguments": blob, "signature": signature, "decode": answered.decode}
            return cast(_R, await self._submit(body, f"{ANSWER_TO} {name} of", operation, **more))
        self._refuse_in_a_transaction()
        engine = self._open()
        self._hold_for_a_step(engine)
        with engine.router.poison.awaiting_run(self._id):
            answer = await ask(engine.router, self._id, asked)
        return cast(_R, answered.decode(answer or b"", f"The answer to {name!r}"))

    async def pause(self) -> None:
        """Let its running steps finish, and start no more, in its child runs too."""
        await self._command("pause")

    async def resume(self) -> None:
        """Go on after `pause`."""
        await self._command("resume")

    async def cancel(self) -> None:
        """End its pending calls with `CancelledError`, then undo. It returns once that is stored.

        A run that has ended stays as it is.
        """
        await self._command("cancel")

    async def retry(self, *, accept_changes: bool = False) -> None:
        """Give a failed or stuck run's failed steps fresh attempts, and keep the completed ones.

        With `accept_changes` it goes on even where its code no longer matches its journal. Once
        an undo action has run on a failed run, this is a `Conflict`.
        """
        await self._command("retry", accept_changes)

    async def abandon(self) -> None:
        """End it as cancelled, running no code and no undo."""
        await self._command("abandon")

    async def delete(self) -> None:
        """Delete it and its child runs, with all that is stored of them. Its id is free again.

        Raises `Conflict` if it has not ended.
        """
        await self._command("delete")

    def _with_options(self, start: StartCommand) -> StartCommand:
        """Call it when the command is sent, since a delay counts from then."""
        options = self._options
        return start if options is None else options.applied_to(start, self._open().wall())

    def _codecs(self) -> Codecs:
        body = BODY.get()
        return self._open().codecs if body is None else body.codecs

    def _refuse_in_a_transaction(self) -> None:
        if current_transaction() is not None:
            raise DefinitionError(
                f"A durable actor cannot wait for run {self._id!r}, which may need this message to "
                "commit first. Start the run here, and have its body tell the actor the result."
            )

    async def _command(self, command: str, accept_changes: bool = False) -> None:
        if (body := BODY.get()) is None:
            await self._send(command, CommandOptions(accept_changes))
        else:
            by = f"run {body.header.id}"
            await self._record(body, command, command, CommandOptions(accept_changes, by))

    async def _send(
        self,
        command: str,
        payload: StartCommand | Signalled | CommandOptions,
        signature: Signature | None = None,
    ) -> None:
        engine = self._open()
        router = engine.router
        if (transaction := current_transaction()) is None:
            self._hold_for_a_step(engine)
            await sending.send(router, self._id, command, payload, signature)
            if (turn := engine.loaded.back_pressure(self._id)) is not None:
                await turn
        else:
            transaction.send(router.compose(RUN, self._id, command, pack(payload)))

    def _submit(self, body: Body, verb: str, operation: Operation, **more: Any) -> Request:
        name, site = f"{verb} run {self._id}", user_site(sys._getframe(1))
        return body.submit(Request(body, "op", name, site, operation, **more))

    def _record(self, body: Body, verb: str, command: str, payload: object, **more: Any) -> Request:
        post = partial(self._post, body, command, payload)
        return self._submit(body, verb, Operation(post), **more)

    def _post(self, body: Body, command: str, payload: object, token: str) -> None:
        self._hold(body)
        router, back = self._open().router, (RUN, body.header.id, token)
        sent = self._with_options(payload) if isinstance(payload, StartCommand) else payload
        router.send(router.compose(RUN, self._id, command, pack(sent), reply_to=back))

    def _watch(self, body: Body, token: str) -> None:
        self._hold(body)
        self._open().send(self._id, "watch", Watcher(body.header.id, token, self._workflow.name))

    def _hold(self, body: Body) -> None:
        self._open().writer.put(HOLDS, HoldRow(self._id, body.header.id, body.header.generation))

    def _hold_for_a_step(self, engine: "Engine") -> None:
        """A step may return the id to its body."""
        cell = getattr(current.get(), "_cell", None)
        if isinstance(cell, StepCell) and cell.system is engine.system:
            run = cell.owner.run
            engine.writer.put(HOLDS, HoldRow(self._id, run.id, run.state.generation))

    async def _read(
        self, what: str, read: Callable[[Reader, str], Awaitable[_T]], kind: Any, unstarted: _T
    ) -> _T:
        async def caught_up() -> _T:
            engine = self._open()
            started = await engine.results.row(self._id) is not None
            return await read(engine.writer, self._id) if started else unstarted

        return await self._recorded(what, caught_up, kind)

    async def _recorded(self, what: str, read: Callable[[], Awaitable[_T]], kind: Any) -> _T:
        if (body := BODY.get()) is None:
            return await read()
        codec = body.codecs.value(kind)

        async def perform() -> bytes:
            self._hold(body)
            return codec.encode(await read(), what)

        operation = Operation(perform=perform, watches=True)
        return cast(_T, await self._submit(body, what, operation, decode=codec.decode))
