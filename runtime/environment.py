"""Everything that a runtime takes from the outside world, so that a simulation can replace it."""

import asyncio
from collections import deque
from os import PathLike
from random import Random
from typing import TYPE_CHECKING, Any, Literal

from regrow.actors.clock import Clock

if TYPE_CHECKING:
    from regrow.runtime.assembly import Assembly
    from regrow.storage.store import Store


class Environment:
    """The real world. An event loop with a `regrow_environment` attribute brings its own."""

    simulated = False

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Environment":
        return getattr(loop, "regrow_environment", None) or Environment()

    def clock(self, loop: asyncio.AbstractEventLoop) -> Clock:
        return Clock(loop)

    def random(self) -> Random:
        return Random()

    def ready_queue(self) -> deque[Any]:
        """The queue of actors that wait for a turn."""
        return deque()

    def attach(self, assembly: "Assembly") -> None:
        """A runtime is about to open."""

    def store(self, location: str | PathLike[str], sync: Literal["full", "normal"]) -> "Store":
        from regrow.storage.opening import make_store

        return make_store(location, sync=sync)

    def store_to_read(self, location: str | PathLike[str]) -> "Store":
        """Opening it neither makes nor upgrades a store."""
        from regrow.storage.opening import make_store

        return make_store(location, read_only=True)
