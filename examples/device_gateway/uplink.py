"""Readings on their way to the backend: gathered into batches, and sent over one link."""

import asyncio
from contextlib import suppress

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from regrow import Actor, ActorCrashed, ActorStopped, Cancellable, Rejected, Reply

LARGEST_BATCH = 100
LINGER = 0.02  # seconds for which a batch waits for more readings
PATIENCE = 5.0  # seconds for which anybody waits for the backend
REDIAL = 0.25  # seconds between tries to reach it


class Row(msgspec.Struct):
    device: str
    number: int
    value: float


class NotStored(Rejected):
    """The backend has not confirmed it, though it may have it."""


class Uplink(Actor):
    """While the link is down, uploads wait in the mailbox, and the other messages pass them."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.link: ClientConnection | None = None

    async def on_start(self) -> None:
        self.ctx.hold(Uplink.upload)
        await self.dial()

    async def on_stop(self, error: BaseException | None) -> None:
        if self.link is not None:
            await self.link.close()

    async def is_up(self) -> bool:
        return self.link is not None

    async def upload(self, rows: list[Row]) -> None:
        assert self.link is not None
        try:
            async with asyncio.timeout(PATIENCE):
                await self.link.send(msgspec.json.encode(rows))
                await self.link.recv()
        except (WebSocketException, TimeoutError) as error:
            # A late confirmation must not pass for that of the next batch.
            self.ctx.hold(Uplink.upload)
            self.link.transport.abort()
            raise NotStored(f"The link to the backend failed: {error!r}") from error

    async def dial(self) -> None:
        self.ctx.task(self._connect, then=Uplink.dialled)

    async def dialled(self, _: None) -> None:
        if self.link is None:
            self.ctx.after(REDIAL, Uplink.dial)
        else:
            self.ctx.task(self.link.wait_closed, then=Uplink.lost)
            self.ctx.release()

    async def lost(self, _: None) -> None:
        self.ctx.log.warning("the link to the backend is down")
        self.link = None
        self.ctx.hold(Uplink.upload)
        self.ctx.after(REDIAL, Uplink.dial)

    async def _connect(self) -> None:
        # Kept here, so that `on_stop` closes it even if this instance never handles `dialled`.
        with suppress(OSError, WebSocketException):
            self.link = await connect(self.url, proxy=None, close_timeout=1)


class Batcher(Actor):
    """Takes the next reading at once, and answers each when the backend has its batch."""

    def __init__(self) -> None:
        self.batch: list[tuple[Row, Reply[None]]] = []
        self.timer: Cancellable | None = None

    async def on_start(self) -> None:
        self.uplink = self.ctx.ref(Uplink, "/uplink").within(PATIENCE)

    async def add(self, row: Row) -> Reply[None]:
        reply: Reply[None] = self.ctx.reply()
        self.batch.append((row, reply))
        if len(self.batch) == 1:
            self.timer = self.ctx.after(LINGER, Batcher.flush)
        elif len(self.batch) == LARGEST_BATCH:
            await self.flush()
        return reply

    async def flush(self) -> None:
        assert self.timer is not None
        self.timer.cancel()
        batch = [(row, reply) for row, reply in self.batch if reply.wanted]
        self.batch = []
        try:
            if batch:
                await self.uplink.ask(Uplink.upload, [row for row, _ in batch])
        except (NotStored, TimeoutError, ActorCrashed, ActorStopped) as error:
            for _, reply in batch:
                reply.fail(NotStored(str(error)))
        else:
            for _, reply in batch:
                reply.set(None)
