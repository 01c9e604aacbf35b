"""`flow.ref` keeps the rules of any other Ref, live and on replay."""

import asyncio

import pytest

from regrow import Actor, DurableActor, EncodingError, Flow, Runtime, Signal, workflow
from regrow.testing import simulate

go = Signal[None]("go")


class Guest(Actor):
    pass


class Tally(DurableActor[dict[str, int]]):
    async def add(self) -> None: ...


@workflow
async def see_off(flow: Flow) -> list[bool]:
    guest, same = flow.ref(Guest, "/a"), flow.ref(Guest, "a")
    exit = await guest.wait()
    await flow.wait(go)
    return [exit.of(each) for each in (guest, same, flow.ref(Guest, "/a"), flow.ref(Guest, "/b"))]


def test_an_exit_in_a_body_is_of_the_refs_that_were_made_before_it():
    async def main():
        async with Runtime(store="app.db", workflows=[see_off]) as runtime:
            guest = await runtime.spawn(Guest, "a")
            await runtime.run(see_off, "r").start()
            await asyncio.sleep(1)
            await guest.stop()
            await asyncio.sleep(1)
        async with Runtime(store="app.db", workflows=[see_off]) as runtime:
            await runtime.run(see_off, "r").signal(go, None)
            return await runtime.run(see_off, "r").result()

    assert simulate(main) == [True, True, False, False]


@workflow
async def keyed(flow: Flow, key: str | int | None) -> str:
    try:
        flow.ref(Tally, "/tally").once(key)
    except EncodingError as error:
        return str(error)
    return "accepted"


@pytest.mark.parametrize("key", ["", None, 0])
def test_a_once_key_that_would_not_deduplicate_is_refused_in_a_body(key):
    async def main():
        async with Runtime(store="app.db", workflows=[keyed]) as runtime:
            return await runtime.run(keyed).execute(key)

    assert "The once key" in simulate(main)


@workflow
async def nudge(flow: Flow) -> str:
    try:
        await flow.run(see_off, "r").signal(go, None, key="")
    except EncodingError as error:
        return str(error)
    return "accepted"


def test_an_empty_key_of_a_signal_is_refused_in_a_body_and_outside():
    async def main():
        async with Runtime(store="app.db", workflows=[see_off, nudge]) as runtime:
            with pytest.raises(EncodingError, match="is empty"):
                await runtime.run(see_off, "r").signal(go, None, key="")
            return await runtime.run(nudge).execute()

    assert "is empty" in simulate(main)
