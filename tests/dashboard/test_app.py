import asyncio
import socket
import threading
import time
from contextlib import asynccontextmanager

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from regrow import Child, DefinitionError, Graph, Runtime, step
from regrow.dashboard import Dashboard, source
from regrow.runtime.inspection.series import SAMPLED
from regrow.runtime.inspection.visiting import writing
from regrow.storage.tables.runs import RUNS
from tests.cli import shop
from tests.cli.support import Service, process, regrow
from tests.waiting import until

TOKEN = {"X-Regrow-Token": "sesame"}
YES = {"id": "a", "action": "signal", "name": "decision", "value": '{"approved": true}'}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@asynccontextmanager
async def mounted(*args):
    host = Starlette(routes=[Mount("/ops", Dashboard(*args))])
    transport = httpx.ASGITransport(host)
    async with httpx.AsyncClient(transport=transport, base_url="http://shop.test/ops/") as client:
        yield client


async def get(client, page, **asked):
    response = await client.get(f"api/{page}", params=asked)
    assert response.status_code == 200, response.text
    return response.json()


def store_threads():
    return [thread for thread in threading.enumerate() if thread.name == "regrow-store"]


async def shows_and_steers(store):
    before = store_threads()
    async with shop.make(store) as runtime, mounted(runtime, "sesame") as client:
        run = await runtime.run(shop.approve, "a").start("tea")
        await runtime.run(shop.restock, "b").execute("tea", 2**60 + 1)
        assert (await client.post("api/order", json=YES, headers=TOKEN)).status_code == 200
        assert await run.result() == "tea: True"
        assert (await get(client, "summary"))["statuses"] == {"completed": 2}
        assert [row["id"] for row in (await get(client, "runs", workflow="approve"))["rows"]] == [
            "a"
        ]
        assert (await get(client, "run", id="b"))["run"]["result"] == str(2**60 + 1)
        assert sum(point["completed"] for point in await get(client, "series")) == 2
        assert [row["key"] for row in (await get(client, "entities"))["rows"]] == ["tea"]
        assert (await get(client, "processes"))[0]["snapshot"]["tree"][0]["name"] == "pricing"
        [record] = await get(client, "audit")
        assert (record["by"], record["outcome"]) == ("dashboard (127.0.0.1)", "taken")
    assert store_threads() == before


async def test_mounted_on_a_runtime_it_shows_and_steers_and_closes_with_it(location):
    await shows_and_steers(location)


async def test_it_does_the_same_for_a_store_in_memory():
    await shows_and_steers(":memory:")


async def test_a_runtime_with_no_store_shows_its_tree():
    runtime = Runtime(Child("rates", shop.Rates))
    async with mounted(runtime) as client:
        assert (await client.get("api/processes")).status_code == 503
        async with runtime:
            assert (await get(client, "summary"))["store"] is None
            assert (await get(client, "processes"))[0]["snapshot"]["tree"][0]["name"] == "rates"
            assert "no store" in (await client.get("api/runs")).json()["error"]


async def test_it_waits_for_a_missing_store_and_lets_go_when_nobody_looks(store, monkeypatch):
    monkeypatch.setattr(source, "IDLE_SECONDS", 0.02)
    before = store_threads()
    async with mounted(store) as client:
        assert (await client.get("api/runs")).status_code == 503
        assert not store.exists()
        async with shop.make(store):
            pass
        for _ in range(2):
            assert await get(client, "runs") == {"rows": [], "more": False}
            await until(lambda: store_threads() == before)


async def test_an_order_needs_the_token_and_the_dashboards_own_page(store):
    async with shop.make(store) as runtime, mounted(runtime, "sesame") as client:
        await runtime.run(shop.approve, "a").start("tea")
        async with mounted(runtime) as read_only:
            assert (await read_only.post("api/order", json=YES, headers=TOKEN)).status_code == 403
        for status, request in [
            (401, {"headers": {}}),
            (401, {"headers": {"X-Regrow-Token": "sésame".encode()}}),
            (403, {"headers": TOKEN | {"Origin": "http://other.test"}}),
            (403, {"headers": TOKEN | {"Origin": "null"}}),
            (403, {"headers": TOKEN | {"Sec-Fetch-Site": "same-site"}}),
            (400, {"json": YES | {"action": "explode"}}),
            (400, {"json": YES | {"value": "yes"}}),
            (400, {"json": YES | {"name": ""}}),
            (413, {"json": YES | {"value": " " * 2**20}}),
            (404, {"json": YES | {"id": "b"}}),
            (409, {"json": {"id": "a", "action": "retry"}}),
        ]:
            response = await client.post("api/order", **{"json": YES, "headers": TOKEN} | request)
            assert (response.status_code, list(response.json())) == (status, ["error"])
        assert (await client.get("api/order", params=YES, headers=TOKEN)).status_code == 404
        assert await get(client, "audit") == []
        own = TOKEN | {"Origin": "http://shop.test"}
        assert (await client.post("api/order", json=YES, headers=own)).status_code == 200


