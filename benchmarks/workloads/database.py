"""The time from an application's commit to the first step of the run that it starts."""

import asyncio
from time import perf_counter

from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from benchmarks.measure import check, percentiles, scratch_file
from regrow import Flow, Runtime, context, step, workflow
from regrow.sqlalchemy import Database


@step
async def first() -> None:
    context().resource(asyncio.Queue).put_nowait(perf_counter())


@workflow
async def order(flow: Flow, number: int) -> int:
    await first()
    return number


async def outbox_start(n):
    began, seconds = asyncio.Queue(), []
    with scratch_file() as store, scratch_file() as own:
        engine = create_async_engine(f"sqlite+aiosqlite:///{own}")
        database = Database(engine)
        options = {"workflows": [order], "resources": {asyncio.Queue: began}}
        async with Runtime(database, store=store, **options) as runtime:
            for number in range(n):
                async with AsyncSession(engine) as session:
                    database.start(session, run := runtime.run(order), number)
                    await session.flush()
                    committing = perf_counter()
                    await session.commit()
                seconds.append(await began.get() - committing)
                check(await run.result(), number)
                await asyncio.sleep(0.02)  # or SQLite's lock is still held to delete the last row
        await engine.dispose()
    return percentiles(seconds)
