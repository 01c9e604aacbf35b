"""Answers whoever wants to see this process. While nobody does, it has no timer and no Task.

Another process asks with a stored message to this one's own part of the inbox, which is read
anyway, and finds the answer in the table `snapshots`. A report on one actor goes back through the
inbox instead, since each is for one asker.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeAlias

from regrow.actors.cell import Cell
from regrow.actors.errors import ActorStopped
from regrow.actors.events import EventKind, Occurrence
from regrow.actors.interrupt import is_installed
from regrow.actors.mail.router import PROCESS
from regrow.runtime.components import Components
from regrow.runtime.inspection.cpu_profile import CpuProfile
from regrow.runtime.inspection.incidents import IncidentLog
from regrow.runtime.inspection.live_actor import InspectRequest, describe
from regrow.runtime.inspection.snapshot import ProcessSnapshot
from regrow.runtime.inspection.tree_summary import MOST_TEXT, TreeSummary, error_line
from regrow.storage.codec import pack, unpack
from regrow.storage.errors import EncodingError, RegrowError
from regrow.storage.tables.actors import INBOX, InboxRow, MailRow
from regrow.storage.tables.members import SNAPSHOTS, SnapshotRow
from regrow.workflows.replay.endings import raised_at
from regrow.workflows.replay.sites import is_users
from regrow.workflows.store import audit

LOOK, INSPECT, PRUNE = "!look", "!inspect", "!prune"
VISITORS = 2**31 - 1  # the part of the inbox for those who have not joined, and so have no epoch
MOST_REQUESTS = 16  # from other processes, that wait their turn; the askers of any more ask again
SHORTEST_WINDOW = 0.25  # over which CPU is measured; it also bounds what lookers can cost
WATCH_SECONDS = 5.0  # it goes on measuring for this long, in case of another look
_TICK = 0.05

Opened: TypeAlias = dict[str, int]  # for a path, how many of its children to show


class Inspector:
    def __init__(self, components: Components) -> None:
        self._components = components
        self._system = system = components.system
        self._crashes, self._dead_letters = IncidentLog(), IncidentLog()
        kinds: tuple[EventKind, ...] = ("crashed", "gave_up", "dead_letter")
        self._subscription = system.events.observe(self._note, kinds)
        self._watching = False
        self._remote_turn = False
        self._to_publish: deque[tuple[str, Opened]] = deque(maxlen=MOST_REQUESTS)  # with their ids
        self._waiters: list[tuple[asyncio.Future[ProcessSnapshot], Opened]] = []

    def close(self) -> None:
        self._subscription.cancel()

    async def look(self, opened: Opened | None = None) -> ProcessSnapshot:
        waiter: asyncio.Future[ProcessSnapshot] = self._system.loop.create_future()
        self._waiters.append((waiter, opened or {}))
        self._wake()
        return await waiter

    def asked(self, mail: MailRow) -> None:
        if self._system.closed:
            return
        if mail.message == LOOK:
            try:
                opened = unpack(mail.arguments, "A request to look", Opened | None) or {}
            except EncodingError:
                opened = {}
            if all(opened != other for _, other in self._to_publish):
                self._to_publish.append((mail.id, opened))
            self._wake()
        elif mail.message == INSPECT:
            self._system.task(self._inspect(mail))
        elif mail.message == PRUNE:
            self._system.task(self._prune(mail))

    async def _inspect(self, mail: MailRow) -> None:
        services = self._components.services
        assert services is not None
        try:
            request = unpack(mail.arguments, "A request to inspect", InspectRequest)
            answer = pack(describe(self._components, request))
        except EncodingError as error:
            answer = pack(str(error))
        now = self._system.clock.wall()
        services.writer.append(INBOX, InboxRow(0, VISITORS, PROCESS, mail.id, answer, now))

    async def _prune(self, mail: MailRow) -> None:
        """Only a run's owner can tell that it is not being retried at this very moment."""
        from regrow.runtime.pruning import prune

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
            if not (waiter := self._waiters.pop()[0]).done():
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
                await self._answer(partial(self._take, closed, now - since, used, lag))
                since, cpu, lag = now, cpu + used, 0.0

    async def _answer(self, take: Callable[[Opened], Awaitable[ProcessSnapshot]]) -> None:
        """One request is served in each window, with all others that ask for the same."""
        waited = self._waiters[0][1] if self._waiters else None
        # They take turns, so that neither kind of asker can starve the other.
        self._remote_turn = bool(self._to_publish) and (waited is None or not self._remote_turn)
        opened = self._to_publish[0][1] if self._remote_turn or waited is None else waited
        snapshot = await take(opened)
        for waiter, wanted in self._waiters:
            if wanted == opened and not waiter.done():
                waiter.set_result(snapshot)
        self._waiters = [each for each in self._waiters if not each[0].done()]
        services = self._components.services
        for id, wanted in list(self._to_publish):
            if wanted == opened:
                self._to_publish.remove((id, wanted))
                if services is not None and not self._system.closed:
                    epoch = services.router.ownership.epoch
                    services.writer.put(SNAPSHOTS, SnapshotRow(epoch, id, pack(snapshot)))

    async def _take(
        self, profile: CpuProfile, seconds: float, cpu: float, lag: float, opened: Opened
    ) -> ProcessSnapshot:
        system = self._system
        recent = self._crashes.recent_by_path(system.clock.wall())
        survey = TreeSummary(profile, seconds, recent, opened)
        await survey.tree(system.root)
        if (services := self._components.services) is not None:
            await survey.entities(services.entities.cells.values())
        await survey.runs(self._run_cells())
        return ProcessSnapshot(
            *(system.events.now(), cpu / seconds, lag, survey.lines),
            *(self._crashes.latest(), self._dead_letters.latest(), opened),
        )

    def _run_cells(self) -> Iterator[Cell]:
        if (engine := self._components.engine) is not None:
            yield from (run.cell for run in engine.loaded.runs.values() if run.cell is not None)

    def _note(self, event: Occurrence) -> None:
        """Keeps text alone, since an error would keep all its frames alive."""
        path, error = event.path[:MOST_TEXT], event.error
        if event.kind == "dead_letter":
            if self._system.events.dead_letters[-1].id is None:  # the store has the others
                text = (event.reason or "")[:MOST_TEXT]
                opening = text.replace(path, "").partition(":")[0]
                self._dead_letters.add(event, path, text, None, (event.message, opening))
        elif "run" not in event.labels:  # the run's journal has it
            text, site = ("", None) if error is None else (error_line(error), _site_of(error))
            cause = event.kind, event.message, site, type(error).__name__
            self._crashes.add(event, path, text, site, cause)


def _site_of(error: BaseException) -> str | None:
    """As `raised_at`. Most errors are raised in the user's own code, so the last frame decides."""
    if (trace := error.__traceback__) is None:
        return None
    while trace.tb_next is not None:
        trace = trace.tb_next
    frame = trace.tb_frame
    if is_users(frame.f_globals.get("__name__")) and not is_installed(frame):
        return f"{frame.f_code.co_filename}:{trace.tb_lineno}"
    return raised_at(error)
