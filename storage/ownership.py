"""Which shards this process owns, as processes come and go. The database settles every race."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from regrow.storage.errors import Fenced, StoreError
from regrow.storage.retry import THROUGH_OUTAGES, UNTIL_TIMEOUT, Persistence, log
from regrow.storage.store import Member, Store, StoreNotice
from regrow.storage.table import SHARDS
from regrow.storage.tables.members import MEMBERS
from regrow.storage.writer import Writer

# Death sends no notice, so it is looked for often enough to take over within a second. A process
# that is alone looks only in case a notice was lost.
LOOK_SECONDS = 0.2
LOOK_ALONE_SECONDS = 1.0
LOOK_UNSURE_SECONDS = 0.05
SPARE_SECONDS = 0.1  # between two looks for shards that are quiet enough to give away
LEAVE_SECONDS = 2.0  # after that the others find out as they would after a crash
RETRY_SECONDS = 1.0


class ShardListener(Protocol):
    """`acquire` and `release` run one at a time. `poll` runs beside them, but not beside itself."""

    async def acquire(self, shards: frozenset[int]) -> None:
        """These are now ours, and already in `Ownership.shards`: take up their work."""

    def spare(self, count: int) -> frozenset[int]:
        """Up to `count` shards that can be released at once. Asked again and again, last with 0."""

    async def release(self, shards: frozenset[int]) -> None:
        """These have left `Ownership.shards`: hand over their last writes."""

    def lose(self) -> None:
        """All shards and unconfirmed writes are gone: drop what is in memory, and write nothing."""

    async def poll(self) -> None:
        """There may be something new in the inbox."""


def plan(
    members: Sequence[Member], epoch: int, needed: Collection[int] = ()
) -> tuple[list[int], list[int]]:
    """The shards that member `epoch` should claim, and those it should free, to have its share.

    A client claims the shards that it has `needed`, for as long as all members are clients.
    """
    owners = [member for member in members if not member.client]
    if not owners:
        return sorted(set(needed).difference(*(member.shards for member in members))), []
    rank = next((i for i, member in enumerate(owners) if member.epoch == epoch), None)
    if rank is None:  # a client, which has shards only if it has resigned or stood in
        held = (shard for member in members if member.epoch == epoch for shard in member.shards)
        return [], sorted(held)
    share = SHARDS // len(owners) + (rank < SHARDS % len(owners))
    mine = sorted(owners[rank].shards)
    unowned = sorted(set(range(SHARDS)).difference(*(member.shards for member in members)))
    return unowned[: max(0, share - len(mine))], mine[share:]


class Ownership:
    def __init__(
        self, store: Store, writer: Writer, listener: ShardListener, *, client: bool
    ) -> None:
        self.epoch = 0
        self.shards: set[int] = set()
        self.alone = True  # no other member, not even a client
        self.sole = True  # no other member that takes shards
        self.on_stream_news: Callable[[], object] | None = None
        self.on_members: Callable[[frozenset[int]], object] | None = None  # their epochs
        self._needed: set[int] = set()
        self._store = store
        self._writer = writer
        self._listener = listener
        self._client = client
        self._ready = True
        self._joined = False
        self._frozen = False
        self._unsure = False
        self._look_now = asyncio.Event()
        self._balance_now = asyncio.Event()
        self._balanced = asyncio.Event()
        self._poll_now = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, *, ready: bool = True) -> None:
        """Join, and acquire the shards that are free now. Others follow as they are given up.

        A process that is not `ready` would keep their work waiting. So until `become_ready` it is
        listed as a client, unless there is nobody else to own them.
        """
        self._ready = ready
        dropped: list[StoreError | None] = []

        def note_drop() -> None:
            dropped.append(self._writer.failure)
            self._writer.resume()

        self._writer.on_fenced = note_drop
        self._store.listen(self._heard)
        self._writer.retry.opening = True
        try:
            await self._join(UNTIL_TIMEOUT)
            while self._unsure:  # most likely our own predecessor, killed a moment ago
                await asyncio.sleep(LOOK_UNSURE_SECONDS)
                await self._look(UNTIL_TIMEOUT)
            self._spawn(self._look_for_ever())
            await self._balance(UNTIL_TIMEOUT)
            if dropped:
                raise StoreError(f"Taking up the work in {self._store.name} failed. {dropped[0]}")
        except BaseException:
            await self.stop()
            raise
        finally:
            self._writer.retry.opening = False
        self._writer.on_fenced = self._lost
        self._spawn(self._balance_for_ever())
        self._spawn(self._poll_for_ever())

    async def stop_being_a_client(self) -> None:
        """Acquire the shards that are free now, and a share of the rest later. The epoch stays."""
        self._client = False
        self._writer.update(MEMBERS, (self.epoch,), client=0)
        await self._writer.committed()
        await self._writer.retrying(partial(self._store.free, ()))  # which tells the others to look
        self._balanced.clear()
        self._balance_now.set()
        await self._balanced.wait()

    async def become_ready(self) -> None:
        """The process can now do the work of a shard, so it asks for its share."""
        self._ready = True
        if self._joined and not self._client and not self.shards:
            with suppress(Fenced):  # it joins again by itself
                await self._look(UNTIL_TIMEOUT)

    def stand_in(self, shard: int) -> None:
        """As a client, own `shard` whenever there is no other kind of member to do so."""
        if shard not in self._needed:
            self._needed.add(shard)
            self._look_now.set()

    def freeze(self) -> None:
        """Neither take nor give up any more shards, for a shutdown has begun."""
        self._frozen = True

    def step_down(self) -> None:
        """The shutdown is taking a while, so give what can be spared to those who stay."""
        if not self.sole:
            self._client, self._frozen = True, False
            self._look_now.set()

    async def stop(self) -> None:
        """Leave, so that the others take over at once."""
        self.freeze()
        self._store.listen(None)
        self._writer.on_fenced = None
        self._joined = False
        self.shards.clear()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)
        if self.epoch:
            try:
                async with asyncio.timeout(LEAVE_SECONDS):
                    await self._store.leave()
            except (StoreError, TimeoutError) as error:
                log.debug("Could not sign off from %s: %r", self._store.name, error)

    def abort(self) -> None:
        """Stop without a word to the store, as in a crash."""
        self._store.listen(None)
        self._joined = False
        for task in self._tasks:
            task.cancel()

    def valid(self) -> bool:
        """False while another process may be taking over, so that no new work should start."""
        return self._joined and self._store.valid()

    async def members(self) -> list[Member]:
        """The live members, oldest first."""
        members = await self._writer.retrying(self._store.members)
        return [member for member in members if member.liveness != "dead"]

    def _heard(self, notice: StoreNotice) -> None:
        if notice != "streams":
            (self._poll_now if notice == "mail" else self._look_now).set()
        # A member that has died may have committed, and not lived to say so.
        if notice != "mail" and self.on_stream_news is not None:
            self.on_stream_news()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work, name="regrow-ownership")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(self._writer.lost_tasks.note)

    async def _join(self, retry: Persistence) -> None:
        join = partial(self._store.join, client=self._client or not self._ready)
        self.epoch = await self._writer.retrying(join, retry=retry)
        self._writer.resume()
        self._joined = True
        await self._look(retry)

    async def _look(self, retry: Persistence = THROUGH_OUTAGES) -> list[Member]:
        """Read the members, evict the dead, and enlist or resign if it is time."""
        tried: list[int] = []
        while True:
            members = await self._writer.retrying(self._store.members, retry=retry)
            if all(member.epoch != self.epoch for member in members):
                raise Fenced(
                    f"This process (epoch {self.epoch}) was taken for dead by another member of "
                    f"{self._store.name}."
                )
            dead = [m.epoch for m in members if m.liveness == "dead" and m.epoch != self.epoch]
            owners = {member.epoch for member in members if not member.client}
            could_own = not (self._client or self._frozen or self.epoch in owners)
            if dead and dead != tried:  # if the store declined, that is left to the next look
                tried, change = dead, partial(self._store.evict, dead)
            elif could_own and (self._ready or not owners):
                change = partial(self._store.enlist, if_needed=not self._ready)
            elif self._client and self.epoch in owners:
                change = partial(self._store.resign)
            else:
                break
            await self._writer.retrying(change, retry=retry)
        self.alone, self.sole = len(members) == 1, owners <= {self.epoch}
        self._unsure = any(m.liveness == "unsure" and m.epoch != self.epoch for m in members)
        if self.on_members is not None:
            self.on_members(frozenset(member.epoch for member in members))
        if any(plan(members, self.epoch, self._needed)):
            self._balance_now.set()
        return members

    async def _balance(self, retry: Persistence = THROUGH_OUTAGES) -> None:
        retrying = partial(self._writer.retrying, retry=retry)
        while not self._frozen:
            members = await self._look(retry)
            if self._frozen:
                return
            wanted, spare = plan(members, self.epoch, self._needed)
            mine = next(member.shards for member in members if member.epoch == self.epoch)
            if not spare:
                self._listener.spare(0)
            gained = mine - self.shards
            if wanted:
                await retrying(partial(self._store.claim, wanted))
            elif spare and gained:
                await retrying(partial(self._store.free, sorted(gained)[-len(spare) :]))
            elif spare:
                if leaving := self._listener.spare(len(spare)):
                    self.shards -= leaving
                    await self._listener.release(leaving)
                    confirmed = asyncio.Event()
                    self._writer.after(confirmed.set)
                    await confirmed.wait()
                    await retrying(partial(self._store.free, leaving))
                if len(leaving) < len(spare):
                    await asyncio.sleep(SPARE_SECONDS)
            else:
                if gained:
                    self.shards |= gained
                    await self._listener.acquire(gained)
                    self._poll_now.set()
                return

    async def _look_for_ever(self) -> None:
        loop = asyncio.get_running_loop()

        def tick() -> None:
            self._look_now.set()
            self._poll_now.set()

        while True:
            pause = LOOK_ALONE_SECONDS if self.alone else LOOK_SECONDS
            pause = LOOK_UNSURE_SECONDS if self._unsure else pause
            timer = loop.call_later(pause, tick) if self._store.polled else None
            try:
                await self._look_now.wait()
            finally:
                if timer is not None:
                    timer.cancel()
            self._look_now.clear()
            try:
                await self._writer.retry.repeating(self._look_or_fence)
            except StoreError:  # the writer has been closed
                return

    async def _look_or_fence(self) -> None:
        try:
            await self._look()
        except Fenced as error:
            self._writer.fence(error)

    async def _balance_for_ever(self) -> None:
        while True:
            await self._balance_now.wait()
            self._balance_now.clear()
            try:
                await self._balance()
                self._balanced.set()
            except Fenced as error:
                self._writer.fence(error)
            except Exception as error:
                # Shards that are half taken up or half given away are put right by a new start.
                log.exception("Moving shards failed.")
                await asyncio.sleep(RETRY_SECONDS)
                self._writer.fence(StoreError(f"Moving shards failed: {error!r}"))
            finally:
                self._listener.spare(0)

    async def _poll_for_ever(self) -> None:
        while True:
            await self._poll_now.wait()
            self._poll_now.clear()
            try:
                await self._writer.retry.repeating(self._listener.poll)
            except StoreError:  # the writer has been closed
                return
            except Exception:
                log.exception("Reading the inbox failed.")

    def _lost(self) -> None:
        cause = self._writer.failure
        log.warning("%s It drops its work in memory, and takes it up from the store.", cause)
        self._joined = False
        self.shards.clear()
        interrupted = set(self._tasks)
        for task in interrupted:
            task.cancel()
        # Any other cause than a fence may come straight back, and must not make us spin.
        self._spawn(self._rejoin(interrupted, 0 if isinstance(cause, Fenced) else RETRY_SECONDS))
        self._listener.lose()

    async def _rejoin(self, interrupted: set[asyncio.Task[None]], pause: float) -> None:
        if interrupted:
            await asyncio.wait(interrupted)
        while not self._joined:
            await asyncio.sleep(pause)
            try:
                await self._join(THROUGH_OUTAGES)
            except StoreError as error:
                log.warning("Cannot join the store again. %s", error)
                self._look_now.set()
                pause = RETRY_SECONDS
        self._spawn(self._look_for_ever())
        self._spawn(self._balance_for_ever())
        self._spawn(self._poll_for_ever())
