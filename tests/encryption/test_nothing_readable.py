"""No value of a user's can be read from an encrypted store, its backup or the log."""

import logging
import re
from pathlib import Path

import pytest

from regrow import Encryption, RegrowError
from regrow.storage.encryption.store import EncryptedStore
from regrow.storage.formats import all_tables_of
from regrow.storage.migrations import current_format
from regrow.storage.store import Store
from regrow.storage.tables.private import BOUND_TO, PRIVATE_TEXT
from regrow.testing import Process, explore_crashes
from tests.encryption import marked
from tests.encryption.marked import MARKER
from tests.encryption.support import ONE, Note, files_with, service, shout, sql
from tests.waiting import until

TABLES = all_tables_of(current_format())
PAGE = Path(__file__).parents[2] / "docs" / "personal-data.md"


def columns_with_marker(location):
    return {
        f"{table.name}.{name}"
        for table in TABLES
        for row in sql(location, f'SELECT * FROM "{table.name}"')
        for name, value in zip(table.names, row, strict=True)
        if MARKER in repr(value)
    }


def logged(caplog):
    """With each record's fields, as a JSON formatter would write them."""
    return caplog.text + repr([vars(record) for record in caplog.records])


async def search(location, folder, caplog, key):
    """Fill a store, and return every place where the marker stands."""
    caplog.set_level(logging.DEBUG)
    async with marked.runtime_on(location, key and Encryption(key)) as runtime:
        printed = await marked.fill(runtime, location, key)
        await runtime.backup(folder / "backup.db")
        assert await runtime.verify() == []
        found = columns_with_marker(location) | files_with(folder, MARKER)
    assert [name for name, text in printed.items() if MARKER not in text] == []
    assert ONE not in logged(caplog)
    lines = {line for line in logged(caplog).splitlines() if MARKER in line}
    return found | files_with(folder, MARKER) | ({"the log"} if lines else set())


async def test_a_marker_in_every_value_and_error_is_found_nowhere(location, tmp_path, caplog):
    assert await search(location, tmp_path, caplog, ONE) == set()
    assert "ValueError: (withheld)" in caplog.text
    assert "KeyError: (withheld)" in caplog.text
    assert "in fail\n" in caplog.text


@pytest.mark.slow
async def test_the_same_search_finds_it_all_over_a_plain_store(store, tmp_path, caplog):
    assert await search(store, tmp_path, caplog, None) >= {
        *(store.name, f"{store.name}-wal", "backup.db", "the log"),
        *("states.state", "mail.arguments", "dead_letters.baggage", "once.answer", "signals.value"),
        *("dead_letters.arguments", "dead_letters.reason", "audit.detail", "step_cache.result"),
        *("runs.input", "runs.outcome", "runs.baggage", "call_changes.changes"),
        *("events.payload", "transitions.payload", "actor_events.payload"),
        *("stored_schedules.definition", "stream_items.value", "questions.value"),
    }


@pytest.mark.slow
async def test_a_server_has_it_neither_in_its_files_nor_in_its_log_of_statements(
    postgres_cluster, tmp_path, caplog
):
    postgres_cluster.configure(log_statement="all", trace_notify="on")
    postgres_cluster.restart()
    url = postgres_cluster.url + ("&" if "?" in postgres_cluster.url else "?")
    assert await search(f"{url}schema=encrypted", tmp_path, caplog, ONE) == set()
    assert files_with(postgres_cluster.folder, MARKER) == set()
    async with service(f"{url}schema=plain") as runtime:
        await runtime.run(shout).execute(MARKER)
    assert len(files_with(postgres_cluster.folder, MARKER)) >= 2  # the WAL and the log


@pytest.mark.slow
async def test_the_error_of_a_step_in_another_process_is_withheld_too(store, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    async with marked.runtime_on(store, Encryption(ONE)) as runtime:
        with pytest.raises(RegrowError, match=MARKER):
            await runtime.run(marked.errand).execute("process", MARKER)
    assert MARKER not in logged(caplog) + repr(capfd.readouterr())
    assert files_with(store.parent, MARKER) == set()


async def test_the_text_of_errors_is_logged_again_once_the_store_is_closed(store, caplog):
    async with service(store, ONE):
        pass
    async with service(":memory:") as runtime:
        await runtime.entity(Note, "a").send(Note.spoil, MARKER)
        await until(runtime.stored_dead_letters)
    assert MARKER in caplog.text
    assert logging.getLogger("regrow.store").filters == []


def test_a_runtime_that_crashes_in_a_simulation_withholds_nothing_afterwards():
    async def main():
        async with service("notes.db", ONE) as runtime:
            await runtime.run(shout, "a").execute("text")

    async def scenario():
        await Process(main)

    assert explore_crashes(scenario) > 1
    assert logging.getLogger("regrow.store").filters == []


async def test_a_guess_at_a_cached_call_cannot_be_checked_without_the_key(tmp_path):
    digests = []
    for number, keys in enumerate([(), (ONE,), (bytes(32),)]):
        async with service(tmp_path / f"{number}.db", *keys) as runtime:
            await runtime.run(shout).execute("a guess")
        digests += sql(tmp_path / f"{number}.db", "SELECT digest FROM step_cache")
    assert len(set(digests)) == 3


def test_every_text_column_is_encrypted_or_listed_in_the_manual_as_readable():
    section = PAGE.read_text().partition("### What stays readable")[2].partition("\n#")[0]
    listed = {
        f"{table}.{column}"
        for tables, columns in re.findall(r"^\| (`.*?) \| (.*?) \|$", section, re.M)
        for table in re.findall(r"`(\w+)`", tables)
        for column in re.findall(r"`(\w+)`", columns)
    }
    readable = {
        f"{table.name}.{column.name}"
        for table in TABLES
        for column in table.columns.values()
        if column.type is str and column.name not in PRIVATE_TEXT.get(table.name, ())
    }
    assert readable == listed, (
        f"List a text column in {PAGE.name} if it holds only ids or names. If it can hold a value "
        "or an error's text, make it a blob, or add it to PRIVATE_TEXT."
    )


def test_what_is_declared_private_or_bound_exists():
    columns = {table.name: table.columns for table in TABLES}
    for table, names in PRIVATE_TEXT.items():
        assert {columns[table][name].type for name in names} == {str}
    assert set(BOUND_TO) == {table.name for table in TABLES if table.serial and table.blobs}


def test_no_call_of_a_store_that_carries_rows_goes_past_the_wrapper():
    passed_on = {
        name for name in vars(Store) if name[0] != "_" and name not in vars(EncryptedStore)
    }
    assert passed_on == {
        *("name", "polled", "open", "close", "format", "check", "compact"),
        *("join", "enlist", "resign", "leave", "valid", "listen", "members", "evict"),
        *("claim", "free"),
        *("snapshot", "load"),  # rows as they are stored
    }
