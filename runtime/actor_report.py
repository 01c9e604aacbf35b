"""What one actor is doing, read from outside its turns so that one which hangs can be seen."""

import asyncio
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, dropwhile, islice
from types import FrameType
from typing import Any, Literal

from regrow.actors.actor import Actor
from regrow.actors.ambient import recorder
from regrow.actors.cell import Cell
from regrow.actors.durable.address import DurableRef
from regrow.actors.durable.cell import DurableCell
from regrow.actors.interrupt import Interrupt, enter, stack_of
from regrow.actors.log import printable
from regrow.actors.messages.message import name_of
from regrow.actors.node import ENDED, RUNNING, Node
from regrow.actors.owned import Owned, Ticker
from regrow.actors.ref import Ref
from regrow.runtime.components import Components
from regrow.runtime.eager import calls_handlers
from regrow.runtime.fuel import Fuel
from regrow.storage.codec.attributes import text_of
from regrow.storage.codec.shape import tolerating
from regrow.storage.errors import DefinitionError
from regrow.supervision.handle import SupervisorRef
from regrow.supervision.pool import PoolNode

_MOST_ITEMS = 100  # of frames, timers, attributes, and the items of an attribute
_MOST_CHARACTERS = 1_000
_MOST_LINES = 100_000  # of Python that one `repr` may run


@dataclass(frozen=True, kw_only=True)
class ActorReport:
    """One actor, pool or supervisor, as `Runtime.inspect` found it.

    `stack` is where the handler of `message` stands, outermost call first. `queued`, `held` and
    `open_replies` count messages by name. Each of `timers` is a message's name and the seconds
    until it is due. `error` is why the actor last went down, or why it is parked.
    """

    path: str
    class_name: str | None
    phase: Literal["starting", "running", "stopping", "down", "ended", "unloaded", "parked"]
    error: str | None = None
    message: str | None = None
    stack: tuple[str, ...] = ()
    queued: Mapping[str, int] = field(default_factory=dict)
    held: Mapping[str, int] = field(default_factory=dict)
    open_replies: Mapping[str, int] = field(default_factory=dict)
    children: tuple[Ref[Actor], ...] = ()
    timers: tuple[tuple[str, float], ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)


def report_on(components: Components, ref: object) -> ActorReport:
    if recorder.get() is not None:
        raise DefinitionError(
            "A workflow's body cannot inspect an actor, as a replay might get another answer."
            " Inspect it in a step."
        )
    system = components.system
    system.check_loop("The runtime")
    if not isinstance(ref, Ref | SupervisorRef):
        raise TypeError(
            f"inspect() was given {_shown(ref)}. Give a Ref, as from runtime.ref(Actor, path)."
        )
    if isinstance(ref, DurableRef):
        durable = components.services and components.services.in_memory(ref._kind, ref._key)
        node = durable.cell if durable else system.find(ref._key) if ref._kind == "/" else None
        if node is None:
            name = ref._class.__name__ if ref._class else None
            timers = _soonest(_stored_timers(components, ref))
            return ActorReport(path=ref.path, class_name=name, phase="unloaded", timers=timers)
    elif getattr(node := ref._node, "system", None) is not system:
        raise DefinitionError(
            f"{ref!r} does not belong to this runtime. Inspect it with the one that started it, or"
            " look it up here with runtime.ref(Actor, path)."
        )
    assert node is not None
    return report_on_node(components, node)


def report_on_node(components: Components, node: Node) -> ActorReport:
    report = _of_node(node)
    return _with_instance(report, node, components) if isinstance(node, Cell) else report


def _of_node(node: Node) -> ActorReport:
    children = [child for child in node.children() if child.phase is not ENDED]
    takes_mail = isinstance(node, Cell | PoolNode)
    kind = node.receiver() if takes_mail else None
    queued, held, open_replies = Counter[str](), Counter[str](), Counter[str]()
    for cell in children if isinstance(node, PoolNode) else [node]:
        if isinstance(cell, Cell):
            for name in map(name_of, chain(cell.waiting(), (cell.line or {}).values())):
                (held if cell.lanes and cell.lanes.is_held(name) else queued)[name] += 1
            open_replies.update(_unanswered(cell))
    error = getattr(node, "restart_error", None)
    error = node.error if error is None else error
    return ActorReport(
        path=node.path or "/",
        class_name=kind.__name__ if kind else None,
        phase=node.phase.value,
        error=None if error is None else _shown(error),
        queued=dict(queued),
        held=dict(held),
        open_replies=dict(open_replies),
        children=tuple(map(Ref, children)),
    )


