"""A service whose bodies take their order from sets. Each start has another hash seed.

`begin` leaves the runs waiting, and `finish` takes them up an hour and a half later.
"""

import asyncio
import json
import sys
import time
from dataclasses import dataclass
from datetime import timedelta

from regrow import Flow, RunStuck, Runtime, Signal, step, workflow
from regrow.runtime.environment import Environment

HOURS = {"ann": 1, "bob": 24, "cy": 48, "di": 72, "ed": 96, "flo": 120}
NAMES = set(HOURS)
go, never = Signal[None]("go"), Signal[None]("never")
done = []


@dataclass(frozen=True)
class User:
    name: str


@step
async def act(what: str) -> str:
    done.append(what)
    return what


@step
async def ticket() -> int:
    return time.perf_counter_ns()


@step
async def names() -> set[str]:
    return NAMES


def cached_for(tables):
    @step(cache=86400)
    async def count(tags: frozenset[str], sizes: dict[str, int]) -> int:
        done.append("count")
        return len(tables)

    return count


count = cached_for(NAMES)


@step(cache=86400)
async def greet(user: User) -> str:
    done.append("greet")
    return user.name


@workflow
async def caching(flow: Flow) -> None:
    await count(frozenset(NAMES), {name: len(name) for name in NAMES})
    await greet(User("ann"))


@workflow
async def timers(flow: Flow) -> None:
    # The branches have no arguments that would tell them apart.
    def branches(name):
        async def sleeps():
            await flow.sleep(HOURS[name] * 3600)
            await act(f"slept {name}")

        async def waits():
            try:
                await flow.wait(never, timeout=HOURS[name] * 3600)
            except TimeoutError:
                await act(f"waited {name}")

        async def sleeps_until():
            await ticket()
            await flow.sleep(began + timedelta(hours=HOURS[name]))
            await act(f"woke {name}")

        return sleeps(), waits(), sleeps_until()

    began = await flow.now()
    work = asyncio.gather(*(branch for name in NAMES for branch in branches(name)))
    await flow.race(work, flow.sleep(4000))


@workflow
async def values(flow: Flow) -> None:
    async def branch(user):
        key, now = await asyncio.gather(flow.uuid(), flow.now())
        await act(f"{user.name} {key} {now} {await ticket()}")

    await asyncio.gather(*(branch(user) for user in set(map(User, NAMES))))
    await flow.wait(go)


@workflow
async def done_sets(flow: Flow) -> None:
    tasks = [asyncio.create_task(act(name)) for name in HOURS]
    finished, _ = await asyncio.wait(tasks)
    await act(" ".join(task.result() for task in finished))
    await act(" ".join([await next_ for next_ in asyncio.as_completed(tasks)]))
    pairs = {frozenset({name, name.upper()}) for name in NAMES}
    await act(" ".join(await flow.map(lambda pair: act(min(pair)), pairs)))
    await flow.wait(go)


@workflow
async def loop_over_set(flow: Flow) -> None:
    await act(" ".join(await names()))
    await flow.wait(go)


class Later(Environment):
    def clock(self, loop):
        clock = super().clock(loop)
        clock.wall = lambda: time.time() + 5400
        return clock


async def main(store, phase):
    waiting = [timers, values, done_sets, loop_over_set]
    if phase == "finish":
        asyncio.get_running_loop().regrow_environment = Later()
    outcomes = {}
    async with Runtime(store=store, workflows=[caching, *waiting]) as runtime:
        await runtime.run(caching).execute()
        for each in waiting:
            run = runtime.run(each, each.name)
            if phase == "begin":
                await run.start()
                while await run.status() != "waiting":
                    await asyncio.sleep(0.01)
                continue
            if each is not timers:
                await run.signal(go, None)
            try:
                outcomes[each.name] = await run.result()
            except RunStuck as stuck:
                outcomes[each.name] = str(stuck)
    print(json.dumps({"done": done, **outcomes}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
