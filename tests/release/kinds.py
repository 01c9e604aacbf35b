"""A program that leaves each kind of stored value, error and call in live runs' journals.

`python -m tests.release.kinds` adds its store to stores/. Change nothing here that an older file
relies on.
"""

import asyncio
import re
import tempfile
from contextlib import suppress
from contextvars import ContextVar
from decimal import Decimal
from pathlib import Path

from regrow import (
    Actor,
    Backoff,
    Child,
    DurableActor,
    Flow,
    Graph,
    RegrowError,
    Rejected,
    Retry,
    RunFailed,
    Runtime,
    Signal,
    StepFailed,
    Topic,
    context,
    step,
    workflow,
)
from regrow.storage.migrations import current_format
from tests.release.program import AGES, STORES, World, run_as_imported
from tests.release.values import RESERVED, VALUES, Colour, Line, Reserved
from tests.waiting import until

# Every error that regrow could store in format 1.
ERRORS = [
    *("Rejected", "RegrowError", "DefinitionError", "EncodingError", "StoreError", "StoreMissing"),
    *("StoreUnavailable", "Fenced", "BatchRefused", "ActorCrashed", "ActorStopped", "MailboxFull"),
    *("Deadlock", "NotFound", "Conflict", "ResourceExhausted", "BudgetExceeded", "Killed"),
    *("FailedStart", "Halted", "CircuitOpen", "InvalidTransition", "StepFailed", "RunFailed"),
    *("RunCancelled", "RunStuck", "Standstill"),
]
ONCE = Retry(attempts=1)

tenant = ContextVar("tenant", default="nobody")
go = Signal[int]("go")
never = Signal[int]("never")
news = Topic[Line]("news")


def regrow_error(name):
    """Its class, wherever that lives today."""
    import regrow.testing

    regrow.CircuitOpen, regrow.InvalidTransition  # noqa: B018 (they are loaded on demand)
    classes = [Rejected, RegrowError]
    for cls in classes:
        classes += cls.__subclasses__()
    (found,) = {c for c in classes if c.__name__ == name and c.__module__.startswith("regrow.")}
    return found


def echo_step(name, annotation):
    async def echo(value):
        await context().resource(World).do(f"echo {name}")
        return value

    echo.__annotations__ = {"value": annotation, "return": annotation}
    return step(echo, name=f"echo {name}")


ECHOES = {name: echo_step(name, annotation) for name, (annotation, _) in VALUES.items()}


@workflow(deadline=AGES)
async def values(flow: Flow) -> list[str]:
    """Returns the names of those that came back as something else."""
    echoed = {name: await ECHOES[name](value) for name, (_, value) in VALUES.items()}
    await flow.wait(go)
    return [
        name
        for name, (_, value) in VALUES.items()
        if echoed[name] != value or spelled(echoed[name]) != spelled(value)
    ]


def spelled(value):
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


class Holder(DurableActor[Reserved]):
    async def keep(self, field: str) -> None:
        setattr(self.state, field, getattr(RESERVED, field))

    async def read(self) -> Reserved:
        return self.state


class Declined(Rejected):
    def __init__(self, line, *, owed):
        super().__init__(line, Colour.RED)
        self.owed = owed


class FromScript(Rejected):
    """As if the program had been started with `python kinds.py`."""


class Foreign(Exception):
    pass


OTHER_ERRORS = {
    "declined": lambda: Declined(Line("tea"), owed={"due": (Decimal("1.50"), {1})}),
    "script": lambda: type("FromScript", (Rejected,), {"__module__": "__main__"})("no"),
    "builtin": lambda: FileNotFoundError(2, "No such file", "a.txt"),
    "foreign": lambda: Foreign("strange"),
    "group": lambda: ExceptionGroup("several", [KeyError("k"), Declined(Line("a"), owed=1)]),
}


@step(retry=ONCE)
async def fail(name: str) -> None:
    await context().resource(World).do(f"fail {name}")
    if name in OTHER_ERRORS:
        raise OTHER_ERRORS[name]()
    cls = regrow_error(name)
    raise Rejected(name) from cls.__new__(cls, name)


@workflow(deadline=AGES)
async def errors(flow: Flow) -> None:
    """Leaves what it caught in `CAUGHT`."""
    for name in (*ERRORS, *OTHER_ERRORS):
        try:
            await fail(name)
        except (Rejected, StepFailed) as error:
            CAUGHT[name] = error
    await flow.wait(go)


CAUGHT = {}


@step
async def do(what: str) -> str:
    await context().resource(World).do(what)
    return what


@step
async def keyed() -> tuple[str, str]:
    await context().resource(World).do("slow key")
    return context().key, tenant.get()


@step(retry=Retry(attempts=2, backoff=Backoff(AGES, AGES)))
async def flaky() -> None:
    raise OSError("not now")


@step
async def no() -> bool:
    return False


class Tally(DurableActor[int]):
    async def add(self, amount: int) -> int:
        self.state += amount
        return self.state


@step
class Resumed(DurableActor[int]):
    async def run(self) -> int:
        self.state += 1
        await self.ctx.save()
        await self.ctx.resource(World).do("slow actor step")
        return self.state


class Plain(Actor):
    async def hear(self, what: str) -> str:
        await self.ctx.resource(World).do(what)
        return what


