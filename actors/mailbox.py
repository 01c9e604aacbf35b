"""An actor's queue of messages, its limit, and the senders who wait for room in it."""

import asyncio
import enum
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterable
from itertools import chain
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from regrow.actors.errors import ActorCrashed, ActorStopped, MailboxFull
from regrow.actors.log import safely
from regrow.actors.messages.lanes import Lanes
from regrow.actors.messages.message import Message, arguments_of, is_notice, name_of, reply_of
from regrow.actors.node import ENDED, RUNNING, Node
from regrow.actors.settings import Settings

RESTART_TIMEOUT = 30.0  # how long an ask waits for an actor that cannot restart
_FEW_TURNS = 24


class Scheduler(Protocol):
    ready: deque[Any]  # the cells that wait for a turn
    asleep: bool  # whoever adds to `ready` must call `wake`, and first, as that may overflow
    eager: bool  # if so, `Ref.ask` gives the message for an idle cell to `ask_now`
    ask_now: Callable[..., Awaitable[Any] | None]
    result: Any  # of the ask that `ask_now` has just answered; the asker takes it away
    fuel: int
    began: float  # when the running stretch of a handler did
    deadline: float  # the end of the current slice, in `Clock.ticks`

    def wake(self) -> None: ...

    def pause(self) -> Awaitable[None]:
        """Let others run, and come back with a fresh slice."""


class Blocker(enum.Enum):
    """Why a durable actor cannot handle its next message yet. The first that applies counts."""

    WAITING = enum.auto()  # it is already waiting for one of the others to go
    BACKLOG = enum.auto()  # older mail is still in the store
    NOT_LOADED = enum.auto()  # it runs in another process, or is about to be loaded here
    LEASE = enum.auto()  # another process may be taking its shard over
    UNCOMMITTED = enum.auto()  # the message, or the count of its deliveries
    COMMAND = enum.auto()  # it is no message, but a stop or a delete
    PARKED = enum.auto()  # the actor's state does not fit its class
    CROWDED = enum.auto()  # too many writes wait for the store
    VOID = enum.auto()  # it is a timer that was cancelled after it fired
    EXPIRED = enum.auto()  # it was sent with a time limit, which has passed
    NO_HANDLER = enum.auto()  # here; in a rolling deploy, the shard's next owner may have one
    UNCHECKED = enum.auto()  # it may be a repeat, be poison, or not fit its handler
    POISON_GUARD = enum.auto()  # other work is having its last try, or must end before this one's


# The path that raised each `ActorStopped`, and the call that it refused. Not attributes of the
# error, which may be stored or logged.
_REFUSALS: WeakKeyDictionary[ActorStopped, tuple[str, tuple[str, Any, Any] | None]]
_REFUSALS = WeakKeyDictionary()
REFUSAL_CLASSES = ActorStopped, BaseExceptionGroup  # `refused_by` is false for any other


def refused_by(error: BaseException, node: object) -> bool:
    """Whether `error` only says that `node`, or an actor above it, has closed its mailbox."""
    if isinstance(error, BaseExceptionGroup):
        return all(refused_by(each, node) for each in error.exceptions)
    refusal = _REFUSALS.get(error) if type(error) is ActorStopped else None
    while refusal is not None and isinstance(node, Node):
        if isinstance(node, Mailboxed) and node.closed and node.path == refusal[0]:
            return True
        node = node.parent
    return False


def absorb_refusal(error: BaseException, node: Node) -> bool:
    """As `refused_by`. If so it is no crash, and what was refused becomes a dead letter."""
    if not refused_by(error, node):
        return False
    for each in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        absorb_refusal(each, node)
    if type(error) is ActorStopped:
        path, call = _REFUSALS[error]
        if call is not None:
            _REFUSALS[error] = path, None  # it may go on to an asker
            node.system.events.dead_letter(path, *call, str(error))
    return True


