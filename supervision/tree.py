"""Builds live nodes from declarations. Every address exists before anything starts."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from regrow.actors.cell import Cell
from regrow.actors.errors import ResourceExhausted
from regrow.actors.node import RUNNING, Node, Parent, failed_start
from regrow.actors.settings import ChildSpec, Options
from regrow.actors.system import System
from regrow.supervision.policy import UNLIMITED
from regrow.supervision.pool import PoolNode
from regrow.supervision.service import ServiceActor, ServiceCell
from regrow.supervision.specs import Child, Pool, Service, Spec, check_children
from regrow.supervision.supervisor import SupervisorNode

DEEPEST = 100  # levels of actors below actors; stopping them recurses
_NO_TIME_LIMIT = Options("temporary", None)


class Root(SupervisorNode):
    def __init__(self, system: System, children: Sequence[Spec]) -> None:
        super().__init__(system, None, "", _NO_TIME_LIMIT, UNLIMITED)
        self.declare([build(self, child) for child in children])

    @property
    def path(self) -> str:
        return ""

    def emit(self, *_: object, **__: object) -> None:
        pass  # it is the runtime, which is no actor


class ChildSupervisor(Root):
    """The children that one instance of an actor has started. They appear directly below it."""

    forgets_ended = True  # no handle could start one again, or remove it

    def __init__(self, owner: Cell) -> None:
        SupervisorNode.__init__(self, owner.system, None, "", _NO_TIME_LIMIT, UNLIMITED)
        self.parent: Parent = owner  # type: ignore[assignment]
        self.ordered = True  # it goes down only with its owner, which needs no notice
        self.phase = RUNNING  # it has nothing to start
        above = owner.parent
        while not isinstance(above, ChildSupervisor) and isinstance(above, Node):
            above = above.parent
        self.depth: int = above.depth + 1 if isinstance(above, ChildSupervisor) else 1
        if self.depth > DEEPEST:
            raise ResourceExhausted(
                f"Actors may be nested {DEEPEST} deep, and {owner.path} is at that limit."
                " Spawn from an actor higher up."
            )

    @property
    def path(self) -> str:
        return self.parent.path

    async def add(self, child: ChildSpec) -> None:
        await add(self, cast(Spec, child))


async def add(parent: SupervisorNode, spec: Spec) -> None:
    """Start `spec`, last in order. A start that fails or is cancelled leaves nothing."""
    check_children([spec], parent.path or "The runtime")
    await parent.name_freed(spec.name)
    parent.check_open(spec.name)
    parent.members[spec.name] = child = build(parent, spec)
    starting = parent.start_by_request(child, forget=True)
    if starting is not None and (error := await parent.first_start(child, starting)) is not None:
        raise failed_start(child, error)


def build(parent: SupervisorNode, spec: Spec) -> Node:
    system = parent.system
    if isinstance(spec, Child):
        return Cell(system, parent, spec.name, spec._factory, spec._options)
    if isinstance(spec, Service):
        main = partial(ServiceActor, spec._main)
        return ServiceCell(system, parent, spec.name, main, spec._options)
    if isinstance(spec, Pool):
        return PoolNode(system, parent, spec)
    supervisor = SupervisorNode(system, parent, spec.name, spec._options, spec._policy)
    supervisor.declare([build(supervisor, child) for child in spec._children])
    return supervisor
