"""Old and new code side by side, and a move from one kind of store to the other."""

import pytest

from regrow import StoreError
from regrow.storage.maintenance import copy
from tests.cluster.audit import audit, goes_on
from tests.cluster.fleet import until
from tests.storage.helpers import opened


@pytest.mark.slow
async def test_a_rolling_deploy_replaces_every_worker_under_load(fleet):
    old = await fleet.start_together(2)
    client = await fleet.start(client=True)
    trade = client.trade()
    waiting = [await fleet.run_on(worker) for worker in old]
    await client.start_all("approved", waiting)

    for worker in old:
        new = await fleet.start(new=True)
        await goes_on(fleet, client, orders=3)
        await worker.stop()
    await goes_on(fleet, client, orders=3)

    for run in waiting:
        await new.run("approved", run, "signal", "yes")
    for history in await new.finish_all("approved", waiting):
        assert len(history) == 2
    await audit(fleet, new, [trade])


@pytest.mark.slow
async def test_work_that_only_the_new_code_knows_waits_for_it_and_says_so(fleet):
    old = await fleet.start()
    new = await fleet.start(new=True)
    unknown, newer = await fleet.run_on(old), await fleet.run_on(old)
    asker, key = await fleet.run_on(new), await fleet.key_on(old)

    await new.run("closing", unknown, "start", await fleet.key_on(new))
    await new.run("approved", newer, "start")
    await new.run("approved", newer, "signal", "yes")
    await new.run("closing", asker, "start", key)

    assert "registers the workflow 'closing'" in await new.run("closing", unknown, "explain")
    assert "version 2" in await new.run("approved", newer, "explain")
    await until(lambda: "no code for it" in old.log)
    assert await new.ask(key, "count") == 0
    assert fleet.ledger.notes("asked") == []

    await old.stop()

    assert [await new.run("closing", run, "result") for run in (unknown, asker)] == [1, 1]
    assert await new.run("approved", newer, "result") == "yes"
    assert fleet.ledger.notes("screened", "asked", "approved") == [(new.pid, newer)] * 3
    assert await new.call("stored_dead_letters") == []


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
@pytest.mark.slow
async def test_waiting_work_is_copied_to_postgresql_and_finished_there(fleet, postgres_url):
    worker = await fleet.start()
    runs = [f"run {number}" for number in range(6)]
    await worker.start_all("approved", runs)
    for run in runs:
        await until(lambda run=run: fleet.has_status(run, "waiting"))
    await worker.run("gated", "cut off", "start", "gate")
    await until(lambda: fleet.ledger.notes("at gate"))

    async with opened(fleet.store) as source, opened(postgres_url) as target:
        with pytest.raises(StoreError, match=f"in use by process {worker.pid}"):
            await copy(source, target)
        await worker.ask("a", "add", "before", 1)
        await worker.ask("a", "add_later", 0.2, "timer")
        await worker.kill()
        client = await fleet.start(client=True)
        await client.send("a", "add", "unread", 1)
        await client.run("approved", runs[0], "signal", "yes")
        await client.stop()
        await copy(source, target)

    fleet.store = postgres_url
    fleet.ledger.open("gate")
    first, second = await fleet.start_together(2)
    for run in runs[1:]:
        await first.run("approved", run, "signal", "yes")
    await second.finish_all("approved", runs)
    assert await second.run("gated", "cut off", "result") in (first.pid, second.pid)
    assert sorted(fleet.ledger.notes("asked")) == [(worker.pid, run) for run in runs]

    async def all_there():
        return sorted((await first.ask("a", "book")).entries) == ["before", "timer", "unread"]

    await until(all_there)
    assert await first.call("verify") == []
