"""One actor's wait for another, recorded so that a wait which can never end is ended."""

import asyncio
from typing import TYPE_CHECKING, Any, TypeVar

from regrow.actors.errors import ActorCrashed, ActorStopped
from regrow.actors.node import DOWN, RUNNING, STARTING, STOPPING, Node

if TYPE_CHECKING:
    from regrow.actors.cell import Cell
    from regrow.actors.mailbox import Message

_T = TypeVar("_T")


class Wait:
    """`sender` waits on `future` for `target` to answer or admit `message`, or to start or stop."""

    __slots__ = ("sender", "target", "future", "message")

    def __init__(
        self, sender: "Cell", target: "Cell", future: asyncio.Future[Any], message: "Message | None"
    ) -> None:
        self.sender = sender
        self.target = target
        self.future = future
        self.message = message

    def __enter__(self) -> None:
        sender, target = self.sender, self.target
        if sender.waits is None:
            sender.waits = {}
        if target.awaited is None:
            target.awaited = {}
        sender.waits[self] = target.awaited[self] = None
        if (target.held is not None or target.phase is not RUNNING) and self.fail_if_hopeless():
            return
        # A cycle needs a way out of the target and a way into the sender.
        if (target.waits or target.phase is not RUNNING) and (
            sender.awaited or sender.phase is STARTING
        ):
            sender.system.deadlocks.suspect(self)

    def __exit__(self, *exc_info: object) -> None:
        assert self.sender.waits is not None and self.target.awaited is not None
        del self.sender.waits[self], self.target.awaited[self]

    def redirect(self, heir: "Cell") -> None:
        """Its message has been moved to the mailbox of `heir`."""
        self.__exit__()
        self.target = heir
        self.__enter__()

    def needs_target(self) -> bool:
        """False once it is answered, even if the answer is held back until a commit."""
        message, target = self.message, self.target
        if self.future.done():
            return False
        return message is None or target.message is message or target.holds(message)

    def fail(self, error: BaseException) -> bool:
        """End the wait with `error`, and take its message back, unless that is being handled."""
        if self.future.done() or not (self.message is None or self.target.withdraw(self.message)):
            return False
        self.future.set_exception(error)
        return True

    def fail_if_hopeless(self) -> bool:
        """The target takes no message until the sender moves on, so neither ever could."""
        target = self.target
        blocker = _kept_down_by(target)
        node: object = self.sender
        while self.message is not None and isinstance(node, Node):
            if node is blocker or (target.held is not None and node.held is target.held):
                return self.fail(ActorCrashed(f"{target.path} is being restarted."))
            if node is target and target.phase is STOPPING:
                return self.fail(ActorStopped(f"{target.path} is stopping."))
            node = node.parent
        return False


def _kept_down_by(node: Node) -> Node | None:
    """The node whose actors must all stop waiting before `node` can start."""
    while node.phase is DOWN and isinstance(parent := node.parent, Node):
        if parent.keeps_down(node):
            return parent
        if (earlier := parent.holding_up(node)) is not None and earlier.phase is STOPPING:
            return earlier  # it was stopped as it started, and those after it wait for that to end
        node = parent
    return None


def fail_hopeless(target: "Cell") -> None:
    for wait in list(target.awaited or ()):
        wait.fail_if_hopeless()
