"""Which runs `delete` takes, and the rows that it takes beyond those that pruning would."""

from collections.abc import Sequence
from typing import Any

from regrow.actors.errors import Conflict
from regrow.storage.paging import read_all
from regrow.storage.table import Condition, Key, Query, Table
from regrow.storage.tables.actors import DEAD_LETTERS
from regrow.storage.tables.operations import AUDIT
from regrow.storage.tables.runs import HOLDS, RUNS, RunRow
from regrow.workflows.store.names import RUN, ancestors
from regrow.workflows.store.reading import LARGE, Reader
from regrow.workflows.store.records import FINAL

_AT_ONCE = 500


async def descendants(reader: Reader, id: str) -> list[RunRow]:
    """Its children of every generation, and theirs. Each comes after its parent."""
    query = Query(RUNS, [("id", "prefix", f"{id}~")], ("id",), without=LARGE)
    # Another run's own id may have a `~` in it too.
    return [row for row in await read_all(reader.select, query) if id in dict(ancestors(row.id))]


def check_descendants(id: str, below: Sequence[RunRow]) -> None:
    for row in below:
        if row.status not in FINAL:
            raise Conflict(
                f"Run {id!r} cannot be deleted while its child {row.id!r} is {row.status}. Wait "
                "for that to end, or abandon it."
            )


async def check_parent(reader: Reader, id: str) -> None:
    """A retry of the parent would do a deleted child's work again."""
    parent, generation = next(ancestors(id), (None, 0))
    if parent is not None:
        for row in await reader.select(Query(RUNS, [("id", "=", parent)], without=LARGE)):
            if row.status != "completed" and row.generation == generation:
                raise Conflict(
                    f"Run {id!r} is a child of {parent!r}, which is {row.status} and may still "
                    "need it. Delete the parent once it has ended, and its children go with it."
                )


async def mentions(reader: Reader, ids: Sequence[str]) -> list[tuple[Table[Any], Key]]:
    """The rows about a run, `ids[0]`, and its descendants that are not kept under their ids."""
    found: list[tuple[Table[Any], Key]] = []
    for start in range(0, len(ids), _AT_ONCE):
        some = ids[start : start + _AT_ONCE]
        # The record of a command that is yet to be taken stays, such as that of the delete.
        taken: list[Condition] = [("run", "in", some), ("outcome", "!=", "stored")]
        to_them: list[Condition] = [("kind", "=", RUN), ("key", "in", some)]
        queries: list[Query[Any]] = [
            Query(AUDIT, taken, without=AUDIT.names[1:]),
            Query(DEAD_LETTERS, to_them, without=DEAD_LETTERS.names[1:]),
        ]
        if not any(ancestors(ids[0])):  # a child leaves its holds to the run above
            queries.append(Query(HOLDS, [("holder", "in", some)]))
        for query in queries:
            found += [(query.table, row[: query.table.key]) for row in await reader.select(query)]
    return found
