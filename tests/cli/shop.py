"""The service that the commands and the dashboard are pointed at."""

import asyncio
import time

import msgspec

from regrow import (
    Actor,
    Backoff,
    Child,
    DurableActor,
    Flow,
    Graph,
    Rejected,
    Retry,
    Runtime,
    Signal,
    Supervisor,
    context,
    step,
    workflow,
)


class Decision(msgspec.Struct):
    approved: bool
    note: str = ""


class Stock(msgspec.Struct):
    on_hand: int = 0
    label: str = ""


class Inventory(DurableActor[Stock]):
    async def add(self, quantity: int, label: str = "") -> int:
        self.state.on_hand += quantity
        self.state.label = label
        return self.state.on_hand

    async def recount_later(self) -> None:
        self.ctx.after(86_400, Inventory.add, 0)

    async def spoil(self, why: str) -> None:
        raise ValueError(why)


class Rates(Actor):
    async def crash(self, why: str) -> None:
        raise ConnectionError(why)

    async def hang(self) -> None:
        await asyncio.Event().wait()

    async def spin(self, seconds: float) -> None:
        """Uses the CPU after a suspension, for as long as it lives."""
        await asyncio.sleep(0.01)
        until = time.thread_time() + seconds
        while time.thread_time() < until:
            pass
        self.ctx.me.tell(Rates.spin, seconds)


decision = Signal[Decision]("decision")


@step(retry=Retry(attempts=2, backoff=Backoff(first=0.001)))
async def charge(failures: int) -> str:
    if context().attempt <= failures:
        raise ConnectionError("the bank hung up")
    return "charged"


@workflow
async def approve(flow: Flow, item: str) -> str:
    verdict = await flow.wait(decision)  # the wait
    return f"{item}: {verdict.approved} {verdict.note}".strip()


@workflow
async def pay(flow: Flow, failures: int) -> str:
    return await charge(failures)  # the charge


@workflow
async def buggy(flow: Flow) -> int:
    return {"EUR": 1}["CHF"]  # the bug


@workflow
async def outer(flow: Flow) -> int:
    return await buggy()


@workflow
async def decline(flow: Flow, why: str) -> None:
    raise Rejected(why)


@workflow
async def restock(flow: Flow, sku: str, quantity: int = 1) -> int:
    return await flow.entity(Inventory, sku).ask(Inventory.add, quantity)


@workflow
async def judge(flow: Flow, verdict: Decision) -> bool:
    return verdict.approved


@step
async def falsehood() -> bool:
    return False


etl = Graph[None]("etl")
etl.add("first", charge, 0)
gate = etl.add("gate", falsehood, after=["first"])
etl.add("never", charge, 0, when=gate)
etl.add("slow", charge, 1, after=["gate"])
etl.add("last", charge, 0, after=["slow", "first"])

WORKFLOWS = [approve, pay, buggy, outer, decline, restock, judge, etl]


def make(store=None):
    return Runtime(
        Supervisor("pricing", Child("rates", Rates), Child("spare", Rates)),
        store=store or ":memory:",
        workflows=WORKFLOWS,
        entities=[Inventory],
        sync="normal",
        shutdown=0.01,
    )
