"""`delete`, `redeliver`, and a command for all that match a filter."""

import asyncio

import pytest

from regrow import Event, Retry, Runtime, Subscription
from regrow.runtime.admin import bulk
from regrow.runtime.admin.redelivery import put_back
from regrow.runtime.inspection.visiting import writing
from regrow.storage.table import Query
from regrow.storage.tables.actors import DEAD_LETTERS
from tests.cli import office, shop
from tests.cli.office import Office
from tests.cli.support import listed, regrow
from tests.waiting import block_until


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(bulk, "RUNS_A_BATCH", 2)
    monkeypatch.setattr(bulk, "LETTERS_A_BATCH", 2)


@pytest.fixture
def switch(tmp_path):
    return tmp_path / "on"


@pytest.fixture
def env(store):
    return {"REGROW_STORE": str(store)}


def statuses(env):
    return {run["id"]: run["status"] for run in listed("runs", env=env)}


def test_delete_removes_an_ended_run_and_keeps_the_record_of_that(store, env):
    with Office(store) as service:
        service.do(service.runtime.run(shop.pay, "paid").execute(0))
        service.start(office.meeting, "live")
        assert "only a run that has ended" in regrow("delete", "live", env=env, code=1).output
        assert regrow("delete", "paid", env=env).output == "Run 'paid' has been deleted.\n"
    assert list(statuses(env)) == ["live"]
    assert [(r["action"], r["outcome"]) for r in listed("audit", env=env)] == [("delete", "taken")]


def test_a_letter_that_is_redelivered_with_the_service_down_is_handled_once(store, env, switch):
    with Office(store) as service:
        service.do(office.jam(service.runtime, switch, "a", "x"))
    [letter] = listed("dead-letters", env=env)
    assert "when the service starts" in regrow("redeliver", letter["id"], env=env).output
    assert "delivered again" in regrow("redeliver", letter["id"], env=env, code=1).output
    [record] = listed("audit", env=env)
    assert record["detail"] == f"print to /Printer/a, dead letter {letter['id']}"
    switch.touch()
    with Office(store) as service:
        assert service.printed("a") == "x"
    assert listed("dead-letters", env=env) == []


def test_all_letters_that_match_are_redelivered_in_their_order(location, switch):
    env = {"REGROW_STORE": location}
    with Office(location) as service:
        service.do(office.jam(service.runtime, switch, "a", "12345"))
        service.do(office.jam(service.runtime, switch, "ab", "x"))
        everything = "redeliver", "--all", "--yes", "--to", "/Printer/a"
        # They fail again, and the new dead letters are not taken for more of the same job.
        assert "Sent 5 dead letters again" in regrow(*everything, env=env).output
        block_until(lambda: len(listed("dead-letters", "--to", "Printer", env=env)) == 6)
        switch.touch()
        regrow(*everything, env=env)
        block_until(lambda: service.printed("a") == "12345")
    assert [each["path"] for each in listed("dead-letters", env=env)] == ["/Printer/ab"]


def test_retry_for_all_counts_asks_shows_progress_and_is_audited(location, switch):
    env = {"REGROW_STORE": location}
    command = "retry", "--all", "--label", "batch=7"
    with Office(location) as service:
        service.do(office.fail_forms(service.runtime, switch, 3, labels={"batch": "7"}))
        service.do(office.fail_forms(service.runtime, switch, 1, "other"))
        switch.touch()
        count = '3 runs to retry (label "batch=7").\n'
        assert regrow(*command, "--dry-run", env=env).output == count
        assert regrow(*command, input="n\n", env=env, code=1).output.startswith(count)
        regrow(*command, input="", env=env, code=1)
        assert listed("audit", env=env) == []
        result = regrow(*command, input="y\n", env=env)
        assert "2 of 3\n3 of 3\n" in result.stderr
        assert result.stdout.endswith("Sent the retry to 3 runs.\n")
        block_until(lambda: list(statuses(env).values()) == ["failed", *["completed"] * 3])
    whole, *each = listed("audit", env=env)
    assert (whole["action"], whole["reason"]) == ("retry all", "3 matched, 3 sent, 0 skipped.")
    assert sorted((r["run"], r["outcome"]) for r in each) == [
        (f"form-{n}", "taken") for n in range(3)
    ]


def test_runs_that_would_refuse_or_have_the_command_already_are_skipped(store, env, switch):
    with Office(store) as service:
        service.start(office.folder, "top", str(switch))
        block_until(lambda: service.status("top") == "failed")
    first = regrow("retry", "--all", "--yes", env=env).stdout
    assert "to 1 run. That takes effect when the service starts. Skipped 1:" in first
    assert "Retry its parent" in first
    assert "has been given a retry already" in regrow("retry", "--all", "-y", env=env).stdout


def test_cancel_for_all_leaves_alone_what_was_started_after_the_count(store, env, monkeypatch):
    with Office(store) as service:

        def start(id, group):
            service.do(service.runtime.run(office.meeting, id, group=group).start())

        for id, group in ("1a", "2a", "3a", "4b"):
            start(id, group)
        monkeypatch.setattr("click.confirm", lambda *_, **__: start("5", "a"))
        assert "to 3 runs" in regrow("cancel", "--all", "--group", "a", env=env).stdout
        after = {**dict.fromkeys("123", "cancelled"), **dict.fromkeys("45", "waiting")}
        block_until(lambda: statuses(env) == after)


@pytest.mark.parametrize(
    ("arguments", "code", "text"),
    [
        (["cancel"], 2, "Give an ID, or --all"),
        (["cancel", "--status", "waiting"], 2, "Give an ID, or --all"),
        (["cancel", "a", "--all"], 2, "An ID names one"),
        (["cancel", "a", "--dry-run"], 2, "An ID names one"),
        (["redeliver", "a", "--to", "/b"], 2, "An ID names one"),
        (["cancel", "--all", "-y", "--search", " "], 2, "would match all"),
        (["redeliver", "--all", "-y", "--to", ""], 2, "would match all"),
        (["cancel", "--all", "-y", "--group", ""], 1, "A group is empty"),
        (["retry", "--all", "--status", "completed"], 1, "failed, stuck"),
        (["retry", "--all", "--status", "faild"], 1, "Did you mean 'failed'"),
    ],
)
def test_an_unclear_choice_of_runs_or_letters_is_refused(arguments, code, text, stopped):
    assert text in regrow(*arguments, "--store", stopped, code=code).output


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    with Office(path := tmp_path_factory.mktemp("stopped") / "office.db"):
        return path


def test_a_subscription_s_dead_letter_is_redelivered_once_though_two_operators_send_it(store, env):
    heard, ready = [], []

    async def hear(event: Event[str]) -> None:
        if not ready:
            raise ConnectionError("not yet")
        heard.append(event.payload)

    def make():
        listener = Subscription("listener", office.news, hear, retry=Retry(attempts=1))
        return Runtime(listener, store=store, sync="normal")

    async def publish(text):
        async with make() as runtime:
            await runtime.topic(office.news).publish(text)
            await runtime.topic(office.news).drain()
            await runtime.topic(office.news).seek("listener", "end")  # behind all its stored mail

    async def send_twice():
        async with writing(store) as writer:
            [letter] = await writer.select(Query(DEAD_LETTERS))
            for operator in "ab":
                put_back(writer, letter, operator, operator)
            await writer.committed()

    asyncio.run(publish("first"))
    assert len(listed("dead-letters", "--to", "/@news/listener", env=env)) == 1
    asyncio.run(send_twice())
    ready.append(True)
    asyncio.run(publish("second"))
    assert sorted(heard) == ["first", "second"]
