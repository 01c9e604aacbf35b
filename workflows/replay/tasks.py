"""The tasks and futures of a body, which hash and take a cancel in the same way on each replay."""

import asyncio
import functools
import sys
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any, TypeVar

from regrow.actors.compat import (
    awaited_by,
    is_anyios,
    is_from_scope,
    is_shielded,
    scope_message,
    set_cancel_message,
)

if TYPE_CHECKING:
    from regrow.workflows.replay.loop import BodyLoop

_F = TypeVar("_F", bound=Callable[..., object])

_END_OF_TIMEOUT = asyncio.Timeout.__aexit__.__code__
_one_call: set[int] = set()  # by the ids of their code, since hashing that reads all of it


def one_call(method: _F) -> _F:
    """Marks a coroutine that only makes one recorded call in a body, and awaits it."""
    _one_call.add(id(method.__code__))
    return method


class BodyFuture(asyncio.Future[Any]):
    """Its hash is the same on replay, and so is the order of a set of them."""

    def __init__(self, loop: "BodyLoop") -> None:
        self._hash = loop.next_hash()
        super().__init__(loop=loop)

    def __hash__(self) -> int:
        return self._hash


class Withdrawable(asyncio.Future[Any]):
    """A future that a task cannot cancel by itself, but can ask to have cancelled."""

    cancelled_by: "BodyTask | None" = None


class BodyTask(asyncio.Task[Any]):
    """Remembers who passed a cancel down to whom, so that it can be made again."""

    __slots__ = (
        "cancelled_by", "branch", "has_branch", "likely_branch", "is_one_call", "variables",
        "origin", "_spared", "_by_scopes", "_hash", "_body_loop",
    )  # fmt: skip

    def __init__(
        self, coro: Coroutine[Any, Any, Any], loop: "BodyLoop", name: str, context: Context | None
    ) -> None:
        self._hash = loop.next_hash()
        self._body_loop = loop
        self.origin: str | None = None  # the `own_site` at which it was made
        self.cancelled_by: BodyTask | None = None
        self.branch = loop.branch()  # its maker's, until `has_branch`
        self.has_branch = False
        self.likely_branch: int | None = None  # by where it waits, before its first call
        self._spared = 0  # cancels that were counted, but not made
        self._by_scopes = 0  # how many of `cancelling()` are from cancel scopes
        # As under `gather(step(), ...)`. It has no frame of the user's to look for.
        self.is_one_call = id(getattr(coro, "cr_code", None)) in _one_call
        self.variables = copy_context() if context is None else context
        asyncio.Task.__init__(self, coro, loop=loop, name=name, context=self.variables)

    def __hash__(self) -> int:
        """The same on replay, and so is the order of the sets that `asyncio.wait` returns."""
        return self._hash

    def cancel(self, msg: object = None) -> bool:
        if self.done():
            return False
        # If it goes on to return, `gather` takes the message for its own CancelledError from here.
        set_cancel_message(self, msg)
        awaited = awaited_by(self)
        if not is_from_scope(msg):
            if self._body_loop.stopping and is_shielded(self):
                self._spared += 1
                self._body_loop.poll(self.cancel_again)
                return True
            if isinstance(awaited, BodyTask | Withdrawable):
                awaited.cancelled_by = self
            return super().cancel(msg)
        self._by_scopes += 1
        if awaited is None:
            return super().cancel(msg)
        if not self._body_loop.wake_for_scope(self, msg, functools.partial(super().cancel, msg)):
            self._spared += 1
        return True

    def cancelling(self) -> int:
        return super().cancelling() + self._spared

    def uncancel(self) -> int:
        caller = sys._getframe(1)
        if is_anyios(caller):
            self._by_scopes = max(self._by_scopes - 1, 0)
        elif caller.f_code is _END_OF_TIMEOUT:
            # A timeout and a scope around it may both run out while a step finishes. The timeout
            # then passes its error on, and the scope would not know that for its own.
            error, message = sys.exception(), scope_message(self)
            if message is not None and isinstance(error, asyncio.CancelledError):
                error.args = (message,)
        if self._spared:
            self._spared -= 1
        else:
            super().uncancel()
        return self.cancelling()

    def cancel_again(self) -> None:
        """Renew a cancel that was held back for a shield, or for a finished call's result."""
        if self.done():
            if self.cancelled_by is not None and not self.cancelled():
                self.get_loop().call_soon(self.cancelled_by.cancel_again)
        # A timeout or a task group may have taken its cancel back, and a scope repeats its own.
        elif self.cancelling() > self._by_scopes:
            if is_shielded(self):
                self._body_loop.poll(self.cancel_again)
            else:
                self.cancel()
                self.uncancel()
