"""What a body's loop has to know of anyio's cancel scopes, none of which is public."""

import asyncio
import sys
from typing import Any

_BACKEND = "anyio._backends._asyncio"


def is_from_scope(message: object) -> bool:
    """Whether a cancel with this message is a scope's, which repeats it until it is left."""
    return type(message) is str and message.startswith("Cancelled via cancel scope")


def is_delivery(callback: object) -> bool:
    """Whether it is the callback by which a cancelled scope does that, on each pass of the loop."""
    return getattr(callback, "__name__", None) == "_deliver_cancellation"


def is_shielded(task: "asyncio.Task[Any]") -> bool:
    backend = sys.modules.get(_BACKEND)
    state = None if backend is None else backend._task_states.get(task)
    scope = None if state is None else state.cancel_scope
    while scope is not None and not scope.shield:
        scope = scope._parent_scope
    return scope is not None
