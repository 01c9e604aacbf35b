"""Opening a SQLite file: refusing what is not ours, creating it, and bringing it up to date."""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from regrow.storage.errors import StoreError, StoreMissing
from regrow.storage.migrations import check_format, current_format
from regrow.storage.sqlite import schema
from regrow.storage.sqlite.database import LOCK_WAIT_SECONDS, WAL_LIMIT_BYTES, Database
from regrow.storage.sqlite.errors import code_of, foreign
from regrow.storage.sqlite.files import StoreFiles
from regrow.storage.sqlite.presence import FilePresence, members_folder
from regrow.storage.store import Sync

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
            if schema.read_format(connection, name) == 0 and size and logged:
                raise foreign(name, "another application's database")
        except UnicodeDecodeError:
            pass
        except sqlite3.DatabaseError as error:
            if code_of(error) != sqlite3.SQLITE_CORRUPT:  # as it may look in mid-checkpoint
                raise
    if not read_only and not os.access(path, os.W_OK):
        raise StoreError(f"The store {name} is read-only. Give this user permission to write it.")


@contextmanager
def _opening(
    path: Path, name: str, parameter: Callable[[StoreFiles], str]
) -> Iterator[tuple[Database, StoreFiles]]:
    """A connection that is closed again if the rest of the opening fails."""
    files, connection = StoreFiles(path, name), None
    try:
        files.refuse_mismatched()
        connection = _connect(f"{path.as_uri()}?{parameter(files)}")
        # Whichever connection closes last checkpoints. On macOS a plain fsync lets the drive
        # reorder that with the reuse of the log.
        connection.execute("PRAGMA checkpoint_fullfsync = ON")
        yield Database(connection, name, files), files
    except BaseException:
        files.close(connection)
        raise


def open_for_writing(
    path: Path, name: str, *, sync: Sync, create: bool, cancelled: Callable[[], bool]
) -> Database:
    """Without `create`, a store is neither made nor upgraded."""
    _inspect(path, name, create=create, read_only=False)
    mode = "mode=rwc" if create else "mode=rw"
    with _opening(path, name, lambda _: mode) as (database, files):
        connection = database.connection
        found = schema.read_format(connection, name)
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        if found == 0:
            if not create:
                raise foreign(name, "empty")
            schema.create(database, current_format())
        schema.check_columns(connection, name)
        if create or found == current_format():
            database.execute_waiting("PRAGMA journal_mode = WAL")
        # This opens the log, while SQLite still waits for locks itself.
        found = schema.read_format(connection, name)
        files.attach(connection, writing=True)
        if create and found < current_format():
            schema.upgrade(database, FilePresence(path).alive, cancelled)
        connection.executescript(
            f"PRAGMA synchronous = {sync}; PRAGMA fullfsync = {sync == 'full'};"
            f"PRAGMA journal_size_limit = {WAL_LIMIT_BYTES}; PRAGMA cache_size = -16384;"
            "PRAGMA temp_store = MEMORY; PRAGMA secure_delete = FAST; PRAGMA busy_timeout = 0"
        )
    return database


def open_for_reading(path: Path, name: str, *, read_only: bool) -> Database:
    _inspect(path, name, create=False, read_only=True)

    def parameter(files: StoreFiles) -> str:
        # Only a connection that may write removes the log's files when it is the last to close.
        if not os.path.exists(files.log):
            # No process has the store open. Files that this user could not remove again would
            # keep the store's owner from writing.
            writable = os.access(path.parent, os.W_OK) and os.access(path, os.W_OK)
            return "mode=rw" if writable else "immutable=1"
        # Beside a member that has lost its locks, it would wrongly take itself for the last.
        unsure = read_only and members_folder(path).exists() and not files.held_by_regrow()
        return "mode=ro" if unsure else "mode=rw"

    with _opening(path, name, parameter) as (database, files):
        connection = database.connection
        connection.execute("PRAGMA query_only = ON")
        found = schema.read_format(connection, name)
        if found == 0:
            raise foreign(name, "empty")
        check_format(name, found, read_only=True)
        files.attach(connection, writing=False)
        if read_only:
            schema.check_columns(connection, name)
    return database


def open_backup(path: Path, name: str, number: int) -> Database:
    """A new store of that format. It has no log, so each commit leaves all of it in the file."""
    database = Database(_connect(path.as_uri()), name)
    try:
        database.connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        schema.create(database, number)
    except BaseException:
        database.close()
        raise
    return database


def open_in_memory(name: str, original: Database | None = None) -> Database:
    """A new store, or a copy of `original`."""
    database = Database(_connect(":memory:"), name)
    if original is None:
        schema.create(database, current_format())
    else:
        original.connection.backup(database.connection)
    return database
