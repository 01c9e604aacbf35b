"""Each durable example is killed part-way, run again, and must tell the same story."""

import asyncio
import contextlib
import io
import runpy
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from regrow import Runtime
from regrow.testing import Process, explore_crashes

EXAMPLES = Path(__file__).parents[2] / "examples"
STORIES = {
    "state_machine": [
        "1. CREATED --CHECK_OUT--> PAYMENT_PENDING",
        "2. PAYMENT_PENDING --Pay--> PAID",
        "3. PAID --SHIP--> SHIPPED",
        "4. SHIPPED --DELIVER--> DELIVERED",
        "receipts: ['order-1 paid 1200']",
    ],
    "event_sourcing": [
        "1. Deposited(cents=500) leaves 500",
        "2. Withdrawn(cents=120) leaves 380",
        "3. Deposited(cents=40) leaves 420",
        "4. Withdrawn(cents=70) leaves 350",
        "spent: {'savings': 190}",
    ],
    "choreography": [
        "order-1: placed > reserved > charged",
        "order-2: placed > reserved > declined > released",
        "still reserved: ['order-1']",
    ],
    "process_manager": [
        "oslo: CALLED_OFF",
        "book flight for rome",
        "book hotel for rome",
        "book flight for oslo",
        "book hotel for oslo",
        "cancel flight for oslo",
    ],
    "routing_slip": [
        "lisbon: flight booked, hotel booked, car booked",
        "venice: flight booked, hotel booked, car refused, hotel cancelled, flight cancelled",
        "flight holds ['lisbon']",
        "hotel holds ['lisbon']",
        "car holds ['lisbon']",
    ],
    "outbox": [
        "booked invoice 1 for 1200",
        "booked invoice 2 for 450",
        "booked invoice 3 for 80",
    ],
}

DIE_AT_THE_THIRD_COMMIT = """
import os, runpy, signal, sys
from regrow.storage.sqlite.store import SQLiteStore

commit, done = SQLiteStore.commit, []

async def commit_and_die(self, batch):
    await commit(self, batch)
    done.append(batch)
    if len(done) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

SQLiteStore.commit = commit_and_die
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@cache
def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


async def check(name, store, run):
    """`run` is given the function that tells the story."""
    outside = [example(name)["Bookkeeper"]()] if name == "outbox" else []
    printed = io.StringIO()

    async def main():
        printed.seek(0)
        printed.truncate()
        await example(name)["main"](store, *outside)

    with contextlib.redirect_stdout(printed):
        await run(main)
    lines, story = printed.getvalue().split("stateDiagram")[0].splitlines(), STORIES[name]
    assert lines[-len(story) :] == story
    assert lines.count(story[0]) == 1
    async with Runtime(store=store) as client:
        assert await client.stored_dead_letters() == []


@pytest.mark.parametrize("name", STORIES)
@pytest.mark.slow
def test_a_crash_at_any_commit_loses_nothing_and_doubles_nothing(name):
    assert explore_crashes(lambda: check(name, "example.db", Process)) > 5


# The outbox's outside system would die with it, so only the simulation can kill that one.
@pytest.mark.parametrize("name", [name for name in STORIES if name != "outbox"])
@pytest.mark.slow
def test_after_a_real_kill_it_goes_on_where_it_was(name, store):
    command = [sys.executable, "-c", DIE_AT_THE_THIRD_COMMIT, EXAMPLES / f"{name}.py", store]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    asyncio.run(check(name, str(store), lambda main: main()))
