"""The permits that this process holds or waits for, and its side of the talk with the allocator."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from regrow.actors.clock import Cancellable
from regrow.actors.mail.router import MailRouter
from regrow.actors.policies import Limit
from regrow.actors.units import seconds
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import EncodingError
from regrow.storage.tables.actors import MailRow
from regrow.storage.tables.limits import LimitRow, PermitRow
from regrow.workflows.admission.allocator import Allocator
from regrow.workflows.admission.messages import (
    KIND,
    SHARD,
    Adopt,
    AskPermit,
    Declare,
    Grant,
    HoldBack,
    Release,
    Started,
    ToAllocator,
    ToProcess,
    joined,
    names_in,
)

# A reusable permit goes back once it has lain unused from one look to the next.
LOOK_SECONDS = 0.25
_LOOKS_WITH_STARTS = 8  # after so many, one that has starts of a rate gives back the rest
_MOST_DECLARED = 10_000
_BATCH = 500  # messages in one stored message


class Asker(NamedTuple):
    """Whose turn a request uses."""

    group: str = ""
    priority: int = 0
    root: str | None = None


class Permit:
    """A turn at some limits, and then the hold on them. Its user lets go of it at `release`."""

    __slots__ = (
        "id", "key", "position", "granted", "batch", "wake", "_permits", "_reusable", "_recalled",
        "_spare", "_to_begin", "_starts", "_times", "_idle", "_looks",
    )  # fmt: skip

    def __init__(self, permits: "Permits", id: str, key: tuple[str, str], position: int) -> None:
        self.id, self.position, self._permits = id, position, permits
        self.key = key  # the names of its limits, and the group
        self.granted = False
        self.batch = 0  # which must be confirmed before it is used
        self.wake: Callable[[], object] | None = None  # as it is granted, or can never be
        self._reusable = self._recalled = self._spare = False
        self._to_begin = True  # its user has not yet
        self._starts = 0  # that a rate allows it, until they are reported
        self._times: list[float] = []  # of those that it has made
        self._idle = False  # it has been spare since the last look
        self._looks = 0

    def begin(self) -> None:
        """Its work starts at this moment."""
        if self._starts:
            self._to_begin = False
            self._times.append(self._permits.wall())
            if len(self._times) == self._starts or not self._reusable:
                self._permits._report(self)
            else:
                self._permits._set_timer()

    def release(self) -> None:
        """Give it back, or withdraw it if it is still waited for."""
        self.wake = None
        self._permits._release(self)


class Permits:
    def __init__(self, router: MailRouter) -> None:
        self.waiting = 0
        self.wall = router.system.clock.wall
        self._router, self._clock = router, router.system.clock
        self._allocator = Allocator(router, self._hear)
        self._permits: dict[str, Permit] = {}
        self._spare: dict[tuple[str, str], dict[Permit, None]] = {}
        self._declared: dict[str, Limit] = {}
        self._first_epoch = 0
        self._position = 0
        self._outbox: list[ToAllocator] = []
        self._timer: Cancellable | None = None

    # For steps and `acquire`

    def request(
        self, limits: Sequence[Limit], asker: Asker, urgency: float = 0.0, position: int = 0
    ) -> Permit:
        """A permit that may be `granted` at once. If it is not, the caller sets its `wake`."""
        self.declare(limits)
        key = joined(limits), asker.group
        if spare := self._spare.get(key):
            permit = spare.popitem()[0]
            permit._spare, permit._idle, permit._to_begin = False, False, True
            return permit
        row = self.new_row(key[0], asker, position)._replace(
            status="asked", urgency=urgency, epoch=self._router.ownership.epoch, reusable=1
        )
        permit = self._permits[row.id] = Permit(self, row.id, key, row.position)
        self.waiting += 1
        self._send(AskPermit(row))
        return permit

    def has(self, permit: Permit) -> bool:
        """False if it was lost with the process's place in the store."""
        return permit.id in self._permits

    def hold_back(self, limit: Limit, group: str, delay: float) -> None:
        self.declare([limit])
        self._send(HoldBack(limit.name, group, delay))
        self._stop_reusing(limit.name)  # the recall takes a while to come from another process

    def declare(self, limits: Sequence[Limit]) -> None:
        for limit in limits:
            known = self._declared.get(limit.name)
            if known is limit or (known is not None and known._serial > limit._serial):
                continue
            if len(self._declared) >= _MOST_DECLARED:
                self._declared.clear()
            self._declared[limit.name] = limit
            if known != limit:
                self._first_epoch = self._first_epoch or self._router.ownership.epoch
                self._send(Declare(_row_of(limit, self._first_epoch)))
                if known is not None:
                    self._stop_reusing(limit.name)

    def _release(self, permit: Permit) -> None:
        if permit.id not in self._permits:
            return
        if permit._reusable:
            permit._spare = True
            self._spare.setdefault(permit.key, {})[permit] = None
            self._set_timer()
            return
        del self._permits[permit.id]
        self.waiting -= not permit.granted
        if permit._times:
            self._report(permit)
        self._send(Release(permit.id, unused=True))

    def _report(self, permit: Permit) -> None:
        message = Started(permit.id, permit._times)
        permit._reusable, permit._starts, permit._times = False, 0, []
        self._send(message)

    def _take_back(self, permit: Permit) -> None:
        """It is not to be used again."""
        permit._recalled, reusable, permit._reusable = True, permit._reusable, False
        if permit._spare:
            permit._spare = False
            del self._spare[permit.key][permit]
            self._release(permit)
        elif reusable and permit._starts and not permit._to_begin:
            self._report(permit)

    def _stop_reusing(self, name: str) -> None:
        for permit in [one for one in self._permits.values() if one._reusable]:
            if name in names_in(permit.key[0]):
                self._take_back(permit)

    def _set_timer(self) -> None:
        if self._timer is None:
            self._timer = self._clock.call_later(LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._timer = None
        for permit in [one for one in self._permits.values() if one._reusable]:
            permit._looks += 1
            if permit._idle or (permit._starts and permit._looks >= _LOOKS_WITH_STARTS):
                self._take_back(permit)
            elif permit._spare or permit._starts:
                permit._idle = permit._spare
                self._set_timer()
        self._spare = {key: spare for key, spare in self._spare.items() if spare}

    # For runs. What is sent commits together with the run's own row.

    def new_row(self, limits: str, asker: Asker, position: int = 0) -> PermitRow:
        self._position = stamp = max(self._position + 1, self._clock.stamp())
        id = f"{self._router.ownership.epoch}.{stamp:x}"
        group, priority, root = asker
        return PermitRow(
            id, "backlog", limits, group, -priority, position or stamp, 0.0, root, None, None
        )

    def ask_for_run(self, row: PermitRow) -> bool:
        """True if it is granted at once. Otherwise the run is sent a `RunGrant` when it is."""
        if self._allocator.is_here and not self._outbox:
            return self._allocator.grants_at_once(AskPermit(row), row.id)
        self.send_now(AskPermit(row))
        return False

    def adopt(self, id: str, key: tuple[str, str]) -> Permit:
        permit = self._permits[id] = Permit(self, id, key, 0)
        permit.granted, permit._starts = True, 1
        self.send_now(Adopt(id, self._router.ownership.epoch))
        return permit

    def began(self, id: str) -> None:
        self.send_now(Started(id, [self.wall()]))

    def send_now(self, message: ToAllocator) -> None:
        self._send(message)
        self._flush()

    # Messages

    def _send(self, message: ToAllocator) -> None:
        if self._allocator.is_here and not self._outbox:
            self._allocator.take(message)
            return
        if not self._outbox:
            self._clock.call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox, router = self._outbox, [], self._router
        if messages and router.client:
            router.ownership.stand_in(SHARD)
        for at in range(0, len(messages), _BATCH):
            router.send(router.compose(KIND, "", "requests", pack(messages[at : at + _BATCH])))

    def answered(self, mail: MailRow) -> None:
        """The allocator is in another process, and has sent this."""
        try:
            self._hear(unpack(mail.arguments, "An answer of the allocator", list[ToProcess]))
        except EncodingError as damage:
            self._router.warn_once(str(damage))

    def _hear(self, messages: Sequence[ToProcess]) -> None:
        for message in messages:
            if (permit := self._permits.get(message.id)) is None:
                if isinstance(message, Grant):  # our release is on its way, or was too early
                    self._send(Release(message.id, unused=True))
            elif not isinstance(message, Grant):
                self._take_back(permit)
            else:
                self.waiting -= 1
                permit.granted, permit._starts = True, message.starts
                permit._reusable = message.reusable and not permit._recalled
                permit.batch = self._router.writer.handed
                if permit.wake is not None:
                    permit.wake()

    def abort(self) -> None:
        """Forget everything. The permits return when the process leaves, or is evicted."""
        self._allocator.abort()
        if self._timer is not None:
            self._timer.cancel()
        lost = list(self._permits.values())
        self._permits, self._spare, self._declared, self._outbox = {}, {}, {}, []
        self.waiting, self._timer = 0, None
        for permit in lost:
            permit._starts = 0
            if permit.wake is not None and not permit.granted:
                self._clock.call_soon(permit.wake)


def _row_of(limit: Limit, epoch: int) -> LimitRow:
    starts, period = (limit.rate[0], seconds(limit.rate[1], "")) if limit.rate else (None, None)
    terms = limit.concurrency, starts, period, int(limit.per_group)
    return LimitRow(limit.name, *terms, epoch, limit._serial)
