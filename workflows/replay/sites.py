"""Finds the user's own frames and lines in a body, for the journal and for errors."""

import asyncio
import functools
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, TypeVar

from regrow.actors.interrupt import is_installed, package
from regrow.workflows.replay.tasks import BodyTask

_F = TypeVar("_F", bound=Callable[..., object])

_LIBRARIES = ("regrow.", "asyncio.", "anyio.", "contextlib.", "importlib.")
_bottom: CodeType | None = None
# Finding a line's number is slow, so they are kept, by the id of the code and then by instruction.
_Sites = dict[int, tuple[CodeType, dict[int, str]]]
_sites: _Sites = {}
_own_sites: _Sites = {}  # those that are not in a library
_applications: set[str] = set()  # packages that define workflows, and so are no libraries
_MOST_CODES = 2048


def runs_bodies(method: _F) -> _F:
    """Marks the one method below whose frame nothing on the stack is a body's."""
    global _bottom
    _bottom = method.__code__
    return method


@functools.lru_cache(maxsize=1024)
def is_users(module: str | None) -> bool:
    return not f"{module}.".startswith(_LIBRARIES) or f"{module}.".startswith("regrow.cli.")


def user_site(frame: FrameType | None) -> str | None:
    """`file:line` of the nearest frame of the body's own code, from `frame` outwards."""
    while frame is not None and (code := frame.f_code) is not _bottom:
        known = _sites.get(id(code))
        if known is not None and (site := known[1].get(frame.f_lasti)) is not None:
            return site
        if is_users(frame.f_globals.get("__name__")):
            return _keep_site(frame, _sites)
        frame = frame.f_back
    return None


def own_site(start: FrameType) -> str | None:
    """As `user_site`, but past any library, even into the code that started the library's task.

    It is only for showing. A replay tells timers apart by their `user_site`.
    """
    frame: FrameType | None = start
    while frame is not None and (code := frame.f_code) is not _bottom:
        known = _own_sites.get(id(code))
        if known is not None and (site := known[1].get(frame.f_lasti)) is not None:
            return site
        if is_users(frame.f_globals.get("__name__")) and not _is_a_librarys(frame):
            return _keep_site(frame, _own_sites)
        frame = frame.f_back
    task = None if frame is None else asyncio.current_task()
    return (task.origin if isinstance(task, BodyTask) else None) or user_site(start)


def _keep_site(frame: FrameType, sites: _Sites) -> str:
    if len(sites) >= _MOST_CODES:
        sites.clear()
    code = frame.f_code
    site = f"{code.co_filename}:{frame.f_lineno}"
    sites.setdefault(id(code), (code, {}))[1][frame.f_lasti] = site
    return site


def note_application(module: str) -> None:
    """`module` defines a workflow, so its package is the user's own even if it is installed."""
    _applications.add(module.partition(".")[0])


def _is_a_librarys(frame: FrameType) -> bool:
    return is_installed(frame) and package(frame) not in _applications


def outermost(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None and frame.f_code is not _bottom:
        if is_users(frame.f_globals.get("__name__")):
            found = frame
        frame = frame.f_back
    return found


def awaiting(task: "asyncio.Task[Any]") -> Iterator[FrameType]:
    """The user's frames in which `task` stands, from the outermost on."""
    awaited: object = task.get_coro()
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        if is_users(frame.f_globals.get("__name__")):
            yield frame
        awaited = getattr(awaited, "cr_await", None)


def line_to_show(lines: Iterable[tuple[FrameType, int]]) -> str | None:
    """`file:line` of the innermost of a stack's `lines`, which come from the outermost on.

    A line in a library tells its user little, so that is shown only if there is no other.
    """
    users = [line for line in lines if is_users(line[0].f_globals.get("__name__"))]
    own = [line for line in users if not _is_a_librarys(line[0])] or users
    return f"{own[-1][0].f_code.co_filename}:{own[-1][1]}" if own else None


def suspended_at(task: "asyncio.Task[Any]") -> str | None:
    """`file:line` of the innermost `await` of the user's at which `task` stands."""
    return line_to_show((frame, frame.f_lineno) for frame in awaiting(task))


def short_site(site: str | None) -> str:
    return os.path.basename(site) if site else "an unknown line"


def shown_site(frame: FrameType) -> str | None:
    """The `line_to_show` of the body's stack, from `frame` outwards."""
    stack = traceback.walk_stack(frame)
    return line_to_show(reversed([*takewhile(lambda line: line[0].f_code is not _bottom, stack)]))
