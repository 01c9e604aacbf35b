"""Which recorded call a replay is given, and what is said when there is none."""

import asyncio
import dataclasses
import json
import os
import random
import subprocess
import sys
from uuid import UUID, uuid4

import attrs
import msgspec
import pytest

from regrow import Alerts, Flow, RunStuck, Signal, step, workflow
from tests.waiting import until
from tests.workflows import reordered
from tests.workflows.support import do

go = Signal[None]("go")


@pytest.fixture(scope="module")
def reseeded(tmp_path_factory):
    """It begins as a script, and is finished as an imported module under another hash seed."""
    store = tmp_path_factory.mktemp("reordered") / "store.db"
    imported = (
        "import asyncio, sys, tests.workflows.reordered as m; asyncio.run(m.main(*sys.argv[1:]))"
    )
    for seed, phase, how in (
        ("1", "begin", ["-m", reordered.__name__]),
        ("2", "finish", ["-c", imported]),
    ):
        command = [sys.executable, *how, store, phase]
        environment = os.environ | {"PYTHONHASHSEED": seed}
        ended = subprocess.run(command, env=environment, capture_output=True, timeout=60)
        assert ended.returncode == 0, ended.stderr.decode()
    return json.loads(ended.stdout)


def test_under_another_hash_seed_each_branch_keeps_its_timer_and_the_cache_its_keys(reseeded):
    assert reseeded["timers"] is None
    assert sorted(reseeded["done"]) == ["slept ann", "waited ann", "woke ann"]


def test_under_another_hash_seed_each_branch_keeps_its_ids_times_and_results(reseeded):
    assert reseeded["values"] is None


def test_under_another_hash_seed_sets_of_tasks_keep_their_order(reseeded):
    assert reseeded["done_sets"] is None


def test_a_run_that_is_stuck_on_the_order_of_a_set_says_so(reseeded):
    reason = reseeded["loop_over_set"]
    assert "order" in reason and "sorted(" in reason and "code has changed" not in reason


def compiled(source, blank_lines=0, **names):
    scope = {"Flow": Flow, "asyncio": asyncio, "do": do, "go": go, **names}
    exec(compile("\n" * blank_lines + source, "shop.py", "exec"), scope)
    return workflow(scope["job"])


NEIGHBOURS = """
async def job(flow: Flow) -> None:
    async def first(): await do(f"first {await flow.uuid()}")
    async def second(): await do(f"second {await flow.uuid()}")
    first.__code__ = first.__code__.replace(co_name="same")
    second.__code__ = second.__code__.replace(co_name="same")
    await asyncio.gather(first(), second())
    await flow.wait(go)
"""


@pytest.mark.parametrize("blank_lines", [0, 2])
async def test_a_call_that_moves_to_its_neighbours_line_keeps_its_outcome(host, blank_lines):
    await host.start(compiled(NEIGHBOURS, 1))
    await host.reaches("waiting")
    await host.restart(compiled(NEIGHBOURS, blank_lines))
    await host.run().signal(go, None)
    await host.run().result()
    assert len(host.world.done) == 2


def backing_off(delays):
    @workflow(name="job")
    async def job(flow: Flow) -> None:
        for number, delay in enumerate(delays):
            await flow.sleep(delay)
            await do(str(number))

    return job


async def test_a_loop_whose_delays_change_keeps_its_timers_in_order(host):
    await host.start(backing_off([0, 100]))
    await host.world.begun("0")
    await host.reaches("waiting")
    await host.restart(backing_off([100, 200]))
    await host.down_for(101)
    await host.run().result()
    assert host.world.done == ["0", "1"]


def reminding(delays):
    @workflow(name="job")
    async def job(flow: Flow) -> str:
        async def remind(name):
            await flow.sleep(delays[name])
            return name

        return await flow.race(*map(remind, delays))

    return job


@pytest.mark.parametrize("new", [{"a": 200, "b": 300}, {"b": 300, "a": 200}, {"b": 5, "a": 100}])
async def test_branches_whose_delays_change_keep_their_own_timers(host, new):
    await host.start(reminding({"a": 100, "b": 200}))
    await host.reaches("waiting")
    await host.restart(reminding(new))
    await host.down_for(101)
    assert await host.run().result() == "a"


