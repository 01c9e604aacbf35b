"""An actor's wait for a child to start, in a form that deadlock detection can follow."""

from contextlib import ExitStack

from regrow.actors.ambient import beside, current
from regrow.actors.cell import Cell
from regrow.actors.directory import walk
from regrow.actors.node import STARTING, Latch, MaybeError, Node
from regrow.actors.ref import wait_until
from regrow.actors.waits import Wait


class _StartWait(Wait):
    """One actor's part in the start of a supervisor. It is over once that actor has started."""

    __slots__ = ("attempt",)
    attempt: int

    def needs_target(self) -> bool:
        target = self.target
        return (
            target.phase is STARTING and target.attempt == self.attempt and super().needs_target()
        )


async def started(child: Node, starting: Latch) -> MaybeError:
    """The outcome of a start that has just begun."""
    sender = current.get()
    if isinstance(child, Cell) or sender is None or beside.get():
        return await wait_until(child, starting)
    future = starting.future()
    with ExitStack() as waits:
        for node in walk(child):
            if isinstance(node, Cell):
                wait = _StartWait(sender._cell, node, future, None)
                wait.attempt = node.attempt + 1
                waits.enter_context(wait)
        return await future
