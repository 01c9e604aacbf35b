"""The device gateway, with the routes that its tests look and strike through."""

import os

import connection
from app import app, runtime
from fastapi import WebSocket

from regrow.testing import Chaos

connection.SILENCE = float(os.environ["SILENCE"])


@app.get("/worker")
async def worker() -> int:
    return os.getpid()


@app.get("/connections")
async def connections() -> list[str]:
    return [actor.path for actor in runtime.actors() if actor.path.startswith("/device:")]


@app.websocket("/chaos")
async def chaos(socket: WebSocket, seed: int) -> None:
    """Kills until it is sent a frame, and then says whom."""
    await socket.accept()
    async with Chaos(runtime, seed=seed, every=0.02, kinds=["actor", "entity"]) as chaos:
        await socket.receive_text()
    await socket.send_json([kill.path for kill in chaos.log])
