"""Answers whoever wants to see this process. While nobody does, it has no timer and no Task.

Another process asks with a stored message to this one's own part of the inbox, which is read
anyway, and finds the answer in the table `snapshots`.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice

from regrow.actors.cell import Cell
from regrow.actors.errors import ActorStopped
from regrow.actors.events import ActorEvent
from regrow.runtime.components import Components
from regrow.runtime.inspection.cpu_profile import CpuProfile
from regrow.runtime.inspection.snapshot import Incident, ProcessSnapshot
from regrow.runtime.inspection.tree_summary import MOST_TEXT, TreeSummary, error_line
from regrow.runtime.pruning import prune
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import RegrowError
from regrow.storage.tables.actors import MailRow
from regrow.storage.tables.members import SNAPSHOTS, SnapshotRow
from regrow.workflows.replay.endings import raised_at
from regrow.workflows.store import audit

LOOK, PRUNE = "!look", "!prune"
MOST_INCIDENTS = 100
SHORTEST_WINDOW = 0.25  # over which CPU is measured; it also bounds what lookers can cost
WATCH_SECONDS = 5.0  # it goes on measuring for this long, in case of another look
_TICK = 0.05


class Inspector:
    def __init__(self, components: Components) -> None:
        self._components = components
        self._system = system = components.system
        self._crashes: deque[Incident] = deque(maxlen=MOST_INCIDENTS)
        self._subscription = system.events.subscribe(self._note, ("crashed", "gave_up"))
        self._watching = False
        self._to_publish: str | None = None  # the id of the latest stored message that asks
        self._waiters: list[asyncio.Future[ProcessSnapshot]] = []

    def close(self) -> None:
        self._subscription.cancel()

    async def look(self) -> ProcessSnapshot:
        waiter: asyncio.Future[ProcessSnapshot] = self._system.loop.create_future()
        self._waiters.append(waiter)
        self._wake()
        return await waiter

    def asked(self, mail: MailRow) -> None:
        if self._system.closed:
            return
        if mail.message == LOOK:
            self._to_publish = mail.id
            self._wake()
        elif mail.message == PRUNE:
            self._system.task(self._prune(mail))

    async def _prune(self, mail: MailRow) -> None:
        """Only a run's owner can tell that it is not being retried at this very moment."""
        engine = self._components.engine
        assert engine is not None
        router = engine.router
        try:
            age = unpack(mail.arguments, "An age", float)
            await prune(router, engine.loaded.holds, age, histories=False)
        except RegrowError as error:
            audit.record(router.writer, mail.id, "refused", str(error))
        else:
            audit.record(router.writer, mail.id, "taken")

    def _wanted(self) -> bool:
        return bool(self._waiters or self._to_publish)

    def _wake(self) -> None:
        if not self._watching:
            self._watching = True
            self._system.task(self._watch(), awaited=True).add_done_callback(self._rest)

    def _rest(self, task: "asyncio.Task[None]") -> None:
        self._components.scheduler.profile, self._watching = None, False
        error = None if task.cancelled() else task.exception()
        if not (task.cancelled() or error or self._system.closed) and self._wanted():
            self._wake()  # asked just as it ended
            return
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_exception(error or ActorStopped("The runtime has been closed."))

    async def _watch(self) -> None:
        scheduler, clock = self._components.scheduler, self._system.clock
        scheduler.profile = profile = CpuProfile()
        since, cpu, lag = clock.monotonic(), time.process_time(), 0.0
        while (before := clock.monotonic()) - since < WATCH_SECONDS:
            await clock.sleep(_TICK)
            now = clock.monotonic()
            lag = max(lag, now - before - _TICK)
            if self._wanted() and now - since >= SHORTEST_WINDOW:
                closed, used = profile, time.process_time() - cpu
                scheduler.profile = profile = CpuProfile()
                self._answer(await self._take(closed, now - since, used, lag))
                since, cpu, lag = now, cpu + used, 0.0

    def _answer(self, snapshot: ProcessSnapshot) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(snapshot)
        services, wanted, self._to_publish = self._system.services, self._to_publish, None
        if wanted and services is not None and not self._system.closed:
            epoch = services.router.ownership.epoch
            services.writer.put(SNAPSHOTS, SnapshotRow(epoch, wanted, pack(snapshot)))

    async def _take(
        self, profile: CpuProfile, seconds: float, cpu: float, lag: float
    ) -> ProcessSnapshot:
        system, survey = self._system, TreeSummary(profile, seconds)
        await survey.tree(system.root)
        if system.services is not None:
            await survey.entities(system.services.entities.cells.values())
        await survey.runs(self._run_cells())
        unstored = (each for each in reversed(system.events.dead_letters) if each.id is None)
        dead = [
            Incident(each.time, "dead_letter", each.path, each.message, each.reason)
            for each in islice(unstored, MOST_INCIDENTS)
        ]
        for each in dead:
            each.path, each.text = each.path[:MOST_TEXT], each.text[:MOST_TEXT]
        crashes = list(reversed(self._crashes))
        return ProcessSnapshot(system.events.now(), cpu / seconds, lag, survey.lines, crashes, dead)

    def _run_cells(self) -> Iterator[Cell]:
        if (engine := self._components.engine) is not None:
            yield from (run.cell for run in engine.loaded.runs.values() if run.cell is not None)

    def _note(self, event: ActorEvent) -> None:
        """Keeps text alone, since an error would keep all its frames alive."""
        if "run" in event.labels:  # the run's journal has it
            return
        text, site = "", None
        if (error := event.error) is not None:
            text, site = error_line(error), raised_at(error)
        path = event.path[:MOST_TEXT]
        self._crashes.append(Incident(event.time, event.kind, path, event.message, text, site))
