"""A run's labels, group, priority, delay and deadline."""

import pytest

from regrow import Flow, workflow
from tests.workflows.support import do


@pytest.fixture
def anyio_backend():
    return "asyncio"


@workflow
async def job(flow: Flow, name: str) -> str:
    return await do(name)


@workflow
async def family(flow: Flow) -> str:
    return await job("child")


async def test_options_belong_to_the_first_start(host):
    runtime = await host.open(job)
    await runtime.run(job, "r", labels={"plan": "free"}, group="acme").execute("a")
    again = runtime.run(job, "r", labels={"plan": "paid"}, group="other", delay=3600)
    assert await again.execute("a") == "a"
    (info,) = await runtime.runs(labels={"plan": "free"}, group="acme")
    assert (info.labels, info.group) == ({"plan": "free"}, "acme")
    assert await runtime.runs(labels={"plan": "paid"}) == await runtime.runs(group="other") == []


async def test_a_child_has_its_parents_group_and_none_of_its_labels(host):
    runtime = await host.open(family, job)
    await runtime.run(family, "r", labels={"plan": "free"}, group="acme").execute()
    found = {info.id: info.labels for info in await runtime.runs(group="acme")}
    assert found == {"r": {"plan": "free"}, "r~1.1": {}}
