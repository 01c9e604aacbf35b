"""Sees to a durable actor's next message when it cannot simply be handled.

It may not be committed yet, have been answered before under its `once` key, no longer fit its
handler, or be the one that keeps killing the process. None of this waiting counts against a budget.
"""

from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from regrow.actors.durable.parcel import Answer, Parcel
from regrow.actors.errors import ActorCrashed, Conflict
from regrow.actors.latch import Latch
from regrow.actors.mailbox import Message
from regrow.storage.codec import decode_error, unpack
from regrow.storage.errors import EncodingError, StoreError
from regrow.storage.table import Query
from regrow.storage.tables.actors import MAIL, ONCE

if TYPE_CHECKING:
    from regrow.actors.durable.keeper import Keeper

STOP, DELETE = "!stop", "!delete"  # letters to the keeper, and not to a handler
MOST_DEATHS = 5
_LEASE_POLL = 0.05
_LAST_CHANCE = 5.0  # how long one may keep the others waiting, in case it waits for one of them


class Porter:
    def __init__(self, keeper: "Keeper", message: Message) -> None:
        self.keeper = keeper
        self.cell = keeper.cell
        self.post = keeper.post
        self.message = message

    def attend(self) -> None:
        keeper, post, parcel = self.keeper, self.post, self.message[3]
        writer = post.writer
        if not isinstance(parcel, Parcel):
            parcel = None
        if not keeper.loaded and keeper.unfit is None:
            self._pass_on(parcel)
        elif not post.active():
            self._wait(self.cell.system.clock.sleep(_LEASE_POLL))
        elif parcel is not None and parcel.needs > writer.confirmed:
            writer.after(self.cell.poke, parcel.needs)
        elif parcel is not None and parcel.letter.message in (STOP, DELETE):
            self._wait(self._obey(parcel))
        elif keeper.unfit is not None:
            self._refuse(parcel, keeper.unfit)
        elif writer.crowded or parcel is None:
            writer.after(self.cell.poke)
        elif parcel.void:
            self._take()
        else:
            self._wait(self._check(parcel))

    def _wait(self, work: Coroutine[Any, Any, None]) -> None:
        keeper = self.keeper

        def resume(task: Any) -> None:
            work.close()
            if keeper.waiting is task:
                keeper.waiting = None
                self.cell.poke()
            if not task.cancelled() and not isinstance(task.exception(), StoreError):
                task.result()

        keeper.waiting = self.cell.system.task(work)
        keeper.waiting.add_done_callback(resume)

    def _take(self) -> bool:
        """Take the message out of the mailbox, unless its sender or a policy has already."""
        taken = self.cell.withdraw(self.message)
        self.cell.poke()
        return taken

    def _pass_on(self, parcel: Parcel | None) -> None:
        """This actor runs in another process, or is about to be loaded here."""
        if self.post.owns(self.keeper.shard):
            return
        self._take()
        if parcel is None:
            self.cell.system.task(self.keeper.ref._forward(self.message))
        else:
            self.post.hand_back(parcel)

    def _refuse(self, parcel: Parcel | None, unfit: EncodingError) -> None:
        """Askers are told why it is parked. Other mail stays in the store for the mended code."""
        self._take()
        if parcel is None:
            self.cell.dismiss(self.message, EncodingError(*unfit.args))
        elif parcel.awaited or not parcel.stored:
            parcel.set_exception(EncodingError(*unfit.args))
        else:
            self.post.hand_back(parcel)

    async def _obey(self, parcel: Parcel) -> None:
        keeper, post = self.keeper, self.post
        if parcel.letter.message == DELETE:
            its_own = Query(MAIL, [("kind", "=", keeper.kind), ("key", "=", keeper.key)])
            letters = await post.writer.select(its_own, patient=True)
            for letter in letters:  # a parked actor's mail is older than the request
                if letter.due or letter.position < parcel.letter.position:
                    post.cancel(keeper.kind, keeper.key, letter.id)
            post.writer.delete(ONCE, keeper.kind, keeper.key)
            keeper.memory.delete()
            keeper.loaded = False  # so that on_stop cannot write it back
        if self._take():
            self.cell.leave()
            self.cell.until_down().then(lambda _: post.settle(parcel))

    async def _check(self, parcel: Parcel) -> None:
        keeper, post, letter = self.keeper, self.post, parcel.letter
        try:
            call = keeper.ref._decode(letter)
            if letter.once is not None and await self._answer_again(parcel, letter.once):
                return
        except (EncodingError, TypeError) as error:
            if self._take():
                parcel.set_exception(error)
            return
        if parcel.suspect:
            if letter.deliveries + 1 >= MOST_DEATHS:
                reason = f"The process died {MOST_DEATHS} times while it was being handled."
                if self._take():
                    post.bury(parcel, reason, ActorCrashed(reason))
                return
            if letter.deliveries + 2 == MOST_DEATHS:
                await self._take_last_chance()
            if parcel.void:
                return
            parcel.letter = letter._replace(deliveries=letter.deliveries + 1)
            parcel.suspect = False
            post.store(parcel)
        if not parcel.void:
            parcel.call = call

    async def _answer_again(self, parcel: Parcel, once: str) -> bool:
        keeper = self.keeper
        row = await self.post.writer.fetch(ONCE, keeper.kind, keeper.key, once)
        if row is None:
            return False
        answer = unpack(row.answer, f"The reply that {self.cell.path} kept for {once!r}", Answer)
        if not self._take():
            return True
        if row.message != parcel.letter.message:
            text = f"{self.cell.path} used the key {once!r} for {row.message}."
            parcel.set_exception(Conflict(f"{text} Give {parcel.letter.message} its own."))
        else:
            error = None if answer.error is None else decode_error(answer.error)
            self.post.settle(parcel, answer.value, error)
        return True

    async def _take_last_chance(self) -> None:
        """Last chances run one at a time, so that a bystander is not buried with the culprit."""
        residents, clock = self.keeper.residents, self.cell.system.clock
        while residents.last_chance is not None:
            await residents.last_chance
        mine = residents.last_chance = Latch()
        deadline = clock.monotonic() + _LAST_CHANCE

        def release() -> None:
            residents.last_chance = None
            mine.open()

        def look() -> None:
            cell = self.cell
            pending = cell.message is self.message or cell.holds(self.message)
            if (pending or self.post.writer.busy) and clock.monotonic() < deadline:
                clock.call_later(_LEASE_POLL, look)
            else:
                release()

        clock.call_later(_LEASE_POLL, look)
