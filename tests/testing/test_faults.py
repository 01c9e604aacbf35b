import asyncio
from functools import partial

import pytest

from regrow import ActorCrashed, Child, DefinitionError, NotFound, Runtime, StoreError
from regrow.testing import Process, explore, explore_crashes, inject, simulate
from tests.testing.support import Counter, Echo, Effects, notes, place_order, shop


def now():
    return asyncio.get_running_loop().time()


def test_a_kill_by_name_crashes_that_actor_alone():
    async def main():
        async with Runtime(Child("a", Echo), Child("b", Echo)) as runtime:
            nap = asyncio.create_task(runtime.ref(Echo, "/a").ask(Echo.nap, 5))
            await asyncio.sleep(1)
            inject("kill", "/a")
            with pytest.raises(ActorCrashed):
                await nap
            with pytest.raises(NotFound, match="/c"):
                inject("kill", "/c")
            await asyncio.sleep(1)
            return {actor.path: actor.restarts for actor in runtime.actors()}

    assert simulate(main) == {"/a": 1, "/b": 0}


def test_a_crash_loses_what_is_not_committed_and_runs_no_finally():
    said = []

    async def service():
        try:
            async with shop(Effects()) as runtime:
                counter = runtime.entity(Counter, "a")
                said.append((now(), await counter.ask(Counter.add)))
                if len(said) == 1:
                    counter.tell(Counter.add, 100)
                    inject("crash")
                    await asyncio.sleep(1)
        finally:
            said.append("finally")

    async def main():
        process = Process(service, downtime=60)
        await process
        return process.crashes, list(said)

    assert simulate(main) == (1, [(0, 1), (60, 2), "finally"])


def test_a_process_can_be_crashed_from_outside_and_its_error_is_raised():
    async def service():
        await asyncio.sleep(10)
        raise ValueError(now())

    async def main():
        process = Process(service, downtime=0)
        await asyncio.sleep(4)
        await process.crash()
        await process

    with pytest.raises(ValueError, match=r"^14\.0"):
        simulate(main)


@pytest.mark.parametrize("wait", [partial(asyncio.sleep, 1), lambda: asyncio.Event().wait()])
def test_the_error_of_a_process_that_nobody_awaits_fails_the_simulation(wait):
    async def service():
        raise LookupError

    async def main():
        Process(service)
        await wait()

    with pytest.raises(LookupError):
        simulate(main)


def test_a_crash_after_a_step_repeats_that_step_alone():
    async def main():
        effects = Effects()
        inject("crash_after_step", "ship")
        return await Process(partial(place_order, effects)), effects

    assert simulate(main) == (["paid", "shipped"], ["pay", "ship", "ship"])


@pytest.mark.parametrize("fault", ["slow_commit", "failed_commit", "unconfirmed_commit"])
def test_a_troubled_commit_takes_longer_and_counts_once(fault):
    async def main():
        async with shop(Effects()) as runtime:
            inject(fault, times=2)
            await runtime.entity(Counter, "a").send(Counter.add)
            assert now() > 0
        async with shop(Effects()) as runtime:
            return await runtime.entity(Counter, "a").ask(Counter.add, 0)

    assert simulate(main) == 1


def test_commits_that_keep_failing_reach_the_caller_as_not_confirmed():
    async def main():
        async with shop(Effects()) as runtime:
            inject("failed_commit", times=100)
            with pytest.raises(StoreError, match="Not confirmed"):
                await runtime.entity(Counter, "a").ask(Counter.add)
            await asyncio.sleep(100)

    simulate(main)


@pytest.mark.parametrize(
    ("fault", "trace"),
    [
        ("kill", "is killed"),
        ("crash", "crashes just"),
        ("crash_after_step", "before the result of pay is saved"),
        ("slow_commit", "takes"),
        ("failed_commit", "fails"),
        ("unconfirmed_commit", "confirmation is lost"),
    ],
)
def test_each_fault_strikes_by_seed_and_runs_out(fault, trace):
    async def main():
        assert await Process(partial(place_order, Effects())) == ["paid", "shipped"]
        raise LookupError

    with pytest.raises(LookupError) as raised:
        simulate(main, faults={fault: 1})
    struck = [line for line in notes(raised.value).splitlines() if "FAULT" in line]
    assert struck
    assert all(trace in line for line in struck)


async def misnamed_step():
    inject("crash_after_step", "pya")
    await Process(partial(place_order, Effects()))


async def no_process():
    await place_order(Effects())


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: simulate(misnamed_step), "no step named 'pya'"),
        (lambda: simulate(no_process, faults="crash"), "nothing to crash"),
        (lambda: explore_crashes(no_process), "nothing to crash"),
        (lambda: explore(no_process, seeds=[]), "nothing would be tried"),
        (lambda: explore(no_process, seeds=0), "from 1 up"),
    ],
)
def test_a_test_that_would_try_nothing_is_refused(call, complaint):
    with pytest.raises(DefinitionError, match=complaint):
        call()


def test_the_explorer_crashes_before_and_after_every_commit():
    seen = []

    async def service(confirmed):
        async with shop(Effects()) as runtime:
            counter = runtime.entity(Counter, "a")
            if confirmed:
                return await counter.ask(Counter.add, 0)
            confirmed.append(0)
            for _ in range(3):
                confirmed[0] = await counter.ask(Counter.add)

    async def scenario():
        confirmed = []
        stored = await Process(partial(service, confirmed))
        seen.append((confirmed[0], stored))

    assert explore_crashes(scenario) == 6
    assert seen == [(3, None), (0, 0), (0, 1), (1, 1), (1, 2), (2, 2), (2, 3)]


async def pays_once():
    effects = Effects()
    await Process(partial(place_order, effects))
    assert effects.count("pay") == 1


@pytest.mark.parametrize("explorer", [explore, explore_crashes])
def test_the_line_that_the_explorer_prints_repeats_the_failure(explorer, request):
    with pytest.raises(AssertionError) as found:
        explorer(pays_once)
    report, command = found.value.__notes__
    with pytest.raises(AssertionError) as repeated:
        eval(report.partition("Repeat it with: ")[2])
    assert repeated.value.__notes__ == [report]
    assert command.startswith(f"Or with: pytest '{request.node.nodeid}' --regrow-seed=")


def test_the_explorer_tries_each_seed_and_logs_nothing(caplog):
    draws = set()

    async def scenario():
        async with shop(Effects()) as runtime:
            draws.add(runtime._assembly.system.random.random())
        await place_order(Effects())

    assert explore(scenario, seeds=(seed for seed in (3, 5, 8)), faults={"kill": 1}) == 3
    assert len(draws) == 3
    assert not caplog.records


def test_a_scenario_that_does_not_repeat_itself_is_refused():
    adds = iter([3, 0])

    async def service(count):
        async with shop(Effects()) as runtime:
            for _ in range(count):
                await runtime.entity(Counter, "a").ask(Counter.add)

    async def scenario():
        await Process(partial(service, next(adds)))

    with pytest.raises(DefinitionError, match="fewer commits"):
        explore_crashes(scenario)
