"""A stored message in memory, on its way to a handler, and the answer that goes back."""

import asyncio
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import msgspec

from regrow.actors.events import CallArguments
from regrow.actors.messages.message import Message, receipt_of
from regrow.storage.codec import decode_error, unpack
from regrow.storage.codec.attributes import text_of
from regrow.storage.errors import EncodingError
from regrow.storage.tables.actors import MailRow

if TYPE_CHECKING:
    from regrow.actors.mail.router import MailRouter

REPLY = "reply"  # the name of a message whose arguments are an `Answer`
CANCEL = "!cancel"  # that of one which ends a timer in another process, and has the timer's id
STOP, DELETE = "!stop", "!delete"  # commands to a durable actor, which no handler sees
REDELIVERY = "!redelivery "  # begins the `once` key that a dead letter gets if it had none

ReturnAddress: TypeAlias = tuple[str, str, Any]  # the kind and key of an asker, and its token


def path_of(kind: str, key: str) -> str:
    return key if kind == "/" else f"/{kind}/{key}"


class Answer(msgspec.Struct, array_like=True):
    token: Any  # from the `reply_to` of the message that it answers
    value: bytes | None = None
    error: bytes | None = None

    def failure(self) -> Exception | None:
        return None if self.error is None else decode_error(self.error)


class Delivery:
    """A stored message, and how far it has come. In a mailbox it is also its own `Receipt`."""

    __slots__ = (
        *("router", "row", "future", "stored", "needs"),
        *("uncounted", "counted", "void", "interruptions", "call"),
    )

    def __init__(
        self,
        router: "MailRouter",
        row: MailRow,
        future: asyncio.Future[bytes | None] | None = None,
        *,
        stored: bool = False,
    ) -> None:
        self.router = router
        self.row = row
        self.future = future  # of an asker in this process
        self.stored = stored  # it has a row in the mail table
        self.needs = 0  # the batch that must be confirmed before a handler may see it
        self.uncounted = False  # the process may have died under it, so it is to be counted
        self.counted = False  # its `deliveries` includes this one
        self.void = False  # a timer that was cancelled or replaced after it fired
        self.interruptions = 0  # times that a fault beside its handler has interrupted that
        self.call: CallArguments | None = None  # once it may be handled

    @property
    def awaited(self) -> bool:
        """Whether anybody is there to be given its outcome."""
        future = self.future
        return self.row.reply_to is not None or (future is not None and not future.done())

    def message(self) -> Message:
        """As it waits in a mailbox. Its arguments are decoded when its turn comes."""
        return self.row.message, (), None, self

    def return_address(self) -> ReturnAddress | None:
        """That of a stored asker."""
        row = self.row
        if row.reply_to is None:
            return None
        try:
            kind, key, token = unpack(row.reply_to, f"The return address of message {row.id}")
        except EncodingError as error:
            self.router.warn_once(str(error))
            return None
        return kind, key, token

    def done(self) -> bool:
        return False

    def set_result(self, value: bytes | None, /) -> None:
        self.router.settle(self, value)

    def set_exception(self, error: BaseException, /) -> None:
        if self.awaited:
            self.router.settle(self, None, error)
        else:
            self.router.dead_letter(self, text_of(error, str))


def delivery_of(message: Message) -> Delivery | None:
    return receipt if isinstance(receipt := receipt_of(message), Delivery) else None


class Recipient(Protocol):
    """Whoever handles the stored messages of one kind of address."""

    def deliver(self, delivery: Delivery) -> None:
        """Take `delivery`, and in the end `settle`, `dead_letter` or `hand_back` it.

        It may not be committed yet. Nothing outside the store may learn of it until the writer has
        confirmed `delivery.needs`.
        """

    async def acquire(self, shards: frozenset[int]) -> None:
        """Take up the work of these shards. Their mail follows."""

    async def release(self, shards: frozenset[int]) -> None:
        """Finish what is running in these shards, forget them, and hand back their deliveries."""

    def abort(self) -> None:
        """Forget everything, and write nothing. `acquire` may follow."""
