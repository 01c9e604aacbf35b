"""What regrow uses of asyncio and anyio that they do not make public.

Each assumption has a test, in `tests/actors/test_compat.py` or, for a workflow's body, in
`tests/workflows/test_private_apis.py`. The scheduler's hot path keeps its two uses inline: it sets
`_asyncio_future_blocking` on a Future that it yields by hand, and its Task has `__slotnames__`.
"""

import asyncio
import functools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_ANYIO_BACKEND = "anyio._backends._asyncio"

running_loop = asyncio.events._get_running_loop  # None, and no error, where there is none
set_running_loop = asyncio.events._set_running_loop
enter_task = asyncio.tasks._enter_task
leave_task = asyncio.tasks._leave_task

# The running Task of each loop, to read and to assign.
if sys.version_info < (3, 14):
    current_tasks: Any = asyncio.tasks._current_tasks  # type: ignore[attr-defined]
else:

    class _CurrentTasks:
        __getitem__ = staticmethod(asyncio.current_task)
        __setitem__ = staticmethod(asyncio.tasks._swap_current_task)

    current_tasks = _CurrentTasks()


def awaited_by(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    """The Future that `task` waits for, unless it is ready to run."""
    return getattr(task, "_fut_waiter", None)


def wake_waiter(future: asyncio.Future[None]) -> None:
    """Resolve `future`, which one Task awaits. If the stack overflows, it stays as it was.

    `set_result` alone would leave it done, and its Task asleep beyond the reach of any cancel.
    """
    for resume, context in future._callbacks or ():
        future.get_loop().call_soon(resume, future, context=context)
        future.remove_done_callback(resume)
    future.set_result(None)


def forget_task(task: asyncio.Task[Any]) -> None:
    """Let `task` be collected while it is pending, without a log line."""
    task._log_destroy_pending = False  # type: ignore[attr-defined]


def set_cancel_message(task: asyncio.Task[Any], message: object) -> None:
    task._cancel_message = message  # type: ignore[attr-defined]


def is_sleep(callback: object) -> bool:
    """Whether it is that of `asyncio.sleep`, whose arguments are a Future and its result."""
    return callback is asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]


def starts_a_thread(frame: FrameType) -> bool:
    """Whether the caller of this frame, which reads the loop's clock, is a new thread of anyio's.

    Nothing else reaches the loop before that thread has run its function. From the anyio that has
    one pool for all loops, `submits_to_a_thread` is the sign instead.
    """
    caller = frame.f_back
    return caller is not None and caller.f_code.co_qualname == "WorkerThread.__init__"


def submits_to_a_thread(frame: FrameType) -> bool:
    """Whether this frame, which makes a Future, is about to hand work to a thread of anyio's."""
    return frame.f_code.co_qualname == "WorkerThreadPool.submit"


def cancel_task_group(group: object) -> None:
    """Cancel the tasks of an asyncio or anyio task group. Anything else is left alone."""
    if (scope := getattr(group, "cancel_scope", None)) is not None:
        scope.cancel()
    elif isinstance(group, asyncio.TaskGroup):
        group._abort()  # type: ignore[attr-defined]


def holds_up(future: asyncio.Future[Any], task: asyncio.Task[Any]) -> bool:
    """Whether `task` cannot go on until `future` is done, by the callbacks that would wake it."""
    seen: set[int] = set()
    frontier = [future]
    while frontier:
        future = frontier.pop()
        if future is task:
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


# anyio's cancel scopes


def is_from_scope(message: object) -> bool:
    """Whether a cancel with this message is a scope's, which repeats it until it is left."""
    return type(message) is str and message.startswith("Cancelled via cancel scope")


def is_anyios(frame: FrameType) -> bool:
    """A scope is the only part of anyio that calls `uncancel`, once for each of its cancels."""
    return frame.f_globals.get("__name__") == _ANYIO_BACKEND


def is_delivery(callback: object) -> bool:
    """Whether it is the callback by which a scope repeats its cancel, on each pass of the loop."""
    return getattr(callback, "__name__", None) == "_deliver_cancellation"


def move_deadline(callback: object, deadline: float) -> bool:
    """If `callback` is a scope's timer, which looks at the clock again, change what it expects."""
    backend, scope = sys.modules.get(_ANYIO_BACKEND), getattr(callback, "__self__", None)
    if backend is None or not isinstance(scope, backend.CancelScope):
        return False
    if getattr(callback, "__name__", None) != "_timeout":
        return False
    scope.deadline = deadline
    return True


def scope_message(task: asyncio.Task[Any]) -> str | None:
    """That of the innermost scope that is cancelling `task`, if one is."""
    backend = sys.modules.get(_ANYIO_BACKEND)
    state = None if backend is None else backend._task_states.get(task)
    scope = None if state is None else state.cancel_scope
    while scope is not None and not (scope.cancel_called or scope.shield):
        scope = scope._parent_scope
    return None if scope is None else scope._cancel_reason


def is_shielded(task: asyncio.Task[Any]) -> bool:
    backend = sys.modules.get(_ANYIO_BACKEND)
    state = None if backend is None else backend._task_states.get(task)
    scope = None if state is None else state.cancel_scope
    while scope is not None and not scope.shield:
        scope = scope._parent_scope
    return scope is not None
