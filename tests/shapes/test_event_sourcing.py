import asyncio

import pytest

from regrow import (
    ActorCrashed,
    DefinitionError,
    EncodingError,
    EventSourcedActor,
    Rejected,
    Runtime,
    Topic,
)
from tests.durable.support import sql
from tests.shapes.support import Paid, Placed, Tally, orders
from tests.waiting import simulated


class Basket(EventSourcedActor[list[int], Placed | Paid], topic=orders, snapshot_every=10):
    @staticmethod
    def apply(state: list[int], event: Placed | Paid) -> list[int]:
        state.append(event.n)
        if event.n == 13:
            raise ValueError("unlucky")
        return state

    async def add(self, *numbers: int) -> list[int]:
        for n in numbers:
            self.emit(Placed(n))
        if numbers and numbers[-1] < 0:
            raise Rejected("negative")
        return self.state

    async def meddle(self) -> None:
        self.state.append(999)

    async def try_the_unlucky(self) -> list[int]:
        self.emit(Paid(1))
        with pytest.raises(ValueError):
            self.emit(Paid(13))
        return self.state


def runtime(kind=Basket, store="a.db"):
    return Runtime(store=store, entities=[kind])


@simulated
async def test_state_is_rebuilt_after_a_restart_and_as_of_any_event():
    numbers = list(range(20, 45))
    async with runtime() as rt:
        for n in numbers:
            await rt.entity(Basket, "a").ask(Basket.add, n)
    async with runtime() as rt:
        basket = rt.entity(Basket, "a")
        assert await basket.ask(Basket.add) == numbers
        for position in (0, 1, 7, 21, 23, 25):
            assert await basket.ask(Basket.state_at, position) == numbers[:position]
        with pytest.raises(Rejected, match="has 25 events"):
            await basket.ask(Basket.state_at, 26)
        history, published = await basket.ask(Basket.history), await rt.topic(orders).read()
        assert [each.position for each in history] == list(range(1, 26))
        assert [(e.id, e.payload, e.key) for e in published] == [
            (each.id, Placed(n), "a") for each, n in zip(history, numbers, strict=True)
        ]


@simulated
async def test_a_message_that_does_not_commit_leaves_no_event():
    async with runtime() as rt:
        basket = rt.entity(Basket, "a")
        await basket.ask(Basket.add, 1)
        with pytest.raises(Rejected):
            await basket.ask(Basket.add, 2, -1)
        assert await basket.ask(Basket.add, 3) == [1, 3]
        with pytest.raises(ActorCrashed):
            await basket.ask(Basket.add, 4, 13)
        assert await basket.ask(Basket.try_the_unlucky) == [1, 3, 1]
        assert [each.payload.n for each in await rt.topic(orders).read()] == [1, 3, 1]
        assert await rt.keys(Basket) == ["a"]
        await rt.delete(Basket, "a")
        assert await basket.ask(Basket.add, 5) == [5]
        assert len(await basket.ask(Basket.history)) == 1


@simulated
async def test_a_change_made_outside_apply_never_reaches_a_snapshot(caplog):
    async with runtime() as rt:
        basket = rt.entity(Basket, "a")
        await basket.ask(Basket.meddle)
        await basket.ask(Basket.add, 1)
        assert await basket.ask(Basket.add) == [1]
    assert "changed outside apply()" in caplog.text


class Summed(EventSourcedActor[int, Placed | Paid], name="Basket", version=2):
    @staticmethod
    def apply(state: int, event: Placed | Paid) -> int:
        return state + event.n

    async def total(self) -> int:
        return self.state


@simulated
async def test_a_new_version_folds_the_events_anew_and_older_code_refuses_its_state():
    async with runtime() as rt:
        await rt.entity(Basket, "a").ask(Basket.add, *range(100, 400))
    for _ in range(2):
        async with runtime(Summed) as rt:
            assert await rt.entity(Summed, "a").ask(Summed.total) == sum(range(100, 400))
    async with runtime() as rt:
        with pytest.raises(EncodingError, match="newer code"):
            await rt.entity(Basket, "a").ask(Basket.add)


@simulated
async def test_the_state_of_an_actor_that_was_not_event_sourced_is_left_alone():
    class Converted(Basket, name="Tally"): ...

    async with runtime(Tally) as rt:
        await rt.entity(Tally, "a").ask(Tally.add, 1)
    async with runtime(Converted) as rt:
        with pytest.raises(EncodingError, match="stored without events"):
            await rt.entity(Converted, "a").ask(Converted.add, 2)


def test_the_state_is_written_only_now_and_then_and_a_lost_event_is_noticed(store):
    async def add(*numbers):
        async with runtime(store=store) as rt:
            return [await rt.entity(Basket, "a").ask(Basket.add, n) for n in numbers]

    asyncio.run(add(1))
    first = sql(store, "SELECT * FROM states")
    asyncio.run(add(*range(20, 29)))
    assert sql(store, "SELECT * FROM states") == first
    asyncio.run(add(30, 31, 32))
    assert sql(store, "SELECT length FROM histories") == [(11,)]
    sql(store, "DELETE FROM actor_events WHERE number = 12")
    with pytest.raises(EncodingError, match="lost its event 12"):
        asyncio.run(add(1))


def test_a_history_is_kept_on_postgresql_too(postgres_url):
    async def main():
        for n in range(2):
            async with runtime(store=postgres_url) as rt:
                state = await rt.entity(Basket, "a").ask(Basket.add, n, n)
        assert state == [0, 0, 1, 1]

    asyncio.run(main())


def test_mistakes_in_the_class_are_named():
    with pytest.raises(DefinitionError, match="@staticmethod def apply"):

        class Impure(EventSourcedActor[int, Placed]):
            def apply(self, event): ...

    with pytest.raises(DefinitionError, match="emits Paid, which topic 'placed' does not take"):

        class Narrow(Basket, topic=Topic[Placed]("placed")): ...
