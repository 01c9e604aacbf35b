import asyncio

import pytest

from regrow import Child, DefinitionError, Flow, Runtime, Service, Supervisor, step, workflow
from regrow.testing import Chaos, simulate, until_idle
from tests.testing.support import Counter, Echo, notes


@step
async def slow(number: int) -> int:
    await asyncio.sleep(0.01)
    return number


@workflow
async def tally(flow: Flow) -> int:
    await flow.entity(Counter, "all").ask(Counter.add)
    return sum(await flow.map(slow, range(3)))


def tree():
    return Supervisor(
        "tree",
        Child("a", Echo),
        Child("b", Echo),
        Service("poller", lambda: asyncio.Event().wait()),
        max_restarts=None,
    )


async def test_runs_complete_while_every_kind_of_actor_is_killed(store):
    kinds = {"actor", "service", "supervisor", "entity", "run", "step"}
    options = {"store": store, "sync": "normal", "workflows": [tally], "entities": [Counter]}
    async with Runtime(tree(), **options) as runtime:
        started = 0
        while kinds:
            async with Chaos(runtime, seed=started, every=0.01, kinds=kinds) as chaos:
                started += 1
                assert await runtime.run(tally).execute() == 3
            kinds -= {kill.kind for kill in chaos.log}
        await until_idle(runtime)
        assert await runtime.entity(Counter, "all").ask(Counter.add, 0) == started


async def a_minute_of(**options):
    async with Runtime(tree(), Child("c", Echo)) as runtime:
        crashed = []
        runtime.subscribe(lambda event: crashed.append(event.path), ["crashed"])
        async with Chaos(runtime, every=3, **options) as chaos:
            await asyncio.sleep(60)
        kills = chaos.kills
        await asyncio.sleep(60)
        assert chaos.kills == kills == len(chaos.log)
        return chaos.log, crashed


@pytest.mark.parametrize(
    ("options", "victims"),
    [
        ({"paths": "/c"}, {"/c"}),
        ({"paths": ["/tree/*"], "spare": "*/poller"}, {"/tree/a", "/tree/b"}),
        ({"kinds": "service"}, {"/tree/poller"}),
        ({"paths": "/nobody"}, set()),
    ],
)
def test_it_kills_only_what_its_filter_picks_and_only_while_open(options, victims):
    log, crashed = simulate(lambda: a_minute_of(**options))
    assert [kill.path for kill in log] == crashed
    assert set(crashed) == victims


def test_its_seed_fixes_its_times_and_victims():
    first, again, other = (simulate(lambda s=s: a_minute_of(seed=s))[0] for s in (1, 1, 2))
    assert first == again != other
    assert 10 < len(first) < 30


def test_an_error_that_leaves_it_names_the_latest_kills():
    async def main():
        async with Runtime(Child("c", Echo)) as runtime, Chaos(runtime, seed=4):
            await asyncio.sleep(0.1)
            raise LookupError

    with pytest.raises(LookupError) as raised:
        simulate(main)
    assert "Chaos of seed 4" in notes(raised.value)
    assert "killed actor '/c'" in notes(raised.value)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"every": 0}, "above zero"),
        ({"paths": "tree/*"}, "no path can match"),
        ({"kinds": ["steps"]}, "Did you mean 'step'"),
        ({}, "not open yet"),
    ],
)
def test_a_mistake_is_named(options, complaint):
    async def main():
        async with Chaos(Runtime(), **options):
            pass

    with pytest.raises(DefinitionError, match=complaint):
        simulate(main)
