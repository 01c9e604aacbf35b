"""A cached result belongs to one definition and one call."""

import dataclasses
import functools
import sys
import types
from collections import OrderedDict

import pytest

from regrow import Flow, context, step, workflow
from tests.workflows.support import World


async def results(host, *calls):
    @workflow
    async def job(flow: Flow) -> list[str]:
        return [await call() for call in calls]

    return await (await host.start(job)).result()


def record(name):
    context().resource(World).events.append(name)
    return name


def cached(work):
    return step(work, name="fetch", cache=60)


def in_module(name, monkeypatch):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec("async def fetch(id: int) -> str: return __name__", vars(module))
    return cached(module.fetch)


async def test_steps_of_one_name_in_two_modules_keep_their_own_results(host, monkeypatch):
    users, orders = in_module("users", monkeypatch), in_module("orders", monkeypatch)
    assert await results(host, lambda: users(7), lambda: orders(7)) == ["users", "orders"]


class Client:
    def __init__(self, name):
        self.name = name


def closing_over(held, read):
    async def fetch(id: int) -> str:
        return record(read(held))

    return cached(fetch)


def by_default(name):
    async def fetch(id: int, table: str = name) -> str:
        return record(table)

    return cached(fetch)


async def select(table: str, id: int) -> str:
    return record(table)


FACTORIES = {
    "text": lambda name: closing_over(name, str),
    "a dict": lambda name: closing_over({"table": name}, lambda held: held["table"]),
    "code": lambda name: closing_over(None, {"a": lambda _: "a", "b": lambda _: "b"}[name]),
    "a class": lambda name: closing_over(type("Model", (), {"t": name}), lambda held: held.t),
    "a default": by_default,
    "a partial": lambda name: cached(functools.partial(select, name)),
}


@pytest.mark.parametrize("made", FACTORIES)
async def test_steps_from_one_factory_share_a_result_only_if_they_are_alike(host, made):
    steps = [FACTORIES[made](name) for name in "aba"]
    assert await results(host, *(functools.partial(each, 7) for each in steps)) == list("aba")
    assert host.world.events == ["a", "b"]


async def test_an_unknown_object_in_a_closure_counts_by_its_identity(host, caplog):
    a, b = Client("a"), Client("b")
    steps = [closing_over(client, lambda held: held.name) for client in (a, b, a)]
    assert await results(host, *(functools.partial(each, 7) for each in steps)) == list("aba")
    assert host.world.events == ["a", "b"]
    assert caplog.text.count("only this process can reuse") == 1


async def test_a_step_that_changes_what_it_closes_over_keeps_its_results(host):
    seen = []

    @step(cache=60)
    async def fetch(id: int) -> str:
        seen.append(id)
        return "it"

    await results(host, lambda: fetch(7), lambda: fetch(7))
    assert seen == [7]


@dataclasses.dataclass
class Query:
    text: str
    tenant: str = dataclasses.field(default="", compare=False, repr=False)


@step(cache=60)
async def search(
    query: Query, columns: OrderedDict[str, int] | None = None, limit: int = 5, **options: int
) -> str:
    return record("search")


@pytest.mark.parametrize(
    ("first", "second", "executions"),
    [
        ({"query": Query("a", "us")}, {"query": Query("a", "them")}, 2),
        ({"columns": OrderedDict(a=1, b=2)}, {"columns": OrderedDict(b=2, a=1)}, 2),
        ({}, {"limit": 6}, 2),
        ({}, {"limit": 5}, 1),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, 1),
    ],
)
async def test_every_stored_field_of_a_call_counts_and_its_spelling_does_not(
    host, first, second, executions
):
    calls = [functools.partial(search, **{"query": Query("a")} | each) for each in (first, second)]
    await results(host, *calls)
    assert len(host.world.events) == executions
