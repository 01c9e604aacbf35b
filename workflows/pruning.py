"""Deletes finished runs that are older than `keep`, and cached results that have expired."""

from collections.abc import Callable

from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import ONCE, STATES
from regrow.storage.tables.runs import CACHE, CALLS, RUNS, SIGNALS
from regrow.storage.writer import Writer
from regrow.workflows.names import RUN, step_states
from regrow.workflows.reading import LARGE

_AT_ONCE = 200


async def prune_runs(
    writer: Writer,
    before: float,
    shards: list[int] | None = None,
    in_use: Callable[[str], bool] = lambda _: False,
) -> int:
    """Delete a batch of the runs that ended before `before`, and return how many that was."""
    old: list[Condition] = [("ended", "<", before)]
    if shards is not None:
        old.append(("shard", "in", shards))
    rows = await writer.select(Query(RUNS, old, ("ended",), limit=_AT_ONCE, without=LARGE))
    # A retry may have reopened one since that read, and only a fetch sees writes on their way.
    fetches = [writer.fetch(RUNS, row.id) for row in rows if row.status != "completed"]
    reopened = {row.id for fetch in fetches if (row := await fetch) and row.ended is None}
    ids = [row.id for row in rows if row.id not in reopened and not in_use(row.id)]
    for id in ids:
        writer.delete(RUNS, id)
        writer.delete(CALLS, id)
        writer.delete(SIGNALS, id)
        writer.delete(ONCE, RUN, id)
        writer.delete(STATES, step_states(id))
    return len(ids)


async def prune_cache(writer: Writer, now: float) -> int:
    query = Query(CACHE, [("expires", "<", now)], limit=_AT_ONCE, without=("result",))
    rows = await writer.select(query)
    for row in rows:
        writer.delete(CACHE, row.digest)
    return len(rows)
