"""A connection that is given up half-way, as when a runtime closes during an outage."""

import asyncio
import gc

from regrow.storage.postgres.address import parse
from regrow.storage.postgres.server import Server


async def test_a_connect_that_is_cancelled_at_any_turn_leaves_no_task_and_no_error(postgres_url):
    errors, others = [], asyncio.all_tasks()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    server = Server(parse(postgres_url), read_only=False)
    for turns in range(20):
        connecting = asyncio.create_task(server.connect())
        for _ in range(turns):
            await asyncio.sleep(0)
        connecting.cancel()
        [outcome] = await asyncio.gather(connecting, return_exceptions=True)
        if not isinstance(outcome, asyncio.CancelledError):
            outcome[0].terminate()
        assert asyncio.all_tasks() == others
    gc.collect()
    assert errors == []
