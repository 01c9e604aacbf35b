"""The commands that show topics, schedules, limits, labels, streams, questions and live actors."""

import shutil
import sqlite3
import threading
from contextlib import closing
from datetime import datetime

import pytest

from regrow import Schedule
from regrow.runtime.inspection import processes
from tests.cli import office, shop
from tests.cli.office import ODD, Office
from tests.cli.support import ROOT, listed, regrow
from tests.encryption.support import ONE
from tests.waiting import block_until


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Office(path := tmp_path_factory.mktemp("office") / "office.db") as service:
        service.do(office.fill(service.runtime))
        service.env = {"REGROW_STORE": str(path)}
        yield service


@pytest.fixture
def env(service):
    return service.env


def words(*args, **options):
    output = regrow(*args, **options).output
    assert "\x1b" not in output
    return [" ".join(line.split()) for line in output.splitlines()]


def test_topics_gives_each_subscription_s_lag(env):
    [topic] = listed("topics", env=env)
    lags = {
        each["name"]: (each["lag"], bool(each["oldest_unread"])) for each in topic["subscriptions"]
    }
    assert (topic["name"], topic["events"]) == ("news", 3)
    assert lags == {"laggard": (3, True), "reader": (0, False)}
    assert "laggard 3" in words("topics", env=env)[1]
    assert listed("topics", "--after", "news", env=env) == []


def test_schedules_lists_the_declared_and_the_stored_in_pages(env):
    first = regrow("schedules", "-n", 1, env=env)
    assert "declared" in first.stdout and "--after 'nightly'" in first.stderr
    [second] = listed("schedules", "--after", "nightly", env=env)
    assert (second["name"], second["workflow"], second["stored"]) == ("report <b>", "pay", True)
    assert second["times"] == "every 300 d"
    assert words("schedules", "nightly", env=env) == ["No ticks."]
    assert "Did you mean 'nightly'" in regrow("schedules", "nighty", env=env, code=1).output


def test_a_schedule_s_ticks_are_listed_the_newest_first(store):
    with Office(store) as service:
        service.do(service.runtime.schedule(Schedule("often", shop.pay, 0, every=0.05)))
        block_until(lambda: len(listed("schedules", "often", "--store", store)) > 1)
    ticks = listed("schedules", "often", "--store", store)
    times = [datetime.fromisoformat(each["due"]) for each in ticks]
    assert times[0] > times[1]
    assert "often" in words("schedules", "often", "--store", store)[-1]


def test_limits_counts_the_held_and_the_waiting_by_group(env):
    [desks] = listed("limits", env=env)
    assert (desks["held"], desks["waiting"], desks["total_groups"]) == (3, 2, 3)
    assert words("limits", "--groups", 1, env=env)[1:] == [
        "desks (all) 3 2 1 at once, for each group",
        "desks acme 1 2",
        "desks (2 more)",
    ]
    assert any("\\x1b[31m" in line for line in words("limits", env=env))


def test_runs_are_filtered_by_labels_and_group_and_paged(env):
    def ids(*filters):
        return [each["id"][-1] for each in listed("runs", *filters, env=env)]

    assert ids("--label", "room=red") == ["4", "2", "0"]
    assert ids("--label", "room=red", "--label", f"note={ODD}", "--group", "acme") == ["2", "0"]
    assert ids("--group", "acme", "--status", "pending") == ["2", "1"]
    assert ids("--label", "room=red", "--after", "meeting-4") == ["2", "0"]
    assert ids("--label", "room=") == []
    assert "3 match" in regrow("runs", "--label", "room=red", "-n", 1, env=env).stderr
    assert "NAME=VALUE" in regrow("runs", "--label", "room", env=env, code=2).output
    regrow("runs", "--label", "a=1", "--label", "a=2", env=env, code=2)


@pytest.mark.parametrize("command", ["runs", "dead-letters"])
def test_at_without_after_is_refused(env, command):
    assert "--at goes with --after" in regrow(command, "--at", 5, env=env, code=2).output


