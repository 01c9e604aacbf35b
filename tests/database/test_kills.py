"""A real kill -9 on each side of each commit, and a server that goes away."""

import asyncio
import signal
import sys
from pathlib import Path

import pytest

from regrow import NotFound, StoreError
from tests.database.shop import Shop
from tests.postgres import execute
from tests.waiting import until

pytestmark = pytest.mark.slow

# The store's own commits lie between these: after "read", and after "step".
POINTS = ["before order", "after order", "after read", "before outbox", "after outbox"]
POINTS += ["before step", "after step"]


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("url", ["sqlite+pysqlite", "postgresql+asyncpg"], indirect=True)
async def test_a_kill_leaves_a_run_for_each_row_and_each_write_once(url, store, request, point):
    if "asyncpg" in url:  # the store is another schema of the same database
        store = request.getfixturevalue("postgres_url") + "_store"
        server, _, schema = store.rpartition("schema=")
        request.addfinalizer(lambda: execute(server[:-1], f"DROP SCHEMA {schema} CASCADE"))
    program = [sys.executable, "-m", "tests.database.shop", url, str(store), point]
    process = await asyncio.create_subprocess_exec(*program, cwd=Path(__file__).parents[2])
    assert await process.wait() == -signal.SIGKILL
    async with Shop(url).opened() as shop, shop.runtime(store) as runtime:
        run = runtime.run(shop.order, "o-1")
        if point == "before order":
            with pytest.raises(NotFound):
                await run.status()
            assert await shop.entries() == []
        else:
            assert (await run.result())[:2] == ("BOOKED O-1", [1, 2, 3])
            assert await shop.entries() == ["booked o-1", "placed o-1"]
        await until(shop.outbox_is_empty)
        await runtime.runs()
        assert await runtime.stored_dead_letters() == []


async def test_the_relay_outlasts_a_crash_of_the_server(postgres_cluster, store):
    execute(postgres_cluster.url, "CREATE SCHEMA shop")
    url = f"postgresql+asyncpg://postgres@{postgres_cluster.place}/postgres?schema=shop"
    async with Shop(url).opened() as shop, shop.runtime(store) as runtime:
        async with Shop(url).opened() as elsewhere:
            await elsewhere.place(run := runtime.run(shop.order, "o-1"))
        postgres_cluster.stop("immediate")
        with pytest.raises(StoreError):
            await runtime.run(shop.order, "unknown").status()
        async with shop.runtime(":memory:") as late:
            await until(lambda: any("/database" in each for each in late.health().problems))
        postgres_cluster.start()
        assert (await run.result())[0] == "BOOKED O-1"
        assert await shop.entries() == ["booked o-1", "placed o-1"]
