"""Operators read a run's streams without its code."""

import sqlite3
from contextlib import closing

from regrow import Flow, workflow
from regrow.runtime.inspection.streams import StreamSummary, stream_items, stream_summaries
from tests.internals import writer_of
from tests.streams.support import say
from tests.streams.work import Token, tokens


async def test_streams_are_listed_and_paged_as_plain_data_and_a_damaged_item_hides_no_other(host):
    @workflow
    async def job(flow: Flow) -> None:
        await say("a", "x", "y", "z")
        flow.write(tokens, Token("end", 3))

    await (await host.start(job)).result()
    with closing(sqlite3.connect(host.store)) as database, database:
        database.execute("UPDATE stream_items SET value = x'0000000000' WHERE position = 2")
    store = writer_of(host.runtime).store
    assert await stream_summaries(store, "r") == [
        StreamSummary("lines", 3),
        StreamSummary("tokens", 1),
    ]
    [token] = await stream_items(store, "r", "tokens")
    assert token.call is None and "'text': 'end', 'count': 3" in str(token.value)
    damaged, last = await stream_items(store, "r", "lines", limit=2)
    assert (damaged.position, last.position, last.value, last.call) == (2, 3, "z", 1)
    assert [item.value for item in await stream_items(store, "r", "lines", 0, limit=1)] == ["x"]
    assert await stream_summaries(store, "other") == []
