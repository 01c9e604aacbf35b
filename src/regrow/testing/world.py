"""What a runtime finds around it in a simulation: the clock, randomness and disks."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import TYPE_CHECKING, Any, Literal

from regrow.actors.clock import Clock
from regrow.runtime.environment import Environment
from regrow.storage.errors import DefinitionError, StoreMissing
from regrow.storage.opening import make_store
from regrow.storage.sqlite.inline import Disk
from regrow.storage.store import Store
from regrow.testing.faults import Faults, Injector
from regrow.testing.loop import Life, VirtualLoop, life
from regrow.testing.store import SimulatedStore
from regrow.testing.timeline import Timeline
from regrow.workflows.execution.observing import RunEvent

if TYPE_CHECKING:
    from regrow.runtime.assembly import Assembly

START = 1_893_456_000.0  # 2030-01-01 00:00 UTC


class Turns(deque[Any]):
    """Actors take turns in rounds, each in a random order, so that none waits for long."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._left_in_round = 0

    def popleft(self) -> Any:
        left = min(self._left_in_round, len(self)) or len(self)
        self._left_in_round = left - 1
        if left > 1:
            chosen = self._random.randrange(left)
            self[0], self[chosen] = self[chosen], self[0]
        return super().popleft()


class VirtualClock(Clock):
    def __init__(self, loop: VirtualLoop, stamps: Iterator[int]) -> None:
        super().__init__(loop)
        self.monotonic, self.ticks = loop.time, loop.ticks
        self.wall = lambda: START + loop.time()
        self._stamps = stamps
        self._sleep_idle = loop.sleep_idle

    async def sleep_idle(self, delay: float) -> None:
        await self._sleep_idle(delay)

    def stamp(self) -> int:
        """A whole process can come and go in no virtual time, and its mail must still be older."""
        return super().stamp() + next(self._stamps)


class World(Environment):
    simulated = True

    def __init__(self, seed: int, faults: Faults, crash_at: int | None) -> None:
        self.loop = VirtualLoop()
        self.loop.regrow_environment = self
        self.timeline = Timeline(self.loop.time)
        self.assemblies: dict[Assembly, Life | None] = {}  # those that are open
        self.crashed: list[Assembly] = []
        self.processes: list[asyncio.Future[Any]] = []  # the outcome of each
        # Two streams, so that a history is the same with and without a fault, up to the fault.
        self._random = Random(f"order {seed}")
        self.faults = Injector(self, Random(f"faults {seed}"), faults, crash_at)
        self._stamps = itertools.count()
        self._disks: dict[str, Disk] = {}

    @staticmethod
    def current(what: str) -> "World":
        world = getattr(asyncio._get_running_loop(), "regrow_environment", None)
        if not isinstance(world, World):
            raise DefinitionError(
                f"{what} works only in a simulation. Use it in a function given to simulate() or"
                " explore(). For a runtime in real time, there is Chaos."
            )
        return world

    def process(self) -> object:
        """What stands for the caller's process, until that crashes."""
        return life.get() or self

    def clock(self, loop: asyncio.AbstractEventLoop) -> Clock:
        return VirtualClock(self.loop, self._stamps)

    def random(self) -> Random:
        return Random(self._random.getrandbits(64))

    def ready_queue(self) -> deque[Any]:
        return Turns(self.random())

    def store(self, location: str | os.PathLike[str], sync: Literal["full", "normal"]) -> Store:
        disk = None
        if location != ":memory:":
            name = _disk_name(location, sync)
            disk = self._disks[name] = self._disks.get(name) or Disk()
        store = SimulatedStore(disk, self.random(), self.faults)
        if (owner := life.get()) is not None:
            owner.on_crash.append(store.crash)
        return store

    def store_to_read(self, location: str | os.PathLike[str]) -> Store:
        if _disk_name(location, "full") not in self._disks:
            raise StoreMissing(
                "There is no store at that place in this simulation, whose disks are virtual. "
                "Open a runtime on it within the simulation first."
            )
        return self.store(location, "full")

    def attach(self, assembly: "Assembly") -> None:
        owner = self.assemblies[assembly] = life.get()
        observers = assembly.plan.observers

        def observe(event: RunEvent) -> None:
            if owner is None or not owner.over:
                self.timeline.note_run(event)
                self.faults.after_run_event(event, owner)

        def detach() -> None:
            if assembly in self.assemblies:
                del self.assemblies[assembly]
                observers.remove(observe)
                subscription.cancel()

        observers.append(observe)
        subscription = assembly.system.events.subscribe(
            self.timeline.note_actor,
            ("crashed", "restarted", "gave_up", "abandoned", "dead_letter"),
        )
        assembly.cleanup.callback(detach)
        if owner is not None:
            owner.on_crash += [partial(self._halt, assembly), detach]
        self.faults.after_opening()

    def _halt(self, assembly: "Assembly") -> None:
        """The loop runs nothing more of a dead process, but it may be in the middle of a slice."""
        if assembly in self.assemblies:
            self.crashed.append(assembly)
            assembly.system.closed = True
            assembly.scheduler.deadline = 0.0
            self.loop.remains += assembly.scheduler.ready
            assembly.scheduler.ready.clear()

    def crash(self, victim: Life, when: str) -> None:
        if not victim.over:
            self.timeline.note(f"FAULT: {victim.name} crashes{when}")
            victim.over = True
            self.loop.remains += asyncio.all_tasks(self.loop)
            for callback in victim.on_crash:
                callback()

    def close(self) -> None:
        self.loop.close()
        for disk in self._disks.values():
            disk.database.close()


def _disk_name(location: str | os.PathLike[str], sync: Literal["full", "normal"]) -> str:
    if isinstance(location, str) and location.lstrip().lower().startswith("postgres"):
        return location  # needs no driver here
    return os.path.abspath(make_store(location, sync=sync).name)  # never opened