def _with_instance(report: ActorReport, cell: Cell, components: Components) -> ActorReport:
    timers = list(_timers_in_memory(cell))
    if isinstance(durable := cell.durability, DurableCell):
        timers += _stored_timers(components, durable.ref)
        if cell.phase is RUNNING and durable.parked is not None:
            report = replace(report, phase="parked", error=_shown(durable.parked))
        elif cell.phase is RUNNING and not durable.loaded:
            report = replace(report, phase="unloaded")
    is_users = cell.role in ("actor", "entity")  # the others' attributes are regrow's own
    return replace(
        report,
        message=cell.message and name_of(cell.message),
        stack=_stack(cell),
        timers=_soonest(timers),
        attributes=_attributes(cell.actor) if is_users else {},
    )


def _owned(cell: Cell) -> Owned | None:
    return None if cell.ctx is None else cell.ctx._owned


def _unanswered(cell: Cell) -> Iterator[str]:
    owned = _owned(cell)
    for reply in owned.replies.replies if owned and owned.replies else ():
        yield from (name for asker, name in reply._askers.items() if not asker.done())


# Timers


def _timers_in_memory(cell: Cell) -> Iterator[tuple[str, float]]:
    owned, now = _owned(cell), cell.system.clock.monotonic()
    for timer in owned.timers if owned else ():
        if isinstance(timer, Ticker) and (timer._period is not None or not timer._queued):
            yield name_of(timer._message), timer._due - now


def _stored_timers(components: Components, ref: DurableRef[Any]) -> Iterator[tuple[str, float]]:
    if components.services is not None:
        now = components.system.clock.wall()
        for row in components.services.router.timers.waiting_for(ref._kind, ref._key):
            yield row.message, row.due - now


def _soonest(timers: Iterable[tuple[str, float]]) -> tuple[tuple[str, float], ...]:
    soonest = sorted(timers, key=lambda timer: timer[1])[:_MOST_ITEMS]
    return tuple((name, round(max(left, 0.0), 3)) for name, left in soonest)


# The stack


def _stack(cell: Cell) -> tuple[str, ...]:
    task = None if cell.suspension is None else cell.suspension.task
    if cell.role == "service" and (owned := _owned(cell)) and owned.tasks:
        task = next(iter(owned.tasks)).task  # which runs its function
    elif cell.message is None:
        return ()
    if task is None or task is asyncio.current_task():
        frames = _running_frames(cell)
    else:
        frames = [frame for _, frame in stack_of(task.get_coro())]
    return tuple(
        f"{frame.f_code.co_qualname} at {frame.f_code.co_filename}:{frame.f_lineno}"
        for frame in list(dropwhile(_is_regrows, frames))[-_MOST_ITEMS:]
    )


def _running_frames(cell: Cell) -> list[FrameType]:
    """It inspects itself, or a handler that its eager ask is running does. Outermost first."""
    frames: list[FrameType] = []
    for frame in dropwhile(_is_regrows, (f for f, _ in traceback.walk_stack(sys._getframe()))):
        if not calls_handlers(frame):
            frames.append(frame)
        elif frame.f_locals["cell"] is cell:
            break
        else:
            frames.clear()
    return frames[::-1]


def _is_regrows(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("regrow.")


# Attributes


def _attributes(actor: object) -> dict[str, str]:
    found: dict[object, object] = {}
    with tolerating():
        state: Any = object.__getstate__(actor)  # a pair if it has slots; it runs no property
        for part in state if isinstance(state, tuple) else [state]:
            found.update(part or {})
    own = ((str(name), value) for name, value in found.items() if name != "_regrow_ctx")
    return {name: _shown(value) for name, value in islice(own, _MOST_ITEMS)}


def _shown(value: object) -> str:
    """`repr(value)` on one line, even if that raises, never ends, or is huge."""
    fuel = Fuel(_MOST_LINES)

    def show(value: Any) -> str:
        more = ""
        kind = type(value)
        if kind in (list, tuple, set, frozenset, dict) and len(value) > _MOST_ITEMS:
            more = f" and {len(value) - _MOST_ITEMS:,} more"
            value = kind(islice(value.items() if kind is dict else value, _MOST_ITEMS))
        try:
            with fuel:
                return enter(repr, (value,), {}) + more
        except Interrupt:
            if not fuel.empty:  # the caller's own budget
                raise
            return f"<{kind.__name__} whose repr takes too long>"

    return text_of(printable(text_of(value, show, _MOST_CHARACTERS)), str, _MOST_CHARACTERS + 3)