class Mailboxed(Node):
    """The fast paths of `Ref` and of the scheduler read and write these slots directly.

    A lone message waits in `first`, and only a second one makes a `queue`. An actor is `idle` (open
    for business, with nothing to do), `blocked` (until it is poked), or else it is waiting
    for its turn or having it. While `attention` is set, every message takes the slow path.

    While it has `lanes`, they keep all its mail, and `attention` stays set.
    """

    __slots__ = (
        "scheduler",
        "settings",
        "first",
        "queue",
        "room",
        "idle",
        "blocked",
        "attention",
        "closed",
        "line",
        "lanes",
    )

    scheduler: Scheduler
    settings: Settings
    first: Message | None
    queue: deque[Message] | None
    room: int  # the capacity, or 0 while it is closed or senders stand in line
    idle: bool
    blocked: bool
    attention: bool
    closed: bool
    line: OrderedDict[asyncio.Future[Any], Message] | None
    lanes: Lanes | None
    restart_error: BaseException | None = None  # why it cannot restart

    @property
    def queued(self) -> int:
        """How many messages wait for their turn. Held mail does not."""
        if self.queue is not None:
            return len(self.queue)
        if self.first is not None:
            return 1
        return 0 if self.lanes is None else self.lanes.count(held=False)

    @property
    def on_hold(self) -> int:
        return 0 if self.lanes is None else self.lanes.count(held=True)

    def use_lanes(self) -> Lanes:
        if self.lanes is None:
            lanes = Lanes(self.settings.capacity)
            for message in self.waiting():
                lanes.add(message)
            for future, message in (self.line or {}).items():
                lanes.add_sender(future, name_of(message))
            self.lanes, self.first, self.queue = lanes, None, None
            self.attention = True
            if self.idle:
                self.idle, self.blocked = False, True
        return self.lanes

    def hold_mail(self, names: Iterable[str]) -> None:
        self.use_lanes().held.update(names)
        self.admit()

    def release_mail(self, names: Iterable[str] | None) -> None:
        if (lanes := self.lanes) is not None:
            lanes.held -= lanes.held if names is None else set(names)
            self.admit()
            self.poke()

    def _take_from(self, lanes: Lanes) -> Message | None:
        message = lanes.take()
        while self.line is not None:
            self.admit()
            if message is not None or not self.queued:
                break
            message = lanes.take()
        if message is None and not lanes.held:
            self.lanes = None
        return message

    def mail(self) -> deque[Message]:
        queue = self.queue
        if queue is None:
            queue = self.queue = deque()
            if self.first is not None:
                queue.append(self.first)
                self.first = None
        return queue

    def poke(self) -> None:
        """Something has changed: have the scheduler look at this actor."""
        self.attention = True
        scheduler = self.scheduler
        if scheduler.asleep and (self.idle or self.blocked):
            scheduler.wake()
        if self.idle or self.blocked:
            scheduler.ready.append(self)
            self.idle = self.blocked = False

    def accept(self, message: Message) -> None:
        """Queue `message`, which needs no room."""
        if self.idle and self.scheduler.asleep:
            self.scheduler.wake()
        if self.idle:
            self.scheduler.ready.append(self)
            self.idle, self.first = False, message
            return
        if self.blocked and self.phase is RUNNING:
            self.poke()
        elif self.restart_error is not None:
            self._limit_wait_of(message)
        if self.queue is not None:
            self.queue.append(message)
        elif self.first is not None:
            self.mail().append(message)
        elif self.attention and self.lanes is not None:
            self.lanes.add(message)
        else:
            self.first = message

    def accept_soon(self, message: Message) -> None:
        """As `accept`, but an idle actor waits for only a few others' turns.

        Those who come in this way then have theirs in a row. The processor runs the same code
        for several of them a good deal faster than it runs two kinds in turn.
        """
        if self.idle and self.scheduler.asleep:
            self.scheduler.wake()
        if not self.idle:
            return self.accept(message)
        self.scheduler.ready.insert(_FEW_TURNS, self)
        self.idle, self.first = False, message

    def has_room(self, message: Message | None = None) -> bool:
        if self.closed:
            raise self.stopped(message)
        if self.attention and self.lanes is not None and message is not None:
            return self.lanes.has_room(name_of(message))
        if self.queue is not None:
            return len(self.queue) < self.room
        return self.room > (self.first is not None)

    def stopped(self, refused: Message | None = None) -> ActorStopped:
        error = ActorStopped(
            f"{self.path} {'has ended' if self.phase is ENDED else 'is stopping'}."
        )
        error.__cause__ = self.error
        _REFUSALS[error] = self.path, refused and (name_of(refused), *arguments_of(refused))
        return error

    def tell(self, message: Message) -> bool:
        """False if it was dropped."""
        if self.has_room(message) or self.overflow(message):
            self.accept(message)
            return True
        return False

    def overflow(self, message: Message) -> bool:
        """Apply the policy to a `tell` that found no room. True if it has room now."""
        policy, lanes, name = self.settings.overflow, self.lanes, name_of(message)
        if policy == "raise" and lanes is not None and lanes.is_held(name):
            raise MailboxFull(
                f"{self.path} holds {name} back, and has no room for more than"
                f" {self.settings.capacity} held messages. Use send() to wait for room, or give it"
                " a larger Mailbox."
            )
        if policy == "raise":
            raise MailboxFull(
                f"The mailbox of {self.path} holds its {self.settings.capacity} messages."
                " Use send() to wait for room, or give it a larger Mailbox."
            )
        if policy == "drop_old" and (oldest := self._take_oldest(name)) is not None:
            self.dismiss(oldest, MailboxFull(f"{self.path} dropped it for a newer one."))
            return True
        self.dismiss(message, MailboxFull(f"The mailbox of {self.path} was full."))
        return False

    def _take_oldest(self, newcomer: str) -> Message | None:
        if self.lanes is not None:
            if (oldest := self.lanes.oldest_beside(newcomer, is_notice)) is not None:
                self.lanes.remove(oldest)
            return oldest
        for position, oldest in enumerate(queue := self.mail()):
            if not is_notice(oldest):
                del queue[position]
                return oldest
        return None

    def dismiss(self, message: Message, error: BaseException) -> None:
        """`message` will not be handled: refuse it to its sender, or make it a dead letter."""
        name, _, _, receipt = message
        if self.lanes is not None and (deadline := self.lanes.deadlines.get(id(message))):
            deadline.cancel()  # its timer would keep the message in memory
        if receipt is None or receipt.done():
            self.system.events.dead_letter(
                self.path, name, *arguments_of(message), safely(str, error)
            )
        else:
            receipt.set_exception(error)

    def stand_in_line(self, future: asyncio.Future[Any], message: Message) -> None:
        """Queue `message` once there is room. `future` is its reply, or else is resolved then."""
        if self.line is None:
            self.line = OrderedDict()
        self.line[future] = message
        if self.lanes is not None:
            self.lanes.add_sender(future, name_of(message))
        self.room = 0
        self.attention = True
        future.add_done_callback(self._leave_line, context=self.system.clock.context)
        if self.restart_error is not None:
            self._limit_wait_of(message)

    def _leave_line(self, future: asyncio.Future[Any]) -> None:
        if self.lanes is not None:
            self.lanes.remove_sender(future)
        if self.line is not None and self.line.pop(future, None) is not None:
            self.admit()

    def admit(self, *, everyone: bool = False) -> None:
        """Let in those who wait for room, first come first served."""
        line, capacity = self.line, self.settings.capacity
        while line and (future := self._next_in_line(line, everyone)) is not None:
            if (message := line.pop(future, None)) is not None and not future.done():
                self.accept(message)
                if future is not reply_of(message):
                    future.set_result(None)
                self._admitted(message)
        if not line:
            self.line = None
            self.room = 0 if self.closed else capacity

    def _next_in_line(
        self, line: Iterable[asyncio.Future[Any]], everyone: bool
    ) -> asyncio.Future[Any] | None:
        if self.lanes is not None:
            return self.lanes.take_sender(regardless=everyone)
        return next(iter(line)) if everyone or self.queued < self.settings.capacity else None

    def _admitted(self, message: Message) -> None:
        """`message` has come out of the line, and into the mailbox."""

    def holds(self, message: Message) -> bool:
        """Whether `message` is queued, held, or in line."""
        return any(each is message for each in self._queued_or_in_line())

    def _queued_or_in_line(self) -> Iterable[Message]:
        return chain(self.waiting(), (self.line or {}).values())

    def waiting(self) -> Iterable[Message]:
        """Its mail, held or not, oldest first.

        Unlike `mail`, this leaves no empty queue behind, which an idle actor must not have.
        """
        if self.lanes is not None:
            return self.lanes.messages()
        return self.queue or (() if self.first is None else (self.first,))

    def withdraw(self, message: Message) -> bool:
        """Take `message` back, unless its handler has begun."""
        if not self._remove(message):
            line = self.line or OrderedDict()
            future = next((future for future, each in line.items() if each is message), None)
            if future is None:
                return False
            del line[future]
        self._after_removal()
        return True

    def _remove(self, message: Message) -> bool:
        if self.lanes is not None:
            return self.lanes.remove(message)
        for position, each in enumerate(self.waiting()):
            if each is message:
                del self.mail()[position]
                return True
        return False

    def take_out(self, wanted: Callable[[Message], bool]) -> list[Message]:
        """Remove the queued and held messages that are `wanted`, and return them in order."""
        taken: list[Message] = []
        if self.lanes is not None:
            taken += filter(wanted, self.lanes.messages())
            self.lanes.remove_all(taken)
            self._after_removal()
        elif self.queued:
            kept: deque[Message] = deque()
            for message in self.mail():
                (taken if wanted(message) else kept).append(message)
            self.queue = kept
            self._after_removal()
        return taken

    def _after_removal(self) -> None:
        self.attention = True  # the fast path counts on finding the message that woke it
        if not self.queue:
            self.queue = None
        if self.line is not None:
            self.admit()

    def close(self) -> None:
        """Take no more mail. Those who wait for room are refused."""
        self.closed = True
        self.room = 0
        self.attention = True
        if self.idle:
            self.idle, self.blocked = False, True
        if (line := self.line) is not None:
            self.line = None
            for future, message in line.items():
                if not future.done():
                    future.set_exception(self.stopped(message))

    def reopen(self) -> None:
        self.closed = False
        self.room = 0 if self.line else self.settings.capacity

    def restart_delayed(self, error: BaseException) -> None:
        already, self.restart_error = self.restart_error is not None, error
        if not already:
            for message in self._queued_or_in_line():
                self._limit_wait_of(message)

    def _limit_wait_of(self, message: Message) -> None:
        if (future := reply_of(message)) is None:
            return

        def give_up() -> None:
            if self.restart_error is not None and not future.done() and self.withdraw(message):
                why = safely(repr, self.restart_error)
                error = ActorCrashed(f"{self.path} has been unable to restart: {why}")
                error.__cause__ = self.restart_error
                future.set_exception(error)

        timer = self.system.clock.call_later(RESTART_TIMEOUT, give_up)
        future.add_done_callback(lambda _: timer.cancel())


