"""What the pages and the commands are told about entities, runs, trees and errors."""

import asyncio
import json
from itertools import pairwise

import pytest

from regrow import Graph, StoreError
from regrow.actors.events import Occurrence
from regrow.runtime.admin import commands
from regrow.runtime.inspection.incidents import IncidentLog
from regrow.runtime.inspection.visiting import writing
from regrow.storage.tables.runs import RUNS
from tests.cli import shop
from tests.cli.support import regrow
from tests.dashboard import troubled
from tests.dashboard.test_app import YES, get, mounted


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def command(*args):
    return await asyncio.to_thread(regrow, *args)


async def reported(client, id, condition):
    while not condition(report := await get(client, "run", id=id)):
        await asyncio.sleep(0.01)
    return report


def ids(page):
    return [row["id"] for row in page["rows"]]


async def test_an_entity_with_only_a_timer_or_mail_is_listed_and_shown(location):
    async with troubled.make(location) as runtime:
        await runtime.entity(troubled.Reminder, "Tea").ask(troubled.Reminder.arm, "brew")
        await runtime.run(shop.approve, "no-entity").start("tea")
    async with writing(location) as writer:
        row = commands.row_for("Reminder", "sent", "ring", {"text": "later"})
        commands.send_row(writer, row)
        await writer.committed()
    async with mounted(location) as client:
        page = await get(client, "entities")
        assert page["kinds"] == [{"kind": "Reminder", "count": 2}]
        assert [row["key"] for row in page["rows"]] == ["Tea", "sent"]
        assert (await get(client, "entities", search=" tEA "))["matches"] == 1
        [mail] = (await get(client, "state", kind="Reminder", key="sent"))["mail"]
        assert json.loads(mail["arguments"]) == {"text": "later"}
    said = (await command("state", "Reminder", "Tea", "--store", location)).stderr
    assert 'and then every 1 h. Its arguments: {"text": "brew"}' in said


async def test_a_search_ignores_case_and_blanks_and_the_counts_follow_it(location):
    async with shop.make(location) as runtime, mounted(runtime) as client:
        for id in ("Éclair-1", "a*[b]?.(c)\\", "other"):
            await runtime.run(shop.pay, id).execute(0)
        await troubled.fail(runtime.run(shop.decline, "éCLAIR-2"), "no")
        assert ids(await get(client, "runs", search=" ÉCLAIR\t")) == ["éCLAIR-2", "Éclair-1"]
        for text in ("*", "[B]", "?", ".(", "\\"):
            assert ids(await get(client, "runs", search=text)) == ["a*[b]?.(c)\\"]
        for text in ("aB" * 5_000, "\0", "ß İ\n%_'"):
            assert ids(await get(client, "runs", search=text)) == []
        assert await get(client, "run-counts", search="éclair") == {"completed": 1, "failed": 1}
        assert await get(client, "run-counts", workflow="decline") == {"failed": 1}
    found = await command("runs", "--search", "ÉCLAIR ", "-n", 1, "--store", location)
    assert found.stderr.startswith("2 match.")


@pytest.mark.slow
async def test_paging_goes_both_ways_and_outlives_the_row_that_it_went_on_from(store):
    async with shop.make(store) as runtime, mounted(runtime) as client:
        await asyncio.gather(*(runtime.run(shop.pay, f"r{n}").execute(0) for n in range(105)))
        first = await get(client, "runs")
        second = await get(client, "runs", **first["next"])
        third = await get(client, "runs", **second["next"])
        assert len({*ids(first), *ids(second), *ids(third)}) == 105
        assert await get(client, "runs", **third["previous"]) == second
        assert await get(client, "runs", **second["previous"]) == first
        async with writing(store) as writer:
            writer.delete(RUNS, gone := first["next"]["after"])
            await writer.committed()
        assert ids(await get(client, "runs", **first["next"])) == ids(second)
        assert "first page" in (await get(client, "runs", after=gone))["notice"]
    onward = ("--after", gone, "--at", first["next"]["at"], "--json", "--store", store)
    assert json.loads((await command("runs", *onward)).stdout)[0]["id"] == ids(second)[0]


@pytest.mark.slow
async def test_keys_with_state_and_keys_with_only_timers_page_as_one_list(store):
    async with troubled.make(store) as runtime, mounted(runtime) as client:
        keys = [f"k{n:03}" for n in range(110)]
        calls = [(shop.Inventory.recount_later,), (shop.Inventory.add, 1)] * 55
        refs = [runtime.entity(shop.Inventory, key) for key in keys]
        await asyncio.gather(*(ref.ask(*call) for ref, call in zip(refs, calls, strict=True)))
        await refs[1].ask(shop.Inventory.recount_later)
        pages = [await get(client, "entities")]
        while pages[-1]["next"]:
            pages.append(await get(client, "entities", **pages[-1]["next"]))
        assert [row["key"] for page in pages for row in page["rows"]] == keys
        assert pages[0]["matches"] == 110
        for earlier, later in pairwise(pages):
            assert await get(client, "entities", **later["previous"]) == earlier


