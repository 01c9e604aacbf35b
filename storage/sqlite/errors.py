"""SQLite's errors, in words that give the cause and the way out."""

import sqlite3

from regrow.storage.errors import StoreError, StoreUnavailable


def code_of(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def foreign(name: str, what: str) -> StoreError:
    return StoreError(
        f"{name} is not a regrow store: it is {what}. Give another path; the file is untouched."
    )


def explain(name: str, error: Exception) -> StoreError:
    match code_of(error):
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
            return StoreUnavailable(
                f"The store {name} is locked by another connection. End that one's transaction."
            )
        case sqlite3.SQLITE_FULL:
            return StoreUnavailable(f"The store {name} cannot grow: the disk is full. Free space.")
        case sqlite3.SQLITE_IOERR | sqlite3.SQLITE_NOMEM:
            return StoreUnavailable(
                f"The store {name} cannot be read or written: {error}. Check that the disk is "
                "sound, and neither full nor over a quota."
            )
        case sqlite3.SQLITE_READONLY:
            return StoreError(
                f"The store {name} is read-only. Writing needs permission for the file and for "
                "its folder."
            )
        case sqlite3.SQLITE_CANTOPEN:
            return StoreError(
                f"The store {name} cannot be opened. Check the permissions of the file and of its "
                "folder, and the limit on open files."
            )
        case sqlite3.SQLITE_NOTADB:
            return foreign(name, "not a SQLite database")
        case sqlite3.SQLITE_CORRUPT:
            return StoreError(f"The store {name} is damaged: {error}. Restore it from a backup.")
    if isinstance(error, OSError):
        return StoreError(f"The store {name} cannot be used: {error}.")
    return StoreError(f"The store {name} failed: {error}.")
