import asyncio
from datetime import timedelta
from decimal import Decimal

import msgspec
import pytest

from regrow import (
    Backoff,
    Budget,
    DefinitionError,
    Graph,
    Rejected,
    Retry,
    RunCancelled,
    RunFailed,
    Runtime,
    context,
    step,
)
from regrow.testing import simulate

ONCE = Retry(attempts=1)


class Log(list):
    pass


class Price(msgspec.Struct, frozen=True):
    amount: Decimal


class Refused(Rejected):
    pass


@step(retry=ONCE)
async def work(name: str, seconds: float = 1, *earlier: object) -> str:
    context().resource(Log).append(name)
    await asyncio.sleep(seconds)
    if name.startswith("bad"):
        raise ValueError(name)
    return name


@step
async def collect(*values: object) -> list[object]:
    return list(values)


@step
async def answer(value: bool) -> bool:
    return value


@step
async def take_back(value: str) -> None:
    context().resource(Log).append(f"undo {value}")


def runtime_of(graph, log, **options):
    return Runtime(store="graph.db", workflows=[graph], resources={Log: log}, **options)


def execute(graph, *input, **options):
    """The result or the error, the order of the work, and each node's status."""
    log = Log()

    async def main():
        async with runtime_of(graph, log, **options) as runtime:
            run = runtime.run(graph)
            [result] = await asyncio.gather(run.execute(*input), return_exceptions=True)
            return result, log, {record.name: record.status for record in await run.history()}

    return simulate(main)


def test_values_flow_along_the_edges_and_keep_their_types():
    @step
    async def double(price: Price) -> Price:
        return Price(price.amount * 2)

    @step
    async def total(prices: list[Price]) -> tuple[Decimal, int]:
        return sum(price.amount for price in prices), len(prices)

    graph = Graph[Price]("prices")
    twice = graph.add("twice", double, graph.input)
    graph.add("sum", total, [graph.input, twice, graph.add("again", double, twice)])
    result, _, _ = execute(graph, Price(Decimal("1.5")))
    assert result == {"twice": Price(3), "again": Price(6), "sum": (Decimal("10.5"), 3)}


def test_a_name_in_after_may_be_added_later():
    graph = Graph[None]("later")
    graph.add("second", work, "second", 0, after=["first"])
    graph.add("first", work, "first", 5)
    assert execute(graph)[1] == ["first", "second"]


@pytest.mark.parametrize("wanted", [True, False])
def test_a_false_condition_skips_the_node_and_all_that_hangs_on_it_alone(wanted):
    graph = Graph[bool]("choice")
    chosen = graph.add("chosen", work, "chosen", when=graph.add("asked", answer, graph.input))
    below = graph.add("below", work, "below", after=[chosen])
    graph.add("merge", collect, below, graph.add("always", work, "always"))
    result, _, statuses = execute(graph, wanted)
    assert result["merge"] == ["below" if wanted else None, "always"]
    assert statuses["chosen"] == statuses["below"] == ("completed" if wanted else "skipped")
    assert ("below" in result) == wanted


def test_the_input_can_be_the_condition():
    graph = Graph[bool]("gated")
    graph.add("only", work, "only", when=graph.input)
    assert execute(graph, False)[0] == {}
    assert execute(graph, True)[0] == {"only": "only"}


@pytest.mark.parametrize(
    ("join", "seen"), [("any", [None, "b", None]), (2, [None, "b", "c"]), ("all", ["a", "b", "c"])]
)
def test_a_join_runs_once_with_the_values_there_are_and_the_rest_still_finish(join, seen):
    graph = Graph[None]("join")
    parents = [graph.add(name, work, name, time) for name, time in {"a": 9, "b": 1, "c": 5}.items()]
    graph.add("join", collect, *parents, join=join)
    assert execute(graph)[0] == {"a": "a", "b": "b", "c": "c", "join": seen}


def test_a_join_whose_count_can_no_longer_be_reached_is_skipped():
    graph = Graph[bool]("short")
    parents = graph.add("a", work, "a"), graph.add("b", work, "b", when=graph.input)
    graph.add("both", collect, *parents, join=2)
    assert execute(graph, False)[2] == {"a": "completed", "b": "skipped", "both": "skipped"}


def test_a_fallback_gets_the_same_arguments_and_stands_for_the_node():
    @step
    async def spare(name: str) -> str:
        return f"spare for {name}"

    graph = Graph[None]("fallback")
    graph.add("next", collect, graph.add("main", work, "bad", fallback=spare))
    result, _, statuses = execute(graph)
    assert result["next"] == ["spare for bad"]
    assert (statuses["main"], statuses["main:fallback"]) == ("failed", "completed")


