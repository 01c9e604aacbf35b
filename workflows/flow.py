"""What a workflow's body can do besides calling steps."""

import asyncio
import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime
from random import Random
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast
from uuid import UUID

from regrow.actors.directory import Directory
from regrow.actors.interrupt import enter
from regrow.actors.log import logger
from regrow.actors.ref import Ref
from regrow.actors.units import Duration, seconds, whole
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import DefinitionError
from regrow.workflows.path_ref import PathRef
from regrow.workflows.questions import Question, answer_next, check_question
from regrow.workflows.replay.body import Body
from regrow.workflows.replay.endings import ContinueAsNew
from regrow.workflows.replay.request import BODY, Pending, Request
from regrow.workflows.replay.sites import user_site
from regrow.workflows.signals import Signal
from regrow.workflows.store.labels import check_labels
from regrow.workflows.store.spelling import spell
from regrow.workflows.store.wording import as_datetime
from regrow.workflows.streams.stream import Stream, check_stream

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger

_A = TypeVar("_A")
_R = TypeVar("_R")
_T = TypeVar("_T")

_UNORDERED = re.compile(r"frozenset\(\{[-\d., ]*[^-\d., }]")  # one of numbers prints the same


class Flow(Directory):
    """A workflow body's view of its own run."""

    __slots__ = ("_body", "_directory", "_log")

    def __init__(self, body: Body, directory: Directory) -> None:
        self._body = body
        self._directory = directory
        self._log: FilteringBoundLogger | None = None

    def _home(self) -> Directory:
        return self._directory

    @staticmethod
    def current() -> "Flow | None":
        """That of the body which is running, for a library that it calls. `None` in a step."""
        body = BODY.get()
        return None if body is None else cast(Flow, body.flow)

    @property
    def id(self) -> str:
        """The run's id."""
        return self._body.header.id

    @property
    def version(self) -> int:
        """The workflow's `version` when this run started, or last continued as new."""
        return self._body.header.version

    @property
    def generation(self) -> int:
        """1 at first, and one more after each `continue_as_new`."""
        return self._body.header.generation

    @property
    def replaying(self) -> bool:
        """Whether the body is being rebuilt from its journal, or evicted. Decide nothing by it."""
        return self._body.replaying

    @property
    def log(self) -> "FilteringBoundLogger":
        """A structlog logger that adds the run's id, and is silent during replay."""
        if self._log is None:
            body = self._body
            self._log = logger(
                "regrow.workflows", lambda: body.replaying, run=self.id, workflow=body.workflow.name
            )
        return self._log

    def ref(self, kind: Callable[..., _A], path: str) -> Ref[_A]:
        """The actor at `path`. It is looked up by each operation, which may raise `NotFound`."""
        return PathRef(self._directory, cast(type, kind), path)

    def undo(self, action: Callable[[], Awaitable[object]]) -> None:
        """Have `action()` awaited if the run fails or is cancelled. The last is undone first."""
        if not callable(action):
            if inspect.iscoroutine(action):  # type: ignore[unreachable,unused-ignore]
                action.close()
            raise TypeError("flow.undo takes a function: flow.undo(lambda: refund(order)).")
        self._body.undos.append(action)

    def write(self, stream: Stream[_T], value: _T) -> None:
        """Add `value` to one of this run's streams. It is stored once, as the body comes to rest.

        It is no recorded call, so a deploy may add or remove it.
        """
        body = self._body
        blob = check_stream(stream, "flow.write")._encode(body.codecs, value)
        body.open_writes().write(body.seen, stream.name, blob)

    def label(self, /, **labels: str) -> None:
        """Add these labels to the run, or replace them. They are stored as what `write` adds is."""
        self._body.open_writes().label(self._body.seen, check_labels(labels))

    # These are plain functions so as to see the caller's line, which `gather` would hide.

    def sleep(self, delay: Duration | datetime) -> Pending[None]:
        """Wait for a length of time, or until a moment. The timer outlives restarts."""
        length = until = None
        if not isinstance(delay, datetime):
            length = _length(delay, "The delay of flow.sleep")
        elif delay.utcoffset() is None:
            raise ValueError(f"flow.sleep was given {delay}, which has no time zone. Give it one.")
        else:
            until = delay.timestamp()
        return self._call("sleep", "sleep", delay=length, until=until)

    def wait(self, signal: Signal[_T], timeout: Duration | None = None) -> Pending[_T]:
        """Take the next `signal` sent to this run. Raises `TimeoutError` after `timeout`."""
        if not isinstance(signal, Signal):
            raise TypeError(f"flow.wait was given {signal!r}. Give a Signal[...]('name').")
        codec = signal._codec(self._body.codecs)
        delay = None if timeout is None else _length(timeout, "The timeout of flow.wait")
        return self._call("wait", signal.name, codec, decode=codec.decode, delay=delay)

    def answer(
        self,
        question: Question[_T, _R],
        handler: Callable[[_T], Awaitable[_R]],
        timeout: Duration | None = None,
    ) -> Pending[_R]:
        """Take the next `question`, and give the result of `handler` to its asker and to the body.

        A `Rejected` from `handler` goes to the asker alone, and the wait goes on. Raises
        `TimeoutError` if no question has been accepted after `timeout`.
        """
        check_question(question, "flow.answer")
        if not callable(handler):
            if inspect.iscoroutine(handler):  # type: ignore[unreachable,unused-ignore]
                handler.close()
            raise TypeError("flow.answer takes an async function of the question's value.")
        delay = None if timeout is None else _length(timeout, "The timeout of flow.answer")
        return answer_next(self._body, question, handler, delay, user_site(sys._getframe(1)))

    async def now(self) -> datetime:
        """The time in UTC. On replay it is the time that it was."""
        return as_datetime(await self._value("now", lambda now, _: now))

    async def uuid(self) -> UUID:
        """A random UUID, which is the same on replay."""
        value = await self._value("uuid", lambda _, random: random.randbytes(16))
        return UUID(bytes=value, version=4)

    def _value(self, name: str, make: Callable[[float, Random], object]) -> Pending[Any]:
        return self._call("value", name, lambda now, random: pack(make(now, random)), decode=unpack)

    def _call(self, kind: str, name: str, target: object = None, **more: Any) -> Pending[Any]:
        """A recorded call, which is made when it is awaited."""
        site = user_site(sys._getframe(1))
        return self._submit(Request(self._body, kind, name, site, target, **more))

    async def _submit(self, request: Request) -> Any:
        return await self._body.submit(request)

    async def race(self, *branches: Awaitable[_T]) -> _T:
        """The result, or the error, of the first branch to end. The others are cancelled.

        It does not wait for a loser's step to finish its attempt, and a loser takes no signal.
        """
        if not branches:
            raise ValueError("flow.race needs at least one branch.")
        won: asyncio.Future[asyncio.Future[_T]] = self._body.loop.create_future()

        def ended(branch: asyncio.Future[_T]) -> None:
            if not branch.cancelled():
                branch.exception()  # a loser's error is no news
            if not won.done():
                won.set_result(branch)

        tasks = [asyncio.ensure_future(branch) for branch in branches]
        for task in tasks:
            task.add_done_callback(ended)
        try:
            return (await won).result()
        finally:
            for task in tasks:
                task.cancel()

    async def map(
        self, work: Callable[[_T], Awaitable[_R]], items: Iterable[_T], limit: int = 100
    ) -> list[_R]:
        """`work(item)` for each item, `limit` at a time, with the results in the items' order.

        At the first error no more are begun, the rest are cancelled, and it is raised once they
        have ended.
        """
        whole(limit, "The limit of flow.map")
        # The order of a set differs from one process to the next.
        listed = sorted(items, key=_order) if isinstance(items, set | frozenset) else list(items)
        waiting = enumerate(listed)
        results: list[_R | None] = [None] * len(listed)
        errors: list[BaseException] = []

        async def worker() -> None:
            try:
                for index, item in waiting:
                    results[index] = await enter(work, (item,), {})
                    if errors:
                        return
            except BaseException as error:
                errors.append(error)
                if len(errors) == 1:
                    for other in workers:
                        if other is not asyncio.current_task() and not other.cancelling():
                            other.cancel()
                raise

        workers = [asyncio.create_task(worker()) for _ in range(min(limit, len(listed)))]
        await asyncio.gather(*workers, return_exceptions=True)
        if errors:
            raise errors[0]
        return cast(list[_R], results)

    def continue_as_new(self, *args: object) -> NoReturn:
        """Start the body again with `args` and an empty journal, under the same id and deadline.

        Queued signals and questions carry over. Undo actions do not.
        """
        workflow = self._body.workflow
        signature = workflow.signature(self._body.codecs)
        raise ContinueAsNew(signature.encode(args, {}, f"The next input of {workflow.name}"))


def _order(item: object) -> str:
    text = repr(item)
    return spell(item) if _UNORDERED.search(text) else text


def _length(delay: Duration, what: str) -> float:
    """One that is worked out from two times may be negative, which means that it is over."""
    try:
        return seconds(delay, what)
    except DefinitionError as error:
        try:
            return 0.0 * seconds(-delay, what)
        except (DefinitionError, TypeError):
            raise TypeError(str(error)) from None
