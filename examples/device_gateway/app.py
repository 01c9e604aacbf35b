"""The device gateway: `uvicorn app:app --workers 2`."""

import os
from contextlib import suppress
from functools import partial
from typing import Annotated

from connection import CLOSED, REPLACED, TRY_LATER, Connection
from fastapi import FastAPI, Path, Request, WebSocket
from fastapi.responses import JSONResponse
from pydantic import Field
from twin import Device, Twin
from uplink import Batcher, Uplink

from regrow import ActorCrashed, ActorStopped, Child, Rejected, Runtime, StoreError

runtime = Runtime(
    Child("uplink", partial(Uplink, os.environ.get("BACKEND_URL", "ws://127.0.0.1:8001"))),
    Child("batcher", Batcher),
    store=os.environ.get("REGROW_STORE", "devices.db"),
    entities=[Twin],
)
app = FastAPI(title="Devices", lifespan=runtime.lifespan)

Name = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]
Text = Annotated[str, Field(max_length=256)]


@app.websocket("/devices/{device}/socket")
async def connect(socket: WebSocket, device: Name) -> None:
    """`replace` ends an older connection in this worker, and the twin's session one in another."""
    await socket.accept()
    try:
        # Not in `on_start`, where each restart would take a new session and oust a newer socket.
        session = await runtime.entity(Twin, device).ask(Twin.connect)
        factory = partial(Connection, socket, device, session)
        connection = await runtime.spawn(factory, f"device:{device}", if_exists="replace")
    except (ActorCrashed, ActorStopped, StoreError):
        code = TRY_LATER
    else:
        await connection.wait()
        code = REPLACED  # in any other case it has closed the socket itself
    with suppress(*CLOSED):
        await socket.close(code)


@app.get("/devices/{device}")
async def read(device: Name) -> Device:
    return await runtime.entity(Twin, device).ask(Twin.read)


@app.patch("/devices/{device}/settings")
async def configure(device: Name, settings: dict[Text, Text]) -> Device:
    return await runtime.entity(Twin, device).ask(Twin.configure, settings)


@app.get("/uplink")
async def uplink_is_up() -> bool:
    return await runtime.ref(Uplink, "/uplink").ask(Uplink.is_up)


@app.exception_handler(Rejected)
@app.exception_handler(ActorCrashed)
@app.exception_handler(StoreError)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422 if isinstance(error, Rejected) else 503)
