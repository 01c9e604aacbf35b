"""Questions and streams of a run whose start is still in the outbox."""

from contextlib import AsyncExitStack

import pytest

from regrow import NotFound, Question, Runtime, Stream, workflow
from tests.database.shop import Shop

double = Question[int, int]("double")
words = Stream[str]("words")


@workflow
async def doubler(flow) -> None:
    async def handle(number: int) -> int:
        return number * 2

    flow.write(words, "ready")
    await flow.answer(double, handle)


@pytest.mark.parametrize("url", ["sqlite+aiosqlite"], indirect=True)
@pytest.mark.parametrize("asker", ["owner", "client"])
async def test_a_run_in_the_outbox_can_be_asked_and_read(url, shop, store, monkeypatch, asker):
    monkeypatch.setattr("regrow.transactional.relay._SCAN_SECONDS", 1e6)

    async def placed(id):
        run = runtime.run(doubler, id)
        await elsewhere.transaction(lambda session: elsewhere.database.start(session, run))
        return run

    async with AsyncExitStack() as stack:
        elsewhere = await stack.enter_async_context(Shop(url).opened())  # it wakes no relay
        if asker == "owner":
            runtime = await stack.enter_async_context(shop.runtime(store, doubler))
        else:
            await stack.enter_async_context(Runtime(store=store, workflows=[doubler]))
            runtime = await stack.enter_async_context(Runtime(shop.database, store=store))
        with pytest.raises(NotFound):
            await runtime.run(doubler, "never").ask(double, 1)
        assert await (await placed("asked")).ask(double, 21) == 42
        items = (await placed("read")).read(words)
        assert (await anext(items)).value == "ready"
        await items.aclose()
