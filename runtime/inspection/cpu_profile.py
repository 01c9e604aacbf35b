"""The CPU time of each actor's handlers. The scheduler keeps one only while somebody looks.

Sampling from a thread would be free, but that thread gets the GIL when the loop polls, which is
just when no handler runs.
"""

from collections import defaultdict
from collections.abc import Callable
from time import thread_time
from typing import Any

from regrow.actors.cell import Cell
from regrow.actors.node import Node

MOST_ACCOUNTS = 100_000
_FLEETING = ("run", "step")


def account_of(node: Node) -> object:
    """Runs and steps go by path, so that the profile keeps no finished one's result alive."""
    return node.path if node.role in _FLEETING else node


class CpuProfile:
    def __init__(self) -> None:
        self.actors: dict[object, float] = {}
        self.workflows: defaultdict[str, float] = defaultdict(float)

    def turns(self, step: Callable[[Cell], Any]) -> Callable[[Cell], Any]:
        """`step`, charged to the cell that it is given."""
        return lambda cell: self.charge(cell, step, cell)

    def charge(self, cell: Cell, work: Callable[..., Any], *args: Any) -> Any:
        # Read first, since a cell that ends leaves its parent.
        account = account_of(cell)
        workflow = cell.labels.get("workflow") if cell.role in _FLEETING else None
        began = thread_time()
        try:
            return work(*args)
        finally:
            spent = thread_time() - began
            if account in self.actors or len(self.actors) < MOST_ACCOUNTS:
                self.actors[account] = self.actors.get(account, 0.0) + spent
            if workflow is not None:
                self.workflows[str(workflow)] += spent
