import asyncio
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

import pytest

from regrow import ActorCrashed, DurableActor, Mailbox, Runtime
from regrow.testing import simulate, until_idle
from tests.actors.support import Probe, forever, occupy, rest

REQUEST = ContextVar("request")


class Fetcher(Probe):
    def __init__(self, seen):
        self.seen = seen

    async def fetch(self, work):
        return self.ctx.task(work, then=Fetcher.fetched)

    async def fetched(self, value):
        self.seen.append((value, REQUEST.get(None)))


async def test_a_result_needs_no_room_and_carries_the_variables_of_its_message():
    seen, result = [], asyncio.Future()
    async with Runtime(carry=[REQUEST]) as runtime:
        fetcher = await runtime.spawn(partial(Fetcher, seen), mailbox=Mailbox(1))
        token = REQUEST.set("r1")
        await fetcher.ask(Fetcher.fetch, lambda: result)
        REQUEST.reset(token)
        gate = await occupy(fetcher)
        fetcher.tell(Fetcher.fetched, "fills it")
        result.set_result(5)
        await rest()
        gate.set()
        await until_idle(runtime)
    assert seen == [("fills it", None), (5, "r1")]


async def test_a_result_that_its_instance_did_not_handle_is_a_dead_letter(runtime):
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await forever()
        return "cancelled"

    seen, result = [], asyncio.Future()
    fetcher = await runtime.spawn(partial(Fetcher, seen))
    await fetcher.ask(Fetcher.fetch, lambda: result)
    await fetcher.ask(Fetcher.fetch, stubborn)
    await occupy(fetcher)
    result.set_result(5)
    await rest()
    fetcher.kill()
    assert await fetcher.ask(Fetcher.ping) == 2
    assert (seen, [letter.args for letter in runtime.dead_letters()]) == ([], [(5,)])


async def test_cancelling_a_task_takes_back_its_queued_result(runtime):
    seen, result = [], asyncio.Future()
    fetcher = await runtime.spawn(partial(Fetcher, seen))
    task = await fetcher.ask(Fetcher.fetch, lambda: result)
    gate = await occupy(fetcher)
    result.set_result(5)
    await rest()
    task.cancel()
    gate.set()
    await until_idle(runtime)
    assert (seen, runtime.dead_letters()) == ([], [])


async def test_a_then_that_cannot_take_the_result_is_refused_at_once(runtime):
    probe = await runtime.spawn(Probe)
    with pytest.raises(ActorCrashed, match="cannot take this call"):
        await probe.ask(Probe.within, lambda ctx: ctx.task(forever, then=Probe.ping))


class Meter(DurableActor[int], idle=1):
    async def read(self, cancel: bool) -> None:
        task = self.ctx.task(partial(asyncio.sleep, 30, 7), then=Meter.store)
        if cancel:
            asyncio.get_running_loop().call_later(20, task.cancel)

    async def store(self, value: int) -> None:
        self.state = value

    async def get(self) -> int:
        return self.state


@pytest.mark.parametrize("cancel", [False, True])
def test_such_a_task_keeps_an_entity_loaded_until_it_ends(cancel):
    async def main():
        async with Runtime(store=":memory:", entities=[Meter]) as runtime:
            meter = runtime.entity(Meter, "a")
            await meter.ask(Meter.read, cancel)
            await asyncio.sleep(15)
            assert meter.path in [each.path for each in runtime.actors()]
            await asyncio.sleep(20)
            assert meter.path not in [each.path for each in runtime.actors()]
            assert await meter.ask(Meter.get) == (0 if cancel else 7)

    simulate(main)
