"""Workers whose primary is lost under load, and whose synchronous standby is promoted."""

import asyncio

import pytest

from tests.cluster.audit import audit, goes_on
from tests.cluster.fleet import until
from tests.postgres import WAITING, fetch

pytestmark = pytest.mark.slow


@pytest.fixture
def location(postgres_cluster):
    return postgres_cluster.url


@pytest.mark.parametrize("pooled", [False, True])
async def test_nothing_confirmed_is_lost_or_doubled_in_a_failover(
    fleet, postgres_cluster, postgres_standby, start_pooler, pooled
):
    primary, standby = postgres_cluster, postgres_standby
    urls = [start_pooler(each.url).url if pooled else each.url for each in (standby, primary)]
    places = ",".join(url.partition("@")[2].partition("/")[0] for url in urls)
    fleet.store = f"postgresql://postgres@{places}/postgres?connect_timeout=2"
    workers = await fleet.start_together(3)
    trades = [worker.trade() for worker in workers]
    await goes_on(fleet, *workers)

    # The primary goes on for a moment alone, so it ends with commits that the standby never had.
    await asyncio.to_thread(standby.stop, "immediate")
    await asyncio.to_thread(primary.restart, "immediate")
    await until(lambda: fetch(primary.url, WAITING))
    await asyncio.to_thread(primary.stop, "immediate")
    await asyncio.to_thread(standby.start)
    await asyncio.to_thread(standby.promote)

    await goes_on(fleet, *workers)
    await audit(fleet, workers[0], trades, cut_off=fleet.fenced())
    assert not [worker for worker in workers if "has lost commits" in worker.log]


@pytest.mark.parametrize("former", ["crashed", "still running"])
async def test_workers_follow_a_running_standby_that_is_promoted(
    fleet, postgres_cluster, postgres_standby, former
):
    primary, standby = postgres_cluster, postgres_standby
    fleet.store = (
        primary.url.replace(primary.place, f"{primary.place},{standby.place}") + "?lease=3"
    )
    workers = await fleet.start_together(3)
    trades = [worker.trade() for worker in workers]
    await goes_on(fleet, *workers)

    if former == "crashed":
        await asyncio.to_thread(primary.stop, "immediate")
    await asyncio.to_thread(standby.promote)

    fleet.store = standby.url  # for the audit
    await goes_on(fleet, *workers)
    await audit(fleet, workers[0], trades, cut_off=fleet.fenced())
    assert not [worker for worker in workers if "has lost commits" in worker.log]
