"""Opening a SQLite file: refusing what is not ours, creating it, and bringing it up to date."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from regrow.storage.errors import StoreError, StoreMissing
from regrow.storage.migrations import check_format, current_format, upgrade
from regrow.storage.sql import SQLITE
from regrow.storage.sqlite.database import LOCK_WAIT_SECONDS, WAL_LIMIT_BYTES, Database
from regrow.storage.sqlite.errors import code_of, foreign
from regrow.storage.store import Sync

APPLICATION_ID = int.from_bytes(b"rgrw")
SMALLEST_DATABASE_BYTES = 512


def _connect(uri: str) -> sqlite3.Connection:
    if sqlite3.sqlite_version_info < (3, 33):
        raise StoreError(
            f"regrow needs SQLite 3.33 or later, and this Python has {sqlite3.sqlite_version}."
        )
    return sqlite3.connect(
        uri,
        uri=True,
        timeout=LOCK_WAIT_SECONDS,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
    )


def _format(connection: sqlite3.Connection, name: str) -> int:
    """The store's format, or 0 for a database with nothing in it."""
    [(application, found, objects)] = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchall()
    if application != APPLICATION_ID and (application or found or objects):
        raise foreign(name, "another application's database")
    check_format(name, found)
    return int(found)


def _migrate(database: Database) -> None:
    with database.transaction() as connection:
        # Read under the lock, since another process may have just done the same.
        for sql in upgrade(_format(connection, database.name), SQLITE):
            connection.execute(sql)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {current_format()}")


def _inspect(path: Path, name: str, *, create: bool, read_only: bool) -> None:
    """Refuse a path that will not do, without changing or creating anything."""
    if path.is_dir():
        raise StoreError(f"The store {name} is a folder. Give the path of a file in it.")
    if not path.parent.is_dir():
        raise StoreError(
            f"The store {name} cannot be opened: the folder {path.parent} does not exist. Check "
            "the path, or create the folder."
        )
    if not path.exists():
        if not create:
            raise StoreMissing(f"There is no store at {name}. Check the path.")
        if not os.access(path.parent, os.W_OK):
            raise StoreError(
                f"The store {name} cannot be created: the folder {path.parent} is read-only."
            )
        return
    logged = os.path.exists(f"{path}-wal")
    size = path.stat().st_size
    if not path.is_file() or 0 < size < SMALLEST_DATABASE_BYTES:
        raise foreign(name, "not a SQLite database")
    # "immutable" takes no lock and replays no log. Reading the header with open() would do too,
    # but closing that file would drop the locks of every connection in this process.
    with closing(_connect(f"{path.as_uri()}?immutable=1")) as connection:
        try:
            # A store has its tables before it has a log.
            if _format(connection, name) == 0 and size and logged:
                raise foreign(name, "another application's database")
        except sqlite3.DatabaseError as error:
            if code_of(error) != sqlite3.SQLITE_CORRUPT:  # as it may look in mid-checkpoint
                raise
    if not read_only and not os.access(path, os.W_OK):
        raise StoreError(f"The store {name} is read-only. Give this user permission to write it.")


def open_for_writing(path: Path, name: str, *, sync: Sync, create: bool) -> Database:
    _inspect(path, name, create=create, read_only=False)
    connection = _connect(f"{path.as_uri()}?mode={'rwc' if create else 'rw'}")
    database = Database(connection, name, f"{path}-wal")
    try:
        found = _format(connection, name)
        if found == 0:
            if not create:
                raise foreign(name, "empty")
            database.insist("PRAGMA auto_vacuum = INCREMENTAL")
        if found < current_format():
            _migrate(database)
        database.insist("PRAGMA journal_mode = WAL")
        _format(connection, name)  # opens the log while SQLite still waits for locks itself
        connection.executescript(
            f"PRAGMA synchronous = {sync}; PRAGMA fullfsync = {sync == 'full'};"
            f"PRAGMA journal_size_limit = {WAL_LIMIT_BYTES}; PRAGMA cache_size = -16384;"
            "PRAGMA temp_store = MEMORY; PRAGMA secure_delete = FAST; PRAGMA busy_timeout = 0"
        )
    except BaseException:
        database.close()
        raise
    return database


def open_for_reading(path: Path, name: str) -> Database:
    _inspect(path, name, create=False, read_only=True)
    # Only a connection that may write removes the log's files when it is the last to close.
    # Where they cannot even be made, no process has the store open.
    frozen = not os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-wal")
    connection = _connect(f"{path.as_uri()}?{'immutable=1' if frozen else 'mode=rw'}")
    try:
        connection.execute("PRAGMA query_only = ON")
        found = _format(connection, name)
        if found == 0:
            raise foreign(name, "empty")
        check_format(name, found, read_only=True)
    except BaseException:
        connection.close()
        raise
    return Database(connection, name)


def open_in_memory(name: str, original: Database | None = None) -> Database:
    """A new store, or a copy of `original`."""
    database = Database(_connect(":memory:"), name)
    if original is None:
        database.insist("PRAGMA auto_vacuum = INCREMENTAL")
        _migrate(database)
    else:
        original.connection.backup(database.connection)
    return database
