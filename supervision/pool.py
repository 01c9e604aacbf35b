"""Workers behind one address, and the choice among them."""

import hashlib
from collections.abc import Hashable, Mapping
from typing import Any

from regrow.actors.ambient import is_within
from regrow.actors.cell import Cell
from regrow.actors.errors import ActorStopped
from regrow.actors.interrupt import enter
from regrow.actors.log import LET_THROUGH, safely
from regrow.actors.messages.message import Message, arguments_of, is_notice
from regrow.actors.node import RUNNING, Latch, Node, Parent, failed_start, passed
from regrow.actors.ref import wait_until
from regrow.actors.system import System
from regrow.supervision.policy import UNLIMITED
from regrow.supervision.specs import Pool
from regrow.supervision.supervisor import SupervisorNode


def _spelling(key: Hashable) -> bytes:
    """The same for equal keys. So is `hash`, but for text that differs between processes."""
    if isinstance(key, str):
        return key.encode(errors="surrogatepass")
    if isinstance(key, tuple):
        return b",".join(map(_spelling, key))
    return key if isinstance(key, bytes) else b"" if key is None else b"%d" % hash(key)


def jump_hash(key: Hashable, buckets: int) -> int:
    """Lamping and Veach's consistent hash: one more bucket moves only its own share of keys."""
    state = int.from_bytes(hashlib.blake2b(_spelling(key), digest_size=8).digest())
    bucket, candidate = -1, 0
    while candidate < buckets:
        bucket = candidate
        state = (state * 2862933555777941757 + 1) % 2**64
        candidate = int((bucket + 1) * (2**31 / ((state >> 33) + 1)))
    return bucket


def _load(worker: Cell) -> tuple[bool, int]:
    waiting = worker.queued + worker.on_hold + len(worker.line or ()) + (worker.message is not None)
    return worker.restart_error is not None or worker.closed, waiting


class PoolNode(SupervisorNode):
    stops_together = True

    def __init__(self, system: System, parent: Parent, spec: Pool) -> None:
        super().__init__(system, parent, spec.name, spec._options, UNLIMITED)
        self._spec = spec
        self._made = 0
        self._turn = 0
        self._resizing: Latch | None = None
        self.workers = [self._worker() for _ in range(spec._size)]
        self.declare(self.workers)

    def _worker(self) -> Cell:
        self._made += 1
        spec = self._spec
        return Cell(self.system, self, str(self._made), spec._factory, spec._worker)

    def receiver(self) -> type | None:
        return self.workers[0].receiver()

    @property
    def queued(self) -> int:
        return sum(worker.queued for worker in self.workers)

    def route(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Cell:
        workers, spec = self.workers, self._spec
        if spec._route == "hash":
            return workers[jump_hash(self._key(args, kwargs), len(workers))]
        self._turn = turn = (self._turn + 1) % len(workers)
        worker = workers[turn - 1]
        if worker.idle or (spec._route == "round_robin" and not _load(worker)[0]):
            return worker
        return min(workers[turn - 1 :] + workers[: turn - 1], key=_load)

    def _key(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Hashable:
        if self._spec._key is not None:
            return enter(self._spec._key, args, kwargs)
        if not args:
            raise TypeError(
                f"{self.path} routes by a message's first positional argument, and this one has"
                " none. Pass one, or give the Pool a key= function."
            )
        key: Hashable = args[0]
        return key

    def failed(self, child: Node, error: BaseException | None, *, on_message: bool) -> None:
        super().failed(child, error, on_message=on_message)
        healthy = any(worker.phase is RUNNING for worker in self.workers)
        down = isinstance(child, Cell) and child.restart_error is not None
        if isinstance(child, Cell) and down and healthy and self._spec._route != "hash":
            self._share_out(child)

    def _share_out(self, worker: Cell) -> None:
        """Pass on the mail of a worker that cannot restart, or that is gone."""

        def movable(message: Message) -> bool:
            return not is_notice(message) and worker.durability is None

        waits = {id(wait.message): wait for wait in worker.awaited}
        for message in worker.take_out(movable):
            try:
                heir = self.route(*arguments_of(message))
            except LET_THROUGH:
                raise
            except BaseException as error:  # from `key`, or the key's `__hash__`
                refusal = ActorStopped(
                    f"{worker.path} is gone, and its mail could not be routed again:"
                    f" {safely(repr, error)}"
                )
                refusal.__cause__ = error
                worker.dismiss(message, refusal)
                continue
            heir.accept(message)
            if (wait := waits.get(id(message))) is not None:
                wait.redirect(heir)

    def retire(self, child: Node, error: BaseException | None, *, forget: bool = False) -> None:
        if isinstance(child, Cell) and child not in self.declared and self.phase is RUNNING:
            self._share_out(child)
        super().retire(child, error, forget=forget)

    async def resize(self, size: int) -> None:
        while self._resizing is not None:
            await self._resizing
        self.check_open()
        self._resizing = resizing = Latch()
        try:
            await self._grow(size)
            leaving = self.workers[size:]
            del self.workers[size:]
            for worker in leaving:
                del self.declared[worker]
                worker.admit(everyone=True)  # the pool lives on, so it must refuse nobody
            downs = [(worker, self.dismiss(worker, forget=True)) for worker in leaving]
            for worker, down in downs:
                if down is not None and not is_within(worker):
                    await wait_until(worker, down)
        finally:
            self._resizing = None
            resizing.open()

    async def _grow(self, size: int) -> None:
        while len(self.workers) < size:
            worker = self._worker()
            self.members[worker.name] = worker
            try:
                if (error := await passed(worker.start())) is not None:
                    raise failed_start(worker, error)
                self.check_open()
            except BaseException:
                self.dismiss(worker, forget=True)
                raise
            self.workers.append(worker)
            self.declared[worker] = None
