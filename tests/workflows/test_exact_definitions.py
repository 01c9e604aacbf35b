"""Which definition a cached result, a workflow's name and a stored error mean."""

import asyncio
import dataclasses
import enum
import functools
import importlib
import subprocess
import sys

import pytest

from regrow import Actor, Budget, DefinitionError, Flow, RunStuck, Runtime, Signal, step, workflow
from regrow.actors.policies import Limits
from regrow.actors.settings import Options
from regrow.workflows.execution import cells
from tests.workflows.test_cache import closing_over, results


@pytest.fixture
def anyio_backend():
    return "asyncio"


def by_property(name):
    class Fetch(Actor):
        @property
        def table(self):
            return name

        async def run(self, id: int) -> str:
            return self.table

    return step(Fetch, cache=60)


def by_schema(name):
    import pydantic

    model = pydantic.create_model("Row", **{name: (str, ...)})
    return closing_over(model, lambda model: "".join(model.model_fields))


@dataclasses.dataclass
class Client:
    url: dataclasses.InitVar[str]

    def __post_init__(self, url):
        self.base = url


def by_undeclared_field(name):
    return closing_over(Client(name), lambda client: client.base)


def by_class_of_record(name):
    @dataclasses.dataclass
    class Source:
        def __str__(self):
            return name

    return closing_over(Source(), str)


def by_enum(name):
    return closing_over(enum.Enum("Table", {"MAIN": name}).MAIN, lambda table: table.value)


def by_function_attribute(name):
    async def fetch(id: int) -> str:
        return fetch.table

    fetch.table = name
    return step(fetch, cache=60)


def by_the_end_of_a_large_value(name):
    return closing_over([*range(200_000), name], lambda held: held[-1])


@pytest.mark.parametrize("made", [made for name, made in globals().items() if name[:3] == "by_"])
async def test_two_steps_from_one_factory_keep_their_own_results(host, made):
    users, orders = made("users"), made("orders")
    assert await results(host, lambda: users(7), lambda: orders(7)) == ["users", "orders"]


READS = []


@dataclasses.dataclass(eq=False)
class City:
    roads: list

    def __getattribute__(self, name):
        READS.extend([name] * (name == "roads"))
        assert len(READS) < 1000
        return super().__getattribute__(name)


@pytest.mark.parametrize("link", [lambda city: city, lambda city: lambda: city])
async def test_each_object_in_a_cycle_that_a_cached_step_holds_is_read_once(host, link):
    roads = [[] for _ in range(12)]
    cities = [City(each) for each in roads]
    for each in roads:
        each += map(link, cities)
    READS.clear()
    fetch = closing_over(cities, lambda cities: "it")
    await results(host, lambda: fetch(7), lambda: fetch(7))
    assert host.world.events == ["it"] and len(READS) == len(cities)


SERVICE = """
import asyncio, logging, re, typing
from pydantic import AnyUrl, SecretStr
from regrow import Flow, Runtime, step, workflow

def make(held):
    @step(cache=999)
    async def work() -> None:
        print(repr(held))
    return work

HELD = [
    re.compile("a"), re.compile("a", re.I), logging.getLogger("shop"), list[int], list[str],
    int | None, typing.Literal["a"], AnyUrl("a://b"), SecretStr("a"), SecretStr("b"), {"a", "b"},
]

@workflow
async def job(flow: Flow) -> None:
    for held in HELD:
        await make(held)()

async def main():
    async with Runtime(store="a.db", workflows=[job]) as runtime:
        await runtime.run(job).execute()

asyncio.run(main())
"""


def python(folder, *args):
    ended = subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, timeout=60)
    assert ended.returncode == 0, ended.stderr.decode()
    return ended.stdout.decode().splitlines()


@pytest.mark.slow
def test_a_step_that_closes_over_a_type_a_pattern_or_a_logger_hits_in_the_next_process(tmp_path):
    assert [len(python(tmp_path, "-c", SERVICE)) for _ in range(2)] == [11, 0]


@pytest.mark.parametrize("read", ["argument", "result"])
async def test_a_value_that_spins_as_the_cache_reads_it_meets_a_budget(host, read, monkeypatch):
    limits = Limits.of(Budget(time=None, block=0.3))
    monkeypatch.setattr(cells, "_TEMPORARY", Options("temporary", overrides={"limits": limits}))
    spin, armed = [], []

    @dataclasses.dataclass
    class Value:
        def __post_init__(self):
            while spin:
                pass

    value = Value()

    @step(cache=60)
    async def fetch(given: Value | None) -> Value:
        return value

    @workflow
    async def job(flow: Flow) -> None:
        call = asyncio.ensure_future(fetch(value if read == "argument" else None))
        await asyncio.sleep(0)  # the call is encoded
        spin.extend(armed)
        await call

    await (await host.start(job)).result()
    armed.append(True)
    with pytest.raises(RunStuck, match="budget"):
        await host.run("again").execute()
    armed.clear(), spin.clear()
    await host.restart()
    await host.run("again").result()


