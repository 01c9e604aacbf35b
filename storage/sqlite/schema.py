"""A store's tables in a SQLite database: recognising, checking, creating and upgrading them."""

import sqlite3
import time
from collections.abc import Callable, Iterable

from regrow.storage import migrations
from regrow.storage.formats import all_tables_of
from regrow.storage.sql import SQLITE
from regrow.storage.sqlite.database import Database
from regrow.storage.sqlite.errors import damaged, foreign

APPLICATION_ID = int.from_bytes(b"rgrw")


def read_format(connection: sqlite3.Connection, name: str) -> int:
    """The store's format, or 0 for a database with nothing in it."""
    [(application, found, objects)] = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchall()
    if application != APPLICATION_ID and (application or found or objects):
        raise foreign(name, "another application's database")
    if found < 0 or (objects and not found):
        raise damaged(name, f"its format number is {found}")
    migrations.check_format(name, found)
    return int(found)


def check_columns(connection: sqlite3.Connection, name: str) -> None:
    """A changed bit can leave valid SQL, and SQLite reads an unknown column's name as its value."""
    # One statement, so that an upgrade cannot come between the format and the columns.
    rows = connection.execute(
        "SELECT user_version, m.name, group_concat(c.name || ' ' || c.type || ' ' || c.pk) "
        "FROM pragma_user_version, sqlite_master AS m, pragma_table_info(m.name) AS c "
        "WHERE m.type = 'table' AND m.rootpage GROUP BY m.name"  # a virtual table has no page
    ).fetchall()
    stored = {table: set(columns.split(",")) for _, table, columns in rows}
    for table in all_tables_of(rows[0][0] if rows else 1):
        for position, (column, kind, _) in enumerate(table.columns.values(), 1):
            declared = f"{column} {SQLITE.types[kind]} {position if position <= table.key else 0}"
            if declared not in stored.get(table.name, ()):
                raise damaged(name, f"the column {table.name}.{column} is missing or changed")


def create(database: Database, number: int) -> None:
    database.execute_waiting("PRAGMA auto_vacuum = INCREMENTAL")
    with database.transaction() as connection:
        # Read under the lock, since another process may have just done the same.
        if read_format(connection, database.name) == 0:
            _apply(connection, migrations.creation(number, SQLITE), number)


def upgrade(
    database: Database, alive: Callable[[int], bool], cancelled: Callable[[], bool]
) -> None:
    """One transaction, under the lock that a process needs in order to join."""
    # A first look without the lock, which a busy or paused process may not give up.
    members = database.members(alive)
    if database.format() == migrations.current_format():
        return
    migrations.require_unused(database.name, members)
    database.connection.set_progress_handler(cancelled, 100_000)
    warned = time.monotonic()
    # Nothing but an upgrade keeps regrow's lock on an older store, so there is no time limit.
    while database.format() != migrations.current_format() and not cancelled():
        if database.write_lock is None or database.write_lock.acquire():
            database.exclusively(lambda database: _upgrade(database, alive))
            break
        if time.monotonic() > warned + migrations.PROGRESS_SECONDS:
            migrations.log.warning("Waiting for another process to upgrade %s.", database.name)
            warned = time.monotonic()
        time.sleep(0.01)
    database.connection.set_progress_handler(None, 0)


def _upgrade(database: Database, alive: Callable[[int], bool]) -> None:
    name, current = database.name, migrations.current_format()
    with database.transaction() as connection:
        if (found := read_format(connection, name)) == current:
            return
        members = database.members(alive)
        migrations.require_unused(name, members)
        with migrations.upgrading(name, found, SQLITE) as statements:
            _apply(connection, statements, current)
        # One whose lock file was deleted only looks dead, and must commit nothing more.
        database.delete_members([member.epoch for member in members])
    migrations.log.info("The store %s has been upgraded to format %d.", name, current)


def _apply(connection: sqlite3.Connection, statements: Iterable[str], number: int) -> None:
    for sql in statements:
        connection.execute(sql)
    connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    connection.execute(f"PRAGMA user_version = {number}")