def failing_graph():
    graph = Graph[None]("failing")
    first = graph.add("first", work, "first", undo=take_back)
    bad = graph.add("bad", work, "bad", after=[first], undo=take_back)
    slow = graph.add("slow", work, "slow", 10, after=[first], undo=take_back)
    graph.add("grandchild", work, "grandchild", after=[graph.add("child", collect, bad)])
    graph.add("after slow", work, "after slow", after=[slow])
    return graph


def test_a_failure_skips_its_descendants_lets_others_finish_and_undoes_last_first():
    error, log, statuses = execute(failing_graph())
    assert isinstance(error, RunFailed)
    assert sorted(log[1:3]) == ["bad", "slow"]
    assert log[3:] == ["undo slow", "undo first"]
    assert [statuses[name] for name in ("bad", "child", "grandchild", "slow")] == [
        *("failed", "skipped", "skipped", "completed")
    ]
    assert "after slow" not in statuses


def test_a_node_that_waits_for_room_does_not_start_after_a_failure():
    graph = Graph[None]("crowded", capacity={"slot": 1})
    one_slot = work.using(needs={"slot": 1})
    graph.add("next", one_slot, "next", after=[graph.add("bad", one_slot, "bad")])
    graph.add("other", one_slot, "other")
    assert execute(graph)[1] == ["bad"]


def test_a_rejection_reaches_the_caller_as_itself():
    @step
    async def refuse() -> None:
        raise Refused("no")

    graph = Graph[None]("refusing")
    graph.add("refuse", refuse)
    assert isinstance(execute(graph)[0], Refused)


@pytest.mark.parametrize("closed_at", [0.5, 1.5, 2.5, 5, 11.0005])
def test_a_restart_at_any_point_changes_nothing(closed_at):
    graph, log = failing_graph(), Log()

    async def main():
        async with runtime_of(graph, log) as runtime:
            await runtime.run(graph, "it").start(None)
            await asyncio.sleep(closed_at)
        async with runtime_of(graph, log) as runtime:
            assert await runtime.dry_run() == []
            with pytest.raises(RunFailed):
                await runtime.run(graph, "it").result()

    simulate(main)
    assert sorted(log[:3]) == ["bad", "first", "slow"]
    assert log[3:] == ["undo slow", "undo first"]


def test_a_cancel_undoes_the_node_that_was_running():
    graph, log = Graph[None]("cancelled"), Log()
    graph.add("b", work, "b", after=[graph.add("a", work, "a", 10, undo=take_back)])

    async def main():
        async with runtime_of(graph, log) as runtime:
            run = await runtime.run(graph).start(None)
            await asyncio.sleep(5)
            await run.cancel()
            with pytest.raises(RunCancelled):
                await run.result()

    simulate(main)
    assert log == ["a", "undo a"]


def test_a_retry_goes_on_from_the_failed_node():
    tries = []

    @step(retry=ONCE)
    async def flaky(value: str) -> str:
        tries.append(value)
        if len(tries) == 1:
            raise ValueError
        return value

    graph, log = Graph[None]("retried"), Log()
    graph.add("last", collect, graph.add("flaky", flaky, graph.add("first", work, "first")))

    async def main():
        async with runtime_of(graph, log) as runtime:
            run = runtime.run(graph)
            with pytest.raises(RunFailed):
                await run.execute(None)
            await run.retry()
            return await run.result(), [(each.name, each.status) for each in await run.history()]

    result, history = simulate(main)
    assert (result["last"], log) == (["first"], ["first"])
    assert history == [(name, "completed") for name in ("first", "flaky", "last")]


def test_a_live_run_takes_up_a_changed_step_and_a_new_node():
    def version(name, *more):
        graph = Graph[None]("deployed")
        first = graph.add("first", work, name, 10)
        for each in ("second", *more):
            graph.add(each, work, each, after=[first])
        return graph

    old, new, log = version("old"), version("new", "third"), Log()

    async def main():
        async with runtime_of(old, log) as runtime:
            await runtime.run(old, "it").start(None)
            await asyncio.sleep(1)
        async with runtime_of(new, log) as runtime:
            return await runtime.run(new, "it").result()

    assert simulate(main) == {"first": "old", "second": "second", "third": "third"}


def test_a_graph_is_a_node_and_needs_no_registering():
    inner = Graph[str]("inner")
    inner.add("only", work, inner.input)
    outer = Graph[None]("outer")
    outer.add("seen", collect, outer.add("inner", inner, outer.add("name", work, "x")))
    assert execute(outer)[0]["seen"] == [{"only": "x"}]


