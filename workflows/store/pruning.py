"""Deletes finished runs that are older than `keep`, and cached results that have expired."""

from collections.abc import AsyncIterator, Callable

from regrow.storage.paging import pages, read_all
from regrow.storage.table import Condition, Query
from regrow.storage.tables.runs import (
    CACHE,
    HOLDS,
    RUNS,
    SIGNALS,
    HoldRow,
    RunRow,
    SignalRow,
)
from regrow.storage.writer import Writer
from regrow.workflows.store import audit
from regrow.workflows.store.names import ancestors
from regrow.workflows.store.reading import LARGE, Reader
from regrow.workflows.store.removal import remove_run

_AT_ONCE = 200
_ALL_BUT_INPUT = tuple(name for name in LARGE if name != "input")


async def old_runs(
    reader: Reader, before: float, shards: list[int] | None = None
) -> AsyncIterator[list[RunRow]]:
    """Batches of the runs that ended before `before`, and that no other run still needs."""
    old: list[Condition] = [("ended", "<", before)]
    if shards is not None:
        old.append(("shard", "in", shards))
    query = Query(RUNS, old, ("ended", "id"), limit=_AT_ONCE, without=LARGE)
    async for rows in pages(reader.select, query):
        needed = await _needed(reader, {row.id: row.parent for row in rows}, before)
        yield [row for row in rows if row.id not in needed]


async def _needed(reader: Reader, parents: dict[str, str | None], before: float) -> set[str]:
    """Those that a body may come back to: its children, and the runs that it has dealt with.

    `continue_as_new` lets go of them, but for those whose ids it passes on.
    """
    query = Query(HOLDS, [("run", "in", list(parents))], ("run", "holder"))
    holds = await _in_force(reader, await read_all(reader.select, query), before)
    above = await _unfinished(reader, {*filter(None, parents.values())}, before)
    return {hold.run for hold in holds} | {
        id
        for id, parent in parents.items()
        if parent in above and id.startswith(f"{parent}~{above[parent].generation}.")
    }


async def _in_force(reader: Reader, holds: list[HoldRow], before: float) -> set[HoldRow]:
    """A child that has finished leaves its holds to the run above, which may have their ids."""
    heirs = {hold: [(hold.holder, hold.generation), *ancestors(hold.holder)] for hold in holds}
    live = await _unfinished(reader, {id for line in heirs.values() for id, _ in line}, before)
    kept = set()
    for hold, line in heirs.items():
        row, generation = next(((live[id], at) for id, at in line if id in live), (None, 0))
        if row and (row.generation == generation or hold.run.encode() in row.input):
            kept.add(hold)
    return kept


async def _unfinished(reader: Reader, ids: set[str], before: float) -> dict[str, RunRow]:
    """Those that are live, or that a retry may bring back, of their own or of a run above."""
    found: dict[str, RunRow] = {}
    listed = sorted(ids)
    for start in range(0, len(listed), _AT_ONCE):
        some: Condition = ("id", "in", listed[start : start + _AT_ONCE])
        query = Query(RUNS, [some, ("status", "!=", "completed")], without=_ALL_BUT_INPUT)
        found |= {row.id: row for row in await reader.select(query)}
    old = {id: row for id, row in found.items() if row.ended is not None and row.ended < before}
    parents = {row.parent for row in old.values() if row.parent is not None}
    above = await _unfinished(reader, parents, before) if parents else {}
    return {id: row for id, row in found.items() if id not in old or row.parent in above}


async def prune_runs(
    writer: Writer, in_use: Callable[[str], bool], before: float, shards: list[int]
) -> AsyncIterator[list[str]]:
    """Delete `old_runs` a batch at a time, and yield the ids of each."""
    async for rows in old_runs(writer, before, shards):
        if not rows:
            continue
        unfinished = [row.id for row in rows if row.status != "completed"]
        signals = await _audited_signals(writer, unfinished)
        theirs = Query(HOLDS, [("holder", "in", [row.id for row in rows])], ("run", "holder"))
        holds = await read_all(writer.select, theirs)
        passed_on = await _in_force(writer, holds, before)
        # Since that read one may have been retried, or deleted and started anew. Only a fetch sees
        # writes that are on their way.
        fetches = [(row, writer.fetch(RUNS, row.id)) for row in rows]
        same = [row.id for row, fetch in fetches if (now := await fetch) and now.ended == row.ended]
        ids = dict.fromkeys(id for id in same if not in_use(id))
        for id in ids:
            remove_run(writer, id)
        for hold in holds:
            if hold.holder in ids and hold not in passed_on:
                writer.delete(HOLDS, hold.run, hold.holder)
        for signal in signals:
            if signal.run in ids:
                audit.record_unwanted(writer, signal.audit)
        yield list(ids)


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
