"""Work whose starts are on record, and ways to see how the limits stand."""

import asyncio

from regrow import Backoff, Retry, step, workflow
from regrow.runtime.inspection.limits import read_limits
from regrow.storage.table import shard_of
from regrow.workflows.admission.messages import SHARD
from regrow.workflows.store.names import RUN
from tests.internals import engine_of, writer_of
from tests.waiting import now


class Record:
    """Each piece of work takes `seconds`, and first raises what `failures` has for its name."""

    def __init__(self, seconds=1.0):
        self.seconds, self.began = seconds, now()
        self.order, self.times, self.failures = [], [], {}
        self.running = self.most = 0

    async def work(self, name):
        self.order.append(name)
        self.times.append(round(now() - self.began, 2))
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await asyncio.sleep(self.seconds)
        finally:
            self.running -= 1
        if self.failures.get(name):
            raise self.failures[name].pop(0)

    def step(self, **options):
        async def call(name: str) -> None:
            await self.work(name)

        return step(call, **{"retry": Retry(backoff=Backoff(5, jitter=0)), **options})

    def workflow(self, on_step=None, **options):
        """Its runs make `calls` calls at once, under their own id."""
        call = self.step(**on_step or {})

        async def job(flow, calls: int = 1) -> None:
            await asyncio.gather(*(call(flow.id) for _ in range(calls)))

        return workflow(job, **options)

    def under(self, kind, limit):
        """A workflow that has `limit` on its "step", or on the "workflow" itself."""
        options = {"limits": [limit]}
        return self.workflow(options) if kind == "step" else self.workflow(**options)


async def start_all(runtime, body, ids, *args, **options):
    """In order, and each in the group that its first letter names."""
    runs = []
    for id in ids:
        runs.append(await runtime.run(body, id, group=id[0], **options).start(*args))
        await asyncio.sleep(1e-5)
    return runs


async def finish(runs):
    for run in runs:
        await run.result()


async def use_of(runtime, name):
    found = await read_limits(writer_of(runtime), engine_of(runtime).wall())
    return next(limit for limit in found if limit.name == name)


async def held_and_waiting(runtime, name):
    use = await use_of(runtime, name)
    return use.held, use.waiting


def has_allocator(runtime):
    return SHARD in engine_of(runtime).router.local


def id_on(runtime, stem):
    """The id of a run that `runtime` owns."""
    ids = (f"{stem}{number}" for number in range(1_000))
    return next(id for id in ids if shard_of(RUN, id) in engine_of(runtime).router.local)
