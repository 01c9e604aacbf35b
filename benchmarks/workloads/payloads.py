"""`chain`, with each step given an order of 1 KB."""

from benchmarks.measure import CHAIN
from benchmarks.orders import Order, OrderModel, order, order_model
from benchmarks.workloads.workflows import sequences, warmed_up
from regrow import Flow, step, workflow


@step
async def take_struct(order: Order) -> int:
    return order.id + 1


@step
async def take_model(order: OrderModel) -> int:
    return order.id + 1


@workflow
async def structs(flow: Flow, steps: int) -> int:
    x = 0
    for _ in range(steps):
        x = await take_struct(order(x))
    return x


@workflow
async def models(flow: Flow, steps: int) -> int:
    x = 0
    for _ in range(steps):
        x = await take_model(order_model(x))
    return x


async def chain_struct(n, body=structs):
    async with warmed_up(body=body) as runtime:
        return await sequences(runtime, n, CHAIN, body)


async def chain_pydantic(n):
    return await chain_struct(n, models)
