"""Commands that waited in an application's database, on their way into the store.

Any number of processes may relay the same command. Its run's owner carries it out once, and
remembers that by the command's id.
"""

from collections.abc import Collection, Sequence

from regrow.actors.mail.router import MailRouter, inbox_row
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import INBOX, MailRow
from regrow.workflows.store.names import RUN

RELAYED = "!relayed "  # begins the `once` key of such a command
_INBOX_POLL = 0.005


async def store_relayed(router: MailRouter, runs: Collection[str], rows: Sequence[MailRow]) -> None:
    """Store `rows` behind all that any process has stored for `runs`, and wait for the commit."""
    await _wait_for_inbox(router, runs)
    for row in rows:
        if router.sealed:  # the inbox is no longer read, and may hold an earlier command
            router.writer.append(INBOX, inbox_row(row, router.system.clock.wall()))
        else:
            router.send(row)
    await router.writer.committed()


async def _wait_for_inbox(router: MailRouter, runs: Collection[str]) -> None:
    """Mail for a shard of ours is delivered at once, and would overtake what others have sent."""
    where: list[Condition] = [("kind", "=", RUN), ("key", "in", list(runs))]
    while not router.sealed:
        entries = await router.writer.select(Query(INBOX, where, without=("letter",)))
        if not (ahead := [entry.number for entry in entries if router.owns(entry.shard)]):
            return
        where[2:] = [("number", "<=", max(ahead))]
        await router.system.clock.sleep(_INBOX_POLL)


async def look_in_outboxes(router: MailRouter, id: str) -> None:
    """Store the commands that still wait for run `id`. Raises `StoreError` if it cannot tell."""
    for outbox in list(router.system.outboxes):
        await outbox.look_for(id)


async def tell_of_deleted(router: MailRouter, ids: Collection[str]) -> None:
    """These runs have left the store, so the receipts of their steps can go."""
    for outbox in list(router.system.outboxes):
        await outbox.runs_deleted(ids)
