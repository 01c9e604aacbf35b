"""State machines: durable actors whose state changes by a table."""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, ClassVar, Generic, TypeVar, cast

from regrow.actors.actor import DurableActor
from regrow.actors.durable.cell import DurableCell
from regrow.actors.durable.state_store import specialise, type_argument
from regrow.actors.errors import InvalidTransition as InvalidTransition
from regrow.actors.interrupt import enter
from regrow.actors.machines.chart import TIMEOUT, Chart, Transition, label_of, name_of
from regrow.actors.machines.moves import TIMED_OUT, Moves
from regrow.actors.policies import Budget, Mailbox
from regrow.actors.units import Duration
from regrow.storage.codec import pack, readable
from regrow.storage.errors import DefinitionError
from regrow.storage.tables.histories import TRANSITIONS, TransitionRow

_S = TypeVar("_S")
_E = TypeVar("_E")


@dataclass(frozen=True)
class TransitionRecord:
    """One move of a machine, numbered from 1. It holds names, so it outlasts changes to the code.

    `event` is `"timeout"` for a timeout, and `payload` is the event in its JSON form.
    """

    number: int
    time: datetime
    source: str
    event: str
    target: str
    payload: Any


def _record(row: TransitionRow) -> TransitionRecord:
    time, payload = datetime.fromtimestamp(row.time, UTC), readable(row.payload)
    return TransitionRecord(row.number, time, row.source, row.event, row.target, payload)


class Machine(DurableActor[_S], Generic[_S, _E]):
    """A durable actor that moves between states, declared as `class Order(Machine[Status, Act])`.

    States and events are each an enum, or a union of Structs, which can carry data. The class body
    sets `initial`, `final` and `transitions`. Defining it fails if two rows are ambiguous, if a
    state cannot be reached, or if no final state can be reached from one. A machine that never
    ends says so with `final = ()`.

    A machine begins with its first message. Its history is pruned once it has been in a final state
    for the runtime's `keep`; its state lasts until `Runtime.delete`.
    """

    initial: _S
    final: Collection[_S | type[_S]]
    transitions: Sequence[Transition]

    _regrow_state_store = Moves
    _regrow_chart: ClassVar[Chart]
    _regrow_state: ClassVar[Any]
    _regrow_events: ClassVar[Any]

    def __init_subclass__(
        cls,
        *,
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
        states, events = type_argument(cls, Machine, 0), type_argument(cls, Machine, 1)
        if isinstance(states, TypeVar) or isinstance(events, TypeVar):
            if hasattr(cls, "transitions"):
                raise DefinitionError(
                    f"{cls.__name__} does not name its states and events."
                    f" Write `class {cls.__name__}(Machine[YourStates, YourEvents])`."
                )
            return
        cls._regrow_chart = Chart(cls, states, events)
        cls._regrow_state, cls._regrow_events = states, events
        specialise(cls, Machine, "fire", {"event": events, "return": states})
        specialise(cls, Machine, "current", {"return": states})

    @classmethod
    def mermaid(cls) -> str:
        """The table as a Mermaid state diagram."""
        return cls._regrow_chart.mermaid()

    async def fire(self, event: _E) -> _S:
        """Take the transition for `event`, and return the new state. Raises `InvalidTransition`."""
        chart, source, label = self._regrow_chart, label_of(self.state), label_of(event)
        rows = chart.rows(source, label)
        for row in rows:
            if row._guard is None or enter(row._guard, (self.state, event), {}):
                codec = self._moves().codecs.value(self._regrow_events, type(self))
                await self._take(row, event, codec.encode(event, f"The event of {row!r}"))
                return self.state
        state, name, allowed = name_of(source), name_of(label), chart.allowed(source)
        why = f"no guard lets this {name} through" if rows else f"{name} does not apply"
        rest = f"It takes {', '.join(allowed) or 'no events'}."
        text = f"{self.ctx.me.path} is {state}, where {why}. {rest}"
        raise InvalidTransition(text, state, name, allowed)

    async def current(self) -> _S:
        """The state that it is in."""
        return self.state

    async def history(self, after: int = 0, limit: int = 1_000) -> list[TransitionRecord]:
        """A page of its transitions, oldest first, from beyond the number `after`."""
        return [_record(row) for row in await self._moves().history(TRANSITIONS, after, limit)]

    async def _timed_out(self, length: int) -> None:
        if length == self._moves().length:  # else it is a dead letter from an earlier stay
            for row in self._regrow_chart.rows(label_of(self.state), TIMEOUT):
                await self._take(row, row._after, pack(None))

    async def _take(self, row: Transition, event: object, payload: bytes) -> None:
        made: Any = None
        target = row._target
        if row._action is not None:
            made = enter(row._action, (self.state, event), {})
            made = await made if inspect.isawaitable(made) else made
        if made is None:
            stays = target is row._source
            made = self.state if stays else target() if isinstance(target, type) else target
        elif label_of(made) is not target:
            raise DefinitionError(
                f"The action of {row!r} returned {made!r}. Return a {name_of(target)}, or None."
            )
        self.state = cast(_S, made)
        self._moves().note(row, payload)

    def _moves(self) -> Moves:
        return cast(Moves, DurableCell.of(self.ctx._cell).state_store)


# Stored mail needs a name that counts as a message, and users are not to send this one.
setattr(Machine, TIMED_OUT, Machine._timed_out)
