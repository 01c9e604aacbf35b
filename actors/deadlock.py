"""Finds cycles of actors that wait for each other, and only those.

An outstanding ask does not prove that its actor is blocked: the handler may have left it to a Task
that it never awaits. So a cycle of waits is only a suspect, until each wait in it is shown to hold
up a handler. That is read from the callbacks that asyncio itself would wake the handler by.
"""

import asyncio
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from regrow.actors.clock import Cancellable, Clock
from regrow.actors.errors import Deadlock
from regrow.actors.node import DOWN, Node

if TYPE_CHECKING:
    from regrow.actors.waits import Wait

# A suspect is looked at whenever one of its handlers moves. Tasks that those started move unseen,
# so it is also looked at after doubling delays.
_FIRST_LOOK, _LAST_LOOK = 0.005, 600.0


class Deadlocks:
    def __init__(self, clock: Clock) -> None:
        self.suspects: dict[Wait, None] = {}
        self._clock = clock
        self._soon = False
        self._timer: Cancellable | None = None

    def suspect(self, wait: "Wait") -> None:
        if _cycle(wait, lambda each: not each.future.done()):
            self.suspects[wait] = None
            self.look_soon()

    def look_soon(self) -> None:
        if not self._soon:
            self._soon = True
            self._clock.call_soon(lambda: self._look(_FIRST_LOOK))

    def _look(self, delay: float) -> None:
        self._soon = False
        self.close()
        for wait in reversed(list(self.suspects)):
            if not _cycle(wait, lambda each: not each.future.done()):
                del self.suspects[wait]
            elif cycle := _cycle(wait, _blocks):
                _break(cycle)
        if self.suspects and delay < _LAST_LOOK:
            self._timer = self._clock.call_later(delay, lambda: self._look(delay * 2))

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _cycle(closing: "Wait", counts: "Callable[[Wait], bool]") -> "list[Wait] | None":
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
        frontier.extend(filter(counts, getattr(node, "waits", None) or ()))
    return None


def _break(cycle: "list[Wait]") -> None:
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


def _blocks(wait: "Wait") -> bool:
    suspension = wait.sender.suspension
    if suspension is None or wait.sender.fault is not None or not wait.needs_target():
        return False
    seen: set[int] = set()
    frontier: list[asyncio.Future[Any]] = [wait.future]
    while frontier:
        future = frontier.pop()
        if future is suspension.task:
            return True
        if id(future) not in seen and not future.done():
            seen.add(id(future))
            for callback, _ in future._callbacks or ():
                frontier.extend(_woken_by(callback))
    return False


def _woken_by(callback: object) -> Iterator[asyncio.Future[Any]]:
    """The Tasks and Futures that cannot go on until `callback` has been called."""
    held: list[object] = [getattr(callback, "__self__", None)]
    if isinstance(callback, functools.partial):  # wait_for
        held += callback.args
        callback = callback.func
    if (getattr(callback, "__module__", None) or "").startswith(("asyncio.", "anyio.")):
        closure = _closure(callback)  # gather, shield, wait, anyio's task groups
        if closure.get("return_when") == asyncio.FIRST_COMPLETED and closure.get("counter") != 1:
            return
        held += [closure.get(name) for name in ("outer", "waiter", "self")]
        todo = closure.get("todo") or getattr(held[0], "_todo", None)  # as_completed
        if isinstance(todo, set) and len(todo) == 1:
            held += getattr(closure.get("done") or getattr(held[0], "_done", None), "_getters", ())
    elif not isinstance(held[0], asyncio.Task):
        return
    for each in held:
        each = getattr(each, "_on_completed_fut", each)  # a task group, once its block has ended
        if isinstance(each, asyncio.Future):
            yield each


def _closure(function: Any) -> dict[str, object]:
    found: dict[str, object] = {}
    if cells := getattr(function, "__closure__", None):
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            try:
                found[name] = cell.cell_contents
            except ValueError:
                continue  # not bound yet
    return found