branching = Graph[None]("branching", deadline=AGES)
branching.add("skipped", do, "skipped node", when=branching.add("no", no))
branching.add("last", keyed, after=["no"])


@workflow(deadline=AGES)
async def helper(flow: Flow, waits: bool) -> int:
    return await flow.wait(go) if waits else 0


@workflow(deadline=AGES)
async def calls(flow: Flow) -> list[object]:
    tally, plain = flow.entity(Tally, "t"), flow.ref(Plain, "/plain")
    seen = [(await flow.now()).year > 2000, (await flow.uuid()).version]
    await flow.sleep(0.001)
    await flow.sleep(await flow.now())
    with suppress(TimeoutError):
        await flow.wait(never, timeout=0.001)
    seen.append(await flow.race(do("won"), flow.sleep(AGES), flow.wait(never)))
    tally.tell(Tally.add, 1)
    await tally.send(Tally.add, 10)
    seen.append(await tally.once("gift").ask(Tally.add, 100))
    plain.tell(Plain.hear, "told")
    await plain.send(Plain.hear, "sent")
    seen.append(await plain.ask(Plain.hear, "asked"))
    await flow.topic(news).publish(Line("tea"))
    seen.append(await helper(False))
    other = await flow.run(helper).start(True)
    await other.pause()
    await other.resume()
    await other.signal(go, 5, key="once")
    seen += [await other.result(), await other.status(), len(await other.history())]
    watched = flow.run(helper, "watched")
    await watched.start(True)
    return [*seen, *await asyncio.gather(watched.result(), helper(True))]


@workflow(deadline=AGES)
async def standing(flow: Flow, how: str, generation: int = 1) -> object:
    match how:
        case "continued" if generation == 1:
            await do("first generation")
            flow.continue_as_new(how, 2)
        case "in flight" | "continued":
            return list(await keyed())
        case "actor step":
            return await Resumed()
        case "undoing":
            flow.undo(lambda: do("slow undo"))
        case "backing off":
            await flaky()
        case "stuck":
            await do("before the bug")
            if BUGS:
                raise ZeroDivisionError
            return "mended"
        case "failed":
            await do("before the failure")
            return await mendable()
    return await flow.wait(go)


BUGS = []


@step(retry=ONCE)
async def mendable() -> str:
    if context().resource(World).frozen:
        raise OSError("broken")
    return "mended"


@workflow(deadline=AGES, concurrency=1)
async def gated(flow: Flow) -> int:
    return await flow.wait(go)


@workflow(deadline=0.05)
async def late(flow: Flow) -> None:
    flow.undo(lambda: do("slow undo of the late"))
    await flow.wait(never)


@workflow(deadline=AGES, max_steps=1)
async def greedy(flow: Flow) -> None:
    flow.undo(lambda: do("slow undo of the greedy"))
    await do("one")
    await do("two")


WORKFLOWS = [values, errors, calls, helper, standing, branching, gated, late, greedy]


def runtime_on(store, world, **options):
    return Runtime(
        Child("plain", Plain),
        store=store,
        workflows=WORKFLOWS,
        entities=[Tally, Holder],
        resources={World: world},
        carry={tenant: str},
        keep=None,
        **options,
    )


async def reaches(run, status, text=""):
    async def there():
        return await run.status() == status and text in await run.explain()

    await until(there)
    return run


async def fill(runtime, world):
    tenant.set("a tenant")
    BUGS.append("division")
    await reaches(await runtime.run(values, "values").start(), "waiting")
    for field in Reserved.__struct_fields__:
        await runtime.entity(Holder, field).ask(Holder.keep, field)
    await reaches(await runtime.run(errors, "errors").start(), "waiting")
    await reaches(await runtime.run(calls, "calls").start(), "waiting", "child run")
    runs = {}
    for how in ("in flight", "continued", "actor step", "undoing", "backing off", "stuck"):
        runs[how] = await runtime.run(standing, how).start(how)
    await reaches(runs["backing off"], "running", "backs off")
    await reaches(runs["stuck"], "stuck")
    await (await reaches(runs["undoing"], "waiting")).cancel()
    with suppress(RunFailed):
        await runtime.run(standing, "failed").execute("failed")
    await (await reaches(await runtime.run(standing, "paused").start("paused"), "waiting")).pause()
    await runtime.run(branching, "graph").start(None)
    await reaches(await runtime.run(gated, "first").start(), "waiting")
    await reaches(await runtime.run(gated, "second").start(), "pending")
    await runtime.run(late, "late").start()
    await runtime.run(greedy, "greedy").start()
    for _ in ("key", "key", "key", "actor step", "undo", "late", "greedy"):
        await world.held.get()


async def main():
    world = World(frozen=True)
    with tempfile.TemporaryDirectory() as folder:
        live, copy = Path(folder) / "live.db", STORES / f"format-{current_format()}-kinds.db"
        async with runtime_on(live, world, shutdown=0) as runtime:
            await fill(runtime, world)
            await runtime.backup(copy)
    # What a client sends while no worker is up waits in the inbox.
    async with Runtime(store=copy, keep=None) as client:
        await client.run(helper, "from a client").start(True)
        await client.run(helper, "from a client").signal(go, 3)
        await client.entity(Tally, "from a client").send(Tally.add, 4)


if __name__ == "__main__":
    run_as_imported(__spec__.name, __file__)
