"""SQLite's errors, in words that give the cause and the way out."""

import sqlite3

from regrow.storage.errors import StoreError, StoreUnavailable

# All that a call on a connection raises through no fault of its caller's.
FAILURES = (sqlite3.Error, OSError, OverflowError, UnicodeDecodeError, MemoryError)


def code_of(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def foreign(name: str, what: str) -> StoreError:
    return StoreError(
        f"{name} is not a regrow store: it is {what}. Give another path; the file is untouched."
    )


def damaged(name: str, how: object) -> StoreError:
    # SQLite quotes the damaged text, which may hold anything.
    shown = "".join(each if each.isprintable() else "?" for each in str(how)[:200])
    return StoreError(f"The store {name} is damaged: {shown}. Restore it from a backup.")


def busy() -> sqlite3.OperationalError:
    error = sqlite3.OperationalError("database is locked")
    error.sqlite_errorcode = sqlite3.SQLITE_BUSY
    return error


def explain(name: str, error: Exception) -> StoreError:
    if isinstance(error, UnicodeDecodeError):  # Python could not decode SQLite's own message
        return damaged(name, error.object.decode(errors="replace"))
    if isinstance(error, MemoryError):  # what Python makes of SQLITE_NOMEM
        return StoreUnavailable(f"The store {name} cannot be used: SQLite is out of memory.")
    if "decode to UTF-8" in str(error) or "unsupported file format" in str(error):
        return damaged(name, error)
    match code_of(error):
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED | sqlite3.SQLITE_PROTOCOL:
            return StoreUnavailable(
                f"The store {name} is locked by another connection. End that one's transaction."
            )
        case sqlite3.SQLITE_FULL:
            return StoreUnavailable(f"The store {name} cannot grow: the disk is full. Free space.")
        case sqlite3.SQLITE_IOERR:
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
            return damaged(name, error)
    if isinstance(error, OSError):
        return StoreError(f"The store {name} cannot be used: {error}.")
    return StoreError(f"The store {name} failed: {error}.")
