"""Which workflow is meant, what its steps' keys are, and what their annotations allow."""

import functools
import importlib.util
import inspect
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest.mock import AsyncMock

import pytest
from click.testing import CliRunner

from regrow import (
    DefinitionError,
    EncodingError,
    Flow,
    Graph,
    RunFailed,
    RunStuck,
    Runtime,
    Schedule,
    context,
    step,
    workflow,
)
from tests.workflows.support import do

if TYPE_CHECKING:
    from collections.abc import Sequence

SOURCE = """
from regrow import Flow, Graph, step, workflow

@workflow
async def process(flow: Flow) -> str:
    return {word!r}

@step
async def say() -> str:
    return {word!r}

graph = Graph[None]("graph")
graph.add("say", say)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(file, name=None, word=None):
        path = tmp_path / f"{file}.py"
        path.write_text(SOURCE.format(word=word or file))
        module = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location(name or file, path)
        )
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(path.read_text(), path, "exec"), vars(module))
        return module

    return load


def calling(work, *args, **kwargs):
    @workflow
    async def job(flow: Flow):
        flow.undo(lambda: do("undo"))
        return await work(*args, **kwargs)

    return job


@pytest.mark.parametrize("name", ["process", "graph"])
async def test_another_workflow_of_a_registered_name_is_refused(host, load, name):
    billing, shipping = getattr(load("billing"), name), getattr(load("shipping"), name)
    nested = Graph[None]("nested")
    nested.add("ship", shipping)

    @workflow
    async def starting(flow: Flow) -> None:
        await flow.run(shipping).start()

    runtime = await host.open(billing, child := calling(shipping), starting)
    with pytest.raises(DefinitionError, match=r"billing.*shipping"):
        runtime.run(shipping)
    for caller in (child, starting):
        with pytest.raises(RunStuck, match="Two workflows"):
            await runtime.run(caller).execute()
    with pytest.raises(DefinitionError, match="Two workflows"):
        Runtime(store=":memory:", workflows=[billing, nested])
    with pytest.raises(DefinitionError, match="Two workflows"):
        Runtime(store=":memory:", workflows=[billing], schedules=[Schedule("s", shipping, every=9)])
    assert await runtime.runs(workflow=billing) == []


async def test_what_one_factory_makes_from_other_values_is_another_workflow(host):
    runtime = await host.open(calling(do, "a"))
    assert await runtime.run(calling(do, "a")).execute() == "a"
    with pytest.raises(DefinitionError, match="Two workflows"):
        runtime.run(calling(do, "b"))


@pytest.mark.parametrize("alias", ["billing", "script"])
async def test_a_definition_that_is_loaded_twice_is_one_workflow(host, load, alias, caplog):
    first, again = load("billing"), load("billing", alias)
    runtime = await host.open(first.process, first.graph, parent := calling(again.process))
    assert await runtime.run(again.process).execute() == "billing"
    assert await runtime.run(again.graph).execute() == {"say": "billing"}
    assert await runtime.run(parent).execute() == "billing"
    assert "defined again" not in caplog.text


async def test_a_client_that_registers_nothing_starts_the_workers_definition(host, load):
    await host.open(load("billing").process)
    async with Runtime(store=host.store) as client:
        assert await client.run(load("billing", "client").process).execute() == "billing"


async def test_a_cell_that_is_run_again_says_which_code_runs(host, caplog):
    cells = []
    for word in ("old", "new"):
        exec(compile(SOURCE.format(word=word), f"<{word}>", "exec"), names := {"__name__": "cell"})
        cells.append(names["process"])
    old, new = cells
    assert await (await host.open(old)).run(new).execute() == "old"
    assert "Make a new Runtime" in caplog.text
    assert await (await host.restart(new, old)).run(new).execute() == "new"


def test_a_run_id_that_is_used_again_gets_new_keys_and_ids():
    import asyncio

    from regrow.testing import simulate

    @step
    def key() -> str:
        return context().key

    @workflow
    async def child(flow: Flow) -> str:
        return await key()

    @workflow
    async def order(flow: Flow) -> list[str]:
        return [await key(), await child(), flow.run(child).id]

    async def scenario():
        async with Runtime(store=":memory:", workflows=[order, child], keep=60) as runtime:
            first = await runtime.run(order, "7").execute()
            await asyncio.sleep(86_400)
            assert len({*first, *await runtime.run(order, "7").execute()}) == 6

    simulate(scenario)


@dataclass
class Delivery:
    items: "Sequence[str]"


async def shipped() -> "Sequence[str]":
    return [await do("ship")]


async def packed() -> list[Delivery] | None:
    return [Delivery([await do("ship")])]


async def listed(items: "Sequence[str]") -> None:
    await do("ship")


ship = step(shipped)


async def helper():
    return await ship()


@pytest.mark.parametrize(
    ("work", "args", "words"),
    [
        (ship, (), "TYPE_CHECKING"),
        (step(packed), (), "`items`.*TYPE_CHECKING"),
        (step(listed), (["a"],), "TYPE_CHECKING"),
        (do, (5,), "cannot be stored"),
        (do.using(isolation="dask"), ("ship",), "isolation='dask'"),
    ],
    ids=["result", "field", "parameter", "argument", "isolation"],
)
@pytest.mark.parametrize("in_a_graph", [False, True])
async def test_a_step_that_cannot_work_leaves_its_run_stuck_before_it_runs(
    host, work, args, words, in_a_graph
):
    def job(work, *args):
        if not in_a_graph:
            return calling(work, *args)
        graph = Graph[None]("job")
        graph.add("beside", do, "beside")
        graph.add("work", work, *args, after=[graph.add("first", do, "first", undo=do)])
        return graph

    host.world.hold("beside")
    run = await host.start(job(work, *args))
    with pytest.raises(RunStuck, match=words) as stuck:
        await run.result()
    assert isinstance(stuck.value.__cause__, DefinitionError | EncodingError)
    assert host.world.done == ["first"] * in_a_graph
    assert "r" in [each.id for each in await host.runtime.dry_run()] or "isolation" in words
    host.world.release()
    await host.restart(job(do, "ship"))
    await host.run().result()
    assert host.world.starts("ship") == 1 and host.world.starts("undo") == 0


async def test_a_result_that_does_not_fit_a_usable_annotation_fails_its_step(host):
    import socket

    @step
    async def connect(over: socket.socket | None = None) -> socket.socket | None:
        return "a socket"

    with pytest.raises(RunFailed, match="StepFailed"):
        await (await host.start(calling(connect))).result()
    assert host.world.done == ["undo"]
    assert await host.runtime.dry_run() == []


@workflow
async def shipping(flow: Flow) -> None:
    await helper()


def make_runtime():
    return Runtime(store="unused.db", workflows=[shipping])


async def test_a_dry_run_reports_an_unusable_annotation_with_no_run_in_flight():
    (found,) = await Runtime(store=":memory:", workflows=[shipping]).dry_run()
    assert (found.id, found.workflow) == ("", "shipping") and "step shipped" in found.reason


def test_check_fails_for_an_unusable_annotation(tmp_path):
    import asyncio

    from regrow.cli import main

    async def create():
        async with Runtime(store=tmp_path / "app.db", workflows=[shipping]):
            pass

    asyncio.run(create())
    store = str(tmp_path / "app.db")
    result = CliRunner().invoke(main, ["check", f"{__name__}:make_runtime", "--store", store])
    assert result.exit_code == 1 and "Any run of shipping" in result.output, result.output


class Session:
    pass


def decorated(call):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return call(function, args, kwargs)

        return wrapper

    return decorate


@decorated(lambda function, args, kwargs: function(*args, **kwargs))
async def on_the_loop() -> bool:
    import threading

    return threading.current_thread() is threading.main_thread()


@decorated(lambda function, args, kwargs: function(Session(), *args, **kwargs))
async def first(session: Session, point: tuple[int, int], scale: int = 1) -> list[int]:
    assert type(point) is tuple
    return [each * scale for each in point]


@decorated(lambda function, args, kwargs: function(*args, session=Session(), **kwargs))
def last(count: int, session: Session) -> int:
    return count


@decorated(lambda function, args, kwargs: function(0.5, *args))
async def after_a_float(rate: float, count: int) -> str:
    return repr(count)


@decorated(lambda function, args, kwargs: function(kwargs["user"] * kwargs.get("times", 1)))
async def by_keyword(user: str) -> str:
    return user


def looking_up(function):
    @functools.wraps(function)
    async def wrapper(id):
        return await function(Session(), id)

    return wrapper


@looking_up
async def looked_up(session: Session, *rest: Session) -> int:
    return rest[0]


@pytest.mark.parametrize(
    ("work", "args", "kwargs"),
    [
        (on_the_loop, (), {}),
        (first, ((1, 2),), {}),
        (first, ((1, 2), 3), {}),
        (first, (), {"point": (1, 2), "scale": 2}),
        (last, (4,), {}),
        (after_a_float, (3,), {}),
        (by_keyword, (), {"user": "a"}),
        (by_keyword, (), {"user": "a", "times": 2}),
        (looked_up, (7,), {}),
    ],
)
async def test_a_decorated_step_behaves_in_a_body_as_it_does_outside(host, work, args, kwargs):
    @workflow
    async def job(flow: Flow):
        result = await step(work)(*args, **kwargs)
        await do("after")
        return result

    host.world.hold("after")
    await host.start(job)
    await host.world.begun("after")
    await host.crash()
    host.world.release()
    assert await host.run().result() == await step(work)(*args, **kwargs)


async def test_a_decorated_step_still_refuses_an_argument_that_does_not_fit(host):
    with pytest.raises(RunStuck, match="point"):
        await (await host.start(calling(step(first), point="far"))).result()


async def test_a_decorated_body_gets_its_arguments_as_they_were_given(host):
    @workflow
    @decorated(lambda function, args, kwargs: function(args[0], Session(), kwargs["name"]))
    async def greet(flow: Flow, session: Session, name: str) -> str:
        return await do(name)

    graph = Graph[None]("graph")
    graph.add("first", step(first), (1, 2))
    runtime = await host.open(greet, parent := calling(greet, name="child"), graph)
    assert await runtime.run(greet, "g").execute(name="a") == "a"
    assert await runtime.run(greet, "g").execute(name="a") == "a"
    assert await runtime.run(parent).execute() == "child"
    assert await runtime.run(graph).execute() == {"first": [1, 2]}


async def test_a_wrapper_that_runs_its_own_loop_keeps_its_thread(host):
    import asyncio

    @functools.wraps(on_the_loop)
    def blocking():
        return asyncio.run(on_the_loop())

    assert await (await host.start(calling(step(blocking)))).result() is False


def test_steps_and_workflows_count_as_coroutine_functions():
    for each in (do, step(last), step(functools.partial(last), name="p"), shipping, Graph("g")):
        assert inspect.iscoroutinefunction(each)
    assert list(inspect.signature(do).parameters) == ["name"]


def test_a_workflow_is_no_step_and_a_step_no_workflow():
    with pytest.raises(DefinitionError, match="as a child"):
        step(shipping)
    for declared in (do, shipping):
        with pytest.raises(DefinitionError, match="async def"):
            workflow(declared)


@pytest.mark.parametrize("spec", [None, listed, on_the_loop], ids=["bare", "spec", "wrapped"])
async def test_an_async_mock_can_be_a_step(host, spec):
    mock = AsyncMock(spec=spec, return_value=True)
    assert await (await host.start(calling(step(mock, name="pay"), 5, to="a"))).result() is True
    mock.assert_awaited_once()
    assert mock.await_args == ((5,), {"to": "a"})
