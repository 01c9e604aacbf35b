"""What processes and runs say to the allocator, and what it answers. Part of the store's format.

Messages of different processes may overtake each other. That is safe, since each permit has an id
of its own, and whoever is granted a permit that they do not want releases it.
"""

from collections.abc import Iterable
from typing import TypeAlias

from msgspec import Struct

from regrow.actors.policies import Limit
from regrow.storage.table import shard_of
from regrow.storage.tables.limits import LimitRow, PermitRow

KIND = "@limits"  # of the allocator's durable address
SHARD = shard_of(KIND, "")
PERMIT = "permit"  # the command by which a run gets a `RunGrant`


def joined(limits: Iterable[Limit]) -> str:
    """How the names of limits that are taken together are stored."""
    return "\n".join([limit.name for limit in limits])


def names_in(joined: str | None) -> list[str]:
    return joined.split("\n") if joined else []


class _Message(Struct, array_like=True, tag=True):
    pass


class Declare(_Message):
    limit: LimitRow


class AskPermit(_Message):
    permit: PermitRow


class Adopt(_Message):
    """A permit that a run was granted is for one of its steps, so it passes to the process."""

    id: str
    epoch: int


class Narrow(_Message):
    """A permit that is held is from here on for these of its limits alone."""

    id: str
    limits: str


class Started(_Message):
    """The permit has made all the starts that it will, at these times."""

    id: str
    times: list[float]


class Release(_Message):
    """It also withdraws a permit that is still waited for."""

    id: str
    unused: bool  # otherwise the starts that it has not reported count as made


class HoldBack(_Message):
    name: str
    group: str
    seconds: float


class Grant(_Message):
    id: str
    starts: int  # 0 if no rate counts them
    reusable: bool


class Recall(_Message):
    """Somebody waits, so a reusable permit is to come back as soon as it is not in use."""

    id: str


class RunGrant(Struct):
    id: str
    limits: str


ToAllocator: TypeAlias = Declare | AskPermit | Adopt | Narrow | Started | Release | HoldBack
ToProcess: TypeAlias = Grant | Recall
