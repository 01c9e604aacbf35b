"""Waiting until a runtime has done all that it can for now."""

import asyncio
from collections.abc import Iterator

from regrow.actors.directory import walk
from regrow.actors.messages.message import name_of
from regrow.actors.node import ENDED, RUNNING, Node
from regrow.actors.units import Duration, check_type, seconds
from regrow.runtime.assembly import Assembly
from regrow.runtime.runtime import Runtime
from regrow.testing.loop import VirtualLoop

_PASSES = 5  # for work that is only a few callbacks away from showing
_SHORTEST_PAUSE = 0.001
_MOST_NAMED = 10


async def until_idle(runtime: Runtime, *, timeout: Duration = 30.0) -> None:
    """Return once no actor has mail or is starting, no run is at work, and all is committed.

    It waits for retries and restarts, but not for services, `ctx.task`s, timers, or runs that
    sleep or wait for a signal. Past `timeout` it raises `TimeoutError`, naming what is busy.
    """
    check_type(runtime, "The runtime of until_idle", Runtime)
    runtime._open_system().check_loop("until_idle")
    assembly, loop = runtime._assembly, asyncio.get_running_loop()
    assert assembly is not None
    began, limit = loop.time(), seconds(timeout, "timeout")
    # Work passes between memory and the store, so it takes two clear looks in a row.
    clear = 0
    while clear < 2:
        await _let_others_run(loop)
        busy = list(_busy(assembly)) or await _runs_at_work(runtime) or list(_busy(assembly))
        clear = 0 if busy else clear + 1
        if busy:
            if (waited := loop.time() - began) >= limit:
                more = f" and {len(busy) - _MOST_NAMED} more" if busy[_MOST_NAMED:] else ""
                raise TimeoutError(
                    f"The runtime is still busy after {limit:g} s:"
                    f" {', '.join(busy[:_MOST_NAMED])}{more}."
                )
            await asyncio.sleep(min(max(_SHORTEST_PAUSE, waited / 20), limit - waited + 1e-6))


async def _let_others_run(loop: asyncio.AbstractEventLoop) -> None:
    if isinstance(loop, VirtualLoop):
        await loop.at_rest()
    else:
        for _ in range(_PASSES):
            await asyncio.sleep(0)


def _busy(assembly: Assembly) -> Iterator[str]:
    nodes: list[Node] = walk(assembly.root)
    if (services := assembly.services) is not None:
        for cell in services.entities.cells.values():
            nodes += [cell, *walk(cell)]
    for part in assembly.parts:
        nodes += part.nodes()
    for node in nodes:
        if (message := getattr(node, "message", None)) is not None:
            yield f"{node.path} handles {name_of(message)}"
        elif node.phase is not RUNNING and node.phase is not ENDED:
            yield f"{node.path} is {node.phase.value}"
        elif node.queued:
            yield f"{node.path} has mail"
    for topic, readers in () if services is None else services.log.readers.items():
        if any(reader.busy for reader in readers):
            yield f"a subscription to {topic!r} has events to handle"
    if services is not None:
        if services.writer.busy or services.writer._reads:
            yield "the store is at work"
        for topic, readers in services.log.readers.items():
            if any(reader.busy for reader in readers):
                yield f"topic {topic!r} has unread events"
    if assembly.engine is not None:
        loaded = assembly.engine.loaded
        yield from (f"run {id!r} is loading" for id in (*loaded.visits, *loaded.recovering))


async def _runs_at_work(runtime: Runtime) -> list[str]:
    if not runtime._plan.workflows:
        return []
    runs = await runtime.runs(status=("running", "undoing"))
    return [f"run {run.id!r} is {run.status}" for run in runs]
