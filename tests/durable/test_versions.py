import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from enum import Enum
from zoneinfo import ZoneInfo

import pytest

from regrow import Child, DefinitionError, DurableActor, EncodingError
from regrow.testing import Process
from tests.durable.support import Notes, flip_a_byte, runtime, sql
from tests.waiting import simulated


@dataclass
class Counted:
    count: int = 0


@dataclass
class Renamed:
    units: int = 0


@dataclass
class Split:
    units: int = 0
    history: list[str] = field(default_factory=list)


class First(DurableActor[Counted], name="Stock"):
    async def add(self, amount: int) -> int:
        self.state.count += amount
        return self.state.count


class Careless(DurableActor[Renamed], name="Stock"):
    async def add(self, amount: int) -> int:
        self.state.units += amount
        return self.state.units


class WithoutMigrate(Careless, name="Stock", version=2):
    pass


class Mistaken(Careless, name="Stock", version=2):
    @classmethod
    def migrate(cls, version, old):
        return {"unit": old["count"]}


class Third(DurableActor[Split], name="Stock", version=3):
    @classmethod
    def migrate(cls, version, old):
        if version == 1:
            return {"units": old["count"]}
        return {**old, "history": [f"from {version}"]}

    async def add(self, amount: int) -> Split:
        self.state.units += amount
        return self.state


async def add(world, kind, amount, key="tea"):
    async with runtime(world, entities=[kind]) as rt:
        return await rt.entity(kind, key).ask(kind.add, amount)


@simulated
async def test_migrate_is_called_for_each_version_in_turn_and_its_result_is_stored(world):
    class Later(Third, name="Stock"):
        migrate = None

    await add(world, First, 5)
    assert await add(world, Third, 0) == Split(5, ["from 2"])
    assert await add(world, Later, 1) == Split(6, ["from 2"])


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Careless, "count.*Raise the class's version"),
        (WithoutMigrate, "no migrate"),
        (Mistaken, "unit"),
    ],
)
@simulated
async def test_state_that_no_longer_fits_parks_that_actor_until_the_code_is_mended(
    world, kind, text
):
    await add(world, First, 5)
    async with runtime(world, entities=[kind]) as rt:
        for _ in range(2):
            with pytest.raises(EncodingError, match=f"'tea'.*{text}"):
                await rt.entity(kind, "tea").ask(kind.add, 1_000)
            await rt.entity(kind, "tea").send(kind.add, 10)
            await asyncio.sleep(100)
        assert await rt.entity(kind, "rice").ask(kind.add, 1) == 1
        assert await rt.stored_dead_letters() == []
    assert (await add(world, Third, 0)).units == 25


@simulated
async def test_an_actor_that_loads_after_being_parked_takes_its_old_mail_first(world):
    class Hesitant(Third, name="Stock"):
        @classmethod
        def migrate(cls, version, old):
            assert world.gate.is_set()
            return super().migrate(version, old)

    await add(world, First, 5)
    async with runtime(world, entities=[Hesitant]) as rt:
        tea = rt.entity(Hesitant, "tea")
        await tea.send(Third.add, 10)
        await tea.stop()
        world.gate.set()
        assert (await tea.ask(Third.add, 0)).units == 15


@simulated
async def test_old_code_leaves_a_newer_version_alone(world):
    await add(world, Third, 5)
    with pytest.raises(EncodingError, match="version 3, and this code is at 1"):
        await add(world, First, 1)
    assert await add(world, Third, 0) == Split(5)


@simulated
async def test_a_parked_child_does_not_stop_its_tree_from_starting(world):
    async with runtime(world, Child("stock", First)) as rt:
        await rt.ref(First, "/stock").ask(First.add, 1)
    async with runtime(world, Child("stock", Careless), Child("notes", Notes)) as rt:
        with pytest.raises(EncodingError, match="count"):
            await rt.ref(Careless, "/stock").ask(Careless.add, 1)
        assert await rt.ref(Notes, "/notes").ask(Notes.add, 1) == 1


@simulated
async def test_deleting_a_parked_entity_buries_its_mail_and_frees_its_key(world):
    await add(world, First, 5)
    async with runtime(world, entities=[Careless]) as rt:
        await rt.entity(Careless, "tea").send(Careless.add, 10)
        await rt.delete(Careless, "tea")
    async with runtime(world, entities=[Careless]) as rt:
        assert await rt.entity(Careless, "tea").ask(Careless.add, 1) == 1
        assert [each.kwargs for each in await rt.stored_dead_letters()] == [{"amount": 10}]


