"""A PostgreSQL URL, taken apart so that its password is in one place and is never shown."""

import math
import re
import zlib
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from regrow.storage.errors import StoreError

DEFAULT_SCHEMA = "regrow"
# Long enough to ride out a stalled event loop. A killed process is noticed without it.
DEFAULT_LEASE_SECONDS = 15.0

_HOST = r"(?:\[[\w:.%]+\]|[\w.%-]*)(?::\d{1,5})?"
_PLACE = re.compile(rf"{_HOST}(?:,{_HOST})*(?:/[^/]*)?")


@dataclass(frozen=True)
class Address:
    name: str
    dsn: str = field(repr=False)
    password: str | None = field(repr=False)
    schema: str
    lease: float

    @property
    def key(self) -> int:
        """Keeps this store's advisory locks and notices apart from any other's."""
        return zlib.crc32(f"regrow/{self.schema}".encode()) >> 1

    @property
    def channel(self) -> str:
        return f"regrow_{self.key}"


def parse(url: str) -> Address:
    # Not urlsplit: a password with a bare "/", "#" or "@" would come out as the host or the path.
    head, *query = re.split(r"\?(?=\w+=|$)", url.partition("://")[2], maxsplit=1)
    credentials, _, place = head.rpartition("@")
    if not _PLACE.fullmatch(place):
        raise StoreError(
            "The store's URL is not of the form postgresql://user:password@host:port/database. "
            "Percent-encode any special characters in it."
        )
    user, _, password = credentials.partition(":")
    options = dict(pair.partition("=")[::2] for pair in "".join(query).split("&") if pair)
    password = options.pop("password", password)
    schema = unquote(options.pop("schema", DEFAULT_SCHEMA))
    base = f"postgresql://{quote(user, safe='%') + '@' if user else ''}{place}"
    if not 0 < len(schema.encode(errors="replace")) <= 63 or not schema.isprintable():
        raise StoreError(f"The schema of {base} must be a name of 1 to 63 bytes, not {schema!r}.")
    lease = _seconds(options.pop("lease", str(DEFAULT_LEASE_SECONDS)), base)
    rest = "&".join(f"{name}={value}" for name, value in options.items())
    return Address(
        name=base if schema == DEFAULT_SCHEMA else f"{base}?schema={schema}",
        dsn=f"{base}?{rest}" if rest else base,
        password=unquote(password) or None,
        schema=schema,
        lease=lease,
    )


def _seconds(text: str, name: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0.5 <= seconds <= 3600:
        raise StoreError(f"The lease of {name} must be from 0.5 to 3600 seconds, not {text!r}.")
    return seconds
