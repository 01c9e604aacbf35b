"""The queries for a run's stored items."""

from regrow.storage.table import Condition, Query
from regrow.storage.tables.streams import STREAM_ITEMS, STREAMS, StreamItemRow, StreamRow


def streams_of(run: str) -> Query[StreamRow]:
    return Query(STREAMS, [("run", "=", run)], ("name",))


def items_after(run: str, stream: str, after: int, limit: int) -> Query[StreamItemRow]:
    where: list[Condition] = [*_of(run, stream), ("position", ">", after)]
    return Query(STREAM_ITEMS, where, ("position",), limit=limit)


def last_items(run: str, stream: str, limit: int) -> Query[StreamItemRow]:
    """The newest first."""
    return Query(STREAM_ITEMS, _of(run, stream), ("position",), descending=True, limit=limit)


def _of(run: str, stream: str) -> list[Condition]:
    return [("run", "=", run), ("stream", "=", stream)]
