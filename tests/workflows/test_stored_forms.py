"""Calls are told apart, on replay and in the cache, in each form that a value is stored in."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Any

import pytest

from regrow import Flow, RunStuck, Signal, StoredAs, step, workflow
from tests.workflows.support import do

go = Signal[None]("go")


@dataclass
class Message:
    text: str


@dataclass
class Question(Message):
    pass


@dataclass
class Answer(Message):
    pass


class Handle:
    """It is equal only to itself."""

    def __init__(self, name):
        self.name = name


def arrays():
    import numpy

    def make(middle):
        array = numpy.zeros(5000)  # its repr leaves out the middle
        array[2500] = middle
        return array

    stored = StoredAs(bytes, numpy.ndarray.tobytes, numpy.frombuffer)
    return Annotated[numpy.ndarray, stored], make(1), make(1), make(2)


def handles():
    stored = StoredAs(str, lambda handle: handle.name, Handle)
    return list[Annotated[Handle, stored]], [Handle("a")], [Handle("a")], [Handle("b")]


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
# The annotation, a value, one that is equal to it, and one that is not.
FORMS = {
    "a date": lambda: (Any, date(2030, 1, 1), date(2030, 1, 1), "2030-01-01"),
    "a tuple": lambda: (Any, {"a": (1, NOON)}, {"a": (1, NOON)}, {"a": [1, NOON]}),
    "a set": lambda: (Any, {0, 8, Decimal(3)}, {Decimal(3), 8, 0}, {0, 8, "3"}),
    "a subclass": lambda: (list[Message], [Question("a")], [Question("a")], [Answer("a")]),
    "an array": arrays,
    "an object": handles,
}


def taking(annotation, **options):
    @step(**options)
    async def take(value: annotation, extra: int = 0) -> None:
        await do("take")

    return take


@pytest.mark.parametrize("form", FORMS)
async def test_a_replay_takes_an_equal_value_and_no_other(host, form):
    annotation, value, equal, other = FORMS[form]()
    take = taking(annotation)

    def job_with(*args):
        @workflow(name="job")
        async def job(flow: Flow) -> None:
            await take(*args)
            await flow.wait(go)

        return job

    await host.start(job_with(value))
    await host.reaches("waiting")
    await host.restart(job_with(other))
    await host.run().signal(go, None)
    with pytest.raises(RunStuck, match="once called step take"):
        await host.run().result()
    await host.restart(job_with(equal, 0))  # the spelt-out default makes the bytes differ
    await host.reaches("completed")
    assert host.world.starts("take") == 1


@pytest.mark.parametrize("form", FORMS)
async def test_the_cache_takes_an_equal_value_and_no_other(host, form):
    annotation, *values = FORMS[form]()
    take, starts = taking(annotation, cache=60), []

    @workflow
    async def job(flow: Flow) -> None:
        for value in values:
            await take(value)
            starts.append(host.world.starts("take"))

    await (await host.start(job)).result()
    assert starts == [1, 1, 2]
