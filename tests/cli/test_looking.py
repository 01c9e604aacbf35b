import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from regrow import EventSourcedActor, Runtime
from tests.cli import shop
from tests.cli.support import ROOT, Service, listed, regrow, site

READERS = ["runs", "show x", "why x", "entities", "state A b", "dead-letters", "audit", "verify"]
OTHERS = [
    *("tree", "top", "signal x y 1", "pause x", "resume x", "cancel x", "retry x", "abandon x"),
    *("backup out.db", "prune --older-than 1d", "copy out.db", "dashboard --port 0"),
    *("graph --run x", "check tests.cli.shop:make"),
]


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    store = tmp_path_factory.mktemp("filled") / "the shop.db"
    with Service(store) as service:
        service.fill()
    return {"REGROW_STORE": str(store)}


def test_everything_can_be_seen_with_the_service_up_and_down(location):
    def look():
        store = "--store", location
        statuses = {run["id"]: run["status"] for run in listed("runs", *store)}
        assert list(statuses.items()) == [
            *[("nightly", "completed"), ("stuck-one~1.1", "stuck"), ("stuck-one", "stuck")],
            *[("unpaid", "failed"), ("paid", "completed"), ("order-17", "waiting")],
        ]
        [call] = listed("show", "paid", *store)["calls"]
        assert (call["arguments"], call["result"]) == ({"failures": 1}, "charged")
        assert [each["status"] for each in call["attempts"]] == ["failed", "completed"]
        assert listed("entities", *store) == [{"kind": "Inventory", "count": 2}]
        assert [e["key"] for e in listed("entities", "Inventory", *store)] == ["coffee", "tea"]
        state = listed("state", "Inventory", "tea", *store)
        assert (state["state"]["on_hand"], state["mail"][0]["message"]) == (5, "add")
        [letter] = listed("dead-letters", *store)
        assert (letter["path"], letter["arguments"]) == ("/Inventory/coffee", {"why": "mould"})
        assert "Did you mean 'order-17'?" in regrow("why", "order-71", *store, code=1).stderr
        why = regrow("why", "order-17", *store).stdout
        assert "signal 'decision'" in why and site("the wait") in why
        return why

    with Service(location) as service:
        service.fill()
        assert f"belongs to process {os.getpid()}" in look()
    assert "nothing moves until the service starts" in look()


def test_why_follows_a_stuck_run_to_the_line_in_its_child(filled):
    why = regrow("why", "stuck-one", env=filled).stdout
    assert f"KeyError: 'CHF' at {site('the bug')}" in why
    assert '{"EUR": 1}["CHF"]' in why and "body.py" not in why
    assert "regrow retry" in why


def test_why_gives_a_failed_step_its_line_and_each_attempt(filled):
    why = regrow("why", "unpaid", env=filled).stdout
    assert site("the charge") in why
    assert "Attempt 1" in why and "Attempt 2" in why and "the bank hung up" in why


def test_runs_are_filtered_and_paged(filled):
    def ids(*options):
        return [run["id"] for run in listed("runs", *options, env=filled)]

    assert ids("--status", "Failed,waiting") == ["unpaid", "order-17"]
    assert ids("--workflow", "pay", "--status", "completed") == ["paid"]
    assert ids("--search", "paid", "--since", "1h 30min") == ["unpaid", "paid"]
    assert ids("--until", "2001-02-03") == ids("--search", "%") == []
    assert ids("-n", 2, "--after", "stuck-one") == ["unpaid", "paid"]
    assert "--after 'nightly'" in regrow("runs", "-n", 1, env=filled).stderr
    assert "Did you mean 'approve'?" in regrow("runs", "--workflow", "aprove", env=filled).stdout


def test_the_tables_hold_what_the_json_does(filled):
    assert regrow("runs", env=filled).stdout.splitlines()[-1].split()[:3] == [
        *("order-17", "approve", "waiting")
    ]
    shown = regrow("show", "nightly", env=filled).stdout
    assert "first > gate > slow > last" in shown
    assert "attempt 2" in shown and "gate was not true" in shown
    assert [c["number"] for c in listed("show", "nightly", "--after", 3, env=filled)["calls"]] == [
        4,
        5,
    ]
    assert '"on_hand": 5' in regrow("state", "Inventory", "tea", env=filled).stdout
    assert "under a path" in regrow("state", "/Inventory/tea", env=filled, code=1).stderr
    assert "mould" in regrow("dead-letters", env=filled).stdout
    keys = regrow("entities", "Inventory", "--after", "coffee", env=filled).stdout
    assert "tea" in keys and "coffee" not in keys


