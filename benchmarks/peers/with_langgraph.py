"""LangGraph on SQLite, with durability="sync": each checkpoint is written before the next step."""

import asyncio
import operator
import os
from typing import Annotated, TypedDict

os.environ["LANGSMITH_TRACING"] = "false"

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from benchmarks.measure import CHAIN, Stopwatch, check, scratch_file


class State(TypedDict):
    total: Annotated[int, operator.add]


async def step(state):
    return {"total": 1}


def build(parallel, steps):
    async def fan(state):
        return [Send("step", state) for _ in range(steps)]

    async def again(state):
        return "step" if state["total"] < steps else END

    graph = StateGraph(State).add_node("step", step)
    if parallel:
        return graph.add_conditional_edges(START, fan)
    return graph.add_edge(START, "step").add_conditional_edges("step", again)


async def run(runs, steps, parallel=False):
    def execute(app, name):
        config = {"configurable": {"thread_id": name}, "recursion_limit": steps + 10}
        return app.ainvoke({"total": 0}, config, durability="sync")

    with scratch_file() as path:
        async with AsyncSqliteSaver.from_conn_string(path) as saver:
            await execute(build(False, 3).compile(checkpointer=saver), "warm-up")
            app, watch = build(parallel, steps).compile(checkpointer=saver), Stopwatch()
            results = await asyncio.gather(*(execute(app, str(i)) for i in range(runs)))
            check(results, [{"total": steps}] * runs)
            return watch.rate(runs * steps)


async def chain(n):
    return await run(n, CHAIN)


async def latency(n):
    return await run(1, n)


async def fanout(n):
    return await run(1, n, parallel=True)
