"""Takes the readings that no event brings: loop lag, queue depths, and the runs in the store."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from regrow.actors.cell import Cell
from regrow.actors.log import logger
from regrow.actors.node import ENDED, Node
from regrow.runtime.components import Components
from regrow.runtime.monitoring.listener import Census, MonitorListener, label_of
from regrow.storage.errors import StoreError

PERIOD = 1.0
PROBES = 10  # of the event loop in a period; a shorter stall than one of them can go unseen
DUTY = 0.02  # the share of the time that a reading may take, however many actors or runs there are
_BATCH = 500  # actors counted between two passes of the event loop


class Sampler(MonitorListener):
    """In a simulation it rests while nothing happens, so that a month's wait stays instant."""

    def __init__(
        self,
        components: Components,
        listeners: Sequence[MonitorListener],
        within: float,
        deep: float,
    ) -> None:
        """`within` is how long the listeners remember, and `deep` the mailboxes they care for."""
        self._components = components
        self._system = components.system
        self._clock = components.system.clock
        self._listeners = listeners
        self._period = min(PERIOD, within / 10) if within else PERIOD
        self._memory = within + 5 * self._period
        self._deep = deep
        self._active_at = self._clock.monotonic()
        self._activity = asyncio.Event()

    def start(self) -> None:
        system = self._system
        system.task(self._repeat(self._tick))
        if self._deep < math.inf or self._components.plan.metrics is not None:
            system.task(self._repeat(self._count))
        if self._components.engine is not None:
            self._components.engine.writer.on_outage.append(self.note_activity)
            for listener in self._listeners:
                if type(listener).read_store is not MonitorListener.read_store:
                    system.task(self._repeat(partial(self._read_store, listener)))
        if not system.simulated:
            system.task(self._probe())

    def note_activity(self, *_: object) -> None:
        self._active_at = self._clock.monotonic()
        self._activity.set()

    handled = happened = progressed = committed = note_activity  # type: ignore[assignment]

    async def _repeat(self, read: Callable[[], Awaitable[float]]) -> None:
        """`read` returns the seconds of work that it took."""
        while not self._system.closing:
            spent = 0.0
            try:
                spent = await read()
            except Exception:
                logger("regrow").exception("a reading for metrics or alerts failed")
            if not self._system.simulated:
                await self._clock.sleep(min(max(self._period, spent / DUTY), 60 * PERIOD))
                continue
            await self._clock.sleep(self._period)
            if self._at_rest():
                self._activity.clear()
                await self._activity.wait()

    def _at_rest(self) -> bool:
        engine = self._components.engine
        if self._components.scheduler.staying or (engine is not None and engine.writer.failure):
            self.note_activity()
        return self._clock.monotonic() - self._active_at > self._memory

    async def _tick(self) -> float:
        for listener in self._listeners:
            listener.tick()
        return 0.0

    async def _read_store(self, listener: MonitorListener) -> float:
        engine = self._components.engine
        assert engine is not None
        try:
            await engine.writer.committed()  # a wait for the disk is no work of ours
            began = self._clock.monotonic()
            await listener.read_store()
        except StoreError:  # the writer reports an outage
            return 0.0
        return min(self._clock.monotonic() - began, 10 * PERIOD * DUTY)

    async def _probe(self) -> None:
        clock, pause = self._clock, self._period / PROBES
        while not self._system.closing:
            began = clock.monotonic()
            await clock.sleep(pause)
            late = clock.monotonic() - began - pause - self._system.stood_still(began)
            for listener in self._listeners:
                listener.lagged(max(late, 0.0))

    async def _count(self) -> float:
        system, census, ticks = self._system, Census(), self._clock.ticks
        spent, began = 0.0, ticks()
        waiting: list[Node] = list(system.root.children())
        if (services := self._components.services) is not None:
            waiting += services.entities.cells.values()
        while waiting:
            batch = waiting[-_BATCH:]
            del waiting[-_BATCH:]
            for node in batch:
                waiting += node.children()
                if isinstance(node, Cell) and node.phase is not ENDED:
                    label = label_of(node)
                    census.actors[label] += 1
                    if depth := node.queued + node.on_hold + len(node.line or ()):
                        census.queued[label] += depth
                        if depth >= self._deep:
                            census.deep[node.path] = depth
            spent += ticks() - began
            await asyncio.sleep(0)
            began = ticks()
        for listener in self._listeners:
            listener.counted(census)
        return spent
