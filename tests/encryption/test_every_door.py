"""Commands, the dashboard, a portal and a simulation, on an encrypted store."""

import asyncio

import pytest

from regrow import Runtime
from regrow.testing import Process, simulate
from tests import test_manual
from tests.cli.support import regrow
from tests.encryption.support import ONE, TWO, converse, files_with, go, note, service, shout

HERE = __name__
keyed, keyless = service(":memory:", ONE), service(":memory:")


@pytest.mark.slow
def test_commands_take_the_key_from_the_environment_or_from_the_runtime(store, tmp_path):
    def command(*arguments, key=ONE, code=0):
        output = regrow(*arguments, "--store", store, code=code, env={"REGROW_KEY": key}).output
        assert ONE not in output and TWO not in output
        return output

    run = "run", "tests.encryption.support:shout", '"a secret"', "--id", "a", "--create"
    assert "A SECRET" in command(*run)
    assert "A SECRET" in command("show", "a")
    assert "sound" in command("verify")
    command("backup", tmp_path / "backup.db")
    assert files_with(tmp_path, "a secret") == set()
    for arguments in (run, ["runs"], ["cancel", "a"], ["tree"], ["backup", tmp_path / "no.db"]):
        assert "REGROW_KEY" in command(*arguments, key=None, code=1)
        assert "does not fit" in command(*arguments, key=TWO, code=1)
    assert "REGROW_KEY cannot be used" in command("runs", key=f"{ONE},{TWO[:20]}", code=1)
    assert "None would be stuck" in command("check", f"{HERE}:keyless")
    assert "None would be stuck" in command("check", f"{HERE}:keyed", key=None)
    assert "AGAIN" in command("run", f"{HERE}:shout", '"again"', key=None)
    assert "Deleted 2 runs" in command("prune", "--older-than", "0")


async def test_the_dashboard_has_its_runtime_s_key_or_that_of_the_environment(store, monkeypatch):
    httpx = pytest.importorskip("httpx")
    from regrow.dashboard import Dashboard

    async def page(target):
        transport = httpx.ASGITransport(Dashboard(target))
        async with httpx.AsyncClient(transport=transport, base_url="http://shop.test") as client:
            return (await client.get("/api/run", params={"id": "a"})).text

    async with service(store, ONE) as runtime:
        await runtime.run(shout, "a").execute("a secret")
        assert "A SECRET" in await page(runtime)
        assert "no key was given" in await page(store)
        monkeypatch.setenv("REGROW_KEY", ONE)
        assert "A SECRET" in await page(store)


def test_a_portal_opens_an_encrypted_store(store, tmp_path):
    runtime = service(store, ONE)
    with runtime.portal() as portal:
        assert portal.call(runtime.run(shout).execute, "a secret") == "A SECRET"
    assert files_with(tmp_path, "a secret") == set()


@pytest.mark.parametrize("seed", range(8))
def test_a_simulation_with_faults_ends_well_on_an_encrypted_store(seed):
    async def work():
        async with service("notes.db", ONE) as runtime:
            run = await runtime.run(converse, "a").start("hello")
            await asyncio.sleep(3_600)
            await run.signal(go, "there", key="once")
            return await run.result(), await note(runtime, "a")

    async def main():
        outcome = await Process(work)
        with pytest.raises(Exception, match="no key was given"):
            async with Runtime(store="notes.db"):
                pass
        return outcome

    faults = ["crash", "slow_commit", "failed_commit", "unconfirmed_commit"]
    assert simulate(main, seed=seed, faults=faults) == ("HELLO there", "")


@pytest.mark.slow
def test_the_manual_s_example_does_what_it_shows(tmp_path):
    test_manual.test_a_page_does_what_it_shows("docs/personal-data.md", 1, tmp_path)
