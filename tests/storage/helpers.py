import asyncio
import re
import selectors
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from regrow.storage.batch import Batch
from regrow.storage.codec.seal import seal
from regrow.storage.opening import make_store
from regrow.storage.ownership import Ownership
from regrow.storage.tables.actors import InboxRow, MailRow, OnceRow, StateRow
from regrow.storage.writer import Writer


def state(key, version=1, *, kind="Account", payload=b"x"):
    return StateRow(kind, key, 0, version, seal(payload), 1.5)


def once(kind, key, name, created=0.0):
    return OnceRow(kind, key, name, 0, "pay", seal(b""), created)


def letter(id, *, period=None, once=None, position=0):
    return MailRow(
        id, 0, "Account", "a", "pay", seal(b""), position, 0.0, period, once, None, 0, None
    )


def inbox(key, shard=0):
    return InboxRow(0, shard, "Account", key, seal(b""), 0.0)


def batch_of(table, *rows):
    batch = Batch()
    for row in rows:
        (batch.append if table.serial else batch.put)(table, row)
    return batch


@asynccontextmanager
async def opened(store, **options):
    if not hasattr(store, "commit"):
        store = make_store(store, **options)
    await store.open()
    try:
        yield store
    finally:
        await store.close()


@asynccontextmanager
async def writing(store):
    async with opened(store) as store:
        writer = Writer(store)
        writer.start()
        try:
            yield writer
        finally:
            writer.abort()
            await writer.close()


class Process:
    """A store, a writer and an ownership, and the listener that notes what it is told."""

    def __init__(self, writer, client):
        self.writer, self.store = writer, writer.store
        self.ownership = Ownership(self.store, writer, self, client=client)
        self.held = set()
        self.losses = self.polls = 0

    async def acquire(self, shards):
        assert not self.held & shards
        self.held |= shards

    def spare(self, count):
        return frozenset(sorted(self.held, reverse=True)[:count])

    async def release(self, shards):
        assert shards <= self.held
        self.held -= shards

    def lose(self):
        self.losses += 1
        self.held.clear()

    async def poll(self):
        self.polls += 1


@asynccontextmanager
async def member(store, *, client=False):
    async with AsyncExitStack() as stack:
        process = Process(await stack.enter_async_context(writing(store)), client)
        await process.ownership.start()
        stack.push_async_callback(process.ownership.stop)
        yield process


def in_virtual_time(main):
    """Run a coroutine on a loop whose clock jumps to the next timer."""
    now = 0.0

    class Selector(selectors.SelectSelector):
        def select(self, timeout=None):
            nonlocal now
            assert timeout is not None, "everything waits, and no timer is set"
            now += timeout
            return []

    class Loop(asyncio.SelectorEventLoop):
        def time(self):
            return now

    with asyncio.Runner(loop_factory=lambda: Loop(Selector())) as runner:
        return runner.run(main)


class Proxy:
    """Passes connections on to the test's PostgreSQL, and breaks them when told."""

    def __init__(self, url):
        self._url = url
        self._place = re.search(r"(?<=[@/])([\w.-]+)(?::(\d+))?(?=/)", url)
        self._writers = set()
        self._tasks = set()
        self.lose_answer_to = None  # bytes that mark a request
        self.stall_after = None  # the same, for the last to pass before both directions stall
        self.lost = 0
        self.flowing, self.answering = asyncio.Event(), asyncio.Event()  # one for each direction
        self.resume()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        start, end = self._place.span()
        port = self._server.sockets[0].getsockname()[1]
        self.url = f"{self._url[:start]}127.0.0.1:{port}{self._url[end:]}&sslmode=disable"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.resume()
        self.cut()
        await asyncio.gather(*self._tasks)

    def resume(self):
        self.flowing.set()
        self.answering.set()

    def cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, from_client, to_client):
        self._tasks.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection(
            self._place[1], self._place[2] or 5432
        )
        self._writers |= {to_client, to_server}
        doomed = False

        async def pump(reader, writer):
            nonlocal doomed
            with suppress(OSError):
                while data := await reader.read(65536):
                    await (self.flowing if writer is to_server else self.answering).wait()
                    if writer is to_server and self.stall_after and self.stall_after in data:
                        self.stall_after = None
                        self.flowing.clear()
                        self.answering.clear()
                    if writer is to_server and self.lose_answer_to and self.lose_answer_to in data:
                        self.lose_answer_to, doomed = None, True
                    elif writer is to_client and doomed:
                        if data.endswith(b"Z\0\0\0\x05I"):  # committed, and ready for more
                            self.lost += 1
                            break
                        continue
                    if writer.is_closing():
                        break
                    writer.write(data)
            writer.close()

        await asyncio.gather(pump(from_client, to_server), pump(from_server, to_client))
