"""Each kind of value, error and call that a release stored means the same today."""

import shutil
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from regrow import Rejected, ResourceExhausted, RunCancelled, RunFailed, StepFailed
from tests.release import kinds
from tests.release.kinds import go, helper, standing
from tests.release.program import STORES, World
from tests.release.values import Colour, Line


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=sorted(STORES.glob("format-*-kinds.db")), ids=lambda path: path.stem)
def old(request, store):
    return shutil.copy(request.param, store)


@pytest.fixture
def world():
    return World(frozen=False)


@pytest.fixture
async def runtime(old, world):
    async with kinds.runtime_on(old, world) as runtime:
        yield runtime


async def answered(run, value=1):
    await run.signal(go, value)
    return await run.result()


async def test_every_value_matches_its_call_and_comes_back_equal(runtime, world):
    assert await answered(runtime.run(kinds.values, "values")) == []
    assert not [what for what in world.done if what.startswith("echo")]


@pytest.fixture
async def caught(runtime, world):
    kinds.CAUGHT.clear()
    await answered(runtime.run(kinds.errors, "errors"))
    assert not [what for what in world.done if what.startswith("fail")]
    return kinds.CAUGHT


async def test_every_error_of_regrow_comes_back_as_its_own_class(caught):
    found = {name: type(caught[name].__cause__) for name in kinds.ERRORS}
    assert found == {name: kinds.regrow_error(name) for name in kinds.ERRORS}


async def test_other_errors_come_back_as_they_were(caught):
    declined = caught["declined"]
    assert type(declined) is kinds.Declined
    assert declined.args == (Line("tea"), Colour.RED)
    assert declined.owed == {"due": (Decimal("1.50"), {1})}
    assert isinstance(caught["script"], Rejected)
    assert {type(caught[name]) for name in ("builtin", "foreign", "group")} == {StepFailed}
    missing = caught["builtin"].__cause__
    assert (type(missing), missing.errno, missing.filename) == (FileNotFoundError, 2, "a.txt")
    assert (caught["foreign"].error_type, caught["foreign"].attempts) == ("Foreign", 1)
    assert list(map(type, caught["group"].__cause__.exceptions)) == [KeyError, kinds.Declined]


async def test_an_error_that_a_script_stored_is_found_in_the_imported_module(caught):
    assert type(caught["script"]) is kinds.FromScript


async def test_every_kind_of_call_replays_and_none_is_made_again(runtime, world):
    (child,) = [
        info.id
        for info in await runtime.runs(workflow=helper, status="waiting")
        if info.parent == "calls"
    ]
    await runtime.run(helper, child).signal(go, 8)
    await runtime.run(helper, "watched").signal(go, 9)
    seen = await runtime.run(kinds.calls, "calls").result()
    assert seen == [True, 4, "won", 111, "asked", 0, 5, "completed", 0, 9, 8]
    assert await runtime.entity(kinds.Tally, "t").ask(kinds.Tally.add, 0) == 111
    assert not {"won", "told", "sent", "asked"} & set(world.done)


async def test_steps_in_flight_keep_their_keys_their_variables_and_their_state(runtime, old):
    def key(id, generation, number):
        """A run that began in format 1 has no nonce."""
        with closing(sqlite3.connect(old)) as database:
            (nonce,) = database.execute("SELECT nonce FROM runs WHERE id = ?", [id]).fetchone()
        return f"{id}:{generation}:{number}" + (f":{nonce}" if nonce else "")

    for id, generation in ("in flight", 1), ("continued", 2):
        assert await runtime.run(standing, id).result() == [key(id, generation, 1), "a tenant"]
    assert await runtime.run(standing, "actor step").result() == 2
    graph = runtime.run(kinds.branching, "graph")
    assert await graph.result() == {"no": False, "last": (key("graph", 1, 3), "a tenant")}
    assert (await graph.progress()).skipped == 1


async def test_runs_that_were_being_undone_end_as_they_would_have(runtime, world):
    with pytest.raises(RunCancelled):
        await runtime.run(standing, "undoing").result()
    for workflow, cause in ((kinds.late, TimeoutError), (kinds.greedy, ResourceExhausted)):
        with pytest.raises(RunFailed) as failed:
            await runtime.run(workflow, workflow.name).result()
        assert type(failed.value.__cause__) is cause
    assert sum("undo" in what for what in world.done) == 3


async def test_runs_that_stood_still_can_be_moved_on(runtime):
    assert await runtime.run(standing, "stuck").result() == "mended"
    assert "backs off" in await runtime.run(standing, "backing off").explain()
    await runtime.run(standing, "failed").retry()
    assert await runtime.run(standing, "failed").result() == "mended"
    await runtime.run(standing, "paused").resume()
    assert await answered(runtime.run(standing, "paused"), 2) == 2
    assert await runtime.run(kinds.gated, "second").status() == "pending"
    assert await answered(runtime.run(kinds.gated, "first"), 3) == 3
    assert await answered(runtime.run(kinds.gated, "second"), 4) == 4


async def test_what_a_client_left_in_the_inbox_is_taken(runtime):
    assert await runtime.run(helper, "from a client").result() == 3
    assert await runtime.entity(kinds.Tally, "from a client").ask(kinds.Tally.add, 0) == 4
