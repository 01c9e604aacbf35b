"""A shop's own tests, in which the explorer finds a missing idempotency key.

Run it with `pytest examples/chaos_test.py`, or with `python` to see what the explorer reports.
"""

import asyncio
import traceback

import pytest

from regrow import Flow, Runtime, context, step, workflow
from regrow.testing import Chaos, Fake, Process, explore, explore_crashes

# The shop


class Bank:
    """Stands for a payment provider. Like a real one, it ignores a key that it has seen."""

    def __init__(self) -> None:
        self.charges: list[str] = []
        self._keys: set[str | None] = set()

    async def charge(self, order: str, key: str | None = None) -> None:
        if key is None or key not in self._keys:
            self._keys.add(key)
            self.charges.append(order)
        await asyncio.sleep(0.01)  # its answer is on its way back


@step
async def charge(order: str) -> None:
    ctx = context()
    await ctx.resource(Bank).charge(order, key=ctx.key)


@step
async def careless_charge(order: str) -> None:
    await context().resource(Bank).charge(order)  # the bug: no key


@step
async def ship(order: str) -> str:
    return f"parcel for {order}"


@workflow
async def checkout(flow: Flow, order: str) -> str:
    await charge(order)
    return await ship(order)


@workflow
async def careless_checkout(flow: Flow, order: str) -> str:
    await careless_charge(order)
    return await ship(order)


# Its tests


async def one_order(shop=checkout) -> None:
    bank = Bank()  # outside the process, so it survives a crash

    async def service() -> str:
        async with Runtime(store="shop.db", workflows=[shop], resources={Bank: bank}) as runtime:
            return await runtime.run(shop, "order-1").execute("order-1")

    assert await Process(service) == "parcel for order-1"
    assert bank.charges == ["order-1"], f"the customer was charged {len(bank.charges)} times"


async def one_careless_order() -> None:
    await one_order(careless_checkout)


def test_the_explorer_finds_the_missing_key():
    with pytest.raises(AssertionError, match="charged 2 times"):
        explore_crashes(one_careless_order)


def test_with_the_key_no_crash_charges_twice():
    explore_crashes(one_order)


def test_with_the_key_no_mix_of_faults_charges_twice():
    explore(one_order, seeds=20)


@pytest.mark.anyio
async def test_a_shipping_error_is_retried_without_a_second_charge(regrow_runtime):
    bank = Bank()
    runtime = await regrow_runtime(workflows=[checkout], resources={Bank: bank})
    shipping = Fake(runtime, ship, ConnectionError("the carrier is down"), "parcel 7")

    assert await runtime.run(checkout).execute("order-1") == "parcel 7"
    assert len(shipping.calls) == 2
    assert bank.charges == ["order-1"]


@pytest.mark.anyio
async def test_orders_complete_under_chaos(regrow_runtime, regrow_seed):
    bank, orders = Bank(), []
    runtime = await regrow_runtime(workflows=[checkout], resources={Bank: bank})

    async with Chaos(runtime, seed=regrow_seed, every=0.01) as chaos:
        while chaos.kills < 5:
            orders.append(f"order-{len(orders)}")
            await runtime.run(checkout).execute(orders[-1])

    assert bank.charges == orders


if __name__ == "__main__":
    try:
        explore_crashes(one_careless_order)
    except AssertionError as error:
        print(*traceback.format_exception_only(error), sep="")
    else:
        raise SystemExit("The explorer should have found the missing key.")
    print(f"With the key, each of {explore_crashes(one_order)} crashes left one charge.")
