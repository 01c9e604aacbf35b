"""A machine's table of transitions: checking it, looking a move up in it, and drawing it."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import timedelta
from enum import Enum
from typing import Any, Protocol, TypeAlias, TypeVar

from regrow.actors.topics.catalog import class_of, members_of
from regrow.actors.units import positive_seconds
from regrow.storage.errors import DefinitionError

_S = TypeVar("_S")
_E = TypeVar("_E")
_T = TypeVar("_T")
_V_co = TypeVar("_V_co", covariant=True)

Label: TypeAlias = Enum | type  # what the table calls a state or an event
TIMEOUT = timedelta  # the label of the event that no one sends


# With `type[_S] | _S`, mypy cannot tell which side a class is meant for, and infers nothing.
class _Member(Protocol[_V_co]):
    """A member of the enum `_V_co`."""

    @property  # type: ignore[misc]
    def __class__(self) -> type[_V_co]: ...  # type: ignore[override]
    @property
    def _name_(self) -> str: ...


class _Span(Protocol[_V_co]):
    """A `timedelta`, which `_V_co` then stands for."""

    def __abs__(self) -> _V_co: ...
    def total_seconds(self) -> float: ...


class Transition:
    """One row of a `Machine`'s table: in `source`, `event` leads to `target`.

    Each of the three is an enum's member or a class. In place of the event, a `timedelta` is the
    state's timeout: how long the machine may stay there.

    `guard(state, event)` says whether the row applies; of several rows, the first that does is
    taken. `action(state, event)` runs within the transaction, and reaches other actors through
    `context()`. Where `target` is a class with fields to fill, the action returns the new state.
    """

    def __init__(
        self,
        source: type[_S] | _Member[_S],
        event: type[_E] | _Member[_E] | _Span[_E],
        target: type[_T] | _Member[_T],
        *,
        guard: Callable[[_S, _E], bool] | None = None,
        action: Callable[[_S, _E], Awaitable[_T | None]] | None = None,
    ) -> None:
        self._after = event if isinstance(event, timedelta) else None
        self._source: Any = source
        self._event: Any = event if self._after is None else TIMEOUT
        self._target: Any = target
        self._guard: Callable[[Any, Any], bool] | None = guard
        self._action: Callable[[Any, Any], Awaitable[Any]] | None = action
        if guard is not None and (not callable(guard) or inspect.iscoroutinefunction(guard)):
            raise DefinitionError(f"The guard of {self!r} must be a plain function.")
        if action is not None and not callable(action):
            raise DefinitionError(f"The action of {self!r} must be an `async def`.")
        if self._after is not None:
            positive_seconds(self._after, f"The timeout of {self!r}")
            if guard is not None:
                raise DefinitionError(f"{self!r} is a timeout, which takes no guard.")

    def __repr__(self) -> str:
        names = ", ".join(map(name_of, (self._source, self._event, self._target)))
        return f"Transition({names})"


def label_of(value: object) -> Label:
    return value if isinstance(value, Enum) else type(value)


def name_of(label: object) -> str:
    if label is TIMEOUT:
        return "timeout"
    return label.name if isinstance(label, Enum) else getattr(label, "__name__", repr(label))


def mermaid_text(label: str) -> str:
    """Names stay text: all that Mermaid or HTML could read as syntax becomes an entity."""
    return re.sub(r"[^\w .,:/-]", lambda found: f"#{ord(found[0])};", label)


def _labels(annotation: Any, owner: type) -> Iterator[Label]:
    for kind in map(class_of, members_of(annotation, owner)):
        if not isinstance(kind, type) or kind.__module__ in ("builtins", "typing", "datetime"):
            raise DefinitionError(
                f"{owner.__name__} has {name_of(kind)} among its states or events."
                " Make them enums or Structs, as in Machine[Status, Pay | Ship]."
            )
        yield from kind if issubclass(kind, Enum) else (kind,)


def _key(label: object) -> int:
    """The members of two `IntEnum`s can be equal, so labels go by identity."""
    return id(label)


def _reach(starts: Iterable[Label], edges: list[tuple[Label, Label]]) -> set[int]:
    reached = set(map(_key, starts))
    while more := {_key(end) for start, end in edges if _key(start) in reached} - reached:
        reached |= more
    return reached


class Chart:
    def __init__(self, kind: Any, state_type: Any, event_type: Any) -> None:
        self.owner = owner = kind.__name__
        for name in ("initial", "final", "transitions"):
            if not hasattr(kind, name):
                raise DefinitionError(f"The machine {owner} must set `{name}` in its class body.")
        self.states = list(_labels(state_type, kind))
        self.events = list(_labels(event_type, kind))
        if isinstance(kind.initial, type):
            raise DefinitionError(f"{owner}.initial is a class. Give {name_of(kind.initial)}().")
        self.initial = self._known(label_of(kind.initial), self.states, "state")
        final = kind.final
        final = [final] if isinstance(final, Enum) or not isinstance(final, Iterable) else final
        self.final = {_key(self._known(each, self.states, "state")) for each in final}
        self.transitions: list[Transition] = list(kind.transitions)
        self._rows: dict[int, dict[int, list[Transition]]] = {_key(s): {} for s in self.states}
        for transition in self.transitions:
            self._add(transition)
        self._check_paths()

    def rows(self, state: Label, event: Label) -> list[Transition]:
        return self._rows[_key(state)].get(_key(event), [])

    def allowed(self, state: Label) -> list[str]:
        return [name_of(event) for event in self.events if self.rows(state, event)]

    def timeout(self, state: Label) -> timedelta | None:
        return next((row._after for row in self.rows(state, TIMEOUT)), None)

    def is_final(self, state: Label) -> bool:
        return _key(state) in self.final

    def _known(self, label: Any, known: list[Label], what: str) -> Label:
        if not any(label is each for each in known):
            hint = " For a timeout, give a timedelta." if isinstance(label, int | float) else ""
            raise DefinitionError(
                f"{self.owner} has no {what} {name_of(label)}."
                f" Its {what}s are {', '.join(map(name_of, known))}.{hint}"
            )
        return label  # type: ignore[no-any-return]

    def _add(self, row: Transition) -> None:
        owner = self.owner
        if not isinstance(row, Transition):
            raise DefinitionError(f"{owner}.transitions holds {row!r}. Give a Transition(...).")
        self._known(row._source, self.states, "state")
        self._known(row._target, self.states, "state")
        if row._after is None:
            self._known(row._event, self.events, "event")
        if self.is_final(row._source):
            raise DefinitionError(f"In {owner}, {row!r} leaves a final state. Remove one or other.")
        earlier = self._rows[_key(row._source)].setdefault(_key(row._event), [])
        for other in earlier:
            if other._guard is None or other._guard is row._guard:
                cure = "Keep one." if row._after else "Give the first a guard of its own."
                raise DefinitionError(f"In {owner}, {other!r} and {row!r} are ambiguous. {cure}")
        earlier.append(row)
        if isinstance(row._target, type) and row._action is None and row._target is not row._source:
            try:
                row._target()
            except Exception as error:
                raise DefinitionError(
                    f"In {owner}, {row!r} cannot make its target: {error}."
                    " Give it an action that returns the new state."
                ) from None

    def _check_paths(self) -> None:
        edges = [(row._source, row._target) for row in self.transitions]
        reached = _reach([self.initial], edges)
        if lost := [name_of(each) for each in self.states if _key(each) not in reached]:
            raise DefinitionError(
                f"In {self.owner}, no transitions lead from {name_of(self.initial)} to"
                f" {', '.join(lost)}. Add one, or remove the state."
            )
        ending = _reach(filter(self.is_final, self.states), [(to, start) for start, to in edges])
        trapped = [name_of(each) for each in self.states if _key(each) not in ending]
        if trapped and self.final:  # with none, it is meant to go on for ever
            raise DefinitionError(
                f"In {self.owner}, no final state can be reached from {', '.join(trapped)}."
                " Add a transition, or list a state in `final`."
            )

    def mermaid(self) -> str:
        ids = {_key(state): f"s{number}" for number, state in enumerate(self.states)}
        lines = [f'state "{mermaid_text(name_of(s))}" as {ids[_key(s)]}' for s in self.states]
        lines.append(f"[*] --> {ids[_key(self.initial)]}")
        for row in self.transitions:
            text = name_of(row._event) if row._after is None else f"after {_span(row._after)}"
            if row._guard is not None:
                text += f" if {_title(row._guard, 'guarded')}"
            if row._action is not None:
                text += f" / {_title(row._action, 'action')}"
            source, target = ids[_key(row._source)], ids[_key(row._target)]
            lines.append(f"{source} --> {target}: {mermaid_text(text).replace(':', '#58;')}")
        lines += [f"{ids[_key(state)]} --> [*]" for state in self.states if self.is_final(state)]
        return "stateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines)


def _title(function: object, otherwise: str) -> str:
    name: str = getattr(function, "__name__", "")
    return name if name.isidentifier() else otherwise


def _span(after: timedelta) -> str:
    seconds = after.total_seconds()
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds % size == 0:
            return f"{seconds / size:g} {unit}"
    return f"{seconds:g} s"
