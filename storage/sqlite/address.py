"""The file that a sqlite: or file: URL names."""

import re
from urllib.parse import parse_qsl, unquote

from regrow.storage.errors import StoreError

SCHEME = re.compile(r"^\s*sqlite3?(\+\w+)?:/{0,3}", re.I)

# These tune a connection of SQLAlchemy's or of `sqlite3`'s, and say nothing about the data.
_IGNORED = {
    "cached_statements",
    "check_same_thread",
    "detect_types",
    "isolation_level",
    "timeout",
    "uri",
}
_DEFAULTS = {("mode", "rwc"), ("cache", "private")}


def path_of(url: str) -> str:
    """A path, or ":memory:"."""
    path, *query = re.split(r"\?(?=\w+=)", url, maxsplit=1)
    path = SCHEME.sub("", path)
    if path.startswith("file:"):
        path = re.sub(r"^file:(//(localhost)?(?=/))?", "", path)
        if path.startswith("//"):
            raise StoreError("A file: URL cannot name a host. Give the path of a local file.")
    options = set(parse_qsl("".join(query), keep_blank_values=True))
    if ("mode", "memory") in options:
        path = ":memory:"
    for name, value in sorted(options - _DEFAULTS - {("mode", "memory")}):
        if name not in _IGNORED:
            shown = f"{name}={value}" if name in ("mode", "cache") else name
            raise StoreError(
                f"regrow cannot honour the option {shown!r} of a SQLite URL. Leave it out, or give "
                "just the file's path or ':memory:'."
            )
    return unquote(path)
