"""Spawns that join or replace whoever has their name."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from regrow.actors.ambient import current, is_within
from regrow.actors.calls import is_redefinition, redefined
from regrow.actors.cell import Cell, class_behind
from regrow.actors.errors import Conflict, Deadlock
from regrow.actors.node import DOWN, ENDED, STOPPING, Latch, Node
from regrow.actors.ref import wait_until
from regrow.actors.settings import IfExists

if TYPE_CHECKING:
    from regrow.supervision.supervisor import SupervisorNode


class NameLines:
    """The callers that wait for each name below one supervisor. They act in the order they came.

    Without that order a newcomer could take a name in the pass in which it fell free, and then be
    replaced by an older caller. It is no lock, because an actor in line must be seen to wait for
    the one that has the name, or a deadlock between them would go unnoticed.
    """

    def __init__(self, supervisor: "SupervisorNode") -> None:
        self._supervisor = supervisor
        self._lines: dict[str, dict[Latch, None]] = {}  # each opens as it comes first

    async def make_way(
        self, factory: Callable[[], object], name: str, if_exists: IfExists
    ) -> Node | None:
        """The actor to join, or `None` once the name is free. The caller takes it at once."""
        supervisor, place = self._supervisor, Latch()
        line = self._lines.setdefault(name, {})
        line[place] = None
        try:
            while True:
                supervisor.check_open()
                holder = supervisor.child(name)
                first = next(iter(line)) is place
                if holder is not None and is_within(holder):
                    return _from_within(holder, factory, if_exists)
                if not first and if_exists == "replace" and current.get() is None:
                    await place  # it is no actor, so need not wake for each holder in turn
                elif holder is not None and first and if_exists == "replace":
                    self._dismiss(holder)
                    await wait_until(holder, holder.ended())
                elif holder is not None and (change := self._next_change(holder)) is not None:
                    await wait_until(holder, change)
                elif first:
                    return None if holder is None else _joined(holder, factory)
                else:
                    await asyncio.sleep(0)  # those ahead have been woken, and are yet to run
        finally:
            del line[place]
            if line:
                next(iter(line)).open()
            else:
                del self._lines[name]

    def _dismiss(self, holder: Node) -> None:
        if self._supervisor.spawned.get(holder.name) is not holder and not holder.discarded:
            raise Conflict(
                f"{holder.path} was not spawned, so a spawn cannot replace it. Choose another"
                " name, or stop and remove that one first."
            )
        self._supervisor.dismiss(holder, forget=True)

    def _next_change(self, holder: Node) -> Latch | None:
        """What to wait for, if a Ref to `holder` might turn out to be of no use."""
        if holder.phase is ENDED:
            return None
        if (first_start := self._supervisor.first_starts.get(holder)) is not None:
            return first_start
        if not _is_leaving(holder):
            return None
        if holder.options.restart == "permanent" and not holder.discarded:
            return holder.until_down()  # it may come back
        return holder.ended()


def _is_leaving(holder: Node) -> bool:
    """Whether it refuses mail, or has crashed and will not be restarted."""
    if holder.discarded:
        return True
    if not isinstance(holder, Cell) or holder.phase is DOWN:
        return False
    crashing = holder.phase is STOPPING or holder.fault is not None
    return holder.closed or (crashing and holder.options.restart == "temporary")


def _from_within(holder: Node, factory: Callable[[], object], if_exists: IfExists) -> Node:
    if if_exists == "join" and not _is_leaving(holder):
        return _joined(holder, factory)
    raise Deadlock(
        f"This spawn would wait for {holder.path} to end, and is made from within it."
        " Have another actor make it."
    )


def _joined(holder: Node, factory: Callable[[], object]) -> Node:
    if not isinstance(holder, Cell) or holder.role != "actor":
        raise Conflict(f"{holder.path} is a {holder.role}, which a spawn cannot join.")
    if holder.phase is ENDED:
        raise Conflict(f"{holder.path} has stopped, and keeps its name. Start or remove it.")
    actual, wanted = holder.receiver(), class_behind(factory)
    if actual is None or wanted is None or issubclass(actual, wanted):
        return holder
    if any(is_redefinition(each, wanted) for each in actual.__mro__):
        raise Conflict(f"{holder.path} is of an earlier definition. {redefined(wanted)}")
    raise Conflict(
        f"{holder.path} is a {actual.__qualname__}, and cannot be joined as a"
        f' {wanted.__qualname__}. Choose another name, or pass if_exists="replace".'
    )
