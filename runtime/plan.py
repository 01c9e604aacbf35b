"""A runtime's arguments, checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

from regrow.actors.actor import DurableActor
from regrow.actors.baggage import Variable
from regrow.actors.cell import class_behind
from regrow.actors.policies import Scheduling
from regrow.actors.units import check_type
from regrow.runtime.monitoring.options import Alerts, Metrics, Tracing
from regrow.storage.encryption.keys import Encryption
from regrow.storage.errors import DefinitionError
from regrow.supervision.specs import Child, Pool, Spec, Supervisor

if TYPE_CHECKING:
    from regrow.workflows.execution.observing import Observer
    from regrow.workflows.schedules.schedule import Schedule
    from regrow.workflows.specs import WorkflowSpec


@dataclass(frozen=True)
class Plan:
    children: Sequence[Spec]
    store: str | PathLike[str] | None
    workflows: Mapping[str, "WorkflowSpec"]
    entities: Mapping[str, type[DurableActor[Any]]]
    resources: Mapping[Any, object]
    capacity: Mapping[str, float]
    executors: Mapping[str, Executor]
    scheduling: Scheduling
    sync: Literal["full", "normal"]
    keep: float | None
    shutdown: float
    max_entities: int
    schedules: Mapping[str, "Schedule"]
    carry: Sequence[Variable] = ()
    metrics: Metrics | None = None
    tracing: Tracing | None = None
    alerts: Alerts | None = None
    encryption: Encryption | None = None
    observers: list["Observer"] = field(default_factory=list)  # of runs and their steps
    substitutes: dict[str, Callable[..., Any]] = field(default_factory=dict)  # fakes, by step name

    def __post_init__(self) -> None:
        for name, kind in (("metrics", Metrics), ("tracing", Tracing), ("alerts", Alerts)):
            if (given := getattr(self, name)) is not None:
                check_type(given, name, kind)
        if self.encryption is not None and not isinstance(self.encryption, Encryption):
            kind_given = type(self.encryption).__name__  # not its value, which may be the key
            raise DefinitionError(f"encryption is a {kind_given}. Give encryption=Encryption(key).")
        if self.store is None and not self.client:
            raise DefinitionError(
                'Workflows and durable actors need a store. Pass store="app.db" to Runtime, or'
                ' store=":memory:" in a test.'
            )

    @property
    def client(self) -> bool:
        """It has no durable work of its own, so it takes no shards."""
        return not (self.workflows or self.entities or _any_durable(self.children))


def _any_durable(children: Iterable[Spec]) -> bool:
    for child in children:
        if isinstance(child, Supervisor) and _any_durable(child._children):
            return True
        kind = class_behind(child._factory) if isinstance(child, Child | Pool) else None
        if kind is not None and issubclass(kind, DurableActor):
            return True
    return False


def check_collections(lists: Mapping[str, object], mappings: Mapping[str, object]) -> None:
    """Each is the runtime's arguments of that shape, by name."""
    for name, given in lists.items():
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise DefinitionError(f"{name} is {given!r}. Give a list, as in {name}=[...].")
    for name, given in mappings.items():
        if given is not None and not isinstance(given, Mapping):
            raise DefinitionError(f"{name} is {given!r}. Give a mapping, as in {name}={{...}}.")


def check_entity_class(kind: object) -> str:
    """Its name in the store."""
    if not isinstance(kind, type) or not issubclass(kind, DurableActor):
        raise DefinitionError(f"{kind!r} cannot be an entity. Give a subclass of DurableActor.")
    name: str = kind._regrow_stored.name
    return name


def entities_by_name(
    classes: Iterable[type[DurableActor[Any]]],
) -> dict[str, type[DurableActor[Any]]]:
    found: dict[str, type[DurableActor[Any]]] = {}
    for kind in classes:
        from regrow.actors.durable.state_store import state_type  # plain actors do without it

        name = check_entity_class(kind)
        state_type(kind)
        if found.setdefault(name, kind) is not kind:
            raise DefinitionError(
                f"Two entity classes are stored as {name!r}. Give one its own name:"
                f' `class {kind.__name__}(DurableActor[...], name="...")`.'
            )
    return found