@pytest.mark.slow
async def test_damaged_rows_affect_only_their_own_actors_and_verify_names_them(world, store):
    async def read_all(rt):
        calls = [rt.entity(Notes, f"k{number}").ask(Notes.read) for number in range(100)]
        return await asyncio.gather(*calls, return_exceptions=True)

    async with runtime(world, store=store) as rt:
        await asyncio.gather(*(rt.entity(Notes, f"k{n}").ask(Notes.add, n) for n in range(100)))
        await rt.entity(Notes, "k1").once("key").ask(Notes.read)
        await rt.entity(Notes, "k2").ask(Notes.later, 1_000, "damaged")
        assert await rt.verify() == []
    flip_a_byte(store, "states", "state", "key = 'k7'")
    flip_a_byte(store, "once", "answer", "key = 'k1'")
    flip_a_byte(store, "mail", "arguments", "key = 'k2'")
    sql(store, "UPDATE states SET state = CAST(x'ff' AS TEXT) WHERE key = 'k8'")
    damaged = sql(store, "SELECT hex(state), updated FROM states WHERE key IN ('k7', 'k8')")
    async with runtime(world, store=store) as rt:
        problems = "\n".join(await rt.verify())
        assert all(f"'k{number}'" in problems for number in (1, 7, 8)) and "mail" in problems
    sql(store, "UPDATE mail SET due = 0")
    async with runtime(world, store=store) as rt:
        await rt.entity(Notes, "k7").send(Notes.add, "waits")
        results = await read_all(rt)
        for number in (8, 7):
            error = results.pop(number)
            assert isinstance(error, EncodingError) and f"'k{number}' is damaged" in str(error)
        assert results == [[number] for number in range(100) if number not in (7, 8)]
        with pytest.raises(EncodingError, match="damaged"):
            await rt.entity(Notes, "k1").once("key").ask(Notes.read)
        [letter] = await rt.stored_dead_letters()
        assert letter.path == "/Notes/k2" and "damaged" in letter.reason
    assert sql(store, "SELECT hex(state), updated FROM states WHERE key IN ('k7', 'k8')") == damaged


class Size(Enum):
    SMALL = 1


@dataclass
class Awkward:
    pairs: set[tuple[int, str]] = field(default_factory=set)
    sizes: dict[Size, list[Size]] = field(default_factory=dict)
    ordered: OrderedDict[str, int] = field(default_factory=OrderedDict)
    recent: deque[int] = field(default_factory=deque)
    price: Decimal = Decimal(0)
    when: datetime | None = None
    ratio: float = 0.0
    large: int = 0


class Shelf(DurableActor[Awkward]):
    async def put(self, value: Awkward) -> None:
        self.state = value

    async def get(self) -> Awkward:
        return self.state


@simulated
async def test_awkward_values_are_the_same_with_and_without_a_crash(world):
    when = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    value = Awkward({(1, "a")}, {Size.SMALL: [Size.SMALL]}, OrderedDict(b=1, a=2), deque([1], 3))
    value = replace(value, price=Decimal("1.10"), when=when, ratio=float("nan"), large=2**200)

    async def main():
        async with runtime(world, entities=[Shelf]) as rt:
            shelf = rt.entity(Shelf, "a")
            if not process.crashes:
                await shelf.send(Shelf.put, value)
                with pytest.raises(EncodingError, match="sizes"):
                    await shelf.send(Shelf.put, replace(value, sizes=OrderedDict()))
            assert repr(await shelf.ask(Shelf.get)) == repr(value)
            if not process.crashes:
                await process.crash()

    await (process := Process(main))
    assert process.crashes == 1


@simulated
async def test_state_that_cannot_be_stored_at_all_fails_its_askers_alone(world):
    @dataclass
    class Wired:
        lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    class Impossible(DurableActor[Wired]):
        async def poke(self) -> None: ...

    class Forgetful(Notes):
        async def lose_state(self) -> None:
            del self.state

    async with runtime(world, entities=[Impossible, Forgetful]) as rt:
        await rt.entity(Impossible, "a").send(Impossible.poke)
        with pytest.raises((DefinitionError, EncodingError), match="lock"):
            await rt.entity(Impossible, "a").ask(Impossible.poke)
        with pytest.raises(EncodingError, match="state"):
            await rt.entity(Forgetful, "a").ask(Forgetful.lose_state)
        assert await rt.entity(Forgetful, "a").ask(Notes.add, 1) == 1
