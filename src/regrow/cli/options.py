"""The options and kinds of argument that commands share."""

import asyncio
import getpass
import os
import re
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import TypeVar

import click

from regrow.runtime.inspection.pages import Cursor
from regrow.runtime.inspection.visiting import VisitorKeys, reading, writing
from regrow.storage.codec import MAX_BYTES
from regrow.storage.errors import EncodingError, StoreError, StoreMissing, StoreUnavailable
from regrow.storage.store import Store
from regrow.storage.writer import Writer
from regrow.workflows.store.wording import as_datetime

_T = TypeVar("_T")

_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3_600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
    "ms": 0.001,
}
_PART = r"(\d{1,12}(?:\.\d+)?)\s*([a-z]+)\s*"


def _given_store(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    for given in (value, ctx.find_root().params.get("store")):
        if given is not None:
            return given
    return os.environ.get("REGROW_STORE") or None


def require_store(store: str | None) -> str:
    if store is None:
        raise click.UsageError("Name the store: give --store PATH or URL, or set REGROW_STORE.")
    return store


_STORE_HELP = (
    "A SQLite file or a postgresql:// URL. Its keys, if any, go in REGROW_KEY. [env: REGROW_STORE]"
)
optional_store = click.option(
    "--store", metavar="PATH|URL", help=_STORE_HELP, callback=_given_store
)
store_option = click.option(
    "--store",
    metavar="PATH|URL",
    help=_STORE_HELP,
    callback=lambda *given: require_store(_given_store(*given)),
)
create_option = click.option(
    "--create", is_flag=True, help="Create the store that is given, if it does not exist."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
at_option = click.option(
    "--at",
    type=click.FloatRange(-1e15, 1e15),
    metavar="POSITION",
    help="As printed with --after. It keeps the position when that one has been pruned.",
)
limit_option = click.option(
    *("-n", "--limit"),
    type=click.IntRange(1, 10_000),
    default=100,
    show_default=True,
    help="The most to list.",
)


def cursor(after: str | None, at: float | None) -> Cursor:
    if at is not None and after is None:
        raise click.UsageError("--at goes with --after. Give both, as the last page printed them.")
    return Cursor(after, at=at)


def duration(text: str) -> float:
    """Seconds, from such as "90s", "7d" or "1h 30min"."""
    spelled = text.strip().lower()
    parts = re.findall(_PART, spelled) if re.fullmatch(f"(?:{_PART})+", spelled) else []
    if spelled != "0" and not (parts and all(unit in _SECONDS for _, unit in parts)):
        raise ValueError(f"{text!r} is not a length of time. Give one such as 90s, 12h or 7d.")
    return float(sum(float(number) * _SECONDS[unit] for number, unit in parts))


def seconds(text: str) -> float:
    """As `duration`, but a bare number will do."""
    return duration(f"{text}s" if re.fullmatch(r"[\d.]+", text) else text)


def moment(text: str) -> datetime:
    """So long ago, or an ISO 8601 time, which is in UTC unless it says otherwise."""
    try:
        return as_datetime(time.time() - duration(text))
    except ValueError:
        pass
    try:
        given = datetime.fromisoformat(text.strip().removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"{text!r} is not a time. Give one such as 2h or 2025-03-01.") from None
    return given if given.tzinfo else given.replace(tzinfo=as_datetime(0).tzinfo)


def json_argument(text: str) -> object:
    """JSON itself, "-" for standard input, or a file's path, with or without "@" before it."""
    from regrow.runtime.admin.commands import parse_json

    if text == "-":
        return parse_json(sys.stdin.buffer.read(MAX_BYTES + 1), "The standard input")
    if not text.startswith("@"):
        try:
            return parse_json(os.fsencode(text), "The value")
        except EncodingError:
            if not (os.path.exists(text) or text.endswith(".json")):
                raise
    path = os.path.expanduser(text.removeprefix("@"))
    try:
        with open(path, "rb") as file:
            return parse_json(file.read(MAX_BYTES + 1), f"The file {path}")
    except OSError as error:
        raise click.ClickException(f"The file {path} cannot be read: {error.strerror}.") from None


def operator() -> str:
    """Who gives an order, for its audit record."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = "unknown"
    return f"{user}@{socket.gethostname()}"


def read(
    location: str, work: Callable[[Store], Awaitable[_T]], keys: VisitorKeys = "REGROW_KEY"
) -> _T:
    async def visit() -> _T:
        async with reading(location, keys) as store:
            return await work(store)

    return asyncio.run(visit())


def write(location: str, work: Callable[[Writer], Awaitable[_T]]) -> _T:
    async def visit() -> _T:
        async with writing(location) as writer:
            return await work(writer)

    return asyncio.run(visit())


def check_exists(location: str, *, create: bool) -> bool:
    """Whether there is a store. Without `create` a missing one is refused, as a likely typo."""
    try:
        read(location, lambda store: store.members())
    except StoreMissing as error:
        if not create:
            raise click.ClickException(f"{error} To start a new one, add --create.") from None
        return False
    except StoreUnavailable:
        raise
    except StoreError:
        pass  # it may be empty; the runtime that opens it will judge
    return True
