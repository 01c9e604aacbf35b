"""What a run's owner does for outboxes: it drops repeats, and looks in them for an unknown run."""

import asyncio
from collections.abc import Callable
from functools import partial

from regrow.actors.mail.delivery import REPLY, Delivery
from regrow.actors.mail.router import PROCESS, MailRouter
from regrow.storage.codec import pack
from regrow.storage.errors import StoreError
from regrow.storage.tables.actors import ONCE, MailRow, OnceRow
from regrow.workflows.store.outboxes import RELAYED, look_in_outboxes

_KIND = "@relayed"  # not the run's own, so that a late repeat cannot bring a deleted run back
_BEYOND_KEEP = 7 * 86_400.0  # however short `keep` is, a repeat may come after a long outage
_RETRY_SECONDS = 1.0


def is_relayed(row: MailRow) -> bool:
    return row.once is not None and row.once.startswith(RELAYED)


class RelayedCommands:
    """Remembers which have been carried out or refused."""

    def __init__(self, router: MailRouter) -> None:
        self._router = router
        self._unanswered: dict[str | None, str] = {}  # each with its run

    async def is_repeat(self, row: MailRow) -> bool:
        writer = self._router.writer
        if row.once in self._unanswered:
            return True
        fetch = partial(writer.fetch, ONCE, _KIND, row.once, "")
        return await writer.retry.repeating(fetch) is not None

    def begin(self, row: MailRow) -> None:
        self._unanswered[row.once] = row.key

    def finish(self, delivery: Delivery) -> None:
        """Call it with no `await` before the answer, so that both commit together."""
        row, router = delivery.row, self._router
        self._unanswered.pop(row.once, None)
        since = router.system.clock.wall() + _BEYOND_KEEP
        mark = OnceRow(_KIND, str(row.once), "", row.shard, row.message, pack(None), since)
        router.writer.put(ONCE, mark)
        delivery.row = row._replace(once=None)  # its dead letter can be delivered again

    def forget(self, evicted: Callable[[str], bool]) -> None:
        self._unanswered = {once: id for once, id in self._unanswered.items() if not evicted(id)}


class OutboxLookups:
    """Holds the commands for an unknown run, in order, until the outboxes have been looked in."""

    def __init__(
        self,
        router: MailRouter,
        take_again: Callable[[Delivery], None],
        # Calls back once the commands that a run has been given so far have had their turn.
        after_commands: Callable[[str, Callable[[object], None]], None],
    ) -> None:
        self._router = router
        self._take_again = take_again
        self._after_commands = after_commands
        self._held: dict[str, list[Delivery]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}

    def hold(self, delivery: Delivery, *, unknown: bool) -> bool:
        """Whether it has taken `delivery`, to give it back later."""
        row = delivery.row
        if row.message in (REPLY, "wake"):
            return False
        if row.key not in self._held:
            if not unknown or row.message == "start":
                return False
            self._held[row.key] = []
            self._tasks[row.key] = self._router.system.task(self._look(row.key))
        self._held[row.key].append(delivery)
        return True

    async def _look(self, id: str) -> None:
        held = self._held[id]
        while held:
            try:
                await look_in_outboxes(self._router, id)
                break
            except StoreError as error:
                # A caller can try again. For a body or a durable actor, the refusal would be final.
                for delivery in [each for each in held if _has_caller(each)]:
                    held.remove(delivery)
                    delivery.set_exception(StoreError(*error.args))
            if held:
                await self._router.system.clock.sleep(_RETRY_SECONDS)
        del self._tasks[id]
        self._give_back(id, held)

    def _give_back(self, id: str, held: list[Delivery]) -> None:
        if self._held.get(id) is not held:
            return
        if not held:
            del self._held[id]
            return
        later = self._held[id] = []  # what comes meanwhile must not overtake these
        for delivery in held:
            self._take_again(delivery)
        self._after_commands(id, lambda _: self._give_back(id, later))

    def forget(self, evicted: Callable[[str], bool]) -> None:
        for id in [id for id in self._held if evicted(id)]:
            if (task := self._tasks.pop(id, None)) is not None:
                task.cancel()
            for delivery in self._held.pop(id):
                self._router.hand_back(delivery)


def _has_caller(delivery: Delivery) -> bool:
    address = delivery.return_address()
    return delivery.future is not None or (address is not None and address[0] == PROCESS)
