import asyncio
import re
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from prometheus_client import CollectorRegistry, Counter
from prometheus_client.parser import text_string_to_metric_families

from regrow import (
    Actor,
    ActorCrashed,
    Budget,
    BudgetExceeded,
    Child,
    DefinitionError,
    Flow,
    Mailbox,
    Metrics,
    Pool,
    Rejected,
    Retry,
    RunFailed,
    Runtime,
    Supervisor,
    step,
    workflow,
)
from regrow.runtime.monitoring import instruments
from regrow.testing import inject
from tests.monitoring.support import Tally, Worker, buggy, gated, go, job, simulated, until


@pytest.fixture
def metrics():
    return Metrics()


def read(metrics, name):
    """What a scrape shows of a metric, by its labels' values apart from `runtime`."""
    families = text_string_to_metric_families(metrics.render().decode())
    return {
        " ".join(value for label, value in sorted(s.labels.items()) if label != "runtime"): s.value
        for family in families
        for s in family.samples
        if s.name == f"regrow_{name}"
    }


@simulated
async def test_messages_are_counted_by_outcome_and_timed(metrics):
    async with Runtime(metrics=metrics) as runtime:
        worker = await runtime.spawn(Worker)
        await worker.ask(Worker.work, 0.2)
        await worker.ask(Worker.work, 2)
        for message in (Worker.refuse, Worker.fail):
            with suppress(Rejected, ActorCrashed):
                await worker.ask(message)
    assert read(metrics, "messages_total") == {
        "Worker work ok": 2,
        "Worker refuse rejected": 1,
        "Worker fail error": 1,
    }
    assert read(metrics, "message_seconds_sum")["Worker work"] == pytest.approx(2.2, abs=0.01)
    buckets = read(metrics, "message_seconds_bucket")
    assert [buckets[f"Worker {edge} work"] for edge in ("0.1", "0.25", "2.5")] == [0, 1, 2]


@simulated
async def test_crashes_and_restarts_are_counted_for_actors_and_their_supervisor(metrics):
    tree = Supervisor("team", Child("worker", Worker), max_restarts=2)
    async with Runtime(tree, metrics=metrics) as runtime:
        for _ in range(3):
            with pytest.raises(ActorCrashed):
                await runtime.ref(Worker, "/team/worker").ask(Worker.fail)
        await asyncio.sleep(5)
    assert read(metrics, "crashes_total") == {"Worker": 3, "team": 1}
    assert read(metrics, "restarts_total") == {"Worker": 3, "team": 1}


@simulated
async def test_dead_letters_are_counted_whether_stored_or_not(metrics):
    async with Runtime(store=":memory:", entities=[Tally], metrics=metrics) as runtime:
        worker = await runtime.spawn(Worker, mailbox=Mailbox(1, "drop_new"))
        for _ in range(3):
            worker.tell(Worker.work)
        await runtime.entity(Tally, "a/b").send(Tally.fail)
        await asyncio.sleep(1)
    assert read(metrics, "dead_letters_total") == {"Worker": 2, "Tally": 1}
    assert read(metrics, "crashes_total") == {"Tally": 1}


@step(budget=Budget(time=1), retry=Retry(attempts=2))
async def overrun() -> None:
    await asyncio.sleep(5)


@workflow
async def overrunning(flow: Flow) -> None:
    await overrun()


@simulated
async def test_each_budget_that_runs_out_is_counted_once(metrics):
    async with Runtime(store=":memory:", workflows=[overrunning], metrics=metrics) as runtime:
        worker = await runtime.spawn(Worker, budget=Budget(time=1))
        with pytest.raises(BudgetExceeded):
            await worker.ask(Worker.work, 5)
        with pytest.raises(RunFailed):
            await runtime.run(overrunning).execute()
    assert read(metrics, "budgets_exceeded_total") == {"time": 3}


