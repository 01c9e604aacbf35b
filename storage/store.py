"""What regrow needs from a database."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from regrow.storage.batch import Batch
from regrow.storage.table import Key, Query, Row, Table

Sync: TypeAlias = Literal["full", "normal"]
StoreNotice: TypeAlias = Literal["mail", "members", "streams"]
Liveness: TypeAlias = Literal["alive", "unsure", "dead"]


class Member(NamedTuple):
    """A process that has joined the store."""

    pid: int
    host: str
    epoch: int
    shards: frozenset[int]
    client: bool
    liveness: Liveness  # "unsure" while it is given a moment to reconnect


class StoreSnapshot(Protocol):
    """The whole store as it was at one instant."""

    async def select(self, query: Query[Row]) -> list[Row]: ...

    async def serials(self) -> dict[str, int]:
        """The highest number that each serial table has ever given out."""


class StoreLoader(Protocol):
    """One long transaction that fills an empty store."""

    async def add(self, table: Table[Row], rows: Sequence[Row]) -> None: ...

    async def advance(self, serials: Mapping[str, int]) -> None:
        """Make each serial table go on from above the given number."""


class Store(Protocol):
    """A database. Any call may raise `StoreError`, or `StoreUnavailable` if worth repeating."""

    @property
    def name(self) -> str:
        """How messages refer to it. Never holds a password."""

    @property
    def polled(self) -> bool:
        """Whether notices can be missed, so that members must also look now and then."""

    async def open(self) -> None: ...

    async def close(self) -> None:
        """Let go of every thread, connection and lock. Harmless if it is not open."""

    async def format(self) -> int:
        """The format that the store has at this moment."""

    async def commit(self, batch: Batch) -> None:
        """Apply all of `batch` or none of it. One commit runs at a time.

        After `join`, it raises `Fenced` unless this member is still listed. Giving it the latest
        batch again, because the answer was lost, applies nothing twice. Text that the database
        cannot hold is escaped; any other value that does not fit raises `BatchRefused`.
        """

    async def get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]: ...

    async def select(self, query: Query[Row]) -> list[Row]: ...

    async def count(self, query: Query[Any], by: Sequence[str] = ()) -> dict[Key, int]:
        """How many rows match, for each value of the columns `by`. With none, `{(): total}`."""

    async def join(self, *, client: bool) -> int:
        """Become a member, in place of any earlier membership, and return the new epoch."""

    async def enlist(self, *, if_needed: bool) -> None:
        """Stop being a client. With `if_needed`, only if every member is one."""

    async def resign(self) -> None:
        """Become a client, which keeps its shards until it frees them."""

    async def leave(self) -> None:
        """Give up the membership, with its shards and unread replies."""

    def valid(self) -> bool:
        """Whether the other members are sure to take this one for alive."""

    def listen(self, callback: Callable[[StoreNotice], None] | None) -> None:
        """While a member, call back soon after anyone changes the inbox, members or streams."""

    async def members(self) -> list[Member]:
        """Every listed member, oldest first."""

    async def evict(self, epochs: Collection[int]) -> None:
        """Fence members that were found dead, free their shards and clear their replies."""

    async def claim(self, shards: Collection[int]) -> None:
        """Take those of `shards` that have no owner. `members` tells which they were."""

    async def free(self, shards: Collection[int]) -> None: ...

    def snapshot(self) -> AbstractAsyncContextManager[StoreSnapshot]:
        """A view that later commits do not change, and that does not hold them up."""

    def load(self) -> AbstractAsyncContextManager[StoreLoader]:
        """Commits on leaving, or leaves nothing behind on an error."""

    async def check(self) -> list[str]:
        """What the database itself finds wrong with its structure."""

    async def compact(self) -> bool:
        """Give a little free space back to the file system. True if there is more to give."""
