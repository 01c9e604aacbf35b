"""The gauges of limits and of subscriptions' lag."""

from contextlib import AsyncExitStack

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from regrow import Limit, Metrics, Runtime
from regrow.runtime.monitoring import instruments, sampler
from tests.cli import office
from tests.waiting import until


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def frequent_readings(monkeypatch):
    monkeypatch.setattr(sampler, "PERIOD", 0.02)


def gauge(metrics, name):
    """By its labels other than `runtime`, as a scraper would read it."""
    return {
        tuple(
            value for label, value in sorted(sample.labels.items()) if label != "runtime"
        ): sample.value
        for family in text_string_to_metric_families(metrics.render().decode())
        for sample in family.samples
        if sample.name == f"regrow_{name}"
    }


async def test_over_two_workers_each_limit_and_subscription_is_counted_once(location):
    metrics = Metrics(CollectorRegistry())
    expected = {
        "limit_held": {("desks",): 3},
        "limit_waiting": {("desks",): 2},
        "limit_concurrency": {("desks",): 1},
        "subscription_lag_events": {("laggard", "news"): 3, ("reader", "news"): 0},
    }
    async with office.make(location, metrics=metrics) as one:
        await office.fill(one)
        async with office.make(location, metrics=metrics):
            await until(lambda: gauge(metrics, "subscription_lag_seconds").get(("laggard", "news")))
            await until(lambda: {name: gauge(metrics, name) for name in expected} == expected)
    assert not any(gauge(metrics, "subscription_lag_seconds").values())
    assert gauge(metrics, "limit_held") == {("desks",): 0}


async def test_limits_past_the_bound_on_series_are_counted_as_other(monkeypatch):
    monkeypatch.setattr(instruments, "MOST_SERIES", 2)
    metrics = Metrics()
    async with (
        Runtime(store=":memory:", workflows=[office.form], metrics=metrics) as runtime,
        AsyncExitStack() as held,
    ):
        for name in ('a"} 9 \\', "b", "c", "d", "e"):
            await held.enter_async_context(runtime.acquire(Limit(name, concurrency=1)))
            await until(lambda name=name: name > "b" or gauge(metrics, "limit_held").get((name,)))
        expected = {('a"} 9 \\',): 1, ("b",): 1, ("other",): 3}
        await until(lambda: gauge(metrics, "limit_held") == expected)
