"""A service that can be restarted or crashed, and a step whose every execution is on record."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import pytest

from regrow import Backoff, Rejected, Retry, Runtime, StoreError, context, step
from tests.internals import ShiftedTime, crash
from tests.waiting import until

QUICK = Retry(backoff=Backoff(first=0.001))
ONCE = Retry(attempts=1)


class Declined(Rejected):
    pass


class World:
    """What lies outside the runtime, and so outlives its restarts."""

    def __init__(self):
        self.events = []  # "+name" as a step begins, "-name" as it ends
        self.failures = {}  # name: the errors that its next executions raise
        self._held = {}
        self._begun = defaultdict(asyncio.Event)
        self._effects = {}

    @property
    def done(self):
        """The effects in order, each once for its key, as a careful outside system has them."""
        return list(self._effects.values())

    def starts(self, name):
        return self.events.count(f"+{name}")

    def hold(self, *names):
        self._held.update({name: asyncio.Event() for name in names})

    def release(self, *names):
        for name in names or list(self._held):
            self._held.pop(name).set()

    async def begun(self, *names):
        for name in names:
            await self._begun[name].wait()

    async def do(self, name):
        self.events.append(f"+{name}")
        self._begun[name].set()
        if name in self._held:
            await self._held[name].wait()
        if self.failures.get(name):
            raise self.failures[name].pop(0)
        self.events.append(f"-{name}")
        self._effects.setdefault(context().key, name)
        return name


@step(retry=QUICK)
async def do(name: str) -> str:
    return await context().resource(World).do(name)


class Host:
    def __init__(self, store):
        self.time = asyncio.get_running_loop().regrow_environment = ShiftedTime()
        self.store = store
        self.world = World()
        self.runtime = None
        self._children, self._options = (), {}

    async def open(self, *workflows, children=None, **options):
        self._options |= options | ({"workflows": workflows} if workflows else {})
        self._children = self._children if children is None else children
        runtime = Runtime(
            *self._children, store=self.store, resources={World: self.world}, **self._options
        )
        self.runtime = await runtime.__aenter__()
        return runtime

    async def close(self):
        runtime, self.runtime = self.runtime, None
        if runtime is not None:
            await runtime.__aexit__(None, None, None)

    async def restart(self, *workflows, **options):
        await self.close()
        return await self.open(*workflows, **options)

    async def down_for(self, seconds):
        await self.close()
        self.time.ahead += seconds
        return await self.open()

    async def crash(self, *workflows, **options):
        """Lose all that is not committed, as the death of the process would, and start again."""
        crash(self.runtime)
        with suppress(StoreError):
            await self.close()
        return await self.open(*workflows, **options)

    def run(self, id="r", workflow=None):
        return self.runtime.run(workflow or self._options["workflows"][0], id)

    async def start(self, workflow, *args, **options):
        await self.open(workflow, *options.pop("also", ()), **options)
        return await self.run().start(*args)

    async def reaches(self, status, id="r"):
        await until(lambda: self._has(id, status))

    async def _has(self, id, status):
        return await self.run(id).status() == status

    async def says(self, text, id="r"):
        async def said():
            explanation = await self.run(id).explain()
            assert text in explanation or " is stuck" not in explanation, explanation
            return text in explanation

        await until(said)

    async def outline(self, id="r"):
        return [(record.name, record.status) for record in await self.run(id).history()]


@pytest.fixture
async def host(store):
    host = Host(store)
    yield host
    host.world.release()
    await host.close()
