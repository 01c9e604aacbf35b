"""The tables of each earlier format, by which such a store is read and backed up as it is."""

from functools import cache
from typing import Any, NamedTuple, get_type_hints

from regrow.storage import tables
from regrow.storage.table import Table
from regrow.storage.tables import members

# For each table its columns, and then those of each index. An entry never changes.
RELEASED: dict[int, dict[str, tuple[str, ...]]] = {
    1: {
        "members": ("epoch pid host client batch renewed expires",),
        "owners": ("shard epoch",),
        "snapshots": ("epoch request snapshot",),
        "states": ("kind key shard version state updated",),
        "mail": (
            "id shard kind key message arguments position due period once reply_to deliveries "
            "baggage",
            "due kind key position",
            "kind key",
        ),
        "inbox": ("number shard kind key letter sent", "shard number"),
        "once": ("kind key once shard message answer created", "created"),
        "dead_letters": (
            "id shard kind key message arguments reason created once baggage",
            "created id",
        ),
        "runs": (
            "id shard workflow version status awake generation parent created started updated "
            "ended deadline input outcome detail structure baggage",
            "created id",
            "status created id",
            "workflow created id",
            "awake id",
            "ended",
        ),
        "calls": (
            "run number kind name arguments status made_after position attempts started ended due "
            "wall cpu site outcome detail",
        ),
        "signals": ("run number name value plain sent audit",),
        "step_cache": ("digest step result created expires", "expires"),
        "step_durations": ("step seconds",),
        "schedules": ("name reached run",),
        "schedule_ticks": ("schedule due shard run skipped", "due"),
        "audit": ("id time by action run detail outcome reason", "run time", "time id"),
        "topics": ("name keep drop_unread",),
        "events": ("position topic id type time key payload baggage", "topic position"),
        "subscriptions": ("topic name position deaths",),
        "histories": ("kind key shard length ended", "ended"),
        "transitions": ("kind key number time source event target payload",),
        "actor_events": ("kind key number id type time payload",),
    },
}


def tables_of(number: int) -> tuple[Table[Any], ...]:
    """The tables that hold the data in that format."""
    return _as_in(number, tables.TABLES)


def all_tables_of(number: int) -> tuple[Table[Any], ...]:
    """The same, and those that belong to the running processes."""
    return _as_in(number, members.TABLES) + tables_of(number)


@cache
def _as_in(number: int, current: tuple[Table[Any], ...]) -> tuple[Table[Any], ...]:
    if (layout := RELEASED.get(number)) is None:
        return current
    return tuple(_narrowed(table, *layout[table.name]) for table in current if table.name in layout)


def _narrowed(table: Table[Any], columns: str, *indexes: str) -> Table[Any]:
    hints = get_type_hints(table.row)
    fields = [(name, hints[name]) for name in columns.split()]
    row = NamedTuple(table.row.__name__, fields)  # type: ignore[misc]
    indexed = tuple(tuple(index.split()) for index in indexes)
    return Table(table.name, row, table.key, indexed, table.serial)
