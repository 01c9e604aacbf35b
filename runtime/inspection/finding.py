"""Looks a row up by what an operator typed, and suggests what was meant if there is none."""

from collections.abc import Sequence
from typing import Any

from regrow.actors.errors import NotFound
from regrow.actors.units import suggestion
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query, Table
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.store.reading import LARGE
from regrow.workflows.store.sending import has_mail

_COMPARED = 200  # from each source of candidates
_LONGEST = 1_024  # no id or key is longer


class NotStarted(NotFound):
    """A run's start is stored, and no process has taken it yet."""


async def similar(
    store: Store, table: Table[Any], column: str, typed: str, where: Sequence[Condition] = ()
) -> str:
    """A sentence that suggests a value of `column`, or nothing. It reads only a few rows."""
    if not 0 < len(typed) <= _LONGEST:
        return ""
    others = [name for name in table.names if name != column]

    async def values(condition: Condition, descending: bool = False) -> list[str]:
        query = Query(table, [*where, condition], [column], descending, None, _COMPARED, others)
        return [getattr(row, column) for row in await store.select(query)]

    following = await values((column, ">=", typed))
    if len(completions := [each for each in following if each.startswith(typed)]) == 1:
        return f" Did you mean {completions[0]!r}?"
    # One slip leaves the start or the end as it should be.
    candidates = {
        *following,
        *await values((column, "<", typed), descending=True),
        *await values((column, "contains", typed[len(typed) // 2 :])),
        *await values((column, "prefix", typed[: len(typed) // 2 + 1])),
        *await values((column, "=", typed.lower())),
    }
    same = [each for each in candidates if each.lower() == typed.strip().lower()]
    return f" Did you mean {min(same)!r}?" if same else suggestion(typed, sorted(candidates))


async def find_run(store: Store, id: str, without: Sequence[str] = LARGE) -> RunRow:
    query = Query(RUNS, [("id", "=", id)], without=without)
    if rows := await store.select(query):
        return rows[0]
    on_its_way = await has_mail(store, id)
    if rows := await store.select(query):
        return rows[0]
    if on_its_way:
        raise NotStarted(f"Run {id!r} waits for a process that has its code to take its start.")
    hint = await similar(store, RUNS, "id", id)
    raise NotFound(
        f"There is no run {id[:_LONGEST]!r}."
        + (hint or " It was never started, or it has ended and been pruned or deleted.")
    )
