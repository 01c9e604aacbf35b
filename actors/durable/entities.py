"""Durable actors found by class and key: loaded by their first message, and evicted when idle."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from regrow.actors.actor import DurableActor
from regrow.actors.cell import Cell
from regrow.actors.clock import Cancellable
from regrow.actors.durable.cell import DurableCell
from regrow.actors.durable.scanner import MailScanner
from regrow.actors.mail.delivery import DELETE, Delivery
from regrow.actors.messages.message import Message, name_of, reply_of
from regrow.actors.node import (
    DOWN,
    RUNNING,
    Latch,
    MaybeError,
    Node,
    failed_start,
    passed,
    when_passed,
)
from regrow.actors.policies import Backoff, next_delay
from regrow.actors.settings import Options
from regrow.storage.tables.actors import MailRow

if TYPE_CHECKING:
    from regrow.actors.durable.services import DurableServices

_OPTIONS = Options("permanent")
_DRAINING = Options("permanent", None)
_BACKOFF = Backoff()
_EVICTED_AT_ONCE = 200  # then the host's loop gets a pass
_FEWEST_WOKEN = 256  # however low the cap: a busy entity may be waiting for one that has mail


def _needs_it_started(message: Message) -> bool:
    return reply_of(message) is not None and name_of(message) != DELETE


class EntityCell(Cell):
    __slots__ = ()
    role = "entity"
    durability: DurableCell
    parent: "EntityGroup"
    failures = 0  # in a row: of starts, and crashes that no outside message caused
    has_run = False

    def next_delay(self, *, started: bool) -> float:
        """Count a failure, and give the time until its next start."""
        lately = not started or self.system.clock.monotonic() < self.probation_ends
        self.failures = self.failures + 1 if lately else 1
        return next_delay(_BACKOFF, self.failures, self.system.random)

    def reset(self) -> None:
        """Its next start is a first one."""
        self.attempt, self.failures, self.stop_requested, self.has_run = 0, 0, False, False

    def lift_shutdown_time(self) -> None:
        """At the runtime's shutdown, only the runtime's own time limit applies."""
        self.options = _DRAINING


class EntityGroup:
    """The parent of the loaded entities of one class."""

    def __init__(self, entities: "Entities", actor_class: type[DurableActor[Any]]) -> None:
        self.entities = entities
        self.actor_class = actor_class
        self.path = f"/{actor_class._regrow_stored.name}"
        self.resting: OrderedDict[Any, float] = OrderedDict()  # since when, longest first
        self.timer: Cancellable | None = None

    def exited(self, child: Node, error: BaseException | None) -> None:
        assert isinstance(child, EntityCell)
        self.entities.went_down(child, error)

    def rest(self, cell: Cell) -> None:
        """Ticks that `on_start` armed do not count as use, so they leave the time as it is."""
        if cell not in self.resting:
            self.resting[cell] = cell.system.clock.monotonic()
            if self.timer is None:
                self._arm()
            self.entities.rested()

    def _arm(self) -> None:
        clock = self.entities.system.clock
        due = next(iter(self.resting.values())) + self.actor_class._regrow_stored.idle
        self.timer = clock.call_later(max(0.0, due - clock.monotonic()), self._evict_idle)

    def _evict_idle(self) -> None:
        self.timer = None
        latest = self.entities.system.clock.monotonic() - self.actor_class._regrow_stored.idle
        for _ in range(_EVICTED_AT_ONCE):
            if not self.resting or next(iter(self.resting.values())) > latest + 1e-9:
                break
            self.entities.evict(next(iter(self.resting)))
        if self.resting and self.timer is None:
            self._arm()


class Entities:
    """The `Recipient` of every entity's mail. It starts, restarts and evicts their cells."""

    def __init__(
        self, services: "DurableServices", classes: Mapping[str, type[DurableActor[Any]]], most: int
    ) -> None:
        self.services = services
        self.system = services.system
        self.router = services.router
        self.groups = {name: EntityGroup(self, each) for name, each in classes.items()}
        self.cells: dict[tuple[str, str], EntityCell] = {}
        self.closed = False
        self.scanner = MailScanner(self)
        self._most = most
        self._most_busy = max(most, _FEWEST_WOKEN)
        self._trimming = False
        self._endings: dict[tuple[str, str], Latch] = {}

    def cell(self, kind: str, key: str) -> EntityCell:
        """The entity's cell, about to be given a message."""
        if (cell := self.cells.get((kind, key))) is not None:
            cell.parent.resting.pop(cell, None)
            return cell
        group = self.groups[kind]
        cell = EntityCell(self.system, group, key, group.actor_class, _OPTIONS)
        DurableCell(cell, self.services, kind, key, group.rest)
        if self.closed:
            cell.close()
        else:
            self.cells[kind, key] = cell
            if self.scanner.behind:
                cell.durability.leave_unread()
            self._start(cell)
        return cell

    def deliver(self, delivery: Delivery) -> None:
        row = delivery.row
        if self.closed:
            self.router.hand_back(delivery)
        elif not delivery.stored or row.due or self.has_room_for(row):
            self.cell(row.kind, row.key).durability.deliver(delivery)
        else:
            self.scanner.start()

    def has_room_for(self, row: MailRow) -> bool:
        """Whether stored mail may wake its entity now. An asker's own message always may."""
        loaded = len(self.cells)
        if loaded < self._most_busy or (row.kind, row.key) in self.cells:
            return True
        return loaded - sum(len(each.resting) for each in self.groups.values()) < self._most_busy

    def ended(self, kind: str, key: str) -> Latch:
        """Opens when the entity is stopped or deleted, or the runtime closes."""
        if self.closed:
            return Latch.opened(None)
        return self._endings.setdefault((kind, key), Latch())

    def _start(self, cell: EntityCell) -> None:
        if cell.phase is DOWN and self._is_listed(cell) and not self.closed:
            starting = cell.start()
            assert starting is not None
            starting.then(lambda error: self._started(cell, error))

    def _started(self, cell: EntityCell, error: MaybeError) -> None:
        if error is None:
            cell.has_run = True
        else:
            # Not at once: the message that it is loaded for may not be in the mailbox yet.
            self.system.clock.call_soon(lambda: self._failed_to_start(cell, error))

    def _failed_to_start(self, cell: EntityCell, error: BaseException) -> None:
        if cell.phase is not DOWN or not self._is_listed(cell):
            return
        if not cell.has_run:  # tell those who woke it
            for message in cell.take_out(_needs_it_started):
                cell.dismiss(message, failed_start(cell, error))
        if not cell.durability.has_mail() or self.closed:
            self._forget(cell)
        else:
            self._start_later(cell, error, started=False)

    def _start_later(self, cell: EntityCell, error: BaseException, *, started: bool) -> None:
        cell.restart_delayed(error)
        self.system.clock.call_later(cell.next_delay(started=started), lambda: self._start(cell))

    def went_down(self, cell: EntityCell, error: BaseException | None) -> None:
        unprompted = cell.take_unprompted()
        if error is not None and not self.closed:
            if unprompted:  # it would come again with each restart
                self._start_later(cell, error, started=True)
            else:
                self._start(cell)
            return
        if (ended := self._endings.pop((cell.durability.kind, cell.name), None)) is not None:
            ended.open(error)
        self._evicted(cell)

    def evict(self, cell: EntityCell) -> None:
        cell.parent.resting.pop(cell, None)
        if cell.phase is RUNNING and not cell.expects_result():  # after which it rests again
            when_passed(cell.stop_by_parent(False), lambda _: self._evicted(cell))

    def _evicted(self, cell: EntityCell) -> None:
        # Mail may have raced the eviction.
        if cell.durability.has_mail() and not self.closed and self._is_listed(cell):
            cell.reset()
            self._start(cell)
        else:
            self._forget(cell)

    def _is_listed(self, cell: EntityCell) -> bool:
        return self.cells.get((cell.durability.kind, cell.name)) is cell

    def _unlist(self, cell: EntityCell) -> None:
        cell.parent.resting.pop(cell, None)
        if self._is_listed(cell):
            del self.cells[cell.durability.kind, cell.name]
            self.scanner.room.set()

    def _forget(self, cell: EntityCell) -> None:
        self._unlist(cell)
        if cell.durability.backlog is not None and self.system.closing:
            self.services.kinds_with_unread.add(cell.durability.kind)
        for delivery in cell.durability.evict_mail():
            self.router.hand_back(delivery)
        if cell.phase is DOWN:
            cell.end(None)

    def rested(self) -> None:
        """An entity has come to rest, so it can be evicted to make room."""
        if self.scanner.behind:
            self.scanner.room.set()
        if len(self.cells) > self._most and not self._trimming:
            self._trimming = True
            self.system.clock.call_soon(self._trim)

    def _trim(self) -> None:
        """Busy entities are never evicted: they may wait for the very one that needs the room."""
        self._trimming = False
        for _ in range(len(self.cells) - self._most):
            resting = [group.resting for group in self.groups.values() if group.resting]
            if not resting:
                return
            self.evict(next(iter(min(resting, key=lambda each: next(iter(each.values()))))))

    async def acquire(self, shards: frozenset[int]) -> None:
        pass  # their mail and timers wake those that have any

    async def release(self, shards: frozenset[int]) -> None:
        leaving = [cell for cell in self.cells.values() if cell.durability.shard in shards]
        for cell in leaving:
            self._unlist(cell)
        await self._stop(leaving, drain=False)

    def abort(self) -> None:
        self.scanner.stop()
        for cell in list(self.cells.values()):
            self._unlist(cell)
            cell.durability.abort()
            cell.stop_by_parent(False)
            cell.kill_overdue()

    def kill_overdue(self) -> None:
        """The shutdown time is over: kill those that cannot stop at once, and restart none."""
        self.closed = True
        for cell in list(self.cells.values()):
            if cell.stop_by_parent(False) is not None:
                cell.kill_overdue()

    def busy(self) -> bool:
        return any(
            (cell.queued or cell.message) and cell.restart_error is None
            for cell in self.cells.values()
        )

    async def close(self) -> None:
        self.closed = True
        for cell in self.cells.values():
            cell.lift_shutdown_time()
        await self._stop(list(self.cells.values()), drain=True)
        for group in self.groups.values():
            if group.timer is not None:
                group.timer.cancel()
        for ended in self._endings.values():
            ended.open()

    async def _stop(self, cells: Iterable[EntityCell], *, drain: bool) -> None:
        for cell, down in [(cell, cell.stop_by_parent(drain)) for cell in cells]:
            await passed(down)
            self._forget(cell)
