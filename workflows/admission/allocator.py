"""The one allocator of a store's limits, which works in the process that owns its shard.

A message is consumed in the same commit as the rows that it changes and the grants that follow.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from regrow.actors.mail.delivery import Delivery
from regrow.actors.mail.router import MailRouter, inbox_row
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import EncodingError
from regrow.storage.retry import FOREVER
from regrow.storage.table import SHARDS
from regrow.storage.tables.actors import INBOX
from regrow.workflows.admission.allocation import Allocation
from regrow.workflows.admission.messages import KIND, PERMIT, SHARD, ToAllocator, ToProcess
from regrow.workflows.store.names import RUN


class Allocator:
    """`hear` takes what it has to say to its own process."""

    def __init__(self, router: MailRouter, hear: Callable[[Sequence[ToProcess]], None]) -> None:
        self._router, self._hear = router, hear
        self._allocation: Allocation | None = None  # while the shard is ours
        self._loaded = False
        self._messages: deque[ToAllocator] = deque()
        self._working = False
        self._members: frozenset[int] = frozenset()
        self._task: asyncio.Task[None] | None = None  # it looks for evicted processes
        router.recipients[KIND] = self
        router.ownership.on_members = self._saw_members

    @property
    def is_here(self) -> bool:
        """Whether `take` may be called in place of sending a stored message."""
        return self._loaded and SHARD in self._router.local

    def take(self, message: ToAllocator) -> None:
        self._messages.append(message)
        self._work()

    def grants_at_once(self, message: ToAllocator, id: str) -> bool:
        """Take a run's request for the permit `id`. If that is granted, the run is not told."""
        allocation = self._allocation
        assert allocation is not None
        allocation.take(message)
        allocation.settle()
        told = [each for each in allocation.to_runs if each[1].id != id]
        granted, allocation.to_runs = len(told) < len(allocation.to_runs), told
        self._work()
        return granted

    def _work(self) -> None:
        """Only the outermost call does anything, since a grant may lead straight to a message."""
        allocation = self._allocation
        if self._working or not self._loaded or allocation is None:
            return
        self._working = True
        try:
            while allocation is self._allocation:
                while self._messages:
                    allocation.take(self._messages.popleft())
                allocation.settle()
                if not (allocation.to_processes or allocation.to_runs):
                    break
                self._send(allocation)
        finally:
            self._working = False
        self._look_for_evicted()

    def _send(self, allocation: Allocation) -> None:
        router = self._router
        to_processes, allocation.to_processes = allocation.to_processes, {}
        to_runs, allocation.to_runs = allocation.to_runs, []
        own = to_processes.pop(router.ownership.epoch, None)
        for epoch, messages in to_processes.items():
            row = router.compose(KIND, "", "answers", pack(messages))._replace(shard=SHARDS + epoch)
            router.writer.append(INBOX, inbox_row(row, router.system.clock.wall()))
        for run, grant in to_runs:
            router.send(router.compose(RUN, run, PERMIT, pack(grant)))
        if own is not None:
            self._hear(own)

    # Processes that are gone

    def _saw_members(self, epochs: frozenset[int]) -> None:
        gone, self._members = self._members - epochs, epochs
        if self._loaded:
            self._look_for_evicted()
            if gone:
                self._wake_samples()

    def _wake_samples(self) -> None:
        """A deploy may have raised a step's limit, which only a call of that step declares."""
        for run in self._allocation.backlog.samples() if self._allocation else ():
            self._router.send(self._router.compose(RUN, run, "wake", pack(None)))

    def _look_for_evicted(self) -> None:
        allocation = self._allocation
        if allocation and self._task is None and not self._members >= allocation.of_process.keys():
            self._task = self._router.system.task(self._check_members(allocation))

    async def _check_members(self, allocation: Allocation) -> None:
        # Only a list that is read after its message came shows that a process is gone, and not new.
        known, writer = list(allocation.of_process), self._router.writer
        if known:
            members = await writer.retrying(writer.store.members, retry=FOREVER)
            self._saw_members(frozenset(member.epoch for member in members))
        for epoch in known:
            if epoch not in self._members:
                allocation.evicted(epoch)
        self._task, self._loaded = None, True
        self._work()

    # As the recipient of its address

    def deliver(self, delivery: Delivery) -> None:
        if not self._loaded:  # the runtime has closed
            self._router.hand_back(delivery)
            return
        try:
            self._messages += unpack(delivery.row.arguments, "A request", list[ToAllocator])
        except EncodingError as error:
            delivery.set_exception(error)
        else:
            self._router.settle(delivery)
            self._work()

    async def acquire(self, shards: frozenset[int]) -> None:
        if SHARD in shards:
            router = self._router
            self._allocation = allocation = Allocation(router.writer, router.system, self._work)
            await allocation.load()
            await self._check_members(allocation)
            self._wake_samples()

    async def release(self, shards: frozenset[int]) -> None:
        if SHARD in shards:
            self.abort()

    def abort(self) -> None:
        if self._allocation is not None:
            self._allocation.close()
        if self._task is not None:
            self._task.cancel()
        self._allocation, self._task, self._loaded = None, None, False
        self._messages.clear()