def record(library, widened, factory=uuid4):
    if library == "pydantic":
        import pydantic

        extra = {"key": (UUID, pydantic.Field(default_factory=factory))} if widened else {}
        return pydantic.create_model("Order", id=(int, ...), **extra)
    if library == "attrs":
        extra = {"key": attrs.field(factory=factory)} if widened else {}
        cls = attrs.make_class("Order", {"id": attrs.field(), **extra})
        cls.__annotations__ = {"id": int, "key": UUID}
        return cls
    module, make = {
        "dataclass": (dataclasses, dataclasses.make_dataclass),
        "msgspec": (msgspec, msgspec.defstruct),
    }[library]
    extra = [("key", UUID, module.field(default_factory=factory))] if widened else []
    return make("Order", [("id", int), *extra])


def shop(order_class):
    @step
    async def load() -> order_class:
        return order_class(id=2)

    @step
    async def charge(orders: list[order_class]) -> None:
        await do("charge")

    @workflow
    async def job(flow: Flow, given: order_class) -> list[str]:
        loaded = await load()
        await charge([given, loaded, order_class(id=3)])
        await flow.wait(go)
        await charge([given, loaded])
        keys = await do(f"{given.key} {loaded.key}")
        await flow.wait(go)
        return [keys, f"{given.key} {loaded.key}"]

    return job


@pytest.mark.parametrize("library", ["dataclass", "msgspec", "attrs", "pydantic"])
async def test_a_run_goes_on_when_a_field_is_added_with_a_factory(host, library):
    old, new = record(library, False), record(library, True)
    await host.start(shop(old), old(id=1))
    await host.reaches("waiting")
    await host.restart(shop(new))
    await host.run().start(new(id=1))  # it joins
    await host.run().signal(go, None)
    await until(lambda: len(host.world.done) == 3)
    await host.restart()
    await host.run().signal(go, None)
    before, after = await host.run().result()
    assert before == after and host.world.starts("charge") == 2


async def test_a_recorded_field_from_a_factory_must_still_be_the_same(host):
    order_class = record("dataclass", True, lambda: UUID(int=random.getrandbits(64)))
    await host.start(shop(order_class), order_class(id=1))
    await host.reaches("waiting")
    await host.restart()
    await host.run().signal(go, None)
    with pytest.raises(RunStuck, match=r"differ at `orders\[2\]\.key`"):
        await host.run().result()


@dataclasses.dataclass
class Payment:
    note: str = "x" * 500
    card: str = dataclasses.field(default="4111-old", repr=False)
    amounts: dict[str, str] = dataclasses.field(default_factory=lambda: {"ann@a.b": "nine"})


@step
async def pay(payer: str, payment: Payment) -> None:
    pass


def paying(payment):
    @workflow(name="job")
    async def job(flow: Flow) -> None:
        await pay("carol", payment)
        await flow.wait(go)

    return job


@pytest.mark.parametrize(
    ("changed", "said"),
    [
        (Payment(card="4111-new"), "They differ at `payment.card`."),
        (
            Payment(amounts={"ann@a.b": "ten"}),
            "amounts['ann@a.b']` was 'nine', and is 'ten'",
        ),
    ],
)
async def test_a_mismatch_names_its_path_and_no_value_is_logged(host, caplog, changed, said):
    alerts = []
    await host.start(paying(Payment()))
    await host.reaches("waiting")
    await host.restart(paying(changed))
    await host.run().signal(go, None)
    await host.reaches("stuck")
    reason = await host.run().explain()
    assert said in reason and "4111" not in reason
    await host.restart(alerts=Alerts(alerts.append))
    await until(lambda: any(alert.rule == "stuck_run" for alert in alerts))
    for text in (caplog.text, repr(alerts)):
        assert "They differ at `payment." in text
        assert not [value for value in ("4111", "carol", "ann@", "nine", "xxx") if value in text]
