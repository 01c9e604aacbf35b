"""What a durable handler has done so far, held back until its message commits."""

from collections.abc import Callable
from functools import partial

from regrow.actors.errors import ResourceExhausted
from regrow.actors.mail.router import MailRouter
from regrow.storage.tables.actors import MailRow

MOST_EFFECTS = 100_000


class MessageTransaction:
    __slots__ = ("_router", "_cause", "effects", "_held", "_derived")

    def __init__(self, router: MailRouter, cause: MailRow | None) -> None:
        self._router = router
        self._cause = cause
        self.effects: list[Callable[[], object]] = []
        self._held: list[Callable[[], object]] | None = None  # until all is handed over
        self._derived = 0

    def write(self, effect: Callable[[], object]) -> None:
        """Call `effect` as the message is handed to the writer, so that its writes join it."""
        if len(self.effects) >= MOST_EFFECTS:
            raise ResourceExhausted(
                f"One message may send {MOST_EFFECTS:,} others. Call ctx.save() between batches."
            )
        self.effects.append(effect)

    def send(self, row: MailRow) -> None:
        self.write(partial(self._router.send, row))

    def after_commit(self, effect: Callable[[], object]) -> None:
        if self._held is None:
            self._held = []
        self.write(partial(self._held.append, effect))

    def derive_id(self) -> str:
        """A new id, which is the same if this message is delivered again."""
        self._derived += 1
        cause = self._cause = self._cause or self._router.compose("", "", "", b"")
        tick = f"-{cause.due:.3f}" if cause.period else ""
        return f"{cause.id}{tick}-{self._derived}"

    def write_out(self) -> None:
        effects, self.effects = self.effects, []
        for effect in effects:
            effect()

    def hand_over(self) -> None:
        """The last step: what waits for the commit must wait for every write of the message."""
        if self.effects:
            self.write_out()
        if (held := self._held) is not None:
            self._held = None
            for effect in held:
                self._router.writer.after(effect)
