"""Actors that never rest, beside a quiet one and the host's own task. Promise 2."""

import asyncio
import itertools
import random
from functools import partial

import pytest

from regrow import Actor, Budget, BudgetExceeded, Child, Runtime, Scheduling, cooperate
from tests.simulation.harness import as_a_guest, chance, insist, no_internal_errors

TURNS = 6


class Hog(Actor):
    def __init__(self, log):
        self.log = log

    async def churn(self, left):
        self.log.append(self.ctx.key)
        if left:
            self.ctx.me.tell(Hog.churn, left - 1)

    async def grind(self):
        for _ in range(300):
            self.log.append("grind")
            await cooperate()

    async def spin(self):
        while True:
            pass

    async def ping(self):
        return len(self.log)


async def crowds():
    log, fuel = [], random.choice((1, 2, 5))
    weights = {f"hog{n}": random.choice((1, 1, 2)) for n in range(random.randint(2, 4))}
    runtime = Runtime(
        *(Child(name, partial(Hog, log), weight=weight) for name, weight in weights.items()),
        Child("quiet", partial(Hog, log)),
        Child("runaway", partial(Hog, log), budget=Budget(fuel=200)),
        scheduling=Scheduling(fuel=fuel),
    )
    with no_internal_errors():
        async with as_a_guest(runtime):
            for name, weight in weights.items():
                runtime.ref(Hog, f"/{name}").tell(Hog.churn, TURNS * fuel * weight)
            heard_after = await runtime.ref(Hog, "/quiet").ask(Hog.ping)
            await asyncio.sleep(1e-4)

            # Rounds are shuffled, so one actor's turn may end a round and begin the next.
            assert heard_after <= 2 * fuel * sum(weights.values()), "the quiet actor starved"
            turns = [(name, len(list(run))) for name, run in itertools.groupby(log)]
            for name, turn in turns[:-1]:  # the last has nobody to give way to
                assert turn <= 2 * fuel * weights[name], f"{name} took {turn} messages in a row"

            if chance(0.5):
                await host_gets_its_passes(runtime, log, random.choice(list(weights)))
            else:
                with pytest.raises(BudgetExceeded, match="fuel"):
                    await insist(lambda: runtime.ref(Hog, "/runaway").ask(Hog.spin))


async def host_gets_its_passes(runtime, log, name):
    """A slice is a hundred messages' worth of simulated work."""
    hog = runtime.ref(Hog, f"/{name}")
    hog.tell(Hog.grind) if chance(0.5) else hog.tell(Hog.churn, 300)
    for _ in range(20):
        before = len(log)
        await asyncio.sleep(0)
        assert len(log) - before <= 200, "the host starved"
