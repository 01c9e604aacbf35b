"""From what a user typed to a store."""

import logging
import os
import re
from typing import cast
from urllib.parse import unquote

from regrow.storage.errors import DefinitionError, StoreError
from regrow.storage.older import AnyFormat
from regrow.storage.sqlite import address
from regrow.storage.store import Store, Sync

# A driver's name after "+" is how SQLAlchemy spells the same URLs. pathlib halves the "//".
_URL = re.compile(r"\s*(?:jdbc:)?([a-z][a-z0-9]+)(?:\+\w+)?:(//?)(.*)", re.I | re.S)
_PASSWORD = re.compile(r"[\s;?&](ssl)?(password|pwd)\s*=", re.I)
_FILE_NAME = re.compile(r"(?!jdbc:)[^/]*\.(db3?|sqlite3?)", re.I)
_SERVER = re.compile(r"://|(?<!^.):.*@|^\W*(jdbc|postgres(ql)?(\+\w+)?):", re.I)
_KEYWORD = re.compile(r"""(?:^|[\s;"'])(\w+)\s*=""")
# A string with one of these, among its KEY=VALUE pairs, is for a server.
_SERVER_KEYWORDS = {"host", "hostaddr", "dbname", "service", "server", "database", "password"}
# A variable that was not expanded, a line read with its end, or nearly ":memory:".
_MISTAKE = re.compile(r"^\$(\w+$|\{)|[\0\r\n]|^\s*$|^\W*:memory\b", re.I)
_WAY_OUT = (
    "Give the path of a SQLite file, ':memory:', or a URL such as "
    "postgresql://user:password@host:port/database."
)

log = logging.getLogger("regrow.store")


def is_connection_string(text: str) -> bool:
    """Whether `text` was meant for a database server, and so must not be shown or name a file."""
    if _PASSWORD.search(text):
        return True
    if os.path.isdir(os.path.dirname(os.path.expanduser(text))):
        return False
    keywords = _KEYWORD.findall(text.lower())
    is_file_name = _FILE_NAME.fullmatch(text)
    if _SERVER_KEYWORDS.intersection(keywords):
        return len(keywords) > 1 or not is_file_name
    return bool(_SERVER.search(text)) and not is_file_name


def make_store(
    location: str | os.PathLike[str],
    *,
    sync: Sync = "full",
    create: bool = True,
    read_only: bool = False,
) -> Store:
    """The store at a path, a URL or libpq's "host=... dbname=...", not yet open.

    Without `create`, or with `read_only`, opening it neither makes nor upgrades a store.
    """
    if sync not in ("full", "normal"):
        raise DefinitionError(f"sync must be 'full' or 'normal', not {sync!r}.")
    if not isinstance(location, str | os.PathLike):
        raise DefinitionError(f"A store is a path or a URL, not a {type(location).__name__}.")
    text, create = os.fsdecode(location), create and not read_only
    if (path := _existing_file(text)) is None and (url := _postgres_url(text)) is not None:
        store = _postgres(url, sync, create, read_only)
    else:
        store = _sqlite(path or _path(text), sync, create, read_only)
    return store if create else cast(Store, AnyFormat(store))


def _existing_file(text: str) -> str | None:
    """An odd name that is a file already, for an earlier release took every name literally."""
    is_url = re.match(r"\s*sqlite\S*:/", text, re.I)
    path = unquote(address.SCHEME.sub("", text)) if is_url else text
    if path == ":memory:" or not os.path.isfile(os.path.expanduser(path)):
        return None
    if _PASSWORD.search(path):
        raise StoreError(
            "There is a SQLite file whose name is the store's whole connection string, password "
            "included. It may hold your data. Rename it, and give its new path or move its data "
            "with `regrow copy`."
        )
    if is_connection_string(path):
        log.warning(
            "The store looks like a connection string, but is taken for the SQLite file that has "
            "that name. To use a server, rename the file and move its data with `regrow copy`."
        )
    return path


def _postgres_url(text: str) -> str | None:
    if (url := _URL.match(text)) and url[1].lower() in ("postgres", "postgresql"):
        # The prefix is kept, for JDBC means something else by ssl=true.
        jdbc = "jdbc:" if text.lstrip().lower().startswith("jdbc:") else ""
        return f"{jdbc}postgresql://{url[3].strip()}"
    if not (keyword := re.match(r"\s*(\w+)\s*=", text)) or not is_connection_string(text):
        return None

    from regrow.storage.postgres.address import from_keywords
    from regrow.storage.postgres.options import KEYWORDS

    return from_keywords(text) if keyword[1] in {*KEYWORDS, "schema", "lease"} else None


def _path(text: str) -> str:
    if address.SCHEME.match(text) or text.startswith("file:"):
        text = address.path_of(text)
    elif (url := _URL.match(text)) and url[2] == "//":
        raise StoreError(f"regrow has no store for {url[1].lower()}:// URLs. {_WAY_OUT}")
    if is_connection_string(text):
        raise StoreError(
            f"The store looks like a connection string that regrow cannot read. {_WAY_OUT}"
        )
    if text != ":memory:" and _MISTAKE.search(text):
        raise StoreError(f"{text!r} is not a store. {_WAY_OUT}")
    return text


def _sqlite(path: str, sync: Sync, create: bool, read_only: bool) -> Store:
    from regrow.storage.sqlite.threaded import FileStore, MemoryStore

    if path == ":memory:":
        return MemoryStore()
    return FileStore(os.path.expanduser(path), sync=sync, create=create, read_only=read_only)


def _postgres(url: str, sync: Sync, create: bool, read_only: bool) -> Store:
    try:
        from regrow.storage.postgres.store import PostgresStore
    except ModuleNotFoundError as error:
        if error.name != "asyncpg":
            raise
        raise StoreError("A PostgreSQL store needs asyncpg: pip install asyncpg") from None
    return PostgresStore(url, sync=sync, create=create, read_only=read_only)
