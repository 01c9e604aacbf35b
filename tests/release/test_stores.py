"""A store of each format that was ever released opens whole, and its work goes on."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from decimal import Decimal

import pytest

from regrow import RunCancelled, Runtime
from tests.release import program
from tests.release.program import Counter, Door, Gate, Push, Wallet, errand, plan, trip


@pytest.fixture(params=sorted(program.STORES.glob("format-?.db")), ids=lambda path: path.stem)
def old(request, store):
    return shutil.copy(request.param, store)


async def check_actors(runtime):
    mine = runtime.entity(Wallet, "mine")
    assert await mine.once("gift").ask(Wallet.add, Decimal(2)) == Decimal("3.50")
    partner = runtime.entity(Wallet, "partner")
    purse = program.Purse(Decimal("3.50"), program.OPENED, frozenset({"née"}), partner)
    assert await mine.ask(Wallet.read) == purse
    assert await runtime.ref(Wallet, "/till").ask(Wallet.add, Decimal(0)) == 9
    assert await runtime.entity(Wallet, "busy").ask(Wallet.add, Decimal(0)) == 5
    (letter,) = await runtime.stored_dead_letters()
    await runtime.redeliver(letter)
    assert await runtime.entity(Wallet, "fragile").ask(Wallet.add, Decimal(0)) == 100
    gate = runtime.entity(Gate, "front")
    assert await gate.ask(Gate.fire, Push.HARD) is Door.GONE
    assert [move.number for move in await gate.ask(Gate.history)] == [1, 2]
    sheep = runtime.entity(Counter, "sheep")
    assert (await sheep.ask(Counter.state_at, 2), await sheep.ask(Counter.count, 4)) == (3, 10)
    await runtime.topic(program.counts).drain()


async def check_runs(runtime):
    assert await runtime.run(errand, "finished").execute("finished") == "FINISHED"
    with pytest.raises(program.Declined) as declined:
        await runtime.run(errand, "declined").result()
    assert declined.value.args == ("no", 7)
    assert await runtime.run(errand).execute("cached") == "CACHED"
    assert await runtime.run(errand, "cut off").result() == "SLOW STEP"
    assert await runtime.run(plan, "graph").result() == {
        "first": "QUICK NODE",
        "second": "SLOW NODE",
    }
    waiting, unwanted = runtime.run(trip, "waiting"), runtime.run(trip, "unwanted")
    await waiting.signal(program.go, 7)
    assert await waiting.result() == ["CHILD OF WAITING", "7", "sent early"]
    await unwanted.cancel()
    with pytest.raises(RunCancelled):
        await unwanted.result()
    assert await runtime.entity(Wallet, "trips").ask(Wallet.add, Decimal(0)) == 2


def format_of(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


async def check_all(store, format=1):
    world = program.World(frozen=False)
    async with program.runtime_on(store, world) as runtime:
        assert await runtime.verify() == []
        await check_actors(runtime)
        await check_runs(runtime)
    unfinished = ["slow mail", "slow event 3", "slow step", "slow node"]
    # The key of a result that format 1 cached does not say whose it is, so it is worked out again.
    again = ["cached"] * (format == 1)
    assert sorted(world.done) == sorted([*unfinished, "event 4", "undo unwanted", *again])


async def test_an_old_store_goes_on_where_it_was(old):
    await check_all(old, format_of(old))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.slow
async def test_an_old_store_goes_on_in_postgres(old, postgres_url):
    format = format_of(old)
    async with Runtime(store=old):  # brings it to the current format
        pass
    command = [sys.executable, "-m", "regrow", "copy", "--store", old, postgres_url]
    subprocess.run(command, check=True, capture_output=True)
    await check_all(postgres_url, format)


def layout(path):
    with closing(sqlite3.connect(path)) as database:
        named = database.execute("SELECT type, name FROM sqlite_master").fetchall()
        return {
            name: database.execute(f"SELECT * FROM pragma_{kind}_info(?)", [name]).fetchall()
            for kind, name in named
        }


async def test_an_old_store_once_opened_has_the_tables_of_a_new_one(old, tmp_path):
    for path in (old, tmp_path / "new.db"):
        async with Runtime(store=path):
            pass
    assert layout(old) == layout(tmp_path / "new.db"), "a change of layout needs a migration"
