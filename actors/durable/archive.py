"""Reading and pruning what durable actors have stored: keys, dead letters and `once` replies."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from regrow.actors.baggage import split_deadline
from regrow.actors.errors import NotFound
from regrow.actors.events import DeadLetter
from regrow.actors.mail.delivery import REDELIVERY, path_of
from regrow.actors.mail.router import as_kwargs
from regrow.actors.units import whole
from regrow.storage.errors import DefinitionError
from regrow.storage.table import SHARDS, Condition, Query, check_text
from regrow.storage.tables.actors import DEAD_LETTERS, INBOX, ONCE, STATES, DeadLetterRow
from regrow.storage.writer import Writer

if TYPE_CHECKING:
    from regrow.actors.durable.services import DurableServices

LARGEST_PAGE = 10_000
_PRUNED_AT_ONCE = 500
_REPLY_LIFETIME = 86_400.0  # of one whose asker's process has gone


def check_page(limit: int) -> int:
    if whole(limit, "The limit") > LARGEST_PAGE:
        raise DefinitionError(f"A page holds at most {LARGEST_PAGE:,}. Use `after` for the next.")
    return limit


async def keys(writer: Writer, kind: str, after: str | None, limit: int) -> list[str]:
    where: list[Condition] = [("kind", "=", kind)]
    if after is not None:
        where.append(("key", ">", check_text(after, "`after`")))
    query = Query(STATES, where, ("key",), limit=check_page(limit), without=("state",))
    return [row.key for row in await writer.select(query)]


def dead_letter(row: DeadLetterRow) -> DeadLetter:
    kwargs = as_kwargs(row.arguments)
    time = datetime.fromtimestamp(row.created, UTC)
    return DeadLetter(path_of(row.kind, row.key), row.message, (), kwargs, row.reason, time, row.id)


async def dead_letters(writer: Writer, after: DeadLetter | None, limit: int) -> list[DeadLetter]:
    last = None
    if after is not None:
        if getattr(after, "id", None) is None:
            raise DefinitionError("`after` takes the last stored dead letter of the page before.")
        row = await writer.get(DEAD_LETTERS, after.id)
        last = (row.created if row else after.time.timestamp() - 1e-6, after.id)
    query = Query(DEAD_LETTERS, (), ("created", "id"), after=last, limit=check_page(limit))
    return [dead_letter(row) for row in await writer.select(query)]


def redelivery_of(row: DeadLetterRow) -> tuple[str, bytes | None]:
    """The `once` key and the carried variables with which a dead letter is sent again."""
    once = row.once or REDELIVERY + row.id  # another process may be sending the same one again
    return once, split_deadline(row.baggage)[0]


async def redeliver(services: "DurableServices", id: str) -> None:
    router = services.router
    row = None
    if id not in services.redelivering:
        services.redelivering.add(id)
        try:
            row = await router.writer.get(DEAD_LETTERS, id)
        finally:
            services.redelivering.discard(id)
    if row is None:
        raise NotFound(f"There is no stored dead letter {id!r}. It may have been delivered again.")
    router.writer.delete(DEAD_LETTERS, id)
    once, baggage = redelivery_of(row)
    again = router.compose(row.kind, row.key, row.message, row.arguments, once=once)
    router.send(again._replace(baggage=baggage))
    await router.writer.committed()


async def prune(writer: Writer, before: float, shards: list[int], *, except_keys_of: str) -> int:
    """Delete a batch of what is older than `before`, and return how many rows that was."""
    old: list[Condition] = [("created", "<", before), ("shard", "in", shards)]
    keys: list[Condition] = [*old, ("kind", "!=", except_keys_of)]
    replies = await writer.select(Query(ONCE, keys, limit=_PRUNED_AT_ONCE, without=("answer",)))
    for reply in replies:
        writer.delete(ONCE, reply.kind, reply.key, reply.once)
    dead = await writer.select(
        Query(DEAD_LETTERS, old, limit=_PRUNED_AT_ONCE, without=("arguments",))
    )
    for row in dead:
        writer.delete(DEAD_LETTERS, row.id)
    unread: list[Condition] = [("shard", ">=", SHARDS), ("sent", "<", before - _REPLY_LIFETIME)]
    orphans = await writer.select(Query(INBOX, unread, limit=_PRUNED_AT_ONCE, without=("letter",)))
    for orphan in orphans:
        writer.delete(INBOX, orphan.number)
    return len(replies) + len(dead) + len(orphans)
