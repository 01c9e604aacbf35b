import asyncio
import json
from dataclasses import asdict

from regrow import Backoff, Child, Health, Pool, Runtime, Service, Supervisor
from regrow.testing import inject
from tests.monitoring.support import Tally, Worker, simulated

WELL = Health("running", live=True, ready=True)


@simulated
async def test_it_is_ready_only_between_the_last_start_and_the_first_stop():
    seen = []

    class Prober(Worker):
        async def on_start(self):
            seen.append(runtime.health())

        async def on_stop(self, error):
            seen.append(runtime.health())

    runtime = Runtime(Child("prober", Prober), store=":memory:", entities=[Tally])
    seen.append(runtime.health())
    async with runtime:
        seen.append(runtime.health())
    seen.append(runtime.health())
    assert [(each.status, each.live, each.ready) for each in seen] == [
        ("closed", False, False),
        ("starting", True, False),
        ("running", True, True),
        ("stopping", True, False),
        ("closed", False, False),
    ]


@simulated
async def test_a_failing_store_makes_it_unready_but_leaves_it_live():
    async with Runtime(store=":memory:", entities=[Tally]) as runtime:
        inject("failed_commit", times=10)
        runtime.entity(Tally, "a").tell(Tally.add)
        await asyncio.sleep(1)
        health = runtime.health()
        assert (health.live, health.ready) == (True, False)
        assert "failed to commit" in health.problems[0]
        await asyncio.sleep(10)
        assert runtime.health() == WELL


@simulated
async def test_declared_children_that_are_down_are_named_without_their_error_s_text():
    broken = False

    def check():
        if broken:
            raise OSError("password=hunter2")

    class Fragile(Worker):
        async def on_start(self):
            check()

    async def poll():
        while True:
            check()
            await asyncio.sleep(1)

    team = Supervisor("team", Child("db", Fragile), max_restarts=None, backoff=Backoff())
    async with Runtime(team, Pool("pool", Fragile, size=2), Service("poller", poll)) as runtime:
        broken = True
        for path in ("/team/db", "/pool/2"):
            runtime.ref(Fragile, path).kill()
        await asyncio.sleep(10)
        paths = ("/team/db", "/pool/2", "/poller")
        down = tuple(f"{path} is down: OSError." for path in paths)
        assert runtime.health() == Health("running", True, True, down)
        broken = False
        await asyncio.sleep(60)
        assert runtime.health() == WELL


@simulated
async def test_a_child_that_was_stopped_on_purpose_is_no_problem():
    async with Runtime(Child("worker", Worker)) as runtime:
        runtime.ref(Worker, "/worker").kill()
        await asyncio.sleep(1)
        await runtime.supervisor("/").stop("worker")
        assert runtime.health() == WELL


async def test_any_thread_may_ask_and_the_answer_is_plain_data(store):
    async with Runtime(Child("worker", Worker), store=store, entities=[Tally]) as runtime:
        health = await asyncio.to_thread(runtime.health)
    assert json.loads(json.dumps(asdict(health))) == {
        "status": "running",
        "live": True,
        "ready": True,
        "problems": [],
    }
