"""Workers behind PgBouncer."""

import pytest

from tests.cluster import test_outages, test_workers
from tests.cluster.audit import audit, goes_on

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("location", ["pooled", "session_pooled"], indirect=True)
async def test_nothing_is_lost_or_doubled_when_one_of_three_workers_is_killed(fleet):
    fleet.store += "&lease=4"
    await test_workers.test_nothing_is_lost_or_doubled_when_one_of_three_workers_is_killed(fleet)


@pytest.mark.parametrize("location", ["pooled"], indirect=True)
async def test_any_process_reaches_any_entity_and_any_run(fleet):
    await test_workers.test_any_process_reaches_any_entity_and_any_run(fleet)


@pytest.mark.parametrize("location", ["pooled"], indirect=True)
async def test_a_worker_paused_past_its_lease_commits_nothing_and_joins_again(fleet):
    await test_outages.test_a_worker_paused_past_its_lease_commits_nothing_and_joins_again(fleet)


@pytest.mark.parametrize("location", ["postgres"], indirect=True)
async def test_workers_with_and_without_a_pooler_take_over_from_each_other(fleet, pooled_url):
    direct = [await fleet.start() for _ in range(2)]
    pooled = [await fleet.start(f"{pooled_url}&lease=4") for _ in range(2)]
    trades = [worker.trade() for worker in (direct[1], pooled[1])]
    await goes_on(fleet, direct[1], pooled[1], orders=2)

    for victim in (direct[0], pooled[0]):
        await victim.kill()
    await fleet.balanced(direct[1], pooled[1])

    await goes_on(fleet, direct[1], pooled[1], orders=2)
    await audit(fleet, pooled[1], trades, cut_off=[direct[0], pooled[0]])
