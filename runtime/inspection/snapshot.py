"""One process as it was a moment ago. Other processes read these records from the store."""

from datetime import datetime

from msgspec import Struct


class TreeLine(Struct):
    """An actor or supervisor, or a heading over entities or runs, or those that were left out.

    `cpu` is a share of one core, and includes everything below the line.
    """

    path: str
    name: str
    kind: str  # an actor's role, or "entities", "workflow" or "more"
    depth: int
    state: str = ""
    restarts: int = 0
    queued: int = 0
    cpu: float = 0.0
    count: int | None = None  # how many a heading, or a "more", stands for
    message: str | None = None  # the one that it is handling
    error: str | None = None  # why it last went down
    troubled: bool = False  # it, or one below it, crashed lately; or it is down or far behind


class Incident(Struct):
    """A crash, or a dead letter that is kept only in memory. `time` is that of its last repeat."""

    time: datetime
    kind: str
    path: str
    message: str | None
    text: str
    site: str | None = None
    count: int = 1
    first: datetime | None = None  # if it has been repeated
    similar: int = 0  # more of the same cause, in other actors or words, which are not listed


class ProcessSnapshot(Struct):
    taken: datetime
    cpu: float  # of the whole process, as a share of one core
    lag: float  # the most that the event loop was late, in seconds
    tree: list[TreeLine]  # parents first
    crashes: list[Incident]
    dead_letters: list[Incident]
    opened: dict[str, int] | None = None  # as it was asked for, if the process understands that
