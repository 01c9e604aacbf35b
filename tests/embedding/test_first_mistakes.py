"""What a newcomer gets wrong is named, with the way out."""

import asyncio
import sys
from datetime import timedelta
from enum import Enum

import pytest

from regrow import (
    Actor,
    Child,
    DefinitionError,
    Flow,
    Machine,
    NotFound,
    Question,
    RunStuck,
    Runtime,
    Stream,
    Supervisor,
    Transition,
    context,
    workflow,
)
from regrow.testing import simulate

WHY = Question[str, str]("why")


@workflow
async def job(flow: Flow) -> None: ...


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Runtime("shop.db"), r"Runtime\(store="),
        (lambda: Runtime(store=":memory:", workflows=job), r"workflows=\[\.\.\.\]"),
        (lambda: Runtime(resources=[object()]), "Give a mapping"),
        (lambda: Runtime(alerts=print), "Give an Alerts"),
    ],
)
def test_an_argument_of_the_wrong_shape_is_named(make, words):
    with pytest.raises(DefinitionError, match=words):
        make()


def test_a_body_that_leaves_out_its_flow_is_refused_where_it_is_declared():
    async def forgetful(order: str): ...

    async def method(self, flow: Flow): ...

    async def terse(f: "Flow", order: str): ...

    for body in (forgetful, method):
        with pytest.raises(DefinitionError, match="first parameter is a Flow"):
            workflow(body)
    assert workflow(terse).name == "terse"


def test_waiting_for_a_workflow_that_nobody_registered_is_logged(caplog):
    async def main():
        async with Runtime(store="app.db") as runtime:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(runtime.run(job).execute(), 1)

    simulate(main)
    assert caplog.text.count("workflows=[...]") == 1


def test_a_mistaken_lookup_says_what_was_meant():
    async def main():
        async with Runtime(Supervisor("bakery", Child("a", Actor)), store=":memory:") as runtime:
            with pytest.raises(NotFound, match="Did you mean '/bakery/a'"):
                runtime.ref(Actor, "/a")
            with pytest.raises(TypeError, match="class first"):
                runtime.ref("/bakery/a", Actor)
            with pytest.raises(DefinitionError, match="Give a datetime"):
                await runtime.runs(since=timedelta(hours=1))

    simulate(main)


def test_a_machine_may_never_end():
    Light, Switch = Enum("Light", "OFF ON"), Enum("Switch", "FLIP")

    class Lamp(Machine[Light, Switch]):
        initial = Light.OFF
        final = ()
        transitions = (
            Transition(Light.OFF, Switch.FLIP, Light.ON),
            Transition(Light.ON, Switch.FLIP, Light.OFF),
        )

    async def main():
        async with Runtime(store=":memory:", entities=[Lamp]) as runtime:
            return [await runtime.entity(Lamp, "hall").ask(Lamp.fire, Switch.FLIP) for _ in "ab"]

    assert simulate(main) == [Light.ON, Light.OFF]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14 on")
def test_an_annotation_may_name_a_class_that_is_defined_further_down():
    from dataclasses import dataclass

    from regrow import Schedule

    @workflow
    async def echo(flow: Flow, order: Order | None) -> Order | None:  # noqa: F821
        return order

    Schedule("echoes", echo, None, every=60)

    @dataclass
    class Order:
        cents: int

    async def main():
        async with Runtime(store=":memory:", workflows=[echo]) as runtime:
            return await runtime.run(echo).execute(Order(5))

    assert simulate(main) == Order(5)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda flow, runtime: runtime.runs(), "in a workflow's body.* a step"),
        (lambda flow, runtime: runtime.unschedule("x"), "in a workflow's body.* a step"),
        (lambda flow, runtime: context().write(Stream[str]("s"), "x"), "body has `flow`"),
        (lambda flow, runtime: flow.answer(WHY, str.upper), "handler of question 'why'.*async def"),
    ],
)
def test_a_mistake_in_a_body_gets_advice_that_works_in_a_body(mistake, words):
    runtimes = []

    @workflow
    async def mistaken(flow: Flow) -> None:
        await mistake(flow, runtimes[0])

    async def main():
        async with Runtime(store=":memory:", workflows=[mistaken]) as runtime:
            runtimes.append(runtime)
            run = await runtime.run(mistaken).start()
            with pytest.raises(RunStuck, match=words):
                await run.ask(WHY, "so")

    simulate(main)


def test_a_deleted_run_is_not_said_to_have_never_started():
    async def main():
        async with Runtime(store=":memory:", workflows=[job]) as runtime:
            await (run := runtime.run(job)).execute()
            await run.delete()
            with pytest.raises(NotFound, match="deleted"):
                await run.status()

    simulate(main)
