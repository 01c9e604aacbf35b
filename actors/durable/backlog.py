"""One actor's stored mail that is not in its mailbox, and is read in as the mailbox drains.

A durable sender cannot be made to wait for room, since its mail commits with its own message. So
past a few messages in memory, the rest stay in the store. A message may run only if none of those
is older than it, which keeps each sender's order. A read happens between two messages, after all
that was consumed is committed, so every row that it finds is either in the mailbox or still to do.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from regrow.actors.mail.delivery import delivery_of
from regrow.actors.messages.message import Message
from regrow.storage.retry import THROUGH_OUTAGES
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import MAIL

if TYPE_CHECKING:
    from regrow.actors.durable.cell import DurableCell

# Each page costs a commit and a read, for which the actor stands still.
PAGE_MESSAGES = 1_000
PAGE_BYTES = 8 << 20
_FIRST_PAGE = 16  # nothing is known of their size yet


def mail_of(kind: str, key: str) -> list[Condition]:
    return [("due", "=", 0.0), ("kind", "=", kind), ("key", "=", key)]


def _position(message: Message) -> int:
    return 0 if (delivery := delivery_of(message)) is None else delivery.row.position


class Backlog:
    __slots__ = ("_durable", "_start", "_left", "_page", "_dropped", "skipped", "put_off")

    def __init__(self, durable: "DurableCell") -> None:
        self._durable = durable
        self._start = math.inf  # every message before this position is in the mailbox
        self._left = math.inf  # the oldest that was left in the store since the read began
        self._page = _FIRST_PAGE
        self._dropped: set[str] | None = None  # while reading
        self.skipped: set[str] = set()  # messages that are left for a process with their code
        self.put_off = False  # a shutdown got in the way of its first message

    @property
    def is_due(self) -> bool:
        """Whether to read it once the mailbox is empty. If not, only later mail has it read."""
        return not (self.put_off or self._durable.router.sealed)

    def leave(self, position: int) -> None:
        """Note that the message at `position` is in the store, and not in the mailbox."""
        self._start, self._left = min(self._start, position), min(self._left, position)

    def precedes(self, message: Message | None) -> bool:
        """Whether it must be read before `message` runs or, with None, before the actor rests."""
        return self.is_due if message is None else _position(message) > self._start

    def may_drop_oldest(self) -> None:
        """The mailbox overflows. A read that is under way must not bring back what that drops."""
        if self._dropped is not None:
            self._dropped.update(islice(self._queued_ids(), 1))

    def _queued_ids(self) -> Iterator[str]:
        return (each.row.id for each in map(delivery_of, self._durable.cell.mail()) if each)

    async def read(self) -> bool:
        """Move a page into the mailbox. True if that was all."""
        durable = self._durable
        where = mail_of(durable.kind, durable.key)
        where += [("message", "!=", name) for name in sorted(self.skipped)]
        query = Query(MAIL, where, ("position",), limit=self._page)
        self._left = math.inf
        known = self._dropped = set()
        rows = await durable.router.writer.select(query, retry=THROUGH_OUTAGES)
        self._dropped = None
        if not durable.loaded:
            return False
        queue = durable.cell.mail()
        known.update(self._queued_ids())
        read = [durable.router.found(row).message() for row in rows if row.id not in known]
        merged = sorted([*queue, *read], key=_position)
        queue.clear()
        queue.extend(merged)
        self._start = self._left
        if len(rows) == self._page:
            self._start = min(self._left, rows[-1].position)
            fit = len(rows) * PAGE_BYTES // sum(len(each.arguments) + 1 for each in rows)
            self._page = max(2, min(PAGE_MESSAGES, self._page * 8, fit))
        return self._start == math.inf
