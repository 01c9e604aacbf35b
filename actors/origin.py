"""Tells a crash that an actor brought on itself from one that an outside message caused.

The first kind comes again with each restart, so it has to back off. Noting who sent each message
would slow every `tell`. So only an actor that has just been restarted is on *probation*: its mail
takes the slow path, where what it sends itself unprompted gets a receipt that says so.
"""

import asyncio
from typing import TYPE_CHECKING, Any

from regrow.actors.ambient import beside, current
from regrow.actors.node import RUNNING, Node

if TYPE_CHECKING:
    from regrow.actors.cell import Cell

PROBATION = 5.0  # seconds; a slower round of crashes needs no back-off
MOST_OWN_IDS = 64  # unprompted stored messages that one actor remembers


class _Told:
    """The receipt of an unprompted `tell`, for which nobody waits."""

    unprompted = True

    def done(self) -> bool:
        return True

    def set_result(self, result: object, /) -> None:
        pass

    def set_exception(self, error: BaseException, /) -> None:
        pass


TOLD = _Told()


class Asked(asyncio.Future[Any]):
    """The receipt of an unprompted `ask`."""

    unprompted = True


def is_within(ancestor: Node) -> bool:
    """Whether the caller is part of `ancestor`, which therefore cannot stop before it returns."""
    sender = current.get()
    node: object = sender._cell if sender is not None and sender._cell.ctx is sender else None
    while isinstance(node, Node) and node is not ancestor:
        node = node.parent
    return node is ancestor


def handles_unprompted(cell: "Cell") -> bool:
    """Whether the message that `cell` is handling goes back to no message from outside."""
    receipt = cell.message and cell.message[3]
    if cell.own_ids and (letter := getattr(receipt, "row", None)) is not None:
        return letter.id in cell.own_ids
    return getattr(receipt, "unprompted", False)


def acts_unprompted(cell: "Cell") -> bool:
    """Whether the caller is `cell` or a child of it, and acts on no message from outside."""
    sender = current.get()
    if sender is None or not is_within(cell):
        return False
    if sender._cell is not cell or beside.get() or cell.phase is not RUNNING:
        return True
    return handles_unprompted(cell)


def sends_unprompted(cell: "Cell") -> bool:
    """As `acts_unprompted`, while `cell` is on probation. It also ends one that has run out."""
    if not cell.probation_ends:
        return False
    if cell.phase is RUNNING and cell.system.clock.monotonic() > cell.probation_ends:
        cell.end_probation()
        return False
    return acts_unprompted(cell)


def note_letter(cell: "Cell", id: str) -> None:
    """`cell` has sent itself this stored message unprompted."""
    cell.own_ids = (*cell.own_ids[1 - MOST_OWN_IDS :], id)