def test_show_has_the_labels_group_streams_and_open_questions(env):
    run = listed("show", "talk", env=env)
    assert (run["labels"], run["group"]) == ({"note": ODD}, "press")
    assert run["streams"][0]["last_items"][-1]["value"] == f"line 59 {ODD}"
    assert [each["value"] for each in run["questions"]["unanswered"]] == [ODD]
    text = "\n".join(words("show", "talk", env=env))
    for part in ("Group press", 'Labels {"note"', "line 59", "audit queued", "quote awaited"):
        assert part in text


def test_a_stream_s_items_are_listed_in_pages(env):
    stream = "show", "talk", "--stream"
    assert "--after '2'" in words(*stream, "notes", "-n", 2, env=env)[-1]
    assert [each["position"] for each in listed(*stream, "notes", "--after", 58, env=env)] == [
        59,
        60,
    ]
    assert "Did you mean 'notes'" in regrow(*stream, "note", env=env, code=1).output


def test_inspect_shows_an_actor_that_hangs_and_leaves_nothing_in_the_store(service, env):
    async def hang():
        for _ in range(3):
            service.runtime.ref(shop.Rates, "/pricing/rates").tell(shop.Rates.hang)

    service.do(hang)
    lines = words("inspect", "pricing/rates", env=env)
    assert {"Handling hang", "Queued 2 hang"} <= set(lines)
    assert any(line.startswith("Stack Rates.hang at") for line in lines)
    assert listed("inspect", "/pricing", env=env)[0]["actor"]["children"] == ["/pricing/rates"]
    assert listed("inspect", "/@news/laggard", env=env)[0]["actor"]["path"] == "/laggard"
    assert "No live process has" in regrow("inspect", "/nobody", env=env, code=1).output
    with closing(sqlite3.connect(env["REGROW_STORE"])) as database:
        assert database.execute("SELECT count(*) FROM inbox").fetchone() == (0,)


def test_inspect_finds_an_entity_in_whichever_process_has_it(location):
    with Office(location) as one, Office(location):
        for key in ("a/b", "c"):
            block_until(lambda key=key: one.printed(key) == "" and found(location, key))
    assert "No process has" in regrow("inspect", "/", "--store", location, code=1).output


def found(location, key):
    """False if its shard has just moved, which takes it out of memory."""
    try:
        [answer] = listed("inspect", f"/Printer/{key}", "--store", location)
    except AssertionError:
        return False
    return answer["actor"]["attributes"]["state"].startswith("Stock(")


def test_inspect_says_which_process_does_not_answer(service, env, monkeypatch):
    monkeypatch.setattr(processes, "ANSWER_SECONDS", 0.1)
    release = threading.Event()
    service._loop.call_soon_threadsafe(release.wait)
    try:
        assert "did not answer" in regrow("inspect", "/pricing", env=env, code=1).output
    finally:
        release.set()


READING = [["topics"], ["schedules"], ["limits"], ["dead-letters", "--search", "e"]]


def test_the_commands_that_read_work_on_a_store_of_format_1(tmp_path):
    path = shutil.copy(ROOT / "tests/release/stores/format-1.db", tmp_path)
    env = {"REGROW_STORE": path}
    for command in (*READING, ["show", listed("runs", env=env)[0]["id"]]):
        regrow(*command, env=env)
        listed(*command, env=env)
    assert listed("runs", "--label", "a=b", "--group", "c", env=env) == []
    assert "to cancel" in regrow("cancel", "--all", "--dry-run", env=env).output
    assert "format 1" in regrow("redeliver", "x", env=env, code=1).output


def test_they_work_on_an_encrypted_store(store, tmp_path):
    from regrow import Encryption

    env = {"REGROW_STORE": str(store), "REGROW_KEY": ONE}
    with Office(store, encryption=Encryption(ONE)) as service:
        service.do(office.fill(service.runtime))
        service.do(office.jam(service.runtime, tmp_path / "on", "a", "x"))
        assert all(listed(*command, env=env) for command in READING)
        assert "line 59" in regrow("show", "talk", env=env).output
        assert "state = Stock" in regrow("inspect", "/Printer/a", env=env).output
        (tmp_path / "on").touch()
        regrow("redeliver", "--all", "--search", "PRINTER IS OFF", "--yes", env=env)
        block_until(lambda: service.printed("a") == "x")
