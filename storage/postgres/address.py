"""A PostgreSQL URL, taken apart so that its password is in one place and is never shown."""

import math
import re
import zlib
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, unquote_plus

from regrow.storage.errors import StoreError
from regrow.storage.postgres.options import KEYWORDS, ConnectionOptions, understand

DEFAULT_SCHEMA = "regrow"
# Long enough to ride out a stalled event loop. Only behind a pooler is a kill noticed by it.
DEFAULT_LEASE_SECONDS = 15.0

_NEVER_QUOTED = ("password", "sslpassword", "options")
_HOST = r"(?:\[[\w:.%-]+\]|[\w.%-]*)(?::\d{1,5})?"
_PLACE = re.compile(rf"({_HOST}(?:,{_HOST})*)(?:/([^/]*))?")
_OPTION = re.compile(r"([\w.]+)=(.*)", re.S)
_PASSWORD = re.compile(r"\b(ssl)?(password|pwd)\s*=", re.I)
_KEYWORD = re.compile(r"\s*(\w+)\s*=\s*(?:'((?:\\.|[^\\'])*)'|(?!')((?:\\.|[^\\\s])*))\s*", re.S)


@dataclass(frozen=True)
class Address:
    name: str
    password: str | None = field(repr=False)
    schema: str
    lease: float
    options: ConnectionOptions = field(repr=False)

    @property
    def key(self) -> int:
        """Keeps this store's advisory locks and notices apart from any other's."""
        return zlib.crc32(f"regrow/{self.schema}".encode()) >> 1

    @property
    def channel(self) -> str:
        return f"regrow_{self.key}"


def parse(url: str) -> Address:
    # Not urlsplit: a password with a bare "/", "#" or "@" would come out as the host or the path.
    head, *query = re.split(r"\?(?=[\w.]+=|$)", url.partition("://")[2], maxsplit=1)
    credentials, _, place = head.rpartition("@")
    pairs = [_OPTION.fullmatch(pair) for pair in "".join(query).split("&") if pair]
    raw = {pair[1]: pair[2] for pair in pairs if pair}
    if hosts := [pair[2] for pair in pairs if pair and pair[1] == "host"]:
        raw["host"] = ",".join(hosts)  # SQLAlchemy lists several as host=a:1&host=b:2
    parts = _PLACE.fullmatch(place)
    # In "user:1234?a=b@host", what looks like a port and an option is a password.
    split_password = not {"@", "/"} & set(head) and any(
        "@" in value for option, value in raw.items() if option not in ("user", "password")
    )
    if not parts or not all(pairs) or split_password or "\0" in unquote(url):
        raise StoreError(
            "The store's URL is not of the form postgresql://user:password@host:port/database"
            "?option=value. Percent-encode any special characters in it."
        )
    user, _, password = credentials.partition(":")
    # After a wrong separator or an empty variable, it is part of a name that messages quote.
    quoted = (value for option, value in raw.items() if option not in _NEVER_QUOTED)
    if any(map(_PASSWORD.search, (password, *map(unquote, (user, place, *quoted))))):
        raise StoreError(
            "The store's URL has password= inside another of its parts. Put ? before the first "
            "option and & between options, leave none empty, and percent-encode special characters."
        )
    password = unquote(raw.pop("password", password))
    schema = unquote(raw.pop("schema", DEFAULT_SCHEMA))
    base = f"postgresql://{quote(user, safe='%') + '@' if user else ''}{place}"
    if not 0 < len(schema.encode(errors="replace")) <= 63 or not schema.isprintable():
        raise StoreError(f"The schema of {base} must be a name of 1 to 63 bytes, not {schema!r}.")
    lease = _seconds(raw.pop("lease", str(DEFAULT_LEASE_SECONDS)), base)
    given = {option: unquote_plus(value) for option, value in raw.items()}
    if "database" in given:
        given.setdefault("dbname", given.pop("database"))
    if url.startswith("jdbc:") and given.get("ssl") == "true":  # libpq verifies nothing for it
        given.setdefault("sslmode", "verify-full")
    main = {"user": user, "dbname": parts[2], "host": parts[1]}
    given |= {option: unquote(value) for option, value in main.items() if value}
    name = base if schema == DEFAULT_SCHEMA else f"{base}?schema={schema}"
    options = understand(given, name)
    return Address(name, password or options.password, schema, lease, options)


def from_keywords(text: str) -> str:
    """The URL for libpq's other form, such as `host=db dbname=shop password='a b'`."""
    given, position = {}, 0
    while position < len(text):
        pair = _KEYWORD.match(text, position)
        # An unknown word may be the second half of a password, so it is not quoted.
        if not pair or pair[1] not in (*KEYWORDS, "schema", "lease"):
            raise StoreError(
                f"The store's connection string has no option that libpq knows at character "
                f"{position + 1}. Write option=value, with single quotes around a value that has "
                "spaces, or give a postgresql:// URL."
            )
        given[pair[1]] = re.sub(r"\\(.)", r"\1", pair[2] or pair[3] or "", flags=re.S)
        position = pair.end()
    given = {option: quote(value, safe=",", errors="replace") for option, value in given.items()}
    user, place = given.pop("user", ""), given.pop("host", "")
    if place and "," not in place + given.get("port", "") and given.get("port", "").isdigit():
        place = f"[{place}]" if "%3A" in place else place
        place += f":{given.pop('port')}"
    head = f"postgresql://{user}@{place}/{given.pop('dbname', '')}"
    return f"{head}?{'&'.join(f'{option}={value}' for option, value in given.items())}"


def _seconds(text: str, name: str) -> float:
    try:
        seconds = float(text.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0.5 <= seconds <= 3600:
        raise StoreError(f"The lease of {name} must be from 0.5 to 3600 seconds, not {text!r}.")
    return seconds
