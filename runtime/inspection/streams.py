"""A run's streams as plain data, read without the user's code."""

from datetime import datetime

from msgspec import Struct

from regrow.actors.units import whole
from regrow.storage.codec import readable
from regrow.storage.store import Store
from regrow.storage.tables.streams import StreamItemRow
from regrow.workflows.store.wording import as_datetime
from regrow.workflows.streams.reading import items_after, last_items, streams_of
from regrow.workflows.streams.stream import check_after

MOST_ITEMS = 1_000  # on one page


class StreamSummary(Struct):
    name: str
    position: int  # the last that was given out. Voided items leave gaps, so it is no count.


class PlainItem(Struct):
    position: int
    time: datetime
    call: int | None  # None for the body
    attempt: int
    value: object


async def stream_summaries(store: Store, run: str) -> list[StreamSummary]:
    """By name. There are none for a run that does not exist."""
    return [StreamSummary(row.name, row.position) for row in await store.select(streams_of(run))]


async def stream_items(
    store: Store, run: str, stream: str, after: int | None = None, limit: int = 100
) -> list[PlainItem]:
    """Oldest first: the items beyond the position `after`, or without one the last items."""
    limit = min(whole(limit, "The limit"), MOST_ITEMS)
    if after is None:
        rows = (await store.select(last_items(run, stream, limit)))[::-1]
    else:
        rows = await store.select(items_after(run, stream, check_after(after), limit))
    return list(map(_plain, rows))


def _plain(row: StreamItemRow) -> PlainItem:
    time = as_datetime(row.time)
    return PlainItem(row.position, time, row.call or None, row.attempt, readable(row.value))
