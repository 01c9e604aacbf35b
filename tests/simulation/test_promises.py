"""The five promises, over random histories. `make soak` tries many more."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from regrow import Runtime
from regrow.actors.log import logger
from regrow.testing import explore, simulate
from tests.internals import sqlite_connection_of
from tests.simulation import soak
from tests.simulation.soak import SCENARIOS

SEEDS = {
    "trees": 150,
    "crowds": 20,
    "entities": 40,
    "topics": 30,
    "runs": 60,
    "streams": 8,
    "steering": 8,
    "limits": 8,
    "questions": 6,
    "machines": 10,
    "sourcing": 10,
    "pipelines": 50,
    "breakers": 10,
    "graphs": 15,
    "schedules": 10,
    "outboxes": 5,
}
# Each of these failed once. A change to the order of work gives a seed another history, so
# test_findings.py also has each fault in a form that stays put.
FAILED_ONCE = {
    "trees": [21, 31, 67, 699],
    "entities": [383, 1128, 5415],
    "topics": [466, 675, 1882, 3075],
    "runs": [32, 378, 5151],
    "steering": [23846],
    "questions": [408, 17896],
    "breakers": [3],
    "schedules": [1083],
}
PRINT_TIMELINES = """
from regrow.actors.log import logger
from regrow.testing import simulate
from tests.simulation.soak import SCENARIOS

async def main():
    logger("regrow")  # a first log line imports modules
    await scenario()
    raise LookupError

for scenario in SCENARIOS.values():
    try:
        simulate(main, seed=3, faults="all")
    except LookupError as error:
        print(error.__notes__)
"""


@pytest.mark.parametrize("share", [0.2, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_promises_hold_under_all_faults(name, share):
    explore(SCENARIOS[name], seeds=math.ceil(SEEDS[name] * share))


@pytest.mark.parametrize(
    ("name", "seed"), [(name, seed) for name, seeds in FAILED_ONCE.items() for seed in seeds]
)
def test_a_seed_that_once_failed_passes(name, seed):
    simulate(SCENARIOS[name], seed=seed, faults="all")


async def test_a_runtime_syncs_each_commit_as_the_simulated_disk_takes_for_granted(store):
    async with Runtime(store=store) as runtime:
        connection = sqlite_connection_of(runtime)
        assert await connection.run(lambda db: db.value("PRAGMA synchronous")) == 2  # FULL


@pytest.mark.slow
def test_a_seed_gives_the_same_histories_in_another_interpreter(capsys):
    logger("regrow")  # here it is not the first, and there it is
    exec(PRINT_TIMELINES, {})
    elsewhere = subprocess.run(
        [sys.executable, "-c", PRINT_TIMELINES],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
    )
    assert elsewhere.stdout.count("Timeline of seed 3") == len(SCENARIOS), elsewhere.stderr
    assert elsewhere.stdout == capsys.readouterr().out


def test_the_soak_goes_on_after_a_failure_and_says_how_to_repeat_it(monkeypatch, capsys):
    async def broken():
        raise AssertionError("a promise is broken")

    monkeypatch.setitem(SCENARIOS, "trees", broken)
    assert soak.main(["--only", "crowds", "--seeds", "1"]) == 0
    assert soak.main(["--only", "trees", "--first", "8", "--seeds", "2"]) == 1
    assert "FAILED --only trees --first 9 --seeds 1" in capsys.readouterr().out


def test_no_two_histories_of_the_soak_share_a_seed(monkeypatch):
    played = []
    monkeypatch.setattr(soak, "simulate", lambda main, seed, faults: played.append((seed, main)))
    assert soak.main(["--histories", "100", "--first", "7"]) == 0
    assert [seed for seed, _ in played] == list(range(7, 107))
    assert {main for _, main in played} == set(SCENARIOS.values())


@pytest.mark.slow
def test_the_soak_shares_its_histories_among_processes(capsys):
    assert soak.main(["--only", "pipelines", "--histories", "30", "--jobs", "2"]) == 0
    assert "30 histories, 0 failed" in capsys.readouterr().out
