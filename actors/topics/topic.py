"""Topics and their events, as users declare and see them."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Generic, Literal, TypeAlias, TypedDict, TypeVar, Unpack, get_args

from regrow.actors.settings import check_name
from regrow.actors.topics.catalog import Catalog
from regrow.actors.units import Duration, check_options, seconds
from regrow.storage.codec import Codecs
from regrow.storage.errors import DefinitionError
from regrow.storage.table import check_text
from regrow.storage.tables.topics import EventRow, TopicRow

Start: TypeAlias = Literal["beginning", "end"] | int | datetime

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True)


@dataclass(frozen=True)
class Event(Generic[_T_co]):
    """One entry in the log of a durable topic, or of an event-sourced actor.

    `id` is the same on every delivery, for the outside world to de-duplicate by. `type` names the
    payload's class. `position` rises along the log: with gaps in a topic, and by one from 1 in an
    actor's own history. `key` is the one given to `publish`, or that of the event-sourced actor
    that emitted it.
    """

    id: str
    type: str
    time: datetime
    position: int
    payload: _T_co
    key: str | None = None


class TopicOptions(TypedDict, total=False):
    durable: bool
    keep: Duration | None
    drop_unread: bool


class Topic(Generic[_T]):
    """A named, typed stream of events, declared as `Topic[Placed | Paid]("orders")`.

    - `durable`: by default it is an ordered log in the store, which a `Subscription` reads. With
      `False` nothing is stored. Either way, events go to actors that have called `ctx.subscribe`.
    - `keep`: how long its events last; the runtime's `keep` by default, and `None` for ever.
    - `drop_unread`: prune old events even if a subscription has yet to read them.
    """

    def __init__(self, name: str, **options: Unpack[TopicOptions]) -> None:
        check_name(name, "A Topic")
        check_text(name, "A topic's name", 255)
        owner = f"Topic {name!r}"
        check_options(options, owner, TopicOptions.__annotations__)
        self._name = name
        self._durable = bool(options.get("durable", True))
        if not self._durable and len(options) > 1:
            raise DefinitionError(f"{owner} is not durable, so it has no events to keep or drop.")
        keep = None
        if "keep" in options:
            given = options["keep"]
            keep = math.inf if given is None else seconds(given, f"The keep of {owner}")
        self._row = TopicRow(name, keep, int(bool(options.get("drop_unread"))))

    @property
    def name(self) -> str:
        """What the store calls it."""
        return self._name

    @cached_property
    def _catalog(self) -> Catalog:
        # Python sets `__orig_class__` only after `__init__`.
        declared = get_args(getattr(self, "__orig_class__", None))
        return Catalog(declared[0] if declared else Any, f"topic {self._name!r}")

    def _event(self, codecs: Codecs, row: EventRow) -> Event[_T]:
        payload = self._catalog.decode(codecs, row.type, row.payload, row.position)
        time = datetime.fromtimestamp(row.time, UTC)
        return Event(row.id, row.type, time, row.position, payload, row.key)

    def __repr__(self) -> str:
        return f"<topic {self._name}>"


def check_topic(topic: object, user: str, *, durable: bool = False) -> None:
    if not isinstance(topic, Topic):
        raise DefinitionError(f"{user} was given {topic!r}. Give a Topic[...]('name').")
    if durable and not topic._durable:
        raise DefinitionError(
            f"{user} needs a durable topic, and {topic.name!r} is in memory only."
            " An actor hears that one through ctx.subscribe()."
        )


def check_event_key(key: str | None, user: str) -> None:
    if key is not None:
        check_text(key, f"The key of {user}")


def check_start(start: object, what: str) -> None:
    if isinstance(start, datetime):
        if start.utcoffset() is None:
            raise DefinitionError(f"{what} is {start}, which has no time zone. Give it one.")
    elif start not in ("beginning", "end") and not (type(start) is int and 0 <= start < 2**63):
        raise DefinitionError(
            f"{what} is {start!r}. Give 'beginning', 'end', an event's position or a datetime."
        )
