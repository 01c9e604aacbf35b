"""What runs write to their streams, and the log by which readers hear of it."""

from typing import NamedTuple

from regrow.storage.table import Table


class StreamRow(NamedTuple):
    run: str
    name: str
    position: int  # the last that it has given out, though that item may have been voided


class StreamItemRow(NamedTuple):
    """Its key begins with the call, so that one range delete voids an attempt's items."""

    run: str
    call: int  # 0 for the body
    stream: str
    position: int
    attempt: int
    time: float
    value: bytes


class StreamNewsRow(NamedTuple):
    """A commit added to a stream, or ended a run that has streams. Only the latest are kept."""

    number: int
    subject: int  # a hash, so that nothing here outlasts a deleted run


STREAMS = Table("streams", StreamRow, key=2)
STREAM_ITEMS = Table("stream_items", StreamItemRow, key=4, indexes=(("run", "stream", "position"),))
STREAM_NEWS = Table("stream_news", StreamNewsRow, serial=True)

TABLES = (STREAMS, STREAM_ITEMS, STREAM_NEWS)