class Deadline:
    """The time limit of one message, from `Ref.within`. `address` is the actor, or its pool."""

    __slots__ = ("_address", "_limit", "_due", "_mailbox", "_message", "_waiter", "_timer")

    def __init__(self, address: Node, limit: float) -> None:
        self._address = address
        self._limit = limit
        self._due = address.system.clock.monotonic() + limit

    def watch(
        self, mailbox: Mailboxed, message: Message, waiter: asyncio.Future[Any] | None = None
    ) -> None:
        """`message` has been posted. Its sender awaits `waiter`, for the answer or for room."""
        clock = mailbox.system.clock
        self._mailbox, self._message, self._waiter = mailbox, message, waiter
        self._timer = clock.call_later(max(self._due - clock.monotonic(), 0.0), self._expire)
        # A busy loop runs a timer late, so the time is also looked at when the message's turn
        # comes. A durable actor does that by itself.
        if mailbox.settings.kind is not None and not mailbox.settings.durable:
            mailbox.use_lanes().deadlines[id(message)] = self
        if waiter is not None and waiter is reply_of(message):
            waiter.add_done_callback(self._answered, context=clock.context)

    def may_begin(self) -> bool:
        if self._mailbox.system.clock.monotonic() >= self._due:
            self._timer.cancel()
            self._time_out(withdrawn=True)
            return False
        if self._waiter is None or self._waiter.done():
            self._timer.cancel()
        return True

    def _answered(self, waiter: asyncio.Future[Any]) -> None:
        if not waiter.cancelled():  # else the message is still on its way
            self.cancel()

    def cancel(self) -> None:
        self._timer.cancel()
        if (lanes := self._mailbox.lanes) is not None:
            lanes.deadlines.pop(id(self._message), None)

    def _expire(self) -> None:
        self.cancel()
        # A pool moves the mail of a failing worker to the others.
        others = () if isinstance(self._address, Mailboxed) else self._address.children()
        mailboxes = (each for each in chain([self._mailbox], others) if isinstance(each, Mailboxed))
        self._time_out(withdrawn=any(each.withdraw(self._message) for each in mailboxes))

    def _time_out(self, *, withdrawn: bool) -> None:
        error = overdue(
            self._address.path, name_of(self._message), self._limit, withdrawn=withdrawn
        )
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_exception(error)
        elif withdrawn:
            self._mailbox.dismiss(self._message, error)


def overdue(path: str, name: str, limit: float, *, withdrawn: bool) -> TimeoutError:
    if withdrawn:
        return TimeoutError(f"{path} did not begin {name} within {limit:g} s. It was withdrawn.")
    return TimeoutError(f"{path} did not answer {name} within {limit:g} s. It may take effect.")