@pytest.mark.parametrize(
    ("command", "code", "hint"),
    [
        ("show night", 1, "Did you mean 'nightly'?"),
        ("cancel ORDER-17", 1, "Did you mean 'order-17'?"),
        ("audit xrder-17", 1, "Did you mean 'order-17'?"),
        ("why zzzzzz\udcff", 1, "never started"),
        ("entities inventory", 1, "Did you mean 'Inventory'?"),
        ("state Inventory te", 1, "Did you mean 'tea'?"),
        ("state Inventory", 2, "Give a key"),
        ("runs --status stuk", 1, "Did you mean 'stuck'?"),
        ("runs --since soon", 2, "such as 2h"),
        ("prune --older-than 7", 2, "7d"),
        ("sginal", 2, "Did you mean 'signal'?"),
        ("graph --run paid", 1, "not a Graph"),
        ("runs postgresql://shop:hunter2@db/shop", 2, "shop:***@db"),
    ],
)
def test_a_slip_gets_a_hint(filled, command, code, hint):
    assert hint in regrow(*command.split(), code=code, env=filled).stderr


def test_a_mistyped_path_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (*READERS, *OTHERS):
        assert (
            "no store at shpo.db" in regrow(*command.split(), "--store", "shpo.db", code=1).stderr
        )
    assert os.listdir() == []


def test_a_mistyped_schema_is_not_created(postgres_url):
    for command in ("pause x", "tree", "runs"):
        assert "no store" in regrow(*command.split(), "--store", postgres_url, code=1).stderr


def test_a_file_that_is_no_store_is_refused_and_left_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("buy milk\n" * 100)
    for command in ("runs", "pause x"):
        assert "notes.txt" in regrow(*command.split(), "--store", notes, code=1).stderr
    assert notes.read_text() == "buy milk\n" * 100 and os.listdir(tmp_path) == ["notes.txt"]


def test_the_store_may_come_before_the_command_and_must_come_somehow(filled):
    assert listed("--store", filled["REGROW_STORE"], "runs", env={"REGROW_STORE": "other.db"})
    assert "REGROW_STORE" in regrow("runs", code=2).stderr


def test_users_text_cannot_drive_the_terminal(store):
    odd = "茶\x1b[2J\x9b\u202e\r"
    with Service(store) as service:
        service.start(shop.decline, odd, odd)
        service.inventory(odd, shop.Inventory.spoil, odd)
        service.crash(odd)
        for command in (
            *(["runs"], ["show", odd], ["why", odd], ["dead-letters"], ["tree"]),
            *(["entities", "Inventory"], ["state", "Inventory", odd]),
        ):
            printed = regrow(*command, "--store", store).output
            assert "茶\\" in printed and "[2J" in printed
            assert not set(printed) & set(odd[1:]) - set("[2J")
    assert listed("runs", "--store", store)[0]["id"] == odd


class Tally(EventSourcedActor[shop.Stock, shop.Decision]):
    @staticmethod
    def apply(state: shop.Stock, event: shop.Decision) -> shop.Stock:
        return shop.Stock(state.on_hand + 1)

    async def vote(self, note: str) -> None:
        self.emit(shop.Decision(True, note))


def test_a_snapshot_is_shown_with_the_events_that_it_lacks(store):
    async def vote():
        async with Runtime(store=store, entities=[Tally]) as runtime:
            for note in "abc":
                await runtime.entity(Tally, "x").ask(Tally.vote, note)

    asyncio.run(vote())
    found = listed("state", "Tally", "x", "--store", store)
    assert found["state"]["on_hand"] == 1
    assert [event["data"]["note"] for event in found["later_events"]] == ["b", "c"]
    assert "snapshot" in regrow("state", "Tally", "x", "--store", store).stderr


def test_a_damaged_run_is_still_listed_and_explained(store):
    with Service(store) as service:
        service.start(shop.approve, "torn", "tea")
    with closing(sqlite3.connect(store)) as database, database:
        database.execute("UPDATE runs SET detail = x'0011223344', input = x'0011223344'")
    assert "damaged" in regrow("why", "torn", "--store", store).stdout
    assert "damaged" in listed("show", "torn", "--store", store)["input"]
    problems = listed("verify", "--store", store, code=1)
    assert [(each["table"], each["key"]) for each in problems] == [("runs", ["torn"])] * 2


def test_looking_imports_nothing_heavy(filled):
    program = (
        "import sys; from regrow.cli import main; main(['runs'], standalone_mode=False);"
        "print({'rich', 'structlog', 'starlette', 'uvicorn', 'asyncpg'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | filled, text=True)
    assert "order-17" in printed and printed.endswith("set()\n")


def test_every_command_has_help_and_there_is_a_version():
    names = [
        line.split()[0]
        for line in regrow("-h").stdout.split("Look:")[1].splitlines()
        if line.startswith("  ")
    ]
    assert {command.split()[0] for command in READERS + OTHERS} < set(names)
    for name in names:
        assert f"Usage: regrow {name}" in regrow(name, "--help").stdout
    assert regrow("--version").stdout.startswith("regrow 0.")
