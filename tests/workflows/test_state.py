"""The tables of a run's transitions and of the kinds of call."""

from typing import get_args

import pytest

from regrow import Flow, Graph, RunFailed, RunStuck, step, workflow
from regrow.testing import simulate
from regrow.workflows.execution.state import TRANSITIONS
from regrow.workflows.store.reading import read_calls, read_run
from regrow.workflows.store.records import RunStatus
from tests.simulation.runs import runs
from tests.workflows.support import QUICK, do


def test_the_table_has_every_status_and_each_can_be_reached():
    reached = {status for targets in TRANSITIONS.values() for status in targets}
    assert set(TRANSITIONS) == reached == set(get_args(RunStatus))


async def test_a_change_of_status_that_the_table_lacks_is_not_stored(host, monkeypatch):
    @workflow
    async def job(flow: Flow) -> None:
        await do("a")

    monkeypatch.setitem(TRANSITIONS, "running", ("stuck",))
    run = await host.start(job)
    with pytest.raises(RunStuck, match="cannot go from running to completed"):
        await run.result()
    assert await run.status() == "stuck"


def test_the_simulation_fails_on_a_change_of_status_that_the_table_lacks(monkeypatch):
    for status in ("pending", "running"):
        monkeypatch.setitem(TRANSITIONS, status, ("stuck",))
    with pytest.raises(AssertionError, match="went from"):
        simulate(runs, seed=1)


async def test_the_journal_has_a_failed_attempts_line_and_marks_the_calls_of_undo_actions(host):
    @step(retry=QUICK)
    async def fail() -> None:
        raise ValueError("no")

    @workflow
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("back"))
        await fail()

    run = await host.start(job)
    with pytest.raises(RunFailed):
        await run.result()
    assert f"ValueError: no (raised at {__file__}:" in await run.explain()
    calls = await read_calls(host.runtime._engine().writer, "r")
    assert [(call.name, call.ensure_detail().undo) for call in calls] == [
        ("fail", False),
        ("do", True),
    ]


async def test_a_run_keeps_the_nodes_of_the_graph_that_carries_it_on(host):
    def graph_of(*names):
        graph = Graph("job")
        for name in names:
            graph.add(name, do, name)
        return graph

    host.world.hold("a")
    await host.start(graph_of("a"))
    await host.reaches("running")
    await host.crash(graph_of("a", "added"))
    host.world.release()
    await host.run().result()
    assert b"added" in (await read_run(host.runtime._engine().writer, "r")).structure
