"""Deletes finished runs that are older than `keep`, and cached results that have expired."""

from collections.abc import Callable

from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import ONCE, STATES
from regrow.storage.tables.runs import CACHE, CALLS, RUNS, SIGNALS, SignalRow
from regrow.storage.writer import Writer
from regrow.workflows import audit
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
    unfinished = [row.id for row in rows if row.status != "completed"]
    signals = await _audited_signals(writer, unfinished)
    # A retry may have reopened one since that read, and only a fetch sees writes on their way.
    fetches = [writer.fetch(RUNS, id) for id in unfinished]
    reopened = {row.id for fetch in fetches if (row := await fetch) and row.ended is None}
    ids = [row.id for row in rows if row.id not in reopened and not in_use(row.id)]
    for id in ids:
        writer.delete(RUNS, id)
        writer.delete(CALLS, id)
        writer.delete(SIGNALS, id)
        writer.delete(ONCE, RUN, id)
        writer.delete(STATES, step_states(id))
    for signal in signals:
        if signal.run in ids:
            audit.record_unwanted(writer, signal.audit)
    return len(ids)


async def _audited_signals(writer: Writer, runs: list[str]) -> list[SignalRow]:
    """An operator's signals that these runs kept for a retry. Their records still say "queued"."""
    where: list[Condition] = [("run", "in", runs), ("audit", "!=", None)]
    return await writer.select(Query(SIGNALS, where, without=("value",))) if runs else []


async def prune_cache(writer: Writer, now: float) -> int:
    query = Query(CACHE, [("expires", "<", now)], limit=_AT_ONCE, without=("result",))
    rows = await writer.select(query)
    for row in rows:
        writer.delete(CACHE, row.digest)
    return len(rows)
