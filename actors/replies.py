"""Answers that are given after their handler has returned."""

import asyncio
from typing import Any, Generic, TypeVar, final

from regrow.actors.ambient import current
from regrow.actors.errors import ActorCrashed, ActorStopped
from regrow.actors.log import safely
from regrow.actors.messages.message import Message, name_of, receipt_of
from regrow.actors.messages.receipts import Receipt
from regrow.actors.system import System
from regrow.storage.errors import DefinitionError, Rejected

_R = TypeVar("_R")


@final
class Reply(Generic[_R]):
    """An answer given later. A handler returns it, and `ask` gives the caller an `_R`.

    `ctx.reply()` makes one. The first `set` or `fail` counts, and later ones do nothing. Several
    handlers may return the same one, and all their askers get its answer. An asker hears only of
    the one that its handler returns.
    """

    __slots__ = ("_owner", "_askers", "_outcome", "_made_for")

    _regrow_stands_for_argument = True  # to the codec, a `Reply[int]` is the `int` that is recorded

    _owner: "OpenReplies"
    _askers: dict[asyncio.Future[Any], str]  # with the name of the message that each sent
    _outcome: tuple[object, Rejected | None] | None
    _made_for: Receipt | None  # of the message whose handler made it, and may yet return it

    def __init__(self) -> None:
        raise DefinitionError("A Reply belongs to an actor. Get one from self.ctx.reply().")

    def set(self, value: _R) -> None:
        """Answer with `value`. Any code on the runtime's event loop may call it."""
        self._settle(value, None)

    def fail(self, error: Rejected) -> None:
        """Have the `ask` raise `error`."""
        given: object = error
        if not isinstance(given, Rejected):
            raise TypeError(
                f"Reply.fail takes a Rejected, and was given {safely(repr, given)}. Wrap the error"
                " in one, or raise it to crash the actor."
            )
        self._settle(None, error)

    @property
    def wanted(self) -> bool:
        """Whether somebody still waits for it. False for a `tell`, and once the asker gives up."""
        if any(not asker.done() for asker in self._askers):
            return True
        return self._outcome is None and self._owner.is_handling_ask(self._made_for)

    def _settle(self, value: object, error: Rejected | None) -> None:
        self._owner.system.check_loop("A Reply")
        if self._outcome is None:
            self._outcome = value, error
            for asker, name in self._askers.items():
                self._answer(asker, name)

    def _join(self, message: Message) -> None:
        """It is the answer to `message`, whose handler has returned it."""
        if isinstance(receipt := receipt_of(message), asyncio.Future):
            self._add(receipt, name_of(message))
        elif receipt is not None and not receipt.done():  # a tick waits only for its handler
            receipt.set_result(None)

    def _add(self, asker: asyncio.Future[Any], name: str) -> None:
        if self._outcome is not None or self._owner.ended:
            self._answer(asker, name)
        else:
            self._askers[asker] = name
            self._owner.replies[self] = None
            asker.add_done_callback(self._forget, context=self._owner.system.clock.context)

    def _answer(self, asker: asyncio.Future[Any], name: str) -> None:
        if asker.done():
            return
        value, error = self._outcome or (None, self._owner.failure(name))
        if error is None:
            asker.set_result(value)
        else:
            asker.set_exception(error)

    def _forget(self, asker: asyncio.Future[Any]) -> None:
        del self._askers[asker]
        if not self._askers:
            del self._owner.replies[self]


class OpenReplies:
    """The replies of one instance for which somebody waits."""

    def __init__(self, system: System, path: str) -> None:
        self.system = system
        self._cell = current.get()._cell  # type: ignore[union-attr]
        self.replies: dict[Reply[Any], None] = {}
        self.ended = False
        self._path = path
        self._error: BaseException | None = None
        self._crashed = False

    def open(self, message: Message) -> Reply[Any]:
        """It has no asker until a handler returns it."""
        reply: Reply[Any] = object.__new__(Reply)
        reply._owner, reply._askers, reply._outcome = self, {}, None
        reply._made_for = receipt_of(message)
        return reply

    def is_handling_ask(self, receipt: Receipt | None) -> bool:
        """Whether `receipt` is of an asker who still waits, and whose handler is running."""
        message = self._cell.message
        running = message is not None and receipt_of(message) is receipt
        return running and isinstance(receipt, asyncio.Future) and not receipt.done()

    def askers(self) -> set[asyncio.Future[Any]]:
        return {asker for reply in self.replies for asker in reply._askers if not asker.done()}

    def end(self, error: BaseException | None, *, crashed: bool) -> None:
        """The instance is gone, so nobody is left to answer."""
        self.ended, self._error, self._crashed = True, error, crashed
        for reply in self.replies:
            for asker, name in reply._askers.items():
                reply._answer(asker, name)

    def failure(self, name: str) -> Exception:
        failure: Exception = ActorStopped(f"{self._path} stopped before it answered {name}.")
        if self._crashed:
            why = safely(repr, self._error)
            failure = ActorCrashed(f"{self._path} crashed before it answered {name}: {why}")
        failure.__cause__ = self._error
        return failure