@simulated
async def test_actors_and_their_queues_are_gauged_and_fall_to_zero_at_the_close(metrics):
    release = asyncio.Event()
    pool = Pool("pool", Worker, size=2)
    async with Runtime(pool, store=":memory:", entities=[Tally], metrics=metrics) as runtime:
        for _ in range(10):
            runtime.ref(Worker, "/pool").tell(Worker.wait_for, release)
        await runtime.entity(Tally, "a").ask(Tally.add)
        await asyncio.sleep(2)
        assert read(metrics, "actors") == {"Worker": 2, "Tally": 1}
        assert read(metrics, "queued_messages") == {"Worker": 8, "Tally": 0}
        release.set()
        await asyncio.sleep(2)
        assert read(metrics, "queued_messages") == {"Worker": 0, "Tally": 0}
    assert read(metrics, "actors") == {"Worker": 0, "Tally": 0}


@simulated
async def test_runs_and_attempts_are_counted_by_how_they_end(metrics):
    async with Runtime(store=":memory:", workflows=[job], metrics=metrics) as runtime:
        assert read(metrics, "runs_ended_total") == {"failed job": 0}
        await runtime.run(job, "once").execute(2, 1)
        await runtime.run(job, "once").execute(2, 1)
        assert read(metrics, "run_seconds_sum")["job"] == pytest.approx(5, abs=0.1)
        assert read(metrics, "step_seconds_sum")["attempt job"] == pytest.approx(4, abs=0.1)
        with pytest.raises(RunFailed):
            await runtime.run(job).execute(0, 3)
    assert read(metrics, "runs_started_total") == {"job": 2}
    assert read(metrics, "runs_ended_total") == {"completed job": 1, "failed job": 1}
    assert read(metrics, "step_attempts_total") == {"ok attempt job": 1, "error attempt job": 4}
    assert read(metrics, "messages_total") == read(metrics, "crashes_total") == {}


@simulated
async def test_unfinished_runs_are_gauged_from_the_store_and_replay_counts_nothing(metrics):
    options = {"store": "app.db", "workflows": [gated, buggy]}
    async with Runtime(**options) as runtime:
        runs = [await runtime.run(gated, id).start() for id in "ab"]
        await runtime.run(buggy).start()
        await asyncio.sleep(1)
    async with Runtime(**options, metrics=metrics) as runtime:
        await asyncio.sleep(2)
        assert read(metrics, "runs") == {"waiting gated": 2, "stuck buggy": 1}
        await runtime.run(gated, runs[0].id).signal(go, True)
        await asyncio.sleep(3)
        assert read(metrics, "runs")["waiting gated"] == 1
    assert read(metrics, "runs_started_total") == {}
    assert read(metrics, "step_attempts_total") == {"ok attempt gated": 1}


@step(needs={"gpu": 1})
async def train() -> None:
    await asyncio.sleep(10)


@workflow
async def training(flow: Flow) -> None:
    await asyncio.gather(train(), train(), train())


@simulated
async def test_resources_held_are_shown_beside_the_capacity(metrics):
    capacity = {"gpu": 2, "memory": "1GB"}
    async with Runtime(
        store=":memory:", workflows=[training], capacity=capacity, metrics=metrics
    ) as runtime:
        await runtime.run(training).start()
        held = []
        for pause in (5, 10, 10):
            await asyncio.sleep(pause)
            held.append(read(metrics, "resources_held")["gpu"])
        assert held == [2, 1, 0]
        assert read(metrics, "resources_capacity") == {"gpu": 2, "memory": 1e9}


@simulated
async def test_an_outage_shows_in_the_gauge_and_in_the_time_of_its_commit(metrics):
    async with Runtime(store=":memory:", entities=[Tally], metrics=metrics) as runtime:
        await runtime.entity(Tally, "a").ask(Tally.add)
        before = read(metrics, "committed_writes_total")[""]
        inject("failed_commit", times=16)
        asking = asyncio.ensure_future(runtime.entity(Tally, "a").ask(Tally.add))
        await asyncio.sleep(3)
        assert read(metrics, "store_failing") == {"": 1}
        await asking
        await asyncio.sleep(2)
        assert read(metrics, "store_failing") == {"": 0}
        assert read(metrics, "commit_seconds_sum")[""] > 3
        assert read(metrics, "committed_writes_total")[""] == before + 1


