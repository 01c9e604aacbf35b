"""Finds runs by label and group, together with any other conditions.

Each label, the group, the status and the workflow has an index in the order of creation. The search
reads a page of each, and goes through the one in which runs are sparsest. So a rare label among
common ones is quick, and so is a common label with a rare status.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from regrow.storage.table import Condition, Key, Query
from regrow.storage.tables.runs import LABELS, RUNS, RunRow
from regrow.workflows.store.labels import check_group, check_labels, index_key, indexed, labels_of

_LARGEST_PAGE = 1_000
_NOT_IN_ORDER = tuple(name for name in RUNS.names if name not in ("created", "id"))

Select = Callable[[Query[Any]], Awaitable[list[Any]]]


async def find_runs(
    select: Select,
    query: Query[RunRow],
    labels: Mapping[str, str] | None = None,
    group: str | None = None,
) -> list[RunRow]:
    """The rows of `query` that have all of `labels`, and `group`.

    The query is ordered by `created` and `id`, in either direction.
    """
    wanted = indexed(
        None if labels is None else check_labels(labels),
        None if group is None else check_group(group),
    )
    if not wanted:
        return await select(query)
    search = _Search(select, query, wanted)
    found: list[RunRow] = []
    after, size = query.after, min(query.limit or _LARGEST_PAGE, _LARGEST_PAGE)
    while query.limit is None or len(found) < query.limit:
        keys = await search.sparsest_page(after, size)
        found += await search.matching([id for _, id in keys])
        if len(keys) < size:
            break
        after, size = keys[-1], min(size * 2, _LARGEST_PAGE)
    return found[: query.limit]


class _Search:
    def __init__(self, select: Select, query: Query[RunRow], labels: dict[str, str]) -> None:
        self._select, self._query, self._labels = select, query, labels
        self._choices: list[tuple[str, list[str]]] = []  # an indexed column, and its wanted values
        self._others: list[Condition] = []
        span: list[Condition] = []
        for condition in query.where:
            column, test, value = condition
            if column == "created":
                span.append(condition)
            elif column in ("status", "workflow") and test in ("=", "in"):
                self._choices.append((column, [value] if test == "=" else [*dict.fromkeys(value)]))
            else:
                self._others.append(condition)
        # The values of a column are read apart, since only then does its index give the order.
        self._indexes: list[list[Query[Any]]] = [
            [Query(LABELS, [("label", "=", index_key(name, value)), *span], ("created", "run"))]
            for name, value in labels.items()
        ] + [
            [
                Query(RUNS, [(column, "=", value), *span], query.order, without=_NOT_IN_ORDER)
                for value in values
            ]
            for column, values in self._choices
        ]

    async def sparsest_page(self, after: Key | None, size: int) -> list[Key]:
        """The page that reaches furthest. A short one is the last of its index."""
        pages = []
        for index in self._indexes:
            if len(page := await self._page(index, after, size)) < size:
                return page
            pages.append(page)
        return (min if self._query.descending else max)(pages, key=lambda page: page[-1])

    async def _page(self, index: list[Query[Any]], after: Key | None, size: int) -> list[Key]:
        descending = self._query.descending
        keys = [
            (row.created, row[0])
            for part in index
            for row in await self._select(
                replace(part, descending=descending, after=after, limit=size)
            )
        ]
        return sorted(set(keys), reverse=descending)[:size]

    async def matching(self, ids: list[str]) -> list[RunRow]:
        if not ids:
            return []
        # Given the indexed conditions too, SQLite would go by their index in place of the ids.
        query = Query(RUNS, [("id", "in", ids), *self._others], without=self._query.without)
        rows = {row.id: row for row in await self._select(query) if self._matches(row)}
        return [rows[id] for id in ids if id in rows]

    def _matches(self, row: RunRow) -> bool:
        return all(getattr(row, column) in values for column, values in self._choices) and (
            self._labels.items() <= indexed(labels_of(row.labels), row.group).items()
        )