async def test_a_bad_request_gets_a_sentence(store):
    async with shop.make(store) as runtime, mounted(runtime) as client:
        for status, path in [
            *[(400, "api/run"), (400, "api/runs?status=x"), (400, "api/series?seconds=1")],
            *[(400, "api/call?id=a&number=" + "9" * 30), (404, "api/call?id=a&number=1")],
            *[
                (404, "api/run?id=%00%ff"),
                (400, "api/dead-letters?after=x&at=nan"),
                (400, "api/processes?open=[1]"),
                (404, "static/app.py"),
            ],
        ]:
            response = await client.get(path)
            assert (response.status_code, list(response.json())) == (status, ["error"])


@pytest.mark.parametrize("args", [(None,), ("a.db", ""), ("a.db", "two words"), ("a.db", 7)])
def test_a_wrong_argument_is_refused_at_once(args):
    with pytest.raises(DefinitionError):
        Dashboard(*args)


async def test_the_critical_path_follows_the_parent_that_was_waited_for():
    ended = {name: asyncio.Event() for name in ("quick", "slow", "any", "all")}

    @step
    async def node(name: str, waits_for: str | None) -> None:
        if waits_for:
            await ended[waits_for].wait()
        ended[name].set()

    graph = Graph[None]("diamond")
    graph.add("slow", node, "slow", "any")
    graph.add("quick", node, "quick", None)
    graph.add("any", node, "any", None, after=["slow", "quick"], join="any")
    graph.add("all", node, "all", None, after=["quick", "slow"])
    async with Runtime(store=":memory:", workflows=[graph]) as runtime, mounted(runtime) as client:
        await runtime.run(graph, "a").execute()
        nodes = (await get(client, "run", id="a"))["run"]["graph"]
    assert [node["name"] for node in nodes if node["critical"]] == ["slow", "all"]


async def test_a_busy_interval_is_counted_in_full_and_its_latency_is_sampled_across_it(store):
    async with shop.make(store) as runtime, mounted(runtime) as client:
        await runtime.run(shop.pay, "model").execute(0)
        start, many = (time.time() // 60 - 10) * 60, 3 * SAMPLED
        async with writing(store) as writer:
            model = await writer.get(RUNS, "model")
            for n in range(many):  # the last quarter are slow, and every tenth fails
                end, took = start + 60 * n / many, 8 if n >= many * 0.75 else 1
                status = "completed" if n % 10 else "failed"
                row = model._replace(id=str(n), status=status, created=end - took, ended=end)
                writer.put(RUNS, row)
            await writer.committed()
        [busy] = [point for point in await get(client, "series") if point["failed"]]
    assert (busy["completed"], busy["failed"]) == (many * 0.9, many * 0.1)
    assert (busy["p50"], busy["p95"]) == pytest.approx((1, 8))


def test_alone_it_listens_on_loopback_answers_only_to_its_own_name_and_is_read_only(store):
    with Service(store), process("dashboard", "--store", store, "--port", 0) as server:
        url = server.stdout.readline().split()[4]
        assert url.startswith("http://127.0.0.1:")
        with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client:
            assert "default-src 'none'" in client.get("").headers["content-security-policy"]
            assert client.get("api/summary").json()["workers"] == 1
            assert client.get("api/summary", headers={"Host": "other.test"}).status_code == 400
            assert client.post("api/order", json=YES, headers=TOKEN).status_code == 403
        server.terminate()
        assert server.communicate()[1] == ""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = regrow("dashboard", "--store", store, "--port", taken.getsockname()[1], code=1)
    assert "--port" in refused.stderr
