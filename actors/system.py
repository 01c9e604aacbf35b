"""What all the actors of one open runtime share, and what they need from the layers above."""

import asyncio
import contextvars
import os
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from regrow.actors.ambient import recorder
from regrow.actors.baggage import Baggage
from regrow.actors.clock import Cancellable, Clock
from regrow.actors.compat import running_loop
from regrow.actors.errors import ActorStopped
from regrow.actors.events import CallArguments, Events
from regrow.actors.mailbox import Blocker, Scheduler
from regrow.actors.messages.message import Message
from regrow.actors.node import Node, SpawnParent
from regrow.actors.suspension import TimeLimits
from regrow.actors.topics.audience import Audience
from regrow.actors.waits import Deadlocks
from regrow.storage.errors import DefinitionError, StoreError
from regrow.storage.tasks import LostTasks

if TYPE_CHECKING:
    from regrow.actors.ambient import Transaction
    from regrow.actors.cell import Cell
    from regrow.actors.directory import Directory
    from regrow.actors.ref import Ref
    from regrow.storage.writer import Writer

_T = TypeVar("_T")


class Durability(Protocol):
    """Makes each message of one cell a transaction.

    The cell calls `load` as an instance starts, and for each message `blocker`, `begin`, `finish`.
    """

    kind: str
    loaded: bool

    @property
    def ref(self) -> "Ref[Any]": ...
    @property
    def transaction(self) -> "Transaction | None": ...
    def load(self) -> None: ...
    def admitted(self, message: Message) -> None: ...
    def blocker(self, message: Message | None) -> Blocker | None: ...
    def resolve(self, blocker: Blocker, message: Message | None) -> None: ...
    def is_unprompted(self, message: Message) -> bool: ...
    def begin(self, message: Message) -> CallArguments: ...
    def arm(
        self, delay: float, period: float | None, message: Any, call: CallArguments
    ) -> Cancellable | None: ...
    async def save(self) -> None: ...
    def finish(
        self, message: Message, result: object, error: BaseException | None, faulted: bool
    ) -> BaseException | None: ...
    def went_down(self) -> None: ...
    def ended(self) -> None: ...


class DurabilityProvider(Protocol):
    """What a runtime that has a store adds to its `System`."""

    writer: "Writer"

    def adopt(self, cell: "Cell") -> None:
        """Give `cell` its `Durability`, if it has none, and the mail for its address."""


class OutboxHooks(NamedTuple):
    """How the work on runs reaches an application's database. Both are given the ids of runs."""

    look_for: Callable[[str], Awaitable[None]]
    runs_deleted: Callable[[Collection[str]], Awaitable[None]]


class ShutdownTask(asyncio.Task[None]):
    """Stops something. A host that cancels every Task has that killed, and not left half done."""

    kill: Callable[[], object]

    def cancel(self, msg: Any = None) -> bool:
        if not self.done():
            self.get_loop().call_soon(self.kill)
        return False


class System:
    # Set by the runtime as it assembles itself.
    scheduler: Scheduler
    root: SpawnParent
    directory: "Directory"
    make_spawn_parent: "Callable[[Cell], SpawnParent]"

    def __init__(
        self,
        clock: Clock,
        random: Random,
        events: Events,
        resources: Mapping[Any, object],
        simulated: bool = False,
    ) -> None:
        self.loop = clock.loop
        self.clock = clock
        self.random = random
        self.events = events
        self.resources = resources
        self.simulated = simulated
        self.variables = clock.context.copy()  # as they were when the runtime started
        self.deadlocks = Deadlocks(clock)
        self.time_limits = TimeLimits(clock, simulated)
        self.services: DurabilityProvider | None = None
        self.audiences: dict[tuple[str, bool], Audience] = {}  # by topic, and whether it is durable
        self.outboxes: list[OutboxHooks] = []
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.lost_tasks = LostTasks()
        # Each gives sentences for `health()`, from memory and on any thread.
        self.health_checks: list[Callable[[], Iterable[str]]] = []
        # The watchdog replaces these. One holds a handler to its `cpu` and `fuel`, and the other
        # gives the seconds for which the process has been suspended since a monotonic time.
        self.meter: Callable[[Cell, Awaitable[Any]], Awaitable[Any]] = lambda _, work: work
        self.stood_still: Callable[[float], float] = lambda _: 0.0
        # Monitoring sets these before the first actor exists. The tap surrounds every handler, and
        # a Ref's fast path, which takes no baggage along, is open only to callers on `fast_loop`.
        self.baggage: Baggage | None = None
        self.tap: Callable[[Cell, Message, Awaitable[Any]], Awaitable[Any]] | None = None
        self.fast_loop: object = self.loop
        self.building: Cell | None = None  # whose factory, or hook outside a message, is running
        self.closing = False
        self.closed = False
        self._process = os.getpid()

    def task(
        self,
        work: Coroutine[Any, Any, _T],
        context: contextvars.Context | None = None,
        *,
        awaited: bool = False,
    ) -> asyncio.Task[_T]:
        """A Task that belongs to no actor, and does not outlive the runtime.

        If it fails, that is logged and shows in `health()`, unless it is `awaited` by the caller.
        """
        # Not `create_task`: a host's eager task factory would run it in the middle of our caller.
        task = asyncio.Task(work, loop=self.loop, context=context or self.variables.copy())
        if awaited:
            self.adopt(task)
        else:
            self._watch(task)
        return task

    def shutdown_task(
        self, work: Coroutine[Any, Any, None], kill: Callable[[], object]
    ) -> ShutdownTask:
        shutdown_task = ShutdownTask(work, loop=self.loop, context=self.variables.copy())
        shutdown_task.kill = kill
        self._watch(shutdown_task)
        return shutdown_task

    def carrying(self) -> contextvars.Context:
        """A context of no actor's, for work that must still pass on the caller's baggage."""
        context = self.variables.copy()
        for passenger, value in () if self.baggage is None else self.baggage.take():
            context.run(passenger.set, value)
        return context

    def adopt(self, task: asyncio.Task[Any]) -> None:
        self.tasks[task] = None
        task.add_done_callback(self.tasks.pop, context=self.clock.context)

    def _watch(self, task: asyncio.Task[Any]) -> None:
        self.tasks[task] = None
        task.add_done_callback(self._ended, context=self.clock.context)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self.tasks[task]
        if task.cancelled() or (error := task.exception()) is None:
            return
        store_closed = self.services is not None and self.services.writer.halted
        if not (store_closed and isinstance(error, StoreError)):
            self.lost_tasks.note(task)

    def find(self, path: str) -> Node | None:
        node: Node | None = self.root
        for name in path.split("/"):
            if name and node is not None:
                node = node.child(name)
        return node

    def check_loop(self, what: str) -> None:
        """Refuse a call from another thread, event loop or process."""
        if running_loop() is self.loop:
            return
        if self.closed:
            raise ActorStopped(f"{what} belongs to a runtime that has been closed.")
        self.check_process(what)
        if recorder.get() is not None:
            raise DefinitionError(
                f"{what} was used in a workflow's body, where a replay would repeat the call."
                " Move that into a step."
            )
        raise DefinitionError(
            f"{what} was used outside the thread and event loop of its runtime."
            " From there, go through runtime.portal()."
        )

    def check_process(self, what: str) -> None:
        if os.getpid() != self._process:
            raise DefinitionError(
                f"{what} belongs to a runtime that was opened before this process was forked."
                " Open a Runtime in each process, after the fork."
            )
