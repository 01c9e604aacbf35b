"""An actor for each WebSocket. The socket outlives a crash, and the next instance takes it up."""

from contextlib import suppress
from typing import Annotated

import msgspec
from starlette.websockets import WebSocket, WebSocketDisconnect
from twin import Device, Twin, changes
from uplink import PATIENCE, Batcher, NotStored, Row

from regrow import Actor, ActorCrashed

SILENCE = 60.0  # seconds after which a device that has sent nothing is taken to be gone
NORMAL, BAD_FRAME, TRY_LATER, REPLACED, SILENT = 1000, 1007, 1013, 4000, 4001  # close codes

# What Starlette raises when a socket is used after either side has closed it.
CLOSED = (WebSocketDisconnect, RuntimeError)

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


class Reading(msgspec.Struct, tag="reading"):
    number: Count
    value: float


class Applied(msgspec.Struct, tag="applied"):
    version: Count


decode = msgspec.json.Decoder(Reading | Applied).decode


class Connection(Actor):
    def __init__(self, socket: WebSocket, device: str, session: int) -> None:
        self.socket, self.device, self.session = socket, device, session
        self.version = -1  # of the settings that this instance has sent

    async def on_start(self) -> None:
        self.batcher = self.ctx.ref(Batcher, "/batcher").within(PATIENCE)
        self.twin = self.ctx.entity(Twin, self.device)
        # Subscribe before reading, so that no change falls between the two.
        self.ctx.subscribe(changes, Connection.changed, key=self.device)
        device = await self.twin.ask(Twin.read)
        self.silence = self.ctx.after(SILENCE, Connection.close, SILENT)
        self.listener = self.ctx.task(self._listen, then=Connection.close)
        await self.changed(device)

    async def changed(self, device: Device) -> None:
        if device.session > self.session:
            await self.close(REPLACED)
        elif device.version > self.version:
            self.version = device.version
            await self.say("settings", {"version": device.version, "settings": device.settings})

    async def heard(self) -> None:
        self.silence.cancel()
        self.silence = self.ctx.after(SILENCE, Connection.close, SILENT)

    async def say(self, type: str, fields: dict[str, object]) -> None:
        with suppress(*CLOSED):
            await self.socket.send_json({"type": type, **fields})

    async def close(self, code: int) -> None:
        self.listener.cancel()
        with suppress(*CLOSED):
            await self.socket.close(code)
        self.ctx.stop()

    async def _listen(self) -> int:
        """Takes one frame at a time, which holds back a fast device. Returns a close code."""
        me = self.ctx.me
        while True:
            try:
                event = await self.socket.receive()
            except CLOSED:
                return NORMAL
            if event["type"] == "websocket.disconnect":
                return NORMAL
            try:
                frame = decode(event.get("text") or event.get("bytes") or "")
            except msgspec.DecodeError:
                return BAD_FRAME
            await me.send(Connection.heard)
            if isinstance(frame, Applied):
                await self.twin.send(Twin.confirm, frame.version)
            else:
                await me.send(Connection.say, await self._store(frame), {"number": frame.number})

    async def _store(self, reading: Reading) -> str:
        try:
            await self.batcher.ask(Batcher.add, Row(self.device, reading.number, reading.value))
        except (NotStored, TimeoutError, ActorCrashed):
            return "again"
        return "stored"
