"""What actors, supervisors and pools have in common: their phases, and how those are awaited."""

import asyncio
import enum
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Literal, Protocol, TypeAlias

from regrow.actors.clock import Cancellable, Clock
from regrow.actors.errors import ActorCrashed
from regrow.actors.events import NO_ARGUMENTS, CallArguments, EventKind, Events
from regrow.actors.log import safely
from regrow.actors.settings import NO_NAMES, ChildSpec, IfExists, Options

Role: TypeAlias = Literal["supervisor", "actor", "service", "entity", "run", "step"]
MaybeError: TypeAlias = BaseException | None
SERIALS = itertools.count(1)  # tell apart the actors that have had one name


class Phase(enum.Enum):
    DOWN = "down"  # no instance, yet or for now; mail waits
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"  # for good


DOWN, STARTING, RUNNING, STOPPING, ENDED = Phase

# Where each phase may lead. A simulation asserts this at every change.
TRANSITIONS: Mapping[Phase, tuple[Phase, ...]] = {
    DOWN: (DOWN, STARTING, RUNNING, ENDED),  # straight to RUNNING if there is nothing to wait for
    STARTING: (RUNNING, STOPPING),
    RUNNING: (STOPPING, DOWN, ENDED),  # a cell with nothing to stop may skip STOPPING
    STOPPING: (DOWN,),
    ENDED: (DOWN,),
}


class Killed(ActorCrashed):
    """The cause of a crash that came from outside: `kill()`, or the end of a `shutdown` time."""


class Latch:
    """Opens once, with an error or `None`. The error is returned to waiters, never raised."""

    __slots__ = ("_callbacks", "outcome")

    def __init__(self) -> None:
        self._callbacks: dict[Callable[[MaybeError], object], None] | None = {}
        self.outcome: MaybeError = None

    @classmethod
    def opened(cls, outcome: MaybeError) -> "Latch":
        latch = cls()
        latch.open(outcome)
        return latch

    def open(self, outcome: MaybeError = None) -> None:
        callbacks, self._callbacks = self._callbacks, None
        if callbacks is not None:
            self.outcome = outcome
            for callback in callbacks:
                callback(outcome)

    def then(self, callback: Callable[[MaybeError], object]) -> None:
        if self._callbacks is None:
            callback(self.outcome)
        else:
            self._callbacks[callback] = None

    def forget(self, callback: Callable[[MaybeError], object]) -> None:
        if self._callbacks is not None:
            self._callbacks.pop(callback, None)

    def future(self) -> asyncio.Future[MaybeError]:
        future: asyncio.Future[MaybeError] = asyncio.get_running_loop().create_future()

        def resolve(outcome: MaybeError) -> None:
            if not future.done():
                future.set_result(outcome)

        self.then(resolve)
        if not future.done():
            future.add_done_callback(lambda _: self.forget(resolve))
        return future

    def __await__(self) -> Generator[Any, None, MaybeError]:
        return (yield from self.future().__await__())


def when_passed(latch: Latch | None, callback: Callable[[MaybeError], object]) -> None:
    """As `passed`, with a callback."""
    (latch or Latch.opened(None)).then(callback)


async def passed(latch: Latch | None) -> MaybeError:
    """Wait for `latch`. `None` stands for a change that went through at once."""
    return None if latch is None else await latch


class NodeHost(Protocol):
    """What a node needs of its `System`."""

    clock: Clock
    events: Events
    fast_loop: object
    simulated: bool


class Parent(Protocol):
    @property
    def path(self) -> str: ...

    def exited(self, child: "Node", error: BaseException | None) -> None:
        """`child` went down unasked. Start it again or end it, now or later."""


