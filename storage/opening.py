"""From what a user typed to a store."""

import os
import re
from urllib.parse import unquote

from regrow.storage.errors import DefinitionError, StoreError
from regrow.storage.store import Store, Sync


def make_store(
    location: str | os.PathLike[str],
    *,
    sync: Sync = "full",
    create: bool = True,
    read_only: bool = False,
) -> Store:
    """The store at a path, at ":memory:", or at a sqlite:/// or postgresql:// URL, not yet open."""
    if sync not in ("full", "normal"):
        raise DefinitionError(f"sync must be 'full' or 'normal', not {sync!r}.")
    if not isinstance(location, str | os.PathLike):
        raise DefinitionError(f"A store is a path or a URL, not a {type(location).__name__}.")
    text = os.fspath(location)
    create = create and not read_only
    # A driver's name after "+" is how SQLAlchemy spells the same URLs. pathlib halves the "//".
    if url := re.match(r"\s*([a-z][a-z0-9]+)(?:\+\w+)?:(//?)(.*)", text, re.I | re.S):
        scheme, slashes, rest = url[1].lower(), url[2], url[3]
        if scheme in ("postgres", "postgresql"):
            return _postgres(f"postgresql://{rest.strip()}", sync, create, read_only)
        if scheme == "sqlite":
            text = unquote(rest.removeprefix("/"))
        elif slashes == "//":
            raise StoreError(
                f"regrow has no store for {scheme}:// URLs. Give the path of a SQLite file, or a "
                "postgresql:// URL."
            )
    if not text.strip() or "\0" in text:
        raise StoreError(f"{text!r} is not a store. Give a file's path, ':memory:' or a URL.")

    from regrow.storage.sqlite.threaded import FileStore, MemoryStore

    if text == ":memory:":
        return MemoryStore()
    return FileStore(os.path.expanduser(text), sync=sync, create=create, read_only=read_only)


def _postgres(url: str, sync: Sync, create: bool, read_only: bool) -> Store:
    try:
        from regrow.storage.postgres.store import PostgresStore
    except ModuleNotFoundError as error:
        if error.name != "asyncpg":
            raise
        raise StoreError(
            "A PostgreSQL store needs asyncpg. Install regrow with its extra: regrow[postgres]."
        ) from None
    return PostgresStore(url, sync=sync, create=create, read_only=read_only)
