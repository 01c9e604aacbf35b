"""Durable actors in a supervision tree, which are stored under their paths.

Every process has the whole tree. Where another process owns its shard, such a child is dormant: it
has no state, runs no hook, and its mail goes to the owner.
"""

from typing import TYPE_CHECKING

from regrow.actors.cell import Cell
from regrow.actors.durable.cell import DurableCell
from regrow.actors.errors import ActorStopped
from regrow.actors.mail.delivery import Delivery
from regrow.actors.node import DOWN, RUNNING, STARTING, Latch, MaybeError, Node, passed, when_passed
from regrow.storage.errors import DefinitionError
from regrow.storage.table import check_text

if TYPE_CHECKING:
    from regrow.actors.durable.services import DurableServices


class DurableChildren:
    """The `Recipient` of all mail that is addressed to a path."""

    def __init__(self, services: "DurableServices") -> None:
        self.services = services
        self.router = services.router
        self.by_path: dict[str, DurableCell] = {}
        # Asks and timers, for paths with no actor yet.
        self._unclaimed: dict[str, list[Delivery]] = {}

    def adopt(self, cell: Cell, address: str | None = None) -> DurableCell:
        """A subscription has an `address` that does not depend on its place in the tree."""
        path = check_text(address or cell.path, "The path of a durable actor")
        if "/$" in path:
            raise DefinitionError(
                f"A durable actor is stored under its path, and {path} has a part with no name."
                " Spawn it, and each actor above it, with a name."
            )
        return DurableCell(cell, self.services, "/", path)

    def claim(self, durable: DurableCell) -> None:
        """Its actor is starting, and takes the mail for its path from now on."""
        if self.by_path.get(durable.key) is not durable:
            self.by_path[durable.key] = durable
            durable.leave_unread()
        for delivery in self._unclaimed.pop(durable.key, ()):
            durable.deliver(delivery)

    def ended(self, durable: DurableCell) -> None:
        """Its stored mail is kept for the next actor at that path."""
        if self.by_path.get(durable.key) is durable:
            del self.by_path[durable.key]
        durable.state_store.forget()
        for delivery in durable.evict_mail():
            if delivery.row.due:
                self._unclaimed.setdefault(durable.key, []).append(delivery)
            elif delivery.stored:
                self.router.hand_back(delivery)
            else:
                delivery.set_exception(durable.cell.stopped())

    def deliver(self, delivery: Delivery) -> None:
        path = delivery.row.key
        if (durable := self.by_path.get(path)) is not None:
            durable.deliver(delivery)
            return
        running = self.router.system.root.phase is RUNNING or self.router.system.closing
        if running and not delivery.stored:
            delivery.set_exception(ActorStopped(f"No actor runs at {path}."))
            return
        if delivery.row.due or not delivery.stored:
            self._unclaimed.setdefault(path, []).append(delivery)
        if running:
            self.router.warn_once(f"Mail for {path} waits until an actor starts at that path.")

    def tree_started(self) -> None:
        """Refuse the asks that have waited for an actor which did not come."""
        waiting, self._unclaimed = self._unclaimed, {}
        for deliveries in waiting.values():
            for delivery in deliveries:
                self.deliver(delivery)

    def mail_found(self, shards: frozenset[int]) -> None:
        for durable in self.by_path.values():
            if durable.shard in shards:
                durable.leave_unread()
                durable.cell.poke()

    async def acquire(self, shards: frozenset[int]) -> None:
        for durable in list(self.by_path.values()):
            if durable.shard in shards and durable.cell.phase is RUNNING:
                self._start_afresh(durable)

    async def release(self, shards: frozenset[int]) -> None:
        leaving = [durable for durable in self.by_path.values() if durable.shard in shards]
        for durable, down in [(durable, self._start_afresh(durable)) for durable in leaving]:
            await passed(down)
            durable.state_store.forget()
            for delivery in durable.evict_mail():
                self.router.hand_back(delivery)
        for path, deliveries in list(self._unclaimed.items()):
            if deliveries[0].row.shard in shards:
                for delivery in self._unclaimed.pop(path):
                    self.router.hand_back(delivery)

    def abort(self) -> None:
        self._unclaimed.clear()
        for durable in list(self.by_path.values()):
            durable.state_store.forget()
            durable.abort()
            if self._start_afresh(durable) is not None:
                durable.cell.kill_overdue()

    def _start_afresh(self, durable: DurableCell) -> Latch | None:
        """Restart it, unknown to its supervisor, to wake it or to make it dormant."""
        cell, parent = durable.cell, durable.cell.parent
        if cell.phase is not RUNNING and cell.phase is not STARTING:
            return None if cell.phase is DOWN else cell.until_down()
        if cell.ordered or cell.pending_stop:
            return cell.until_down()
        assert isinstance(parent, Node)

        def started(error: MaybeError) -> None:
            if error is not None:
                parent.exited(cell, error)

        def start(_: MaybeError) -> None:
            wanted = parent.phase is RUNNING or parent.phase is STARTING
            if wanted and cell.phase is DOWN and cell.held is None and not cell.closed:
                when_passed(cell.start_uncounted(), started)

        down = cell.stop_by_parent(False)
        when_passed(down, start)
        return down