async def test_a_branch_with_a_crash_ranks_first_and_the_rest_can_be_opened(store):
    async with troubled.make(store) as runtime, mounted(runtime) as client:
        await troubled.crash(runtime, 59, "late in the list")
        busy = runtime.ref(shop.Rates, "/floor/team-58/rates")
        for _ in range(150):
            busy.tell(shop.Rates.hang)
        [process], opened = await asyncio.gather(
            get(client, "processes"), command("tree", "--open", "/floor", "--store", store)
        )
    lines = [line for line in process["snapshot"]["tree"] if line["depth"] == 1]
    assert "team-59" in [line["name"] for line in lines[:2]]
    assert (lines[-1]["kind"], lines[-1]["count"]) == ("more", 20)
    assert opened.stdout.count("team-") == 60


def test_a_crash_loop_hides_no_other_crash_whatever_its_texts_and_actors():
    def crash(path, text, cause):
        log.add(Occurrence("crashed", path, 0.0, "m", None, None, {}), path, text, None, cause)

    log = IncidentLog()
    crash("/rare", "once", "another cause")
    crash("/sibling", "once", "loop")
    for n in range(300):
        crash("/loop", f"order {n}", "loop")
        crash(f"/spawned-{n}", "same", "many")
        crash("/equal", "same", "equal")
    rows = log.latest()
    assert {"/rare", "/sibling"} < {row.path for row in rows}
    assert (rows[0].path, rows[0].count) == ("/equal", 300)
    assert sum(row.count + row.similar for row in rows) == 902


async def test_runs_that_fail_alike_are_one_row(store):
    async with shop.make(store) as runtime, mounted(runtime) as client:
        await troubled.fail(runtime.run(shop.decline, "rare"), "fraud")
        runs = [troubled.fail(runtime.run(shop.decline, f"r{n}"), f"card {n}") for n in range(60)]
        await asyncio.gather(*runs)
        groups = (await get(client, "errors", grouped=1))["failed"]
    assert ([group["count"] for group in groups], groups[1]["id"]) == ([60, 1], "rare")


async def test_a_step_that_backs_off_shows_the_failing_line(store):
    async with troubled.make(store) as runtime, mounted(runtime) as client:
        await runtime.run(troubled.backing_off, "a").start()
        report = await reported(client, "a", lambda report: "backs off" in report["why"])
        assert "troubled.py:" in (site := report["run"]["calls"][0]["attempts"][0]["site"])
        assert site in (await command("show", "a", "--store", store)).stdout


async def test_a_node_that_a_deploy_adds_is_drawn_with_its_edges(store):
    def version(added):
        graph = Graph[None]("deployed")
        graph.add("ask", shop.approve, "tea")
        if added:
            graph.add("added", troubled.work, 1, after=["ask"])
        return graph

    async with troubled.make(store, old := version(False)) as runtime, mounted(runtime) as client:
        await runtime.run(old, "a").start()
        report = await reported(client, "a", lambda report: "for signal" in report["why"])
    async with troubled.make(store, new := version(True)) as runtime, mounted(runtime) as client:
        child = runtime.run(shop.approve, report["run"]["calls"][0]["child"])
        await child.signal(shop.decision, shop.Decision(True))
        await runtime.run(new, "a").result()
        node = (await get(client, "run", id="a"))["run"]["graph"][-1]
    assert (node["name"], node["status"], node["parents"]) == ("added", "completed", ["ask"])


async def test_only_commands_that_a_run_would_take_are_offered_and_undo_is_marked(store):
    async with troubled.make(store) as runtime, mounted(runtime, "sesame") as client:
        await troubled.fail(runtime.run(troubled.undone, "undone"))
        await troubled.fail(runtime.run(shop.pay, "unpaid"), 2)
        paused = await runtime.run(shop.approve, "paused").start("tea")
        await paused.pause()
        reports = [await get(client, "run", id=id) for id in ("undone", "unpaid", "paused")]
    offered = [report["choices"]["actions"] for report in reports]
    assert offered == [["delete"], ["retry", "delete"], ["signal", "resume", "cancel", "abandon"]]
    assert "has been undone" in reports[0]["choices"]["no_retry"]
    assert [call["undo"] for call in reports[0]["run"]["calls"]] == [False, True]
    assert "refund (undo)" in (await command("show", "undone", "--store", store)).stdout


async def test_a_stored_command_is_not_called_failed_when_its_outcome_is_lost(store, monkeypatch):
    async def down(store):
        raise StoreError("The server went away.")

    async with shop.make(store) as runtime:
        run = await runtime.run(shop.approve, "a").start("tea")
        monkeypatch.setattr(commands, "workers", down)
        said = await command("signal", "a", "decision", YES["value"], "--store", store)
        assert said.stdout.startswith("Stored the signal")
        assert await run.result() == "tea: True"
