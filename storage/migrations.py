"""The store's numbered formats, and the way from each to the next."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from regrow.storage.errors import StoreError
from regrow.storage.formats import RELEASED, all_tables_of
from regrow.storage.sql import POSTGRES, SQLITE, Dialect
from regrow.storage.store import Member

PROGRESS_SECONDS = 3.0

log = logging.getLogger("regrow.store")


class Migration(NamedTuple):
    """The statements that turn one format into the next."""

    sqlite: Sequence[str]
    postgres: Sequence[str]


def _to_format_2(text: str, integer: str, real: str, blob: str, position: str) -> list[str]:
    return [
        f"CREATE TABLE call_changes (run {text} NOT NULL, number {integer} NOT NULL, "
        f"changes {blob} NOT NULL, PRIMARY KEY (run, number))",
        f"ALTER TABLE runs ADD COLUMN nonce {text}",
        f'ALTER TABLE runs ADD COLUMN "group" {text}',
        f"ALTER TABLE runs ADD COLUMN priority {integer}",
        f"ALTER TABLE runs ADD COLUMN labels {text}",
        f"ALTER TABLE runs ADD COLUMN due {real}",
        f"ALTER TABLE runs ADD COLUMN permit {text}",
        f"ALTER TABLE runs ADD COLUMN limits {text}",
        *_limits(text, integer, real),
        f"CREATE TABLE run_labels (run {text} NOT NULL, name {text} NOT NULL, "
        f"label {text} NOT NULL, created {real} NOT NULL, PRIMARY KEY (run, name))",
        "CREATE INDEX run_labels_by_label_created_run ON run_labels (label, created, run)",
        f"ALTER TABLE schedules ADD COLUMN times {text}",
        f"ALTER TABLE schedules ADD COLUMN due {real}",
        f"ALTER TABLE schedules ADD COLUMN workflow {text}",
        f"ALTER TABLE schedules ADD COLUMN dropped {integer}",
        f"CREATE TABLE stored_schedules (name {text} NOT NULL, shard {integer} NOT NULL, "
        f"workflow {text} NOT NULL, reached {real} NOT NULL, run {text}, times {text} NOT NULL, "
        f"due {real}, definition {blob} NOT NULL, PRIMARY KEY (name))",
        "CREATE INDEX stored_schedules_by_due_name ON stored_schedules (due, name)",
        f"CREATE TABLE run_holds (run {text} NOT NULL, holder {text} NOT NULL, "
        f"generation {integer} NOT NULL, PRIMARY KEY (run, holder))",
        f"CREATE TABLE questions (run {text} NOT NULL, number {integer} NOT NULL, "
        f"name {text} NOT NULL, id {text} NOT NULL, keyed {integer} NOT NULL, "
        f"asked {real} NOT NULL, call {integer}, value {blob} NOT NULL, askers {blob} NOT NULL, "
        "PRIMARY KEY (run, number))",
        "CREATE INDEX run_holds_by_holder ON run_holds (holder)",
        # An operation on a run is recorded under a name such as "start run ID".
        f"INSERT INTO run_holds SELECT DISTINCT substr(name, {position}(name, ' run ') + 5), id, "
        "generation FROM runs JOIN calls ON run = id "
        "WHERE (runs.status != 'completed' OR parent IS NOT NULL) "
        "AND kind = 'op' AND name LIKE '% run %' AND length(name) < 1024",
    ]


def _limits(text: str, integer: str, real: str) -> list[str]:
    name_and_group = f'name {text} NOT NULL, "group" {text} NOT NULL'
    return [
        f"CREATE TABLE limits (name {text} NOT NULL, concurrency {integer}, starts {integer}, "
        f"period {real}, per_group {integer} NOT NULL, epoch {integer} NOT NULL, "
        f"serial {integer} NOT NULL, PRIMARY KEY (name))",
        f"CREATE TABLE permits (id {text} NOT NULL, status {text} NOT NULL, "
        f'limits {text} NOT NULL, "group" {text} NOT NULL, rank {integer} NOT NULL, '
        f"position {integer} NOT NULL, urgency {real} NOT NULL, root {text}, run {text}, "
        f"epoch {integer}, starts {integer} NOT NULL, reusable {integer} NOT NULL, "
        "PRIMARY KEY (id))",
        "CREATE INDEX permits_by_status_limits_group_rank_position "
        'ON permits (status, limits, "group", rank, position)',
        f"CREATE TABLE limit_starts ({name_and_group}, number {integer} NOT NULL, "
        f'time {real} NOT NULL, starts {integer} NOT NULL, PRIMARY KEY (name, "group", number))',
        f"CREATE TABLE limit_pauses ({name_and_group}, until {real} NOT NULL, "
        'PRIMARY KEY (name, "group"))',
    ]


def _streams(text: str, integer: str, real: str, blob: str, serial: str) -> list[str]:
    return [
        f"CREATE TABLE streams (run {text} NOT NULL, name {text} NOT NULL, "
        f"position {integer} NOT NULL, PRIMARY KEY (run, name))",
        f"CREATE TABLE stream_items (run {text} NOT NULL, call {integer} NOT NULL, "
        f"stream {text} NOT NULL, position {integer} NOT NULL, attempt {integer} NOT NULL, "
        f"time {real} NOT NULL, value {blob} NOT NULL, PRIMARY KEY (run, call, stream, position))",
        "CREATE INDEX stream_items_by_run_stream_position ON stream_items (run, stream, position)",
        f"CREATE TABLE stream_news (number {serial}, subject {integer} NOT NULL)",
    ]


# The first leads from format 1 to format 2. Add to the end, and never change a released one.
MIGRATIONS: list[Migration] = [
    Migration(
        sqlite=[
            *_to_format_2("TEXT", "INTEGER", "REAL", "BLOB", "instr"),
            "CREATE TABLE encryption_keys (number INTEGER PRIMARY KEY AUTOINCREMENT, "
            "fingerprint TEXT NOT NULL)",
            *_streams("TEXT", "INTEGER", "REAL", "BLOB", SQLITE.serial),
            # SQLite adds a required column only with a default, so the table is made anew. No
            # member is alive, and only the count of epochs is kept.
            "UPDATE sqlite_sequence SET name = 'members of format 1' WHERE name = 'members'",
            "DROP TABLE members",
            "CREATE TABLE members (epoch INTEGER PRIMARY KEY AUTOINCREMENT, pid INTEGER NOT NULL, "
            "host TEXT NOT NULL, client INTEGER NOT NULL, batch INTEGER NOT NULL, "
            "renewed REAL NOT NULL, expires REAL NOT NULL, format INTEGER NOT NULL)",
            "UPDATE sqlite_sequence SET name = 'members' WHERE name = 'members of format 1'",
        ],
        postgres=[
            *_to_format_2('text COLLATE "C"', "bigint", "double precision", "bytea", "strpos"),
            "CREATE TABLE encryption_keys (number bigint GENERATED BY DEFAULT AS IDENTITY "
            'PRIMARY KEY, fingerprint text COLLATE "C" NOT NULL)',
            *_streams('text COLLATE "C"', "bigint", "double precision", "bytea", POSTGRES.serial),
            "ALTER TABLE members ADD COLUMN format bigint NOT NULL DEFAULT 1",
            "ALTER TABLE members ALTER COLUMN format DROP DEFAULT",
        ],
    ),
]


def current_format() -> int:
    return len(MIGRATIONS) + 1


def check_format(name: str, found: int, *, read_only: bool = False) -> None:
    """Refuse a store that this version could misread."""
    current = current_format()
    if found > current:
        raise StoreError(
            f"The store {name} has format {found}, and this version of regrow knows formats up to "
            f"{current}. Upgrade regrow; the store is untouched."
        )
    if read_only and found not in RELEASED:
        require_current(name, found)


def require_current(name: str, found: int) -> None:
    """Refuse to write to a store that an earlier release may still need as it is."""
    if found < current_format():
        raise StoreError(
            f"The store {name} has format {found}, and this version of regrow writes only format "
            f"{current_format()}. Use the version that the service runs, or upgrade the store: "
            "back it up, and stop the service. Start a runtime on it once, with this version. The "
            "store is untouched."
        )


def require_unused(name: str, members: Iterable[Member]) -> None:
    """Refuse to upgrade a store under the processes of an earlier release."""
    if alive := [f"{each.pid} on {each.host}" for each in members if each.liveness != "dead"]:
        raise StoreError(
            f"The store {name} must be upgraded to format {current_format()}, but an earlier "
            f"version of regrow has it open, in process {', '.join(alive)}. Stop every such "
            "process, and then start this one: this upgrade cannot be a rolling deploy. The store "
            "is untouched."
        )


def creation(number: int, dialect: Dialect) -> list[str]:
    """What makes an empty store of that format."""
    return [sql for table in all_tables_of(number) for sql in dialect.create(table)]


def upgrade(found: int, dialect: Dialect) -> list[str]:
    """What brings a store of format `found` up to date. 0 stands for an empty database."""
    if found == 0:
        return creation(current_format(), dialect)
    return [
        sql
        for migration in MIGRATIONS[found - 1 :]
        for sql in (migration.sqlite if dialect is SQLITE else migration.postgres)
    ]


@contextmanager
def upgrading(name: str, found: int, dialect: Dialect) -> Iterator[Iterator[str]]:
    """The statements of `upgrade`, to be run in one transaction, with progress in the log."""
    statements = upgrade(found, dialect)
    if not 0 < found < current_format():
        yield iter(statements)
        return
    began, ended, step = time.monotonic(), threading.Event(), 1

    def steps() -> Iterator[str]:
        nonlocal step
        for number, sql in enumerate(statements, 1):
            step = number
            yield sql

    def report() -> None:
        # A warning, so that a host with no logging set up shows why it is slow to start.
        while not ended.wait(PROGRESS_SECONDS):
            message = "Still upgrading the store %s: step %d of %d, after %.0f s."
            log.warning(message, name, step, len(statements), time.monotonic() - began)

    log.info("Upgrading the store %s from format %d to %d.", name, found, current_format())
    # A thread, since one statement may take minutes and block its caller.
    reporter = threading.Thread(target=report, name="regrow-upgrade", daemon=True)
    reporter.start()
    try:
        yield steps()
    finally:
        ended.set()
        reporter.join()
