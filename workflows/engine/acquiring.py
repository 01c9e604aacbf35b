"""`acquire`: a permit for any code, for as long as its block lasts."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from regrow.actors.ambient import current, recorder
from regrow.actors.errors import ActorStopped
from regrow.actors.node import Node
from regrow.actors.policies import Limit
from regrow.actors.units import check_type
from regrow.storage.errors import DefinitionError, Fenced
from regrow.workflows.admission.permits import Asker, Permit
from regrow.workflows.errors import RetryAfter
from regrow.workflows.execution.attempts import Attempt
from regrow.workflows.execution.host import RunHost
from regrow.workflows.store.labels import check_group

_REJOIN_POLL = 0.1


@asynccontextmanager
async def acquiring(
    find_host: Callable[[], RunHost], limit: Limit, group: str | None
) -> AsyncIterator[None]:
    check_type(limit, "The limit to acquire", Limit)
    if recorder.get() is not None:
        raise DefinitionError(
            f"A workflow's body cannot acquire the limit {limit.name!r}, since a replay would"
            " acquire it again. Give it to the workflow or to a step: limits=[...]."
        )
    host = find_host()
    asker = _asker(host, limit)
    if group is not None:
        asker = asker._replace(group=check_group(group))
    while (permit := await _try_for(host, limit, asker)) is None:
        await host.clock.sleep(_REJOIN_POLL)
    try:
        permit.begin()
        yield
    except RetryAfter as error:
        if error.limit is not None and not host.system.closed:
            host.permits.hold_back(error.limit, asker.group, error.delay)
        raise
    finally:
        permit.release()


def _asker(host: RunHost, limit: Limit) -> Asker:
    """In a step, and in the actors below it, that is the step's run."""
    above: object = None if (ctx := current.get()) is None else ctx._cell
    while isinstance(above, Node):
        above = above.parent
    if not isinstance(above, Attempt) or above.host is not host:
        return Asker()
    run = above.run
    held = (*above.step.shared_limits, *run.limits.held_limits())
    if limit.concurrency is not None and any(each.name == limit.name for each in held):
        raise DefinitionError(
            f"Step {above.step.name!r} acquires the limit {limit.name!r}, which it or its run"
            " holds already, so it could wait for itself. Take the limit in one place only."
        )
    return run.limits.permits().asker


async def _try_for(host: RunHost, limit: Limit, asker: Asker) -> Permit | None:
    """None if the process has lost its place in the store, or may have."""
    writer, ownership = host.writer, host.router.ownership
    if host.system.closed:
        raise ActorStopped(f"The runtime was closed before the limit {limit.name!r} had room.")
    if not ownership.valid():
        await writer.retrying(writer.store.members)  # which raises after a long outage
        return None
    permit, usable = host.permits.request([limit], asker), False
    try:
        if not permit.granted:
            woken: asyncio.Future[None] = host.system.loop.create_future()
            permit.wake = lambda: None if woken.done() else woken.set_result(None)
            writer.watch(woken)
            await woken
        if permit.granted and permit.batch > writer.confirmed:
            await writer.committed()
        usable = permit.granted and host.permits.has(permit) and ownership.valid()
    except Fenced:
        pass
    finally:
        if not usable:
            permit.release()
    return permit if usable else None
