"""What the token guards, and the requests of a command to all that match."""

from contextlib import AsyncExitStack

import httpx
import pytest

from regrow import Child, DefinitionError, Runtime
from regrow.dashboard import Dashboard
from regrow.runtime.admin import bulk
from tests.cli import office, shop
from tests.cli.support import regrow
from tests.waiting import until

TOKEN = {"X-Regrow-Token": "sesame"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def client_of(dashboard):
    return httpx.AsyncClient(transport=httpx.ASGITransport(dashboard), base_url="http://shop.test")


async def test_a_private_dashboard_gives_only_its_own_files_without_the_token():
    async with office.make() as runtime:
        dashboard = Dashboard(runtime, "sesame", private=True)
        async with client_of(dashboard) as client:
            for page in dashboard._api.pages:
                for headers in ({}, {"X-Regrow-Token": "sesam"}):
                    assert (await client.get(f"/api/{page}", headers=headers)).status_code == 401
            assert (await client.get("/api/summary", headers=TOKEN)).json()["private"]
            assert (await client.get("/")).status_code == 200


def test_private_without_a_token_is_refused(store):
    with pytest.raises(DefinitionError, match="needs a token"):
        Dashboard(store, private=True)
    assert "needs a token" in regrow("dashboard", "--private", "--store", store, code=2).output


async def test_an_actor_s_attributes_are_shown_only_with_the_token():
    plain, full = "/api/actor?path=/rates", "/api/actor?path=/rates&attributes=1"
    async with Runtime(Child("rates", shop.Rates)) as runtime:
        async with client_of(Dashboard(runtime, "sesame")) as client:
            assert (await client.get(full, headers=TOKEN)).json()[0]["actor"]["attributes"] == {}
            assert (await client.get(plain)).json()[0]["actor"]["attributes"] is None
            assert (await client.get(full)).status_code == 401
            assert (await client.get("/api/actor?path=/nobody")).status_code == 404
        async with client_of(Dashboard(runtime)) as client:
            assert (await client.get(full, headers=TOKEN)).status_code == 403


async def test_a_command_to_all_needs_the_token_and_its_record_says_how_far_it_came(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(bulk, "RUNS_A_BATCH", 2)
    job = {"action": "retry", "group": "acme"}
    async with office.make() as runtime, client_of(Dashboard(runtime, "sesame")) as client:
        await office.fail_forms(runtime, tmp_path / "on", 3, group="acme")
        (tmp_path / "on").touch()
        progress = (await client.get("/api/bulk-count", params=job)).json()["progress"]

        def post(headers=TOKEN, **changes):
            form = {"job": job, "progress": progress} | changes
            return client.post("/api/order-all", json=form, headers=headers)

        assert (await post({})).status_code == 401
        assert (await post(TOKEN | {"Sec-Fetch-Site": "cross-site"})).status_code == 403
        assert (await post(job={"action": "abandon"})).status_code == 400
        assert (await post(job=job | {"labels": "[]"})).status_code == 400
        assert (await post(progress=progress | {"id": "another record"})).status_code == 400
        progress = (await post()).json()["progress"]
        [record, *_] = (await client.get("/api/audit")).json()
        assert record["reason"] == "3 matched, 2 sent, 0 skipped. It has not finished."
        assert (await post()).json()["text"].startswith("Sent the retry to 3 runs.")

        async def completed():
            return len(await runtime.runs(status="completed")) == 3

        await until(completed)


@pytest.mark.parametrize("up", [True, False])
async def test_a_batch_whose_answer_was_lost_is_counted_and_not_sent_again(
    store, tmp_path, monkeypatch, up
):
    monkeypatch.setattr(bulk, "RUNS_A_BATCH", 2)
    async with AsyncExitStack() as service, client_of(Dashboard(store, "sesame")) as client:
        runtime = await service.enter_async_context(office.make(store))
        await office.fail_forms(runtime, tmp_path / "off", 3)  # and they fail at each retry
        if not up:
            await service.aclose()
        form = {"job": {"action": "retry"}}
        form["progress"] = (await client.get("/api/bulk-count?action=retry")).json()["progress"]
        await client.post("/api/order-all", json=form, headers=TOKEN)

        async def failed_again():
            return not up or all(
                [
                    "retry" in await runtime.run(office.form, id).explain()
                    and await runtime.run(office.form, id).status() == "failed"
                    for id in ("form-0", "form-1")
                ]
            )

        await until(failed_again)
        while not form["progress"]["done"]:
            answer = (await client.post("/api/order-all", json=form, headers=TOKEN)).json()
            form["progress"] = answer["progress"]
        [job] = (await client.get("/api/audit")).json()
        assert job["reason"] == "3 matched, 3 sent, 0 skipped."
        records = (await client.get("/api/audit", params={"job": job["id"]})).json()
        assert [each["run"] for each in records] == ["form-0", "form-1", "form-2"]
