"""Prunes what is older than `keep`, in small batches, and gives the space back."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from regrow.actors.durable.post import Post
from regrow.actors.log import logger
from regrow.storage.errors import StoreError

# Deletes one batch from before a time, in some shards, and returns how many rows that was.
Pruner: TypeAlias = Callable[[float, list[int]], Awaitable[int]]

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.1, 600.0


async def tidy(post: Post, keep: float, pruners: list[Pruner]) -> None:
    writer, before = post.writer, post.system.clock.wall() - keep
    pruned = False
    for pruner in pruners:
        while post.local and await pruner(before, sorted(post.local)):
            pruned = True
            await writer.committed()
    while pruned and await writer.persist(writer.store.compact):
        pass


async def tidy_for_ever(post: Post, keep: float, pruners: list[Pruner]) -> None:
    while True:
        try:
            await tidy(post, keep, pruners)
        except StoreError as error:  # the writer reports an outage
            logger("regrow.store").debug("pruning was put off", reason=str(error))
        if post.system.simulated:
            return  # a timer that never ends would hide a simulation's standstill
        await post.system.clock.sleep(min(max(keep / 2, _SHORTEST_PAUSE), _LONGEST_PAUSE))
