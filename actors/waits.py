"""One actor's wait for another, recorded so that a wait which can never end is ended."""

import asyncio
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any

from regrow.actors.clock import Cancellable, Clock
from regrow.actors.errors import ActorCrashed, ActorStopped, Deadlock
from regrow.actors.messages.message import Message
from regrow.actors.node import DOWN, RUNNING, STARTING, STOPPING, Node

if TYPE_CHECKING:
    from regrow.actors.cell import Cell

# A candidate is looked at whenever one of its handlers moves. Tasks that those started move
# unseen, so it is also looked at after doubling delays.
_FIRST_LOOK, _LAST_LOOK = 0.005, 600.0


class Wait:
    """`sender` waits on `future` for `target` to answer or admit `message`, or to start or stop."""

    __slots__ = ("sender", "target", "future", "message")

    def __init__(
        self, sender: "Cell", target: "Cell", future: asyncio.Future[Any], message: Message | None
    ) -> None:
        self.sender = sender
        self.target = target
        self.future = future
        self.message = message

    def __enter__(self) -> None:
        sender, target = self.sender, self.target
        if sender.waits is NO_WAITS or target.awaited is NO_WAITS:
            sender.track_waits_for(target)
        sender.waits[self] = target.awaited[self] = None
        if (target.held is not None or target.phase is not RUNNING) and self.fail_if_hopeless():
            return
        # A cycle needs a way out of the target and a way into the sender.
        if (target.waits or target.phase is not RUNNING) and (
            sender.awaited or sender.phase is STARTING
        ):
            sender.system.deadlocks.consider(self)

    def __exit__(self, *exc_info: object) -> None:
        del self.sender.waits[self], self.target.awaited[self]

    def redirect(self, heir: "Cell") -> None:
        """Its message has been moved to the mailbox of `heir`."""
        self.__exit__()
        self.target = heir
        self.__enter__()

    def needs_target(self) -> bool:
        """False once it is answered, even if the answer waits for a commit, or is a `Reply`."""
        message, target = self.message, self.target
        if self.future.done():
            return False
        return message is None or target.message is message or target.holds(message)

    def fail(self, error: BaseException, owed: Container[object] = ()) -> bool:
        """End the wait with `error`, and take its message back, unless that is being handled.

        `owed` are the askers whose message has been handled, and who wait for a `Reply`.
        """
        message, target = self.message, self.target
        if self.future.done() or (message is not None and target.message is message):
            return False
        if not (message is None or self.future in owed or target.withdraw(message)):
            return False
        self.future.set_exception(error)
        return True

    def fail_if_hopeless(self, owed: Container[object] = ()) -> bool:
        """The target takes no message until the sender moves on, so neither ever could."""
        target = self.target
        blocker = _kept_down_by(target)
        node: object = self.sender
        while self.message is not None and isinstance(node, Node):
            if node is blocker or (target.held is not None and node.held is target.held):
                return self.fail(ActorCrashed(f"{target.path} is being restarted."), owed)
            if node is target and target.phase is STOPPING:
                return self.fail(ActorStopped(f"{target.path} is stopping."), owed)
            node = node.parent
        return False


NO_WAITS: dict[Wait, None] = {}  # never filled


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
    owed = target.owed() if target.awaited else ()
    for wait in list(target.awaited):
        wait.fail_if_hopeless(owed)


class Deadlocks:
    """Finds cycles of actors that wait for each other, and only those.

    An outstanding ask does not prove that its actor is held up: the handler may have left it to a
    Task that it never awaits. So a cycle of waits is only a candidate, until each wait in it is
    shown to hold up a handler.
    """

    def __init__(self, clock: Clock) -> None:
        self.candidates: dict[Wait, None] = {}
        self._clock = clock
        self._soon = False
        self._timer: Cancellable | None = None

    def consider(self, wait: Wait) -> None:
        if _cycle(wait, lambda each: not each.future.done()):
            self.candidates[wait] = None
            self.look_soon()

    def look_soon(self) -> None:
        if not self._soon:
            self._soon = True
            self._clock.call_soon(lambda: self._look(_FIRST_LOOK))

    def _look(self, delay: float) -> None:
        self._soon = False
        self.close()
        for wait in reversed(list(self.candidates)):
            if not _cycle(wait, lambda each: not each.future.done()):
                del self.candidates[wait]
            elif cycle := _cycle(wait, blocks):
                _break(cycle)
        if self.candidates and delay < _LAST_LOOK:
            self._timer = self._clock.call_later(delay, lambda: self._look(delay * 2))

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _cycle(closing: Wait, counts: Callable[[Wait], bool]) -> list[Wait] | None:
    """The waits that lead from `closing` back to its own sender."""
    if not counts(closing):
        return None
    reached_by: dict[Node, Wait] = {}
    frontier = [closing]
    while frontier:
        wait = frontier.pop()
        node: Node | None = wait.target
        if wait.target.phase is DOWN and isinstance(wait.target.parent, Node):
            node = wait.target.parent.holding_up(wait.target)
        if node is None or node in reached_by:
            continue
        reached_by[node] = wait
        if node is closing.sender:
            cycle = [wait]
            while cycle[-1] is not closing:
                cycle.append(reached_by[cycle[-1].sender])
            return cycle[::-1]
        frontier.extend(filter(counts, getattr(node, "waits", ())))
    return None


def _break(cycle: list[Wait]) -> None:
    # An eager ask is recorded after its handler's waits, and so may close the cycle for them.
    begun = [each.message is not None and each.target.message is each.message for each in cycle]
    first = begun.index(False) if False in begun else 0
    cycle = cycle[first:] + cycle[:first]
    names = [cycle[0].sender.path]
    for wait, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        names.append(wait.target.path)
        if following.sender is not wait.target:
            names.append(f"(starts after) {following.sender.path}")
    error = Deadlock(
        f"These actors wait for each other: {' -> '.join(names)}."
        " Use tell() for one of the messages, or ask from ctx.task()."
    )
    for wait in sorted(cycle, key=lambda each: each.message is None):
        if wait.fail(error):
            return


def blocks(wait: Wait) -> bool:
    return wait.needs_target() and wait.sender.is_held_up_by(wait.future)
