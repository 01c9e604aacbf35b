import asyncio
import json
import signal
import subprocess
import sys
from itertools import pairwise

import pytest

from regrow import Flow, Runtime, context, step, workflow
from regrow.testing import Process, simulate
from tests.background import poisoned
from tests.background.poisoned import KINDS, Box, Script, given_up, job, leave_work, opened
from tests.waiting import now

processes = []


def takes(seconds):
    return lambda: asyncio.sleep(seconds)


def kills_after(seconds, first=None, times=100):
    async def kill():
        if first is not None:
            await first()
        await asyncio.sleep(seconds)
        if processes[-1].crashes < times:
            await processes[-1].crash()

    return kill


def outcome(does, seed=0, within=140, **options):
    """What was given up, once the process has stayed up `within` seconds. All else has finished."""
    script = Script(does, **options)

    async def serve():
        async with opened("a.db", script) as runtime:
            await asyncio.sleep(within)
            assert runtime.health().problems == ()
            return await given_up(runtime)

    async def main():
        await leave_work("a.db", script)
        processes[:] = [Process(serve)]
        return await processes[-1]

    lost = simulate(main, seed=seed)
    assert processes[-1].crashes < 15
    assert sorted({*script.finished, *lost}) == sorted(does)
    return lost


@pytest.mark.slow
@pytest.mark.parametrize("culprit", KINDS)
def test_only_the_work_that_kills_a_real_process_is_given_up(culprit, tmp_path):
    command = [sys.executable, poisoned.__file__, str(tmp_path / "a.db"), culprit]
    for _ in range(8):
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        if ended.returncode != -signal.SIGKILL:
            break
    assert ended.returncode == 0, ended.stderr
    assert json.loads(ended.stdout) == [culprit]


@pytest.mark.parametrize(("interruptions", "kills", "lasts"), [(2, 0.3, 1), (5, 12, 15), (7, 0, 9)])
@pytest.mark.parametrize("culprit", KINDS)
def test_only_the_culprit_is_given_up_whatever_runs_beside_it(culprit, interruptions, kills, lasts):
    does = {f"{kind}-{n}": takes(lasts) for kind in KINDS for n in range(2)}
    does[culprit] = kills_after(kills)
    assert outcome(does, seed=interruptions, interruptions=interruptions) == [culprit]


@pytest.mark.parametrize("culprit", ["step", "event"])
def test_a_last_try_that_kills_at_once_beside_work_with_no_record_is_given_up(culprit):
    does = {culprit: kills_after(0), "message": takes(2), "event-other": takes(2)}
    assert outcome(does, within=20, interruptions=2) == [culprit]


def test_a_culprit_of_each_kind_at_once_spares_the_rest():
    does = {f"{kind}-healthy": takes(2) for kind in KINDS} | dict.fromkeys(KINDS, kills_after(0.5))
    assert outcome(does) == sorted(KINDS)


def asks(name):
    return lambda: context().entity(Box, name).ask(Box.ping)


@pytest.mark.parametrize("interruptions", [2, 5, 7])
@pytest.mark.parametrize("asker", KINDS)
def test_guarded_work_that_asks_other_guarded_work_is_not_held_up(asker, interruptions):
    does = {f"{asker}-asker": asks("message-z"), "message-z": takes(2), "step": kills_after(1)}
    assert outcome(does, within=20, interruptions=interruptions) == ["step"]


@pytest.mark.parametrize("interruptions", [2, 5])
@pytest.mark.parametrize("asker", KINDS)
def test_work_that_waits_for_the_culprit_is_not_blamed(asker, interruptions):
    does = {f"{asker}-asker": asks("message-z"), "message-z": kills_after(1)}
    assert outcome(does, within=20, interruptions=interruptions) == ["message-z"]


@pytest.mark.parametrize("culprit", KINDS)
def test_a_culprit_that_first_waits_for_other_guarded_work_is_still_given_up(culprit):
    does = {culprit: kills_after(0.1, asks("message-z")), "message-z": takes(2)}
    does["step-other"] = kills_after(1, times=4)
    assert outcome(does, within=20) == [culprit]


@pytest.mark.parametrize("names", [("step-a", "step-b"), ("step-b", "step-a")])
def test_a_step_that_waits_for_the_run_of_another_guarded_step_is_not_held_up(names):
    waiter, awaited = names
    does = dict.fromkeys(sorted(names), takes(2)) | {"event": kills_after(1)}
    does[waiter] = lambda: context().run(job, awaited).result()
    assert outcome(does, within=20) == ["event"]


@pytest.mark.parametrize("names", [("step", "message"), ("message", "step")])
def test_a_wait_that_cannot_be_seen_ends_within_the_budget(names):
    waiter, awaited = names

    async def poll():
        while awaited not in context().resource(Script).finished:
            await asyncio.sleep(5)

    does = {waiter: poll, awaited: takes(2), "event": kills_after(1)}
    assert outcome(does, within=299) == ["event"]


def test_steps_that_were_kept_out_still_keep_to_their_rate():
    starts = []

    @step(rate=(1, 2))
    async def limited() -> None:
        if processes[-1].crashes >= 4:
            starts.append(now())
        await asyncio.sleep(50)

    @workflow
    async def several(flow: Flow) -> None:
        await asyncio.gather(*(limited() for _ in range(4)))

    script = Script({"message": kills_after(20)})

    async def serve():
        options = {"entities": [Box], "workflows": [several], "resources": {Script: script}}
        async with Runtime(store="a.db", **options) as runtime:
            await runtime.run(several, "r").start()
            await runtime.run(several, "r").result()
            await runtime.entity(Box, "message").ask(Box.ping)
            return await given_up(runtime)

    async def main():
        await leave_work("a.db", script)
        processes[:] = [Process(serve)]
        return await processes[-1]

    assert simulate(main) == ["message"] and len(starts) == 4
    assert all(later - earlier > 1.99 for earlier, later in pairwise(starts))
