"""Chooses the shards to give to another process: only those in which nothing is running.

A shard that is on its way takes no mail, so a step or a handler still running in it could wait for
an answer that cannot come, and everything else in the shard would wait with it. Usually enough
shards are quiet. Otherwise the least busy are drained: they start no steps, but their actors go on
answering. What is running may need one of those steps, so draining takes turns with rests.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from regrow.actors.clock import Clock

# A turn must outlast a step to be of use, and holds up the other runs of the shard while it does.
FIRST_TURN, LONGEST_TURN = 1.0, 32.0
HOLD = 0.5  # how long, in each turn, a shard's actors may be kept from their next message

Shards: TypeAlias = Callable[[], Iterable[int]]  # gives the shard of each one that is running


class Handover:
    def __init__(self, clock: Clock, steps: Shards, handlers: Shards) -> None:
        self.steps = steps
        self._handlers = handlers
        self.draining: frozenset[int] = frozenset()  # their runs start nothing
        self.held: frozenset[int] = frozenset()  # nor do their actors
        self._clock = clock
        self._turn = -1  # an even one drains, and an odd one rests
        self._turn_ends = 0.0
        self._held_since: dict[int, float] = {}
        self._waiting: dict[Callable[[], object], int] = {}

    def when_open(self, shard: int, callback: Callable[[], object]) -> None:
        """Call back once `shard` is no longer draining."""
        self._waiting[callback] = shard

    def spare(self, shards: Collection[int], count: int) -> frozenset[int]:
        """Up to `count` of `shards` that are quiet, and that stay so until the next call."""
        if not count:
            self._turn = -1
            self._close(frozenset(), frozenset())
            return frozenset()
        now = self._clock.monotonic()
        if self._turn < 0 or now >= self._turn_ends:
            self._turn += 1
            self._turn_ends = now + min(FIRST_TURN * 2 ** min(self._turn // 2, 16), LONGEST_TURN)
            self._held_since.clear()
        steps = Counter(self.steps())
        load = steps + Counter(self._handlers())
        chosen = sorted(
            shards,
            key=lambda shard: (shard in load, shard not in self.draining, load[shard], -shard),
        )[:count]
        quiet = frozenset(shard for shard in chosen if shard not in load)
        draining = quiet if self._turn % 2 else frozenset(chosen)
        held = quiet.union(
            shard
            for shard in draining
            if shard not in steps and now - self._held_since.setdefault(shard, now) < HOLD
        )
        self._close(draining, held)
        return quiet

    def _close(self, draining: frozenset[int], held: frozenset[int]) -> None:
        self.draining, self.held = draining, held
        for callback in [each for each, shard in self._waiting.items() if shard not in draining]:
            del self._waiting[callback]
            callback()
