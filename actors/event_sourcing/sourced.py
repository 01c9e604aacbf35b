"""Event-sourced actors: durable actors whose state is the fold of the events that they emit."""

from datetime import UTC, datetime
from typing import Any, ClassVar, Generic, TypeVar, cast

from regrow.actors.actor import DurableActor
from regrow.actors.ambient import current, current_transaction
from regrow.actors.durable.cell import DurableCell
from regrow.actors.durable.state_store import specialise, type_argument
from regrow.actors.event_sourcing.folds import Folds, Sourcing
from regrow.actors.policies import Budget, Mailbox
from regrow.actors.topics.catalog import Catalog
from regrow.actors.topics.topic import Event, Topic, check_topic
from regrow.actors.units import Duration, whole
from regrow.storage.errors import DefinitionError, Rejected
from regrow.storage.tables.histories import ACTOR_EVENTS

_S = TypeVar("_S")
_E = TypeVar("_E")


class EventSourcedActor(DurableActor[_S], Generic[_S, _E]):
    """A durable actor whose handlers change `state` only through `emit`. `_S()` is the first state.

    A message writes its events, and the whole state only once in `snapshot_every` events (100).
    With the class option `topic`, each event is published too, in the same commit. Its events are
    never pruned. To change the state's class or `apply`, raise `version`: the state is then folded
    anew from the events, so there is nothing to migrate.
    """

    _regrow_state_store = Folds
    _regrow_sourcing: ClassVar[Sourcing] = Sourcing(Catalog(Any, ""), None, 100)

    def __init_subclass__(
        cls,
        *,
        topic: Topic[Any] | None = None,
        snapshot_every: int | None = None,
        name: str | None = None,
        version: int | None = None,
        idle: Duration | None = None,
        mailbox: Mailbox | None = None,
        budget: Budget | None = None,
        weight: int | None = None,
        **unknown: object,
    ) -> None:
        super().__init_subclass__(
            name=name,
            version=version,
            idle=idle,
            mailbox=mailbox,
            budget=budget,
            weight=weight,
            **unknown,
        )
        owner, (catalog, inherited, every) = cls.__name__, cls._regrow_sourcing
        if snapshot_every is not None:
            every = whole(snapshot_every, f"The snapshot_every of {owner}")
        if (topic := topic or inherited) is not None:
            check_topic(topic, owner, durable=True)
        state, events = (type_argument(cls, EventSourcedActor, n) for n in (0, 1))
        if not isinstance(state, TypeVar) and not isinstance(events, TypeVar):
            catalog = Catalog(events, owner)
            _check(cls, catalog, topic)
            paged = {"after": int, "limit": int, "return": list[Event[events]]}  # type: ignore[valid-type]
            specialise(cls, EventSourcedActor, "history", paged)
            specialise(cls, EventSourcedActor, "state_at", {"position": int, "return": state})
        cls._regrow_sourcing = Sourcing(catalog, topic, every)

    @staticmethod
    def apply(state: _S, event: _E) -> _S:
        """Return the state after `event`, from nothing but these two. It may change `state`."""
        raise NotImplementedError

    def emit(self, event: _E) -> None:
        """Apply `event` to `self.state` now. It is stored if the message commits."""
        if current.get() is not self.ctx or current_transaction() is None:
            raise DefinitionError(
                f"{type(self).__name__} can emit only in its own handlers. From a ctx.task, tell"
                " the actor a message that does."
            )
        self._folds().emit(self, event)

    async def history(self, after: int = 0, limit: int = 1_000) -> list[Event[_E]]:
        """A page of its events, oldest first, from beyond the position `after`."""
        folds, events = self._folds(), []
        for row in await folds.history(ACTOR_EVENTS, after, limit):
            time = datetime.fromtimestamp(row.time, UTC)
            events.append(Event(row.id, row.type, time, row.number, folds.decode(row), row.key))
        return events

    async def state_at(self, position: int) -> _S:
        """The state as it was after the event at `position`. At 0 it is the first state."""
        folds = self._folds()
        if not 0 <= position <= folds.length:
            raise Rejected(
                f"{self.ctx.me.path} has {folds.length} events, so there is no position {position}."
            )
        return cast(_S, await folds.state_at(position))

    def _folds(self) -> Folds:
        return cast(Folds, DurableCell.of(self.ctx._cell).state_store)


def _check(kind: Any, catalog: Catalog, topic: Topic[Any] | None) -> None:
    holder = next(base for base in kind.__mro__ if "apply" in vars(base))
    if holder is EventSourcedActor or not isinstance(
        vars(holder)["apply"], staticmethod | classmethod
    ):
        raise DefinitionError(
            f"{kind.__name__} needs a `@staticmethod def apply(state, event)` that returns the"
            " next state."
        )
    if topic is not None:
        for name, member in catalog.members.items():
            if topic._catalog.members.get(name) != member:
                raise DefinitionError(
                    f"{kind.__name__} emits {name}, which topic {topic.name!r} does not take."
                    " Add it to the topic's type."
                )
