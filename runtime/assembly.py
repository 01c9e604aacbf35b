"""Builds the components of a runtime, and starts and stops them in order."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

from regrow.actors.ambient import beside, current
from regrow.actors.directory import Directory
from regrow.actors.durable.services import DurableServices
from regrow.actors.errors import ActorStopped
from regrow.actors.events import Events
from regrow.actors.node import passed
from regrow.actors.suspension import CANCEL_GRACE
from regrow.actors.system import System
from regrow.actors.topics.feed import Feed
from regrow.runtime.components import Components
from regrow.runtime.eager import EagerScheduler
from regrow.runtime.environment import Environment
from regrow.runtime.inspection.inspector import Inspector
from regrow.runtime.plan import Plan
from regrow.runtime.reporting import Reporter
from regrow.runtime.scheduler import Scheduler
from regrow.runtime.watchdog.watchdog import Watchdog
from regrow.storage.encryption.withholding import withholding
from regrow.storage.errors import DefinitionError, StoreError
from regrow.storage.tables.actors import MailRow
from regrow.storage.writer import Writer
from regrow.supervision.tree import ChildSupervisor, Root

if TYPE_CHECKING:
    from regrow.workflows.engine.engine import Engine

_QUIET_POLL = 0.002
_STEP_DOWN = 0.5  # how long running steps may keep all of a stopping process's shards waiting
_FLUSH_POLL = 0.05
_LAST_READ = 1.0
_LAST_COMMIT = 10.0  # beyond the shutdown time, for a store that is slow and reports no failure


class Assembly(Components):
    def __init__(self, plan: Plan, directory: Directory, events: Events) -> None:
        loop = asyncio.get_running_loop()
        self.environment = environment = Environment.of(loop)
        events.clock = clock = environment.clock(loop)
        for variable, default in ((current, None), (beside, False)):  # it may open within an actor
            clock.context.run(variable.set, default)  # type: ignore[arg-type]
        system = System(clock, environment.random(), events, plan.resources, environment.simulated)
        kind = EagerScheduler if plan.scheduling.eager else Scheduler
        system.scheduler = scheduler = kind(system, plan.scheduling, environment.ready_queue())
        super().__init__(plan, system, scheduler)
        system.directory = directory
        system.make_spawn_parent = ChildSupervisor
        self.opened = False
        self.log_filters = ExitStack()  # on the whole process, which outlasts a simulated crash
        self._overdue = False
        self._closes_by = 0.0
        self._monitor = None
        if plan.carry or plan.metrics or plan.tracing or plan.alerts:
            from regrow.runtime.monitoring.monitor import Monitor

            self._monitor = Monitor(self)
        system.root = self.root = Root(system, plan.children)
        self.inspector = Inspector(self)
        self.cleanup.callback(self.inspector.close)

    async def open(self) -> None:
        system, plan = self.system, self.plan
        if plan.encryption is not None:
            self.cleanup.enter_context(self.log_filters).enter_context(withholding())
        self.environment.attach(self)
        self.cleanup.callback(Reporter(system).close)
        watchdog = Watchdog(system, self.scheduler)
        self.cleanup.callback(watchdog.stop)
        watchdog.start()
        if plan.store is not None:
            await self._open_store()
        if self._monitor is not None:
            self._monitor.start()
        if (error := await passed(self.root.start())) is not None:
            cause = error.__cause__
            raise cause if isinstance(cause, DefinitionError) else error
        if self.services is not None:
            self.services.children.tree_started()
        if self.engine is not None:
            self.engine.begin()
            await self.engine.router.ownership.become_ready()
        self.opened = True

    async def _open_store(self) -> None:
        # Not at the top: a runtime that has only plain actors needs none of these.
        from regrow.runtime.pruning import prune_for_ever
        from regrow.storage.encryption.unlocking import check_before_upgrade, unlocked

        system, plan = self.system, self.plan
        assert plan.store is not None
        if plan.encryption is not None and not system.simulated:
            await check_before_upgrade(plan.store, plan.encryption)
        store = self.environment.store(plan.store, plan.sync)
        self.cleanup.push_async_callback(store.close)
        await store.open()
        shared = not system.simulated and plan.store != ":memory:"
        writer = Writer(await unlocked(store, plan.encryption, add_key=True, shared=shared))
        writer.start()
        self.cleanup.push_async_callback(writer.close)
        self.scheduler.store_call = writer.retry.latest_call
        services = DurableServices(
            system,
            writer,
            plan.entities,
            most_entities=plan.max_entities,
            client=plan.client,
            on_request=self._take_request,
            running_steps=lambda: engine.busy_shards(),
        )
        self.services = system.services = services
        self.cleanup.push_async_callback(self._leave_store, services)
        engine: Engine = self._add_workflows(services)
        self.cleanup.callback(services.log.close)
        await services.log.open()
        await services.router.ownership.start(ready=False)
        system.task(prune_for_ever(services.router, engine.loaded.holds, plan.keep))

    def _take_request(self, mail: MailRow) -> None:
        from regrow.workflows.admission import messages

        if mail.kind == messages.KIND and self.engine is not None:
            self.engine.permits.answered(mail)
        else:
            self.inspector.asked(mail)

    def _add_workflows(self, services: DurableServices) -> "Engine":
        from regrow.runtime.isolation.isolator import Isolation
        from regrow.workflows.engine.engine import Engine
        from regrow.workflows.schedules.runner import ScheduleRunner

        plan = self.plan
        isolation = Isolation(plan.executors)
        self.cleanup.push_async_callback(isolation.close)
        self.engine = engine = Engine(
            services, plan.workflows, plan.capacity, isolation, plan.observers, plan.substitutes
        )
        self.cleanup.callback(engine.close)
        self.parts.append(engine)
        self.parts.append(ScheduleRunner(engine, plan.schedules))
        return engine

    async def _leave_store(self, services: DurableServices) -> None:
        router, writer = services.router, services.writer
        last_moment = max(self._closes_by, self.system.clock.monotonic()) + _LAST_COMMIT

        def out_of_time() -> bool:
            now = self.system.clock.monotonic()
            over = self._overdue or now >= self._closes_by
            return (over and writer.failure is not None) or now >= last_moment

        try:
            if not await self._flush(writer, out_of_time):
                cause = writer.failure or f"The store {writer.store.name} does not answer."
                if writer.halted and writer.failure is None:
                    cause = "Its Tasks were cancelled. Close the runtime before cancelling them."
                text = f"The runtime has closed, and its last writes are not confirmed. {cause}"
                router.refuse_requests(StoreError(text))
                router.ownership.abort()  # or it would report the reads that now fail under it
                writer.abort()
                raise StoreError(text)
        finally:
            router.refuse_requests(ActorStopped("The runtime was closed before the answer came."))
            # In a Task of its own, since this one ignores cancellation, and so timeouts too.
            await asyncio.wait([self.system.task(router.ownership.stop())])
            # Mail that was read in since the flush can no longer commit. It stays in the inbox.
            writer.abort()

    async def _flush(self, writer: Writer, give_up: Callable[[], bool]) -> bool:
        """Wait until all that was handed to `writer` is committed. False if it was not."""
        if not writer.busy:
            return True
        confirmed = self.system.loop.create_future()
        writer.after(partial(confirmed.set_result, None))
        while not confirmed.done() and writer.busy and not (writer.halted or give_up()):
            await asyncio.wait([confirmed], timeout=_FLUSH_POLL)
        return confirmed.done()

    def kill_overdue(self) -> None:
        """Kill whatever has not stopped yet."""
        self._overdue = True
        for part in self.parts:
            part.kill_overdue()
        self.root.kill_overdue()
        if (services := self.services) is not None:
            services.entities.kill_overdue()

    async def close(self) -> None:
        system = self.system
        system.closing = True
        self._closes_by = system.clock.monotonic() + self.plan.shutdown
        timer = system.clock.call_later(self.plan.shutdown, self.kill_overdue)
        if self.services is not None and self.services.writer.halted:
            system.clock.call_soon(self.kill_overdue)  # nothing that is waited for could commit
        try:
            await self._stop_actors()
        finally:
            timer.cancel()
            system.closed = True
            try:
                await self._end_tasks()
            finally:
                await self.cleanup.aclose()

    async def _stop_actors(self) -> None:
        services = self.services
        with ExitStack() as stack:
            if services is not None:
                ownership = services.router.ownership
                ownership.freeze()
                stack.callback(ownership.freeze)
                stack.callback(self.system.clock.call_later(_STEP_DOWN, ownership.step_down).cancel)
            for part in reversed(self.parts):
                await part.stop()
        if services is not None:
            # Entities and the tree may each need the other, so entities drain before it and after.
            services.router.sealed = True
            services.router.timers.stop()
            clock, writer = self.system.clock, services.writer
            halfway = self._closes_by - self.plan.shutdown / 2

            def move_on() -> bool:  # a failing store must leave the tree some time to stop in
                return self._overdue or (writer.failure is not None and clock.monotonic() > halfway)

            while services.entities.busy() and not move_on():
                await clock.sleep(_QUIET_POLL)
            await self._flush(writer, move_on)  # that releases their mail for plain actors
        await passed(self.root.stop_by_parent(True))
        self.root.end(None)
        if services is not None:
            await services.entities.close()
            await self._finish_feeds()

    async def _finish_feeds(self) -> None:
        """Let the events that live subscribers were too late for become dead letters."""
        feeds = [each for each in self.system.audiences.values() if isinstance(each, Feed)]
        if tasks := [feed.task for feed in feeds if feed.task is not None]:
            left = self._closes_by - self.system.clock.monotonic()
            await asyncio.wait(tasks, timeout=min(max(left, _FLUSH_POLL), _LAST_READ))

    async def _end_tasks(self) -> None:
        """Only housekeeping, and code that was abandoned, can still be running."""
        self.system.deadlocks.close()
        tasks = [task for task in self.system.tasks if task is not asyncio.current_task()]
        for task in tasks:
            task.cancel()
        if tasks := [*tasks, *self.scheduler.close()]:
            await asyncio.wait(tasks, timeout=CANCEL_GRACE)
        if tasks := [task for task in tasks if not task.done()]:
            await _drop(tasks)


async def _drop(tasks: list[asyncio.Task[None]]) -> None:
    """End Tasks that ignore cancellation, for which `asyncio.run` would wait for ever."""
    for task in tasks:
        with suppress(RuntimeError):  # it ignores this too
            task.get_coro().close()
        task.cancel()
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
    await asyncio.wait(tasks, timeout=CANCEL_GRACE)
