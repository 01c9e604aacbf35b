"""A released store's limits, streams, questions, labels and schedules go on, under its key."""

import shutil
from datetime import UTC, datetime

import pytest

from tests.release import features
from tests.release.features import PAGES, go, title, words
from tests.release.program import STORES, World


@pytest.fixture(params=sorted(STORES.glob("format-*-features.db")), ids=lambda path: path.stem)
async def opened(request, store):
    world = World(frozen=False)
    workflows = features.bodies(world)
    async with features.runtime_on(shutil.copy(request.param, store), world, workflows) as runtime:
        assert await runtime.verify() == []
        yield runtime, world, *workflows


async def test_a_run_keeps_its_labels_its_items_its_answers_and_its_queued_question(opened):
    runtime, world, talk, *_ = opened
    (found,) = await runtime.runs(labels={"customer": "née", "stage": "talking"}, group="a")
    run = runtime.run(talk, found.id)
    assert await run.result() == ["quick word", "timed out", "FIRST", "slow word", "SECOND"]
    assert await run.ask(title, "first", key="once") == "FIRST"
    items = [item.value async for item in run.read(words)]
    assert (items, world.done) == (["from the body", "quick word", "slow word"], ["slow word"])


async def test_a_permit_is_still_held_and_those_who_wait_keep_their_order(opened):
    runtime, _, _, queued, *_ = opened
    waiting = ["holder", "urgent", "usual"]
    while waiting:
        run = runtime.run(queued, waiting.pop(0))
        await features.until(run, "signal")
        assert {await runtime.run(queued, id).status() for id in waiting} <= {"pending"}
        await run.signal(go, None)
        assert await run.result() == run.id


async def test_a_long_journal_replays_and_what_is_not_due_goes_on_waiting(opened):
    runtime, world, _, _, book, late = opened
    await runtime.run(book, "book").signal(go, None)
    assert await runtime.run(book, "book").result() == PAGES * 4_000
    (first, *_) = await runtime.runs(workflow="book")
    if datetime.now(UTC) < first.created + features.LONGEST_PERIOD:
        await features.until(runtime.run(late, "over the rate"), "rarely")
        assert "rare" not in world.done
    assert await runtime.run(late, "delayed").status() == "pending"
    assert [schedule.name for schedule in await runtime.schedules()] == ["centenary"]
    assert "page" not in world.done
