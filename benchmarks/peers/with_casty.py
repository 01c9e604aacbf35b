"""casty (Rust core) in one process. Counts are kept in a local variable, its fastest way."""

import asyncio
from dataclasses import dataclass
from datetime import timedelta

from casty import ActorSystem, Askable, Context, actor

from benchmarks.measure import RING, Stopwatch, check, resident

done = asyncio.Event()
started = 0


@dataclass(frozen=True)
class Add:
    amount: int


@dataclass(frozen=True)
class AddGet(Askable[int]):
    amount: int


@actor(initial=0)
async def counter(ctx: Context[int, Add | AddGet]) -> None:
    global started
    started += 1
    seen = 0
    async for message in ctx.inbox:
        seen += message.amount
        if type(message) is AddGet:
            message.reply_to.tell(seen)


@actor(initial="")
async def node(ctx: Context[str, Add | AddGet]) -> None:
    """The state is the key of the next node."""
    seen, following = 0, None
    async for message in ctx.inbox:
        if type(message) is AddGet:
            following = ctx.system.ref(node, ctx.state.value)
            message.reply_to.tell(seen)
            continue
        seen += 1
        if message.amount > 1:
            following.tell(Add(message.amount - 1))
        else:
            done.set()


def open_system():
    long = timedelta(minutes=10)
    return ActorSystem(idle_after=long, ask_timeout=long)


async def count(n):
    async with open_system() as system:
        ref, one = system.ref(counter, "c"), Add(1)
        await ref.ask(AddGet(0))
        watch = Stopwatch()
        for _ in range(n):
            ref.tell(one)
        check(await ref.ask(AddGet(0)), n)
        return watch.rate(n)


async def ask(n):
    async with open_system() as system:
        ref, one = system.ref(counter, "c"), AddGet(1)
        await ref.ask(AddGet(0))
        watch = Stopwatch()
        for _ in range(n):
            total = await ref.ask(one)
        check(total, n)
        return watch.rate(n)


async def ring(n, size=RING):
    async with open_system() as system:
        refs = [system.ref(node, str(i), initial=str((i + 1) % size)) for i in range(size)]
        for ref in refs:
            await ref.ask(AddGet(0))
        watch = Stopwatch()
        refs[0].tell(Add(n))
        await done.wait()
        result = watch.rate(n)
        check(sum([await ref.ask(AddGet(0)) for ref in refs]), n)
        return result


async def pingpong(n):
    return await ring(n, 2)


async def spawn(n):
    async with open_system() as system:
        before, watch = resident(), Stopwatch()
        refs = [system.ref(counter, str(i)) for i in range(n)]  # taking a ref activates the key
        while started < n:
            await asyncio.sleep(0)
        result = watch.rate(n) | {"bytes_each": (resident() - before) / n}
        check(sum([await ref.ask(AddGet(1)) for ref in refs]), n)
        return result
