"""Where a dashboard gets its store and its live processes from.

A mounted app is told of no start-up or shutdown. So the store is opened for the first request, and
closed once nobody has looked for a while, or the runtime or the event loop ends.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context

from regrow.actors.errors import ActorStopped, NotFound
from regrow.runtime.assembly import Assembly
from regrow.runtime.inspection.inspector import Opened
from regrow.runtime.inspection.live_actor import InspectRequest, describe
from regrow.runtime.inspection.processes import (
    Inspection,
    ProcessReport,
    inspect_in,
    live_members,
    look_at,
)
from regrow.runtime.inspection.visiting import VisitorKeys, asking, reading
from regrow.runtime.runtime import Runtime
from regrow.storage.errors import StoreError
from regrow.storage.opening import make_store
from regrow.storage.writer import Writer

IDLE_SECONDS = 15.0
_LOOK_SECONDS = 2.0


class _Visit:
    """Connections of our own, so that no listing holds up the service's reads."""

    def __init__(self, location: str | os.PathLike[str], keys: VisitorKeys) -> None:
        self.users = 0
        self.used = False
        self.over = False
        self.ready = asyncio.Event()
        self.outcome: Writer | Exception = StoreError("The dashboard's store has been closed.")
        self.task = asyncio.Task(self._hold(location, keys), context=Context())

    async def _hold(self, location: str | os.PathLike[str], keys: VisitorKeys) -> None:
        async with AsyncExitStack() as stack:
            try:
                try:
                    self.outcome = await stack.enter_async_context(asking(location, keys))
                except StoreError as error:  # it may still be readable
                    store = await stack.enter_async_context(reading(location, keys))
                    self.outcome = Writer(store)
                    self.outcome.on_fenced = lambda: None
                    self.outcome.fence(error)
                self.ready.set()
                while True:
                    self.used = False
                    await asyncio.sleep(IDLE_SECONDS)
                    if not (self.users or self.used):
                        break
            except Exception as error:
                self.outcome = error
            finally:
                self.over = True
                self.ready.set()


class Source:
    def __init__(self, target: Runtime | str | os.PathLike[str]) -> None:
        self._runtime = target if isinstance(target, Runtime) else None
        self._location = target._plan.store if isinstance(target, Runtime) else target
        self.name = None if self._location is None else make_store(self._location).name
        self._keys: VisitorKeys = (
            target._plan.encryption if isinstance(target, Runtime) else "REGROW_KEY"
        )
        self._visit: _Visit | None = None

    def _assembly(self) -> Assembly | None:
        """The runtime's parts, if it is open on this event loop."""
        assembly = None if self._runtime is None else self._runtime._assembly
        if assembly is None or assembly.system.closed:
            return None
        return assembly if assembly.system.loop is asyncio.get_running_loop() else None

    def _required(self) -> Assembly:
        if (assembly := self._assembly()) is None:
            raise ActorStopped("The runtime is not open on the event loop that serves this page.")
        return assembly

    @asynccontextmanager
    async def writer(self) -> AsyncIterator[Writer]:
        if self._location is None:
            raise NotFound("This runtime has no store, so it has no runs or entities.")
        if self._runtime is not None and self.name == ":memory:":
            if (services := self._required().services) is None:
                raise ActorStopped("The runtime is still starting.")
            yield services.writer
            return
        visit = self._visit
        if visit is None or visit.over or visit.task.get_loop() is not asyncio.get_running_loop():
            visit = self._visit = _Visit(self._location, self._keys)
            if (assembly := self._assembly()) is not None:
                assembly.system.adopt(visit.task)
        visit.users += 1
        try:
            await visit.ready.wait()
            if isinstance(visit.outcome, Exception):
                raise visit.outcome
            yield visit.outcome
        finally:
            visit.users, visit.used = visit.users - 1, True

    async def close(self) -> None:
        if (visit := self._visit) is not None and not visit.task.done():
            visit.task.cancel()
            await asyncio.wait([visit.task])

    async def processes(self, opened: Opened) -> list[ProcessReport]:
        """The dashboard's own runtime comes first, and is looked at directly."""
        own = self._required() if self._location is None else self._assembly()
        found, epoch = [], None
        if own is not None:
            found = [
                ProcessReport(
                    os.getpid(), socket.gethostname(), 0, await own.inspector.look(opened)
                )
            ]
            if (services := own.services) is not None:
                ownership = services.router.ownership
                found[0].shards, epoch = len(ownership.shards), ownership.epoch
            if services is None or services.router.ownership.alone:
                return found
        async with self.writer() as writer:
            others = [each for each in await live_members(writer.store) if each.epoch != epoch]
            return [*found, *await look_at(writer, others, _LOOK_SECONDS, opened)]

    async def inspect(self, request: InspectRequest) -> list[Inspection]:
        own = self._required() if self._location is None else self._assembly()
        found, epoch = [], None
        if own is not None:
            if (actor := describe(own, request)) is not None:
                found = [Inspection(os.getpid(), socket.gethostname(), actor)]
            if own.services is None or own.services.router.ownership.alone:
                return found
            epoch = own.services.router.ownership.epoch
        async with self.writer() as writer:
            others = [each for each in await live_members(writer.store) if each.epoch != epoch]
            return [*found, *await inspect_in(writer, others, request, _LOOK_SECONDS)]
