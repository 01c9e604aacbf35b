"""Says who waits for whom, when nothing in a simulation can move."""

import asyncio
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import anyio

import regrow
from regrow.actors.interrupt import stack_of
from regrow.actors.messages.message import name_of
from regrow.storage.errors import RegrowError

if TYPE_CHECKING:
    from regrow.runtime.assembly import Assembly
    from regrow.testing.world import World

MOST_LINES = 50
_LIBRARIES = tuple(
    os.path.dirname(str(each.__file__)) + os.sep for each in (asyncio, anyio, regrow)
)


class Standstill(RegrowError):
    """Everything in a simulation waits, and no timer is set. The message says who for whom."""


def explain(world: "World") -> Standstill:
    lines = []
    for task in world.loop.living_tasks():
        if place := _place(task.get_coro()):
            lines.append(f"a task waits {place}")
    for assembly in world.assemblies:
        lines += _waiting_in(assembly)
    if len(lines) > MOST_LINES:
        lines[MOST_LINES:] = [f"and {len(lines) - MOST_LINES} more"]
    return Standstill("\n  ".join(["Everything waits, and no timer is set:", *lines]))


def _waiting_in(assembly: "Assembly") -> Iterator[str]:
    for carrier, cell in assembly.scheduler.staying.items():
        line = f"{cell.path} waits"
        if targets := [
            wait.target.path + (f" to answer {name_of(wait.message)}" if wait.message else "")
            for wait in cell.waits or ()
        ]:
            line += f" for {' and '.join(targets)},"
        yield f"{line} {_place(carrier.get_coro()) or 'in regrow'}"


def _place(work: Any) -> str | None:
    """The innermost line of the user's own code, and the call that it waits in."""
    frames = [frame for _, frame in stack_of(work)]
    for index, frame in reversed(list(enumerate(frames))):
        code = frame.f_code
        if not code.co_filename.startswith(_LIBRARIES):
            call = f" on {frames[index + 1].f_code.co_qualname}()" if frames[index + 1 :] else ""
            return f"in {code.co_name}(){call} at {code.co_filename}:{frame.f_lineno}"
    return None