class Timed:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    async def __call__(self, *args):
        return await self.__wrapped__(*args)


class Shop:
    def __init__(self, region):
        self.region = region

    async def __call__(self, flow: Flow) -> None: ...


async def bill(flow: Flow, region: str = "eu") -> None: ...


async def ship(flow: Flow, region: str = "eu") -> None: ...


def given(region):
    calls = 0

    @functools.wraps(bill)
    async def wrapper(flow):
        nonlocal calls
        calls += 1
        await bill(flow, region)

    return wrapper


def holding(client):
    async def body(flow: Flow) -> str:
        return client.region

    return body


OTHERS = {
    "under a class": (Timed(bill), Timed(ship)),
    "two functions": (functools.partial(bill), functools.partial(ship)),
    "two values": [functools.partial(bill, region=region) for region in ("eu", "us")],
    "two instances": (Shop("eu"), Shop("us")),
    "a decorator's values": (given("eu"), given("us")),
    "a decorator's objects": (given(Shop("eu")), given(Shop("us"))),
    "a factory's objects": (holding(Shop("eu")), holding(Shop("us"))),
}


@pytest.mark.parametrize("pair", OTHERS)
async def test_another_workflow_of_a_name_is_refused_whatever_its_body_is(host, pair):
    one, other = (workflow(body, name="process") for body in OTHERS[pair])
    with pytest.raises(DefinitionError, match="Two workflows"):
        (await host.open(one)).run(other)
    with pytest.raises(DefinitionError, match="Two workflows"):
        Runtime(store=":memory:", workflows=[one, other])


def with_a_signal():
    go = Signal[int]("go")

    async def job(flow: Flow) -> None:
        assert go.name

    return job


def with_tracing():
    from opentelemetry import trace

    return trace.get_tracer("shop").start_as_current_span("job")(with_a_signal())


def with_tenacity():
    import tenacity

    return tenacity.retry(stop=tenacity.stop_after_attempt(1))(with_a_signal())


@pytest.mark.parametrize(
    "make", [with_a_signal, with_tracing, with_tenacity, lambda: given("eu"), lambda: Timed(bill)]
)
async def test_a_factory_that_takes_nothing_makes_the_same_workflow_each_time(host, make):
    run = await host.start(workflow(make()))
    await run.result()
    assert await host.runtime.run(workflow(make())).execute() is None


COUNTED = """
import functools
from regrow import Flow, workflow

def counted(function):
    calls = []
    @functools.wraps(function)
    async def wrapper(*args):
        calls.append(args)
        return await function(*args)
    return wrapper

@workflow
@counted
async def job(flow: Flow) -> int:
    return 2
"""


async def test_a_reloaded_workflow_is_the_same_whatever_its_decorator_has_counted(
    host, tmp_path, monkeypatch
):
    (tmp_path / "counted_shop.py").write_text(COUNTED)
    monkeypatch.syspath_prepend(tmp_path)
    shop = importlib.import_module("counted_shop")
    await (await host.start(shop.job)).result()
    assert await host.runtime.run(importlib.reload(shop).job).execute() == 2
    del sys.modules["counted_shop"]


SHOP = """
import asyncio
from regrow import Flow, Rejected, Runtime, Signal, step, workflow

class Declined(Rejected): ...

@step
async def charge() -> None:
    raise Declined("no")

@workflow
async def job(flow: Flow) -> str:
    try:
        await charge()
    except Declined:
        await flow.wait(Signal[None]("go"))
    return "handled"

async def main(first):
    async with Runtime(store="a.db", workflows=[job]) as runtime:
        run = await runtime.run(job, "r").start()
        while first and await run.status() != "waiting":
            assert await run.status() != "failed"
            await asyncio.sleep(0.01)
        if not first:
            await run.signal(Signal[None]("go"), None)
            print(await run.result())

if __name__ == "__main__":
    import shop  # as a module that it imports might
    asyncio.run(main(True))
"""


@pytest.mark.slow
@pytest.mark.parametrize("also", ["import gateway", "from gateway import Declined"])
def test_a_scripts_error_is_found_in_the_same_file_beside_another_of_its_name(tmp_path, also):
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "gateway.py").write_text("import regrow\nclass Declined(regrow.Rejected): ...\n")
    (tmp_path / "worker.py").write_text(f"import shop\n{also}\nshop.asyncio.run(shop.main(False))")
    python(tmp_path, "shop.py")
    assert python(tmp_path, "worker.py")[-1] == "handled"
