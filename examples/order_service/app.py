"""The order service: `uvicorn app:app`."""

import asyncio
import logging
import os
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict
from typing import Annotated

from fastapi import Body, FastAPI, Header, Path, Query, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel
from shop import Decision, Inventory, Order, Outcome, Receipt, approval, checkout, progress
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from regrow import (
    ActorStopped,
    Alert,
    Alerts,
    Conflict,
    MailboxFull,
    Metrics,
    NotFound,
    Rejected,
    RunCancelled,
    RunFailed,
    RunStatus,
    RunStuck,
    Runtime,
    StoreError,
)
from regrow.dashboard import Dashboard

request_id = ContextVar("request_id", default="-")


def stamp(record: logging.LogRecord) -> bool:
    record.request_id = request_id.get()
    return True


handler = logging.StreamHandler()
handler.addFilter(stamp)
logging.basicConfig(level="INFO", handlers=[handler], format="[%(request_id)s] %(message)s")


def page(alert: Alert) -> None:
    logging.warning("ALERT %r", str(alert))


metrics = Metrics()
runtime = Runtime(
    store=os.environ.get("REGROW_STORE", "orders.db"),
    workflows=[checkout],
    entities=[Inventory],
    capacity={"packers": 50},
    carry=[request_id],
    metrics=metrics,
    alerts=Alerts(page),
)


def with_request_id(inner: ASGIApp) -> ASGIApp:
    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            given = Request(scope).headers.get("x-request-id", "")
            request_id.set(given if re.fullmatch(r"[\w-]{1,64}", given) else uuid.uuid4().hex[:8])
        await inner(scope, receive, send)

    return middleware


app = FastAPI(title="Orders", lifespan=runtime.lifespan)
app.add_middleware(with_request_id)
app.routes.append(Route("/metrics", metrics))
app.mount("/dashboard", Dashboard(runtime, token=os.environ.get("DASHBOARD_TOKEN")))

Name = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]
Key = Annotated[str | None, Header(min_length=1, max_length=64)]


class Status(BaseModel):
    id: str
    status: RunStatus
    detail: str
    receipt: Receipt | None = None


@app.put("/orders/{id}", status_code=202)
async def place(
    id: Name, order: Order, x_tenant: Annotated[str, Header(pattern=r"^[\w-]{1,64}$")] = "public"
) -> Status:
    """The client chooses the id, so one that got no answer can safely send its order again."""
    await runtime.run(checkout, id, group=x_tenant).start(order)
    return await status(id)


@app.get("/orders/{id}")
async def status(id: Name, wait: Annotated[float, Query(ge=0, le=10)] = 0) -> Status:
    """`wait` gives the order that many seconds to end first."""
    run = runtime.run(checkout, id)
    if wait:
        with suppress(TimeoutError, Rejected, RunFailed, RunCancelled, RunStuck):
            await asyncio.wait_for(run.result(), wait)
    state = await run.status()
    receipt = await run.result() if state == "completed" else None
    return Status(id=id, status=state, detail=await run.explain(), receipt=receipt)


@app.get("/orders/{id}/events")
async def events(
    id: Name, last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0
) -> StreamingResponse:
    """Its progress as server-sent events. A browser that reconnects, to any worker, misses none."""
    run = runtime.run(checkout, id)
    await run.status()  # a 404 has to come before the response begins

    async def lines() -> AsyncIterator[str]:
        with suppress(ActorStopped, StoreError):  # with no "end", the browser reconnects
            async for item in run.read(progress, after=last_event_id):
                yield f"id: {item.position}\ndata: {item.value}\n\n"
            yield f"event: end\ndata: {await run.status()}\n\n"

    headers = {"cache-control": "no-store"}
    return StreamingResponse(lines(), media_type="text/event-stream", headers=headers)


@app.post("/orders/{id}/approval")
async def decide(id: Name, decision: Decision, idempotency_key: Key = None) -> Outcome:
    """The first decision counts, and is answered with what came of it."""
    return await runtime.run(checkout, id).ask(approval, decision, key=idempotency_key)


@app.post("/stock/{sku}")
async def restock(
    sku: Name,
    quantity: Annotated[int, Body(embed=True, gt=0, le=1_000_000)],
    idempotency_key: Key = None,
) -> int:
    stock = runtime.entity(Inventory, sku)
    if idempotency_key is not None:
        stock = stock.once(idempotency_key)
    return await stock.ask(Inventory.add, quantity)


@app.get("/stock/{sku}")
async def in_stock(sku: Name) -> int:
    return await runtime.entity(Inventory, sku).ask(Inventory.count)


@app.get("/live")
async def live() -> JSONResponse:
    health = runtime.health()
    return JSONResponse(asdict(health), 200 if health.live else 503)


@app.get("/ready")
async def ready() -> JSONResponse:
    health = runtime.health()
    return JSONResponse(asdict(health), 200 if health.ready else 503)


CODES = {
    NotFound: 404,
    Conflict: 409,
    Rejected: 422,
    MailboxFull: 429,
    RunStuck: 503,
    StoreError: 503,
}


async def refuse(request: Request, error: Exception) -> JSONResponse:
    code = next(code for kind, code in CODES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, code)


for kind in CODES:
    app.add_exception_handler(kind, refuse)
