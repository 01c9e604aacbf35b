"""Counts of what the store holds."""

from typing import Any

from regrow.storage.store import Store
from regrow.storage.table import Condition, Query, Table


async def tally(store: Store, table: Table[Any], column: str, *where: Condition) -> dict[str, int]:
    counts = await store.count(Query(table, where), [column])
    return {value: count for (value,), count in sorted(counts.items())}
