"""Takes up and gives away the mail of shards as they change owner, and empties the inbox."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from regrow.actors.mail.delivery import CANCEL, REPLY, Delivery, Recipient
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import EncodingError, StoreError
from regrow.storage.paging import pages
from regrow.storage.retry import FOREVER, THROUGH_OUTAGES
from regrow.storage.table import SHARDS, Condition, Query
from regrow.storage.tables.actors import INBOX, MAIL, InboxRow, MailRow

if TYPE_CHECKING:
    from regrow.actors.mail.router import MailRouter

_PAGE = 1_000


def _mail_in(shards: frozenset[int]) -> list[Condition]:
    return [("due", "=", 0.0), ("shard", "in", sorted(shards))]


class InboxReader:
    """The `ShardListener` that `Ownership` calls."""

    def __init__(self, router: "MailRouter") -> None:
        self._router = router
        self._writer = router.writer
        self._releases = 0

    async def acquire(self, shards: frozenset[int]) -> None:
        router = self._router
        for shard in shards:  # new mail waits here, so that it overtakes nothing in the store
            router.arriving[shard] = []
        await self._note_inherited(shards)
        await self._empty_inbox(shards)
        counts = await self._writer.count(Query(MAIL, _mail_in(shards)), ("kind",), retry=FOREVER)
        kinds = sorted(kind for (kind,) in counts)
        stored = await self._read_mail(shards, kinds)
        for recipient in self._recipients():
            await recipient.acquire(shards)
        newer = [delivery for shard in sorted(shards) for delivery in router.arriving.pop(shard)]
        in_memory = {delivery.row.id for delivery in newer}
        older = [router.found(row) for row in stored if row.id not in in_memory]
        router.local |= shards
        for kind in kinds:
            if kind in router.on_mail_found:
                router.on_mail_found[kind](shards)
            elif kind not in router.recipients:
                router.warn_of_no_code(kind)
        for delivery in (*older, *newer):
            router.deliver(delivery)
        router.timers.reload()

    async def _note_inherited(self, shards: frozenset[int]) -> None:
        """Note how far the mail goes that the last owner of `shards` left unhandled."""
        router, mail = self._router, _mail_in(shards)
        newest = Query(MAIL, mail, ("position",), descending=True, limit=1, without=("arguments",))
        for row in await self._writer.select(newest, retry=FOREVER):
            router.inherited = max(router.inherited, row.position)
            router.continue_after(row)

    async def _empty_inbox(self, shards: frozenset[int]) -> None:
        query = Query(INBOX, [("shard", "in", sorted(shards))], ("number",), limit=_PAGE)
        async for rows in pages(partial(self._writer.select, retry=FOREVER), query):
            for delivery in self._take_in(rows):
                self._router.continue_after(delivery.row)

    async def _read_mail(self, shards: frozenset[int], kinds: list[str]) -> list[MailRow]:
        """The stored mail of those recipients that do not read their own."""
        router = self._router
        kinds = [k for k in kinds if k in router.recipients and k not in router.on_mail_found]
        if not kinds:
            return []
        query = Query(MAIL, [*_mail_in(shards), ("kind", "in", kinds)], ("position",))
        return await self._writer.select(query, retry=FOREVER)

    def spare(self, count: int) -> frozenset[int]:
        return self._router.handover.spare(self._router.local, count)

    async def release(self, shards: frozenset[int]) -> None:
        router = self._router
        self._releases += 1
        router.local -= shards
        router.leaving = shards
        router.timers.reload()
        await asyncio.gather(*(each.release(shards) for each in self._recipients()))
        router.leaving = frozenset()

    def lose(self) -> None:
        router = self._router
        router.local.clear()
        router.arriving.clear()
        router.leaving = frozenset()
        router.timers.clear()
        router.poison.clear()
        for recipient in self._recipients():
            recipient.abort()
        cause = self._writer.failure or "This process lost its place in the store."
        router.refuse_requests(StoreError(f"Not confirmed, though it may have landed. {cause}"))

    async def poll(self) -> None:
        router = self._router
        router.on_poll()
        while True:
            replies = SHARDS + router.ownership.epoch
            shards = [replies] if router.sealed else [*sorted(router.local), replies]
            query = Query(INBOX, [("shard", "in", shards)], ("number",), limit=_PAGE)
            releases = self._releases
            rows = await self._writer.select(query, retry=THROUGH_OUTAGES)
            if releases != self._releases:  # another owner may have taken some of them since
                continue
            for delivery in self._take_in(rows):
                router.deliver(delivery)
            if len(rows) < _PAGE:
                return

    def _take_in(self, entries: Iterable[InboxRow]) -> list[Delivery]:
        """Move `entries` out of the inbox, and return the mail among them, to be delivered."""
        router, deliveries = self._router, []
        for entry in entries:
            self._writer.delete(INBOX, entry.number)
            try:
                row = MailRow(*unpack(entry.letter, f"A message for {entry.kind} {entry.key!r}"))
            except (EncodingError, TypeError) as error:
                damaged = router.compose(entry.kind, entry.key, "(unreadable)", pack(None))
                router.dead_letter(Delivery(router, damaged), str(error))
                continue
            if entry.shard >= SHARDS:
                (router.answered if row.message == REPLY else router.on_request)(row)
            elif row.message == CANCEL:
                router.cancel(row.kind, row.key, row.id)
            elif row.due:
                router.send(row)
            else:
                deliveries.append(delivery := Delivery(router, row))
                router.store(delivery)
                delivery.needs = 0  # the inbox row was committed, so it may be seen at once
        return deliveries

    def _recipients(self) -> list[Recipient]:
        """Each one once, though it may serve several kinds."""
        return list({id(each): each for each in self._router.recipients.values()}.values())
