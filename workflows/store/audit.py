"""Brings a command's audit record up to date, in the commit that carries the command out."""

from regrow.storage.table import Condition, Query
from regrow.storage.tables.operations import AUDIT, CommandStatus
from regrow.storage.writer import Writer

_PRUNED_AT_ONCE = 500
_LONGEST_REASON = 2_000


def record(
    writer: Writer, id: str | None, outcome: CommandStatus, reason: str | None = None
) -> None:
    """A command that came from code has no record, and so no `id`."""
    if id is not None:
        writer.update(AUDIT, (id,), outcome=outcome, reason=reason and reason[:_LONGEST_REASON])


def record_unwanted(writer: Writer, id: str | None) -> None:
    """A queued signal is dropped with its run."""
    record(writer, id, "refused", "The run ended without waiting for it.")


async def prune_audit(writer: Writer, before: float) -> int:
    """Delete a batch of the records from before `before`, but for commands that still wait."""
    old: list[Condition] = [("time", "<", before), ("outcome", "in", ["taken", "refused"])]
    rows = await writer.select(Query(AUDIT, old, limit=_PRUNED_AT_ONCE))
    for row in rows:
        writer.delete(AUDIT, row.id)
    return len(rows)
