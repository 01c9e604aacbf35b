"""Takes up and gives away the mail of shards as they change owner, and empties the inbox."""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from regrow.actors.mail.delivery import CANCEL, REPLY, Parcel, Recipient
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import EncodingError, StoreError
from regrow.storage.paging import pages
from regrow.storage.retry import FOREVER, THROUGH_OUTAGES
from regrow.storage.table import SHARDS, Condition, Query
from regrow.storage.tables.actors import INBOX, MAIL, InboxRow, Letter

if TYPE_CHECKING:
    from regrow.actors.mail.router import Post

_PAGE = 1_000


def _mail_in(shards: frozenset[int]) -> list[Condition]:
    return [("due", "=", 0.0), ("shard", "in", sorted(shards))]


class Intake:
    """The `Listener` that `Ownership` calls."""

    def __init__(self, post: "Post") -> None:
        self._post = post
        self._writer = post.writer
        self._releases = 0

    async def acquire(self, shards: frozenset[int]) -> None:
        post = self._post
        for shard in shards:  # new mail waits here, so that it overtakes nothing in the store
            post.arriving[shard] = []
        await self._note_inherited(shards)
        await self._empty_inbox(shards)
        counts = await self._writer.count(Query(MAIL, _mail_in(shards)), ("kind",), retry=FOREVER)
        kinds = sorted(kind for (kind,) in counts)
        stored = await self._read_mail(shards, kinds)
        for recipient in self._recipients():
            await recipient.acquire(shards)
        newer = [parcel for shard in sorted(shards) for parcel in post.arriving.pop(shard)]
        in_memory = {parcel.letter.id for parcel in newer}
        older = [post.found(letter) for letter in stored if letter.id not in in_memory]
        post.local |= shards
        for kind in kinds:
            if kind in post.on_mail_found:
                post.on_mail_found[kind](shards)
            elif kind not in post.recipients:
                post.warn_of_no_code(kind)
        for parcel in (*older, *newer):
            post.deliver(parcel)
        post.timers.reload()

    async def _note_inherited(self, shards: frozenset[int]) -> None:
        """Note how far the mail goes that the last owner of `shards` left unhandled."""
        post, mail = self._post, _mail_in(shards)
        newest = Query(MAIL, mail, ("position",), descending=True, limit=1, without=("arguments",))
        for letter in await self._writer.select(newest, retry=FOREVER):
            post.inherited = max(post.inherited, letter.position)
            post.continue_after(letter)

    async def _empty_inbox(self, shards: frozenset[int]) -> None:
        query = Query(INBOX, [("shard", "in", sorted(shards))], ("number",), limit=_PAGE)
        async for rows in pages(partial(self._writer.select, retry=FOREVER), query):
            for parcel in self._take_in(rows):
                self._post.continue_after(parcel.letter)

    async def _read_mail(self, shards: frozenset[int], kinds: list[str]) -> list[Letter]:
        """The stored mail of those recipients that do not read their own."""
        post = self._post
        kinds = [k for k in kinds if k in post.recipients and k not in post.on_mail_found]
        if not kinds:
            return []
        query = Query(MAIL, [*_mail_in(shards), ("kind", "in", kinds)], ("position",))
        return await self._writer.select(query, retry=FOREVER)

    def spare(self, count: int) -> frozenset[int]:
        return self._post.handover.spare(self._post.local, count)

    async def release(self, shards: frozenset[int]) -> None:
        post = self._post
        self._releases += 1
        post.local -= shards
        post.leaving = shards
        post.timers.reload()
        await asyncio.gather(*(each.release(shards) for each in self._recipients()))
        post.leaving = frozenset()

    def lose(self) -> None:
        post = self._post
        post.local.clear()
        post.arriving.clear()
        post.leaving = frozenset()
        post.timers.clear()
        post.poison.clear()
        for recipient in self._recipients():
            recipient.abort()
        cause = self._writer.failure or "This process lost its place in the store."
        post.refuse_requests(StoreError(f"Not confirmed, though it may have landed. {cause}"))

    async def poll(self) -> None:
        post = self._post
        post.on_poll()
        while True:
            replies = SHARDS + post.ownership.epoch
            shards = [replies] if post.sealed else [*sorted(post.local), replies]
            query = Query(INBOX, [("shard", "in", shards)], ("number",), limit=_PAGE)
            releases = self._releases
            rows = await self._writer.select(query, retry=THROUGH_OUTAGES)
            if releases != self._releases:  # another owner may have taken some of them since
                continue
            for parcel in self._take_in(rows):
                post.deliver(parcel)
            if len(rows) < _PAGE:
                return

    def _take_in(self, rows: Iterable[InboxRow]) -> list[Parcel]:
        """Move `rows` out of the inbox, and return the mail among them, to be delivered."""
        post, parcels = self._post, []
        for row in rows:
            self._writer.delete(INBOX, row.number)
            try:
                letter = Letter(*unpack(row.letter, f"A letter for {row.kind} {row.key!r}"))
            except (EncodingError, TypeError) as error:
                damaged = post.letter(row.kind, row.key, "(unreadable)", pack(None))
                post.bury(Parcel(post, damaged), str(error))
                continue
            if row.shard >= SHARDS:
                (post.answered if letter.message == REPLY else post.on_request)(letter)
            elif letter.message == CANCEL:
                post.cancel(letter.kind, letter.key, letter.id)
            elif letter.due:
                post.send(letter)
            else:
                parcels.append(parcel := Parcel(post, letter))
                post.store(parcel)
                parcel.needs = 0  # the inbox row was committed, so it may be seen at once
        return parcels

    def _recipients(self) -> list[Recipient]:
        """Each one once, though it may serve several kinds."""
        return list({id(each): each for each in self._post.recipients.values()}.values())
