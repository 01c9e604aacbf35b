"""What metrics and alerts are told. Both listen to the same reports."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from regrow.actors.cell import Cell
from regrow.actors.events import ActorEvent
from regrow.actors.node import Node
from regrow.storage.errors import Rejected
from regrow.workflows.execution.observing import RunEvent

ResultLabel: TypeAlias = Literal["ok", "rejected", "error", "cancelled"]


@dataclass
class Census:
    """The actors in memory, apart from runs and steps."""

    actors: Counter[str] = field(default_factory=Counter)  # by `label_of`
    queued: Counter[str] = field(default_factory=Counter)
    deep: dict[str, int] = field(default_factory=dict)  # the mailboxes worth a look, by path


class MonitorListener:
    """It is called in the middle of regrow's own work, so it only takes note."""

    def handled(self, actor: str, message: str, outcome: ResultLabel, seconds: float) -> None:
        """A message has been handled."""

    def happened(self, event: ActorEvent) -> None:
        """Something has gone wrong with an actor, or it has restarted."""

    def progressed(self, event: RunEvent) -> None:
        """A run or one of its steps has started or ended."""

    def committed(self, seconds: float, writes: int) -> None:
        """The store has confirmed a batch."""

    def lagged(self, seconds: float) -> None:
        """A timer on the event loop ran this late."""

    def counted(self, census: Census) -> None:
        """The actors have been counted."""

    def tick(self) -> None:
        """About a second has passed."""

    async def read_store(self) -> None:
        """Look at the runs in the store."""


def outcome_of(error: BaseException | None) -> ResultLabel:
    return "ok" if error is None else "rejected" if isinstance(error, Rejected) else "error"


def outcome_of_step(event: RunEvent) -> ResultLabel:
    return "cancelled" if event.status == "cancelled" else outcome_of(event.error)


def label_of(node: Node) -> str:
    """What it has in common with others of its kind. Keys and spawned names have no bound."""
    if not isinstance(node, Cell) or node.role == "service":
        return node.name
    kind = node.settings.kind
    return "other" if kind is None else kind.__name__
