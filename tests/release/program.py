"""A program that leaves a little of everything in its store, some of it unfinished.

For a new format, run `python -m tests.release.program` and commit the file that it adds to
stores/. Change nothing here that an older file relies on.
"""

import asyncio
import enum
import os
import sys
import tempfile
import traceback
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import msgspec

from regrow import (
    Child,
    DurableActor,
    Event,
    EventSourcedActor,
    Flow,
    Graph,
    Machine,
    Ref,
    Rejected,
    Runtime,
    Schedule,
    Signal,
    Subscription,
    Topic,
    Transition,
    context,
    step,
    workflow,
)
from regrow.storage.migrations import current_format

STORES = Path(__file__).with_name("stores")
AGES = timedelta(days=36_500)
OPENED = datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC)


class World:
    """While it is `frozen`, what was begun does not end."""

    def __init__(self, frozen):
        self.frozen = frozen
        self.done = []
        self.held = asyncio.Queue()

    async def do(self, what):
        if self.frozen and what.startswith("slow"):
            self.held.put_nowait(what)
            await asyncio.Event().wait()
        self.done.append(what)


class Purse(msgspec.Struct):
    balance: Decimal = Decimal(0)
    opened: datetime | None = None
    tags: frozenset[str] = frozenset()
    partner: "Ref[Wallet] | None" = None


class Wallet(DurableActor[Purse]):
    async def open(self) -> None:
        partner = self.ctx.entity(Wallet, "partner")
        self.state = Purse(Decimal("1.50"), OPENED, frozenset({"née"}), partner)
        self.ctx.after(AGES, Wallet.add, Decimal(1_000))

    async def add(self, amount: Decimal, after: str = "") -> Decimal:
        if after:
            await self.ctx.resource(World).do(after)
        self.state.balance += amount
        return self.state.balance

    async def fragile(self) -> None:
        if self.ctx.resource(World).frozen:
            raise ValueError("not yet")
        self.state.balance += 100

    async def read(self) -> Purse:
        return self.state


class Door(enum.Enum):
    SHUT = "shut"
    OPEN = "open"
    GONE = "gone"


class Push(enum.Enum):
    GENTLY = "gently"
    HARD = "hard"


class Gate(Machine[Door, Push]):
    initial = Door.SHUT
    final = (Door.GONE,)
    transitions = (
        Transition(Door.SHUT, Push.GENTLY, Door.OPEN),
        Transition(Door.OPEN, Push.HARD, Door.GONE),
    )


class Counted(msgspec.Struct):
    by: int


counts = Topic[Counted]("counts")


class Counter(EventSourcedActor[int, Counted], topic=counts, snapshot_every=2):
    @staticmethod
    def apply(state: int, event: Counted) -> int:
        return state + event.by

    async def count(self, by: int) -> int:
        self.emit(Counted(by))
        return self.state


async def watch(event: Event[Counted]) -> None:
    by = event.payload.by
    await context().resource(World).do(f"slow event {by}" if by == 3 else f"event {by}")


class Declined(Rejected):
    pass


@step
async def do(what: str) -> str:
    await context().resource(World).do(what)
    return what.upper()


@step(cache=AGES)
async def look_up(what: str) -> str:
    return await do(what)


go = Signal[int]("go")
early = Signal[str]("early")


@workflow(deadline=AGES)
async def errand(flow: Flow, what: str) -> str:
    if what == "declined":
        raise Declined("no", 7)
    return await (look_up if what == "cached" else do)(what)


@workflow(deadline=AGES)
async def trip(flow: Flow, name: str) -> list[str]:
    first = await errand(f"child of {name}")
    flow.undo(lambda: do(f"undo {name}"))
    await flow.entity(Wallet, "trips").ask(Wallet.add, Decimal(1))
    return [first, str(await flow.wait(go, timeout=AGES)), await flow.wait(early)]


plan = Graph[str]("plan", deadline=AGES)
plan.add("second", do, "slow node", after=[plan.add("first", do, plan.input)])


def runtime_on(store, world, **options):
    return Runtime(
        Child("till", Wallet),
        Subscription("watch", counts, watch),
        store=store,
        workflows=[errand, trip, plan],
        entities=[Wallet, Gate, Counter],
        schedules=[Schedule("centenary", errand, "tick", every=AGES)],
        resources={World: world},
        keep=None,
        **options,
    )


async def fill(runtime, world):
    wallet = runtime.entity(Wallet, "mine")
    await wallet.ask(Wallet.open)
    await wallet.once("gift").ask(Wallet.add, Decimal(2))
    await runtime.ref(Wallet, "/till").ask(Wallet.add, Decimal(9))
    await runtime.entity(Wallet, "fragile").send(Wallet.fragile)
    await runtime.entity(Wallet, "busy").send(Wallet.add, Decimal(5), "slow mail")
    await runtime.entity(Gate, "front").ask(Gate.fire, Push.GENTLY)
    for by in (1, 2, 3):
        await runtime.entity(Counter, "sheep").ask(Counter.count, by)
    for what in ("finished", "declined", "cached"):
        with suppress(Declined):
            await runtime.run(errand, what).execute(what)
    await runtime.run(errand, "cut off").start("slow step")
    await runtime.run(plan, "graph").start("quick node")
    for name in ("waiting", "unwanted"):
        run = await runtime.run(trip, name).start(name)
        await run.signal(early, "sent early", key="once")
        while "go" not in await run.explain():
            await asyncio.sleep(0.01)
    for _ in ("mail", "event", "step", "node"):
        await world.held.get()
    while not await runtime.stored_dead_letters():
        await asyncio.sleep(0.01)


async def main():
    world = World(frozen=True)
    with tempfile.TemporaryDirectory() as folder:
        async with runtime_on(Path(folder) / "live.db", world, shutdown=0) as runtime:
            await fill(runtime, world)
            await runtime.backup(STORES / f"format-{current_format()}.db")


def run_as_imported(name, file):
    """Under its own name, which is stored with its errors, and paths that say nothing of here."""
    spell = traceback.StackSummary.format_frame_summary

    def without_folders(stack, frame, **options):
        return spell(stack, frame, **options).replace(os.path.dirname(frame.filename) + "/", "")

    traceback.StackSummary.format_frame_summary = without_folders
    path = os.path.relpath(file)
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = path
    exec(compile(Path(path).read_text(), path, "exec"), vars(module))
    asyncio.run(module.main())


if __name__ == "__main__":
    run_as_imported(__spec__.name, __file__)