def test_short_of_capacity_the_longest_path_by_past_durations_starts_first():
    graph, log = Graph[None]("critical", capacity={"slot": 1}), Log()
    quick, slow = (work.using(name=name, needs={"slot": 1}) for name in ("quick", "slow"))
    graph.add("q2", quick, "q2", 1, after=[graph.add("q1", quick, "q1", 1)])
    graph.add("q3", quick, "q3", 1, after=["q2"])
    graph.add("s2", slow, "s2", 50, after=[graph.add("s1", slow, "s1", 50)])

    async def main():
        for _ in range(2):
            async with runtime_of(graph, log) as runtime:
                await runtime.run(graph).execute(None)

    simulate(main)
    assert log[0] == "q1"  # with nothing known, three nodes are longer than two
    assert log[5:] == ["s1", "s2", "q1", "q2", "q3"]


@pytest.mark.parametrize("nested", [False, True])
def test_a_need_that_can_never_fit_fails_the_run_before_any_node_starts(nested):
    hungry = work.using(needs={"gpu": 3})
    inner = Graph[None]("inner")
    inner.add("hungry", hungry, "hungry")
    graph = Graph[None]("too big")
    first = graph.add("first", work, "first")
    graph.add("last", *((inner,) if nested else (hungry, "hungry")), after=[first])
    error, log, _ = execute(graph, capacity={"gpu": 2})
    assert isinstance(error, RunFailed) and "gpu" in str(error)
    assert log == []


def test_the_bound_counts_attempts_back_offs_fallbacks_and_undos_and_holds():
    retry = Retry(attempts=3, backoff=Backoff(first=1, factor=2))
    hanging = work.using(budget=Budget(time=10), retry=retry)
    graph = Graph[None]("bounded")
    undo = take_back.using(budget=Budget(time=4), retry=ONCE)
    graph.add("a", hanging, "a", 99, fallback=work.using(budget=Budget(time=5)), undo=undo)
    assert graph.bound() == timedelta(seconds=3 * 10 + 1 + 2 + 5 + 4)

    async def main():
        async with runtime_of(graph, Log()) as runtime:
            began = asyncio.get_running_loop().time()
            with pytest.raises(RunFailed):
                await runtime.run(graph).execute(None)
            return asyncio.get_running_loop().time() - began

    assert 35 < simulate(main) <= graph.bound().total_seconds()


def test_mermaid_shows_edges_and_conditions_and_keeps_names_as_text():
    graph = Graph[bool]("drawn")
    asked = graph.add("asked", answer, graph.input)
    odd = graph.add('"]; <b>', work, "x", when=asked, undo=take_back)
    graph.add("end", collect, odd)
    assert graph.mermaid().splitlines() == [
        "flowchart TD",
        '    n0["asked"]',
        '    n1["#34;#93;#59; #60;b#62;<br/>undo: take_back"]',
        '    n2["end"]',
        "    n0 -. when .-> n1",
        "    n1 --> n2",
    ]


def cycle(graph):
    graph.add("a", work, "a", after=["b"])
    graph.add("b", work, "b", after=["a"])


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (cycle, "cycle: a -> b -> a"),
        (lambda g: [g.add("a", collect), g.add("a", collect)], "two nodes named 'a'"),
        (lambda g: [g.add("load", collect), g.add("b", collect, after=["laod"])], "mean 'load'"),
        (lambda g: g.add("a", answer, 1, 2), "calls answer with 2 arguments"),
        (lambda g: g.add("a", collect, fallback=answer), "calls answer with 0 arguments"),
        (lambda g: g.add("a", collect, Graph("other").add("b", collect)), "another graph"),
        (lambda g: g.add("b", collect, g.add("a", collect), join=2), "waits for 2"),
        (lambda g: g.add("a", g), "one of its own nodes"),
    ],
)
async def test_a_faulty_graph_is_refused_when_the_runtime_starts(build, problem):
    graph = Graph[None]("faulty")
    build(graph)
    with pytest.raises(DefinitionError, match=problem):
        async with Runtime(store=":memory:", workflows=[graph]):
            pass


async def test_a_long_chain_and_a_wide_join_run_on_a_real_store(store):
    graph = Graph[None]("large")
    nodes = [graph.add("0", answer, False)]
    for number in range(1, 1_500):  # skipping them all must not recurse
        nodes.append(graph.add(str(number), answer, True, when=nodes[-1]))
    graph.add("join", collect, *nodes)
    async with Runtime(store=store, workflows=[graph]) as runtime:
        assert (await runtime.run(graph).execute(None))["join"] == [False] + [None] * 1_499
