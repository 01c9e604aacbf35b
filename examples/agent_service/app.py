"""The agent service: `uvicorn app:app`."""

import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import fastapi
from fastapi import Body, FastAPI, Header, Request
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from pydantic_ai.messages import (
    AgentStreamEvent,
    FunctionToolCallEvent,
    FunctionToolResultEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from support import answer, approval, client, events, mock

from regrow import Conflict, NotFound, Runtime, StoreError

logging.basicConfig(level="INFO", format="%(message)s")
runtime = Runtime(store=os.environ.get("REGROW_STORE", "agent.db"), workflows=[answer])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with mock:
        async with client, runtime:
            yield


app = FastAPI(title="Support", lifespan=lifespan)
Name = Annotated[str, fastapi.Path(pattern=r"^[\w-]{1,64}$")]


@app.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.put("/questions/{id}", status_code=202)
async def ask(id: Name, text: Annotated[str, Body(embed=True, max_length=10_000)]) -> None:
    """The client chooses the id, so one that got no answer can safely ask again."""
    await runtime.run(answer, id).start(text)


@app.post("/questions/{id}/approvals/{call}", status_code=204)
async def decide(id: Name, call: Name, approved: Annotated[bool, Body(embed=True)]) -> None:
    """The first decision counts."""
    await runtime.run(answer, id).signal(approval(call), approved, key=call)


def shown(event: AgentStreamEvent) -> dict[str, object] | None:
    match event:
        case PartStartEvent(part=TextPart(content=text)):
            return {"text": text}
        case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return {"text": text}
        case FunctionToolCallEvent(part=call):
            return {
                "asks": call.tool_call_id,
                "what": f"{call.tool_name} {call.args_as_json_str()}",
            }
        case FunctionToolResultEvent():
            return {"decided": event.tool_call_id}
    return None


@app.get("/questions/{id}/events")
async def follow(
    id: Name, last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0
) -> StreamingResponse:
    """Server-sent events. A browser that reconnects, to any worker, goes on where it was."""
    run = runtime.run(answer, id)
    await run.status()  # an unknown id gets its 404 before the response begins

    async def lines() -> AsyncIterator[str]:
        async for item in run.read(events, after=last_event_id):
            if (fields := shown(item.value)) is not None:
                data = json.dumps({"call": item.call, "attempt": item.attempt, **fields})
                yield f"id: {item.position}\ndata: {data}\n\n"
        yield f"data: {json.dumps({'ended': await run.status()})}\n\n"

    headers = {"cache-control": "no-store"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)


@app.exception_handler(NotFound)
@app.exception_handler(Conflict)
@app.exception_handler(StoreError)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    code = 404 if isinstance(error, NotFound) else 409 if isinstance(error, Conflict) else 503
    return JSONResponse({"detail": str(error)}, code)
