"""`delete`, `redeliver`, and a command for all that match a filter."""

import asyncio
from functools import partial
from types import SimpleNamespace

import pytest

from regrow import Event, Retry, Runtime, Subscription
from regrow.runtime.admin import bulk
from regrow.runtime.admin.redelivery import put_back
from regrow.runtime.inspection.letters import LetterFilter, select_letters
from regrow.runtime.inspection.visiting import reading, writing
from regrow.storage.table import Query
from regrow.storage.tables.actors import DEAD_LETTERS, INBOX
from regrow.storage.tables.runs import RUNS
from tests.cli import office, shop
from tests.cli.office import Office
from tests.cli.support import listed, process, regrow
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
    [whole] = listed("audit", env=env)
    each = listed("audit", "--job", whole["id"], env=env)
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


def test_retry_for_all_leaves_alone_an_older_run_that_failed_after_the_count(
    store, env, switch, monkeypatch
):
    with Office(store) as service:
        late = service.runtime.run(office.reviewed_form, "late")
        service.start(office.reviewed_form, "late", str(switch))
        service.do(office.fail_forms(service.runtime, switch, 1))

        def fail(*_, **__):
            service.do(late.signal(shop.decision, shop.Decision(True)))
            block_until(lambda: service.do(late.status()) == "failed")

        monkeypatch.setattr("click.confirm", fail)
        assert regrow("retry", "--all", env=env).stdout.endswith("Sent the retry to 1 run.\n")
    assert listed("audit", "late", env=env) == []


def test_cancel_by_status_leaves_out_the_runs_that_change_after_the_count(
    store, env, switch, monkeypatch
):
    with Office(store) as service:
        for id in "abc":
            service.start(office.reviewed_form, id, str(switch))
        a, b = (service.runtime.run(office.reviewed_form, id) for id in "ab")
        service.do(a.pause())

        def swap(*_, **__):
            service.do(a.resume())
            service.do(b.pause())
            block_until(lambda: statuses(env) == {"a": "waiting", "b": "paused", "c": "waiting"})

        monkeypatch.setattr("click.confirm", swap)
        said = regrow("cancel", "--all", "--status", "waiting", env=env).stdout
        assert said.endswith("to 1 run. It left out 1 that changed after the count.\n")
        block_until(lambda: statuses(env) == {"a": "waiting", "b": "paused", "c": "cancelled"})


def test_a_job_never_goes_through_more_than_it_counted(store, env, switch, monkeypatch):
    with Office(store) as service:
        service.do(office.fail_forms(service.runtime, switch, 3))
        service.start(office.meeting, "counted")

    async def reopen():
        async with writing(store) as writer:
            for number in range(3):
                writer.update(RUNS, (f"form-{number}",), status="pending")
            await writer.committed()

    monkeypatch.setattr("click.confirm", lambda *_, **__: asyncio.run(reopen()))
    said = regrow("cancel", "--all", env=env).stdout
    assert "Sent the cancel to 1 run." in said and "More match now than were counted" in said
    assert "More match now" in listed("audit", env=env)[0]["reason"]


def test_the_audit_has_one_row_for_a_job_and_lists_its_refusals_first(store, env, switch):
    with Office(store) as service:
        service.do(office.fail_forms(service.runtime, switch, 3))
    regrow("delete", "form-1", env=env)
    regrow("retry", "--all", "-y", env=env)
    job, _ = listed("audit", env=env)
    assert f"--job {job['id']}" in regrow("audit", env=env).output
    with Office(store):
        block_until(lambda: "stored" not in regrow("audit", "--job", job["id"], env=env).output)
    assert [(r["run"], r["outcome"]) for r in listed("audit", "--job", job["id"], env=env)] == [
        ("form-1", "refused"),
        ("form-0", "taken"),
        ("form-2", "taken"),
    ]
    assert "no command to all" in regrow("audit", "--job", "form-0", env=env, code=1).output


@pytest.mark.slow
def test_a_job_that_is_killed_loses_and_repeats_nothing_and_its_record_is_exact(location, switch):
    env, total = {"REGROW_STORE": location}, 10_000
    with Office(location) as service:
        service.do(office.jam(service.runtime, switch, "a", "x"))

    async def multiply():
        async with writing(location) as writer:
            [letter] = await writer.select(Query(DEAD_LETTERS))
            for number in range(1, total):
                writer.put(DEAD_LETTERS, letter._replace(id=f"copy-{number}"))
            await writer.committed()

    async def counts():
        async with reading(location) as store:
            return [(await store.count(Query(table)))[()] for table in (DEAD_LETTERS, INBOX)]

    asyncio.run(multiply())
    with process("redeliver", "--all", "-y", "--store", location) as job:
        assert job.stderr.readline() == "50 of 10,000\n"

    def settled():  # the server may still be at work on its last commit
        left, sent = asyncio.run(counts())
        told = f"10,000 matched, {sent:,} sent, 0 skipped. It has not finished."
        return (left + sent, listed("audit", env=env)[0]["reason"]) == (total, told)

    block_until(settled)
    with process("redeliver", "--all", "-y", "--store", location) as job:
        job.communicate()
    assert asyncio.run(counts()) == [0, total]


def test_a_search_of_dead_letters_reads_little_more_than_it_needs(store, switch):
    with Office(store) as service:
        service.do(office.jam(service.runtime, switch, "a", "x"))

    async def search():
        async with writing(store) as writer:
            [letter] = await writer.select(Query(DEAD_LETTERS))
            for n in range(300):
                key = "common" if n % 100 else "rare"
                writer.put(DEAD_LETTERS, letter._replace(id=f"{n:03}", key=key, created=n // 7))
            await writer.committed()
            read = []

            async def select(query):
                read.extend(rows := await writer.store.select(query))
                return rows

            query = Query(DEAD_LETTERS, (), ("created", "id"), limit=3)
            find = partial(select_letters, SimpleNamespace(select=select), query=query)
            assert len(await find(LetterFilter(search="common"))) == 3 and len(read) < 10
            assert [r.id for r in await find(LetterFilter(search="rare"))] == ["000", "100", "200"]

    asyncio.run(search())