class Node:
    """Its parent calls `start`, `stop_by_parent` (unless it exits), then `start` or `end`.

    What few nodes ever use is a class-level default, which costs an idle actor nothing.
    """

    __slots__ = (
        "system",
        "parent",
        "name",
        "options",
        "phase",
        "attempt",
        "names",
        "loop",
        "__dict__",
    )

    role: Role = "actor"
    labels: Mapping[str, object] = {}  # for its log lines and events
    error: BaseException | None = None  # why it last went down
    held: object = None  # the restart that it is part of; it takes no message meanwhile
    ordered = False  # its parent asked it to go down, and needs no notice
    stop_requested = False
    overdue = False  # it has outlasted its shutdown
    unprompted = False  # its last exit was not the doing of a message or a caller
    discarded = False  # its spawn was cancelled, and it holds its name until it has ended
    serial = 0  # given with its first `Exit`
    _down: Latch | None = None
    _ended: Latch | None = None
    _grace: Cancellable | None = None

    def __init__(self, system: NodeHost, parent: Parent | None, name: str, options: Options):
        self.system = system
        self.parent = parent
        self.name = name
        self.options = options
        self.phase = DOWN
        self.attempt = 0
        # A Ref takes its fast path only for messages in `names`, sent from `loop`.
        self.names = NO_NAMES
        self.loop = system.fast_loop

    @property
    def path(self) -> str:
        return f"{self.parent.path if self.parent else ''}/{self.name}"

    @property
    def queued(self) -> int:
        return 0

    def _enter(self, phase: Phase) -> None:
        if self.system.simulated and phase not in TRANSITIONS[self.phase]:
            raise AssertionError(f"{self.path} went from {self.phase.value} to {phase.value}.")
        self.phase = phase

    def start(self) -> Latch | None:
        """Bring it up from DOWN. A failure is the latch's outcome, and leaves it DOWN."""
        raise NotImplementedError

    def stop_by_parent(self, final: bool) -> Latch | None:
        """Bring it DOWN within its `shutdown`: drained if `final`, else keeping its mail."""
        if self.phase is DOWN or self.phase is ENDED:
            return None
        self.ordered = True
        return self._begin_stop(final)

    def stop(self) -> Latch | None:
        """As `Ref.stop`: it drains and exits, and its parent decides what follows."""
        if self.phase is ENDED or (self.phase is DOWN and self.options.restart == "permanent"):
            return None
        self.stop_requested = True
        if self.phase is not DOWN:
            return self._begin_stop(True)
        assert self.parent is not None
        self.parent.exited(self, self.error)
        return None

    def kill(self) -> None:
        self.interrupt(Killed(f"{self.path} was killed."))

    def interrupt(self, error: BaseException) -> None:
        """Crash it now, with `error`."""
        raise NotImplementedError

    def kill_overdue(self) -> None:
        """Its time to stop is up: kill it and all below it."""
        raise NotImplementedError

    def note_unprompted(self) -> None:
        self.unprompted = True

    def take_unprompted(self) -> bool:
        if unprompted := self.unprompted:
            self.unprompted = False
        return unprompted

    def discard(self, parent: "SpawnParent") -> None:
        """Its spawn was cancelled, so nobody will ever hold its Ref."""
        self.discarded = True
        parent.dismiss(self)
        self.kill_overdue()

    def out_of_time(self) -> Killed:
        return Killed(f"{self.path} outlasted its shutdown time, and was killed.")

    def hold(self, restart: object) -> None:
        """Make it part of `restart`, or with `None` release it."""
        self.held = restart

    def restart_delayed(self, error: BaseException) -> None:
        """Its restart is delayed or has failed, so asks must not wait for ever."""

    def end(self, error: BaseException | None) -> None:
        """From DOWN: it is over for good."""
        if self.phase is not ENDED:
            self._enter(ENDED)
        if error is not None or self.error is not None:
            self.error = error
        if self.system.events.routine:
            self.emit("stopped", error=error)
        if (ended := self._ended) is not None:
            self._ended = None
            ended.open(error)

    def revive(self) -> None:
        """From ENDED back to DOWN: a declared child that is wanted again keeps its `Ref`."""
        self._enter(DOWN)
        self.stop_requested = self.unprompted = False

    def ended(self) -> Latch:
        if self.phase is ENDED:
            return Latch.opened(self.error)
        if self._ended is None:
            self._ended = Latch()
        return self._ended

    def child(self, name: str) -> "Node | None":
        return None

    def children(self) -> "Iterable[Node]":
        return ()

    def receiver(self) -> type | None:
        """The class whose messages it takes, if that is known yet."""
        raise TypeError(f"{self.path} is a supervisor, and takes no messages.")

    def route(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Node":
        """The actor that a message sent to this address goes to."""
        return self

    def holding_up(self, child: "Node") -> "Node | None":
        """The actor whose start `child` must wait for, or a supervisor stopped in its start."""
        return None

    def keeps_down(self, child: "Node") -> bool:
        """Whether `child`, which is down, stays so until its siblings have started or stopped."""
        return False

    def emit(
        self,
        kind: EventKind,
        message: str | None = None,
        error: BaseException | None = None,
        call: CallArguments = NO_ARGUMENTS,
    ) -> None:
        self.system.events.emit(kind, self.path, message, error, None, self.labels, call)

    def _begin_stop(self, drain: bool) -> Latch | None:
        raise NotImplementedError

    def until_down(self) -> Latch:
        """Start the `shutdown` time running, once."""
        down = self._down
        if down is None:
            down = self._down = Latch()
            if (shutdown := self.options.shutdown) == 0:
                self.kill_overdue()
            elif shutdown is not None:
                self._grace = self.system.clock.call_later(shutdown, self.kill_overdue)
        return down

    def _reach_down(self, error: BaseException | None, starting: Latch | None) -> None:
        """Tell whoever should know. `starting` is the latch of a start that has thereby failed."""
        self._enter(DOWN)
        down, ordered = self._down, self.ordered
        if error is None and self.overdue:
            error = self.out_of_time()
        if error is not None or self.error is not None:
            self.error = error
        if down is not None:
            if self._grace is not None:
                self._grace.cancel()
            self._down = self._grace = None
        if ordered or self.overdue:
            self.ordered = self.overdue = False
        if starting is not None:
            stopped = Killed(f"{self.path} was stopped while it started.")
            starting.open(stopped if error is None else error)
        elif not ordered and self.parent is not None:
            self.parent.exited(self, error)
        if down is not None:
            down.open(error)


class SpawnParent(Node):
    """A node that actors can be spawned under."""

    def spawn(
        self, factory: Callable[[], object], name: str | None, options: Options
    ) -> tuple[Node, Latch | None]:
        """Start a child. If that fails, nothing is left of it."""
        raise NotImplementedError

    def has_children(self) -> bool:
        raise NotImplementedError

    async def add(self, child: ChildSpec) -> None:
        """Start a child from its declaration. If that fails, nothing is left of it."""
        raise NotImplementedError

    async def first_start(self, child: Node, starting: Latch) -> MaybeError:
        """Wait for a new child to start. If the caller is cancelled, the child is discarded."""
        raise NotImplementedError

    async def make_way(
        self, factory: Callable[[], object], name: str | None, if_exists: IfExists
    ) -> Node | None:
        """The actor to join, or `None` once `name` is free. The caller must take it at once."""
        raise NotImplementedError

    async def name_freed(self, name: str) -> bool:
        """Wait for what a cancelled spawn has left under `name`. False if there is nothing."""
        holder = self.child(name)
        if holder is None or not holder.discarded or holder.phase is ENDED:
            return False
        await holder.ended()
        return True

    def retire(self, child: Node, error: BaseException | None) -> None:
        """End `child`, which is down, for good."""
        raise NotImplementedError

    def dismiss(self, child: Node) -> Latch | None:
        """Drain `child`, and then end it."""
        raise NotImplementedError


def failed_start(node: Node, error: BaseException) -> BaseException:
    """What the caller of a first start is given. It names the actor that failed, however deep."""
    if isinstance(error, FailedStart):
        return error
    failure = FailedStart(f"{node.path} failed to start: {safely(repr, error)}")
    failure.__cause__ = error
    return failure


class FailedStart(ActorCrashed):
    """Marks an error that already names the actor, so that those above pass it on as it is."""
