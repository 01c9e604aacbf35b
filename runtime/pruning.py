"""The one list of what is pruned, and the loop that works through it in small batches."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeAlias

from regrow.actors.durable import archive
from regrow.actors.durable.event_log import prune_events
from regrow.actors.log import logger
from regrow.actors.machines.moves import prune_transitions
from regrow.actors.mail.router import MailRouter
from regrow.storage.errors import StoreError
from regrow.storage.writer import Writer
from regrow.workflows.schedules.runner import prune_ticks
from regrow.workflows.store.audit import prune_audit
from regrow.workflows.store.names import RUN
from regrow.workflows.store.outboxes import tell_of_deleted
from regrow.workflows.store.pruning import prune_cache, prune_runs

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 600.0

InUse: TypeAlias = Callable[[str], bool]  # of a run, by its id


async def batches(
    writer: Writer, shards: list[int], in_use: InUse, now: float, age: float, *, histories: bool
) -> AsyncIterator[list[str]]:
    """Delete what has expired or is older than `age`. Yield each batch's runs as it is committed.

    Users' code reads topics and the `histories` of machines, so only its own `keep` prunes those.
    """
    before = now - age
    pruners: list[Callable[[], Awaitable[int]]] = [partial(prune_cache, writer, now)]
    if age < math.inf:
        async for runs in prune_runs(writer, in_use, before, shards):
            if runs:
                await writer.committed()
                yield runs
        pruners += (
            # A run remembers the keys of its signals for as long as it lasts.
            partial(archive.prune, writer, before, shards, except_keys_of=RUN),
            partial(prune_audit, writer, before),
            partial(prune_ticks, writer, before, shards),
        )
        if histories:
            pruners += (
                partial(prune_events, writer, now, before, shards),
                partial(prune_transitions, writer, before, shards),
            )
    for pruner in pruners:
        while await pruner():
            await writer.committed()
            yield []


async def prune(router: MailRouter, in_use: InUse, age: float, *, histories: bool) -> None:
    """Prune this process's shards, and give the space back."""
    writer, now = router.writer, router.system.clock.wall()
    pruned, shards = False, set[int]()
    while router.local and shards != router.local:  # it starts over when shards move
        shards = set(router.local)
        async for runs in batches(writer, sorted(shards), in_use, now, age, histories=histories):
            pruned = True
            if runs:
                await tell_of_deleted(router, runs)
            if shards != router.local:
                break
    while pruned and await writer.retrying(writer.store.compact):
        pass


async def prune_for_ever(router: MailRouter, in_use: InUse, keep: float | None) -> None:
    age = math.inf if keep is None else keep
    while True:
        try:
            if not router.client:  # whose `keep` need not be the service's
                await prune(router, in_use, age, histories=True)
        except StoreError as error:  # the writer reports an outage
            logger("regrow.store").debug("pruning was put off", reason=str(error))
        await router.system.clock.sleep_idle(min(max(age / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE))
