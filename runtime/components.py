"""What one open runtime is made of, for those who watch it. `Assembly` starts and stops it."""

from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from regrow.actors.durable.services import DurableServices
from regrow.actors.node import Node
from regrow.actors.system import System
from regrow.runtime.plan import Plan
from regrow.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine


class Subsystem(Protocol):
    """Work that lives outside the supervision tree, and uses what is in it: runs, for one."""

    def nodes(self) -> list[Node]:
        """Its live actors, parents first."""

    async def stop(self) -> None:
        """Start nothing more, and wait for what is running. The tree is still up."""

    def kill_overdue(self) -> None:
        """The shutdown time is over: make `stop` return."""


@dataclass(eq=False, repr=False)
class Components:
    plan: Plan
    system: System
    scheduler: Scheduler
    services: DurableServices | None = None  # if there is a store
    engine: "Engine | None" = None  # likewise
    parts: list[Subsystem] = field(default_factory=list)  # they stop in reverse order
    cleanup: AsyncExitStack = field(default_factory=AsyncExitStack)  # after the last actor