@step
async def compute() -> None:
    began = time.thread_time()
    while time.thread_time() - began < 0.01:
        pass


@workflow
async def computing(flow: Flow) -> None:
    await compute()


async def test_loop_lag_and_processor_time_are_measured_on_a_real_loop(metrics):
    async with Runtime(store=":memory:", workflows=[computing], metrics=metrics) as runtime:
        await runtime.run(computing).execute()
        while read(metrics, "loop_lag_seconds_sum").get("", 0) < 0.05:
            time.sleep(0.2)
            await asyncio.sleep(0.01)
    assert read(metrics, "step_cpu_seconds_total")["compute computing"] >= 0.01


@simulated
async def test_keys_names_and_ids_never_become_labels(metrics):
    async with Runtime(store="a.db", entities=[Tally], workflows=[job], metrics=metrics) as runtime:
        for name in ("secret-1", "secret-2"):
            await runtime.run(job, name).execute(0, 1)
            runtime.entity(Tally, name).tell(Tally.fail)
            worker = await runtime.spawn(Worker, name, restart="temporary")
            worker.tell(Worker.fail)
            worker.tell(Worker.work)
        await asyncio.sleep(2)
    assert sum(read(metrics, "dead_letters_total").values()) == 4
    assert b"secret" not in metrics.render()


@simulated
async def test_past_the_limit_of_series_the_rest_are_counted_as_other(metrics, monkeypatch, caplog):
    monkeypatch.setattr(instruments, "MOST_SERIES", 3)
    async with Runtime(metrics=metrics) as runtime:
        for number in range(10):
            worker = await runtime.spawn(type(f"Made{number}", (Worker,), {}))
            await worker.ask(Worker.work)
    kept = {f"Made{number} work ok": 1 for number in range(3)}
    assert read(metrics, "messages_total") == {**kept, "other other ok": 7}
    assert caplog.text.count("metric=regrow_messages\n") == 1


@simulated
async def test_an_odd_name_stays_one_short_label(metrics):
    async with Runtime(metrics=metrics) as runtime:
        odd: type[Actor] = type('a"} 1\nforged{b="\\' + "x" * 500, (Worker,), {})
        await (await runtime.spawn(odd)).ask(Worker.work)
    [label] = read(metrics, "messages_total")
    assert label.startswith('a"} 1\\nforged') and len(label) < 120
    assert b"\nforged" not in metrics.render()


@simulated
async def test_runtimes_share_a_registry_with_each_other_and_with_the_host():
    registry = CollectorRegistry()
    Counter("requests", "The host's own.", registry=registry).inc()
    for name in ("web", "jobs", "jobs"):
        async with Runtime(metrics=(metrics := Metrics(registry, name=name))) as runtime:
            await (await runtime.spawn(Worker)).ask(Worker.work)
    labels = {"actor": "Worker", "message": "work", "outcome": "ok"}
    assert [
        registry.get_sample_value("regrow_messages_total", {"runtime": name, **labels})
        for name in ("web", "jobs")
    ] == [1, 2]
    assert metrics.registry is registry and b"requests_total 1.0" in metrics.render()


def test_a_registry_that_has_one_of_the_names_is_refused_and_left_as_it_was():
    registry = CollectorRegistry()
    Counter("regrow_restarts", "The host's own.", registry=registry)
    with pytest.raises(DefinitionError, match="regrow_restarts"):
        Metrics(registry)
    assert [family.name for family in registry.collect()] == ["regrow_restarts"]


async def test_it_is_an_asgi_app_that_serves_the_text_format(metrics):
    async with Runtime(Child("worker", Worker), metrics=metrics):
        await until(lambda: read(metrics, "actors"))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(metrics)) as client:
            response = await client.get("http://test/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert 'regrow_actors{actor="Worker",runtime="default"} 1.0' in response.text


def test_the_manual_lists_exactly_the_metrics_that_exist(metrics):
    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    listed = re.findall(r"^\| `(regrow_\w+)`", manual, re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"# TYPE (\w+)", metrics.render().decode()))
