"""A test's hold on its worker processes."""

import asyncio
import itertools
import os
import signal
import socket
from contextlib import suppress
from functools import partial

from regrow.storage.opening import make_store
from regrow.storage.table import SHARDS, shard_of
from regrow.storage.tables.runs import RUNS
from regrow.workflows.store.names import RUN
from tests import waiting
from tests.cluster.ledger import Ledger
from tests.cluster.worker import read, write


def until(condition):
    """Polls slowly, since each look is a request to another process."""
    return waiting.until(condition, every=0.03)


class Worker:
    """Calling a method of `Shop` on it starts that in the process, and returns a future."""

    def __init__(self, pid, reader, writer, log):
        self.pid = pid
        self._writer = writer
        self._log = log
        self._answers = []
        self._listening = asyncio.create_task(self._listen(reader))

    def __getattr__(self, method):
        return partial(self._call, method)

    def _call(self, method, *args):
        write(self._writer, (len(self._answers), method, args))
        self._answers.append(asyncio.get_running_loop().create_future())
        return self._answers[-1]

    async def _listen(self, reader):
        while answer := await read(reader):
            number, value, error = answer
            if not (future := self._answers[number]).done():
                future.set_exception(error) if error else future.set_result(value)
        self._writer.close()
        for future in self._answers:
            future.cancel()

    @property
    def log(self):
        return self._log.read_text()

    def signal(self, number):
        if not self._listening.done():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    async def kill(self):
        self.signal(signal.SIGKILL)
        await self._listening

    async def stop(self):
        await self.close()
        await self.kill()


class Fleet:
    """The workers of one store."""

    def __init__(self, spawn_parent, store, folder):
        self.store = store
        self.ledger = Ledger(folder)
        self.workers = []
        self._spawn_parent = spawn_parent
        self._folder = folder
        self._numbers = itertools.count()
        self._views = {}

    async def spawn(self, store=None, **options):
        """A process whose runtime is not open yet."""
        ours, theirs = socket.socketpair()
        log = self._folder / f"log {next(self._numbers)}"
        with theirs, log.open("w") as file:
            socket.send_fds(self._spawn_parent, [b"!"], [theirs.fileno(), file.fileno()])
        reader, writer = await asyncio.open_connection(sock=ours)
        self.workers.append(worker := Worker(await read(reader), reader, writer, log))
        write(writer, ((store or self.store, self._folder), options))
        return worker

    async def start(self, store=None, **options):
        """A process with its runtime open, once the shards have spread."""
        worker = await self.spawn(store, **options)
        await worker.open()
        await self.balanced()
        return worker

    async def start_together(self, count, **options):
        workers = [await self.spawn(**options) for _ in range(count)]
        await asyncio.gather(*(worker.open() for worker in workers))
        await self.balanced()
        return workers

    async def view(self):
        """The store itself, to see what no runtime shows."""
        if self.store not in self._views:
            self._views[self.store] = make_store(self.store, create=False)
            await self._views[self.store].open()
        return self._views[self.store]

    async def shards(self):
        """By pid, the shards of each process that takes any."""
        members = await (await self.view()).members()
        return {member.pid: member.shards for member in members if not member.client}

    async def balanced(self, *workers):
        """Wait until the shards are spread evenly, and over just these `workers` if given."""

        async def even():
            shards = await self.shards()
            sizes = [len(each) for each in shards.values()] or [SHARDS]
            expected = not workers or set(shards) == {worker.pid for worker in workers}
            return expected and sum(sizes) == SHARDS and max(sizes) - min(sizes) <= 1

        await until(even)

    async def owner_of(self, kind, key):
        shards = await self.shards()
        return next(w for w in self.workers if shard_of(kind, key) in shards.get(w.pid, ()))

    async def has_status(self, run, status):
        [row] = await (await self.view()).get(RUNS, [(run,)])
        return row is not None and row.status == status

    async def key_on(self, worker, kind="Account"):
        """A new key of `kind` that `worker` owns now."""
        shards = (await self.shards())[worker.pid]
        return key_in(shards, kind, f"key {next(self._numbers)}")

    async def run_on(self, worker):
        return await self.key_on(worker, RUN)

    def fenced(self):
        """The workers that lost their shards. A starved one may be too slow to reconnect."""
        return [worker for worker in self.workers if "drops its work" in worker.log]

    async def close(self):
        for worker in self.workers:
            await worker.kill()
            print(f"--- worker {worker.pid}\n{worker.log}")
        for view in self._views.values():
            await view.close()


def key_in(shards, kind="Account", stem="key"):
    keys = (f"{stem}.{number}" for number in itertools.count())
    return next(key for key in keys if shard_of(kind, key) in shards)


def run_in(shard):
    return key_in({shard}, RUN, "run")
