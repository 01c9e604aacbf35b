"""The Runtime: what a service embeds."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar, Unpack

import anyio

from regrow.actors.actor import Actor, DurableActor
from regrow.actors.ambient import current
from regrow.actors.baggage import Carry, variables_of
from regrow.actors.calls import is_redefinition
from regrow.actors.clock import Cancellable
from regrow.actors.compat import running_loop
from regrow.actors.context import once_started, spawn
from regrow.actors.directory import Directory, find, walk
from regrow.actors.durable.address import DurableRef, services_of
from regrow.actors.errors import ActorStopped
from regrow.actors.events import EVENT_KINDS, ActorEvent, DeadLetter, EventKind, Events
from regrow.actors.log import logger
from regrow.actors.mail.delivery import DELETE
from regrow.actors.node import ENDED, Node, Role
from regrow.actors.policies import Limit, Scheduling
from regrow.actors.ref import Ref, ref_to
from regrow.actors.settings import SPAWNED, RunOptions, SpawnOptions
from regrow.actors.system import System
from regrow.actors.topics.ref import TopicRef
from regrow.actors.topics.topic import Topic
from regrow.actors.units import Amount, Duration, amounts, check_choice, check_type, seconds, whole
from regrow.runtime.health import Health, examine
from regrow.runtime.monitoring.options import Alerts, Metrics, Tracing
from regrow.runtime.plan import Plan, check_collections, check_entity_class, entities_by_name
from regrow.runtime.portal import Portal
from regrow.storage.encryption.keys import Encryption
from regrow.storage.errors import DefinitionError
from regrow.storage.table import check_text
from regrow.supervision.handle import SupervisorRef
from regrow.supervision.specs import Child, Pool, Service, Supervisor, check_children
from regrow.supervision.supervisor import SupervisorNode

# What needs a store is imported by the method that uses it, to keep `import regrow` quick. A
# runtime that has a store has loaded nearly all of that once it is open.
if TYPE_CHECKING:
    from regrow.actors.durable.services import DurableServices
    from regrow.runtime.actor_report import ActorReport
    from regrow.runtime.assembly import Assembly
    from regrow.workflows.definition import Workflow
    from regrow.workflows.engine.dry_run import StuckRun
    from regrow.workflows.engine.engine import Engine
    from regrow.workflows.run import Run
    from regrow.workflows.schedules.schedule import Schedule, Tick
    from regrow.workflows.schedules.stored import ScheduleInfo
    from regrow.workflows.specs import WorkflowSpec
    from regrow.workflows.store.reading import RunInfo
    from regrow.workflows.store.records import RunStatus

_A = TypeVar("_A", bound=Actor)
_D = TypeVar("_D", bound=DurableActor[Any])
_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")


@dataclass(frozen=True)
class ActorInfo:
    """One live actor, as `Runtime.actors` found it. A pool is listed as a supervisor."""

    path: str
    kind: Role
    restarts: int
    queued: int
    ref: Ref[Actor]


class Runtime(Directory):
    """Runs `children`, entities and workflows for as long as its `async with` block lasts.

    `store` is a SQLite file, a `postgresql://` URL or `":memory:"`. `resources` are what
    `ctx.resource` finds, and `capacity` is what steps may hold at once. `keep` is how long
    finished runs, `once` keys and stored dead letters last. Leaving the block gives running steps
    and queued mail up to `shutdown`. Past `max_entities`, idle entities leave memory early.
    The workflows of `schedules` need not be listed again. With `encryption`, the store's values
    are encrypted, and the text of errors is kept out of the log.

    The context variables in `carry` travel with messages, and into runs and their steps. As a
    mapping it gives their types, which stored mail needs for anything but plain data.
    """

    def __init__(
        self,
        *children: Child | Service | Supervisor | Pool,
        store: str | PathLike[str] | None = None,
        workflows: "Sequence[Workflow[..., object]]" = (),
        entities: Sequence[type[DurableActor[Any]]] = (),
        resources: Mapping[type[Any], object] | None = None,
        capacity: Mapping[str, Amount] | None = None,
        executors: Mapping[str, Executor] | None = None,
        scheduling: Scheduling = Scheduling(),  # noqa: B008
        sync: Literal["full", "normal"] = "full",
        keep: Duration | None = timedelta(days=30),
        shutdown: Duration = 20.0,
        max_entities: int = 20_000,
        schedules: "Sequence[Schedule]" = (),
        carry: Carry = (),
        metrics: Metrics | None = None,
        tracing: Tracing | None = None,
        alerts: Alerts | None = None,
        encryption: Encryption | None = None,
    ) -> None:
        check_choice(sync, "sync", ("full", "normal"))
        check_type(scheduling, "scheduling", Scheduling)
        check_collections(
            lists={"workflows": workflows, "entities": entities, "schedules": schedules},
            mappings={"resources": resources, "executors": executors},
        )
        specs: dict[str, WorkflowSpec] = {}
        timed: dict[str, Schedule] = {}
        if store is not None or workflows or schedules:
            from regrow.runtime.workflow_plan import by_name

            specs, timed = by_name(workflows, schedules)
        self._plan = Plan(
            children=check_children(children, "The runtime"),
            store=store,
            workflows=specs,
            entities=entities_by_name(entities),
            resources=dict(resources or {}),
            capacity=amounts(capacity, "capacity"),
            executors=dict(executors or {}),
            scheduling=scheduling,
            sync=sync,
            keep=None if keep is None else seconds(keep, "keep"),
            shutdown=seconds(shutdown, "shutdown"),
            max_entities=whole(max_entities, "max_entities"),
            schedules=timed,
            carry=variables_of(carry),
            metrics=metrics,
            tracing=tracing,
            alerts=alerts,
            encryption=encryption,
        )
        self._events = Events()
        self._redefined: set[type] = set()  # the entity classes that have been warned of
        self._assembly: Assembly | None = None

    # Its life

    async def __aenter__(self) -> Self:
        # Not at the top: worker processes and the command line import regrow, and run no engine.
        from regrow.runtime.assembly import Assembly

        if self._assembly is not None and not self._assembly.system.closed:
            raise DefinitionError("This runtime is open already. Enter it once, and share it.")
        self._assembly = assembly = Assembly(self._plan, self, self._events)
        try:
            await assembly.open()
        except BaseException as error:
            await _close(assembly, at_once=not isinstance(error, Exception))
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        assert self._assembly is not None
        if not isinstance(exc_info[1] if exc_info else None, GeneratorExit):  # the loop is gone
            await _close(self._assembly, at_once=False)

    def lifespan(self, app: object) -> AbstractAsyncContextManager[None]:
        """For ASGI frameworks: `FastAPI(lifespan=runtime.lifespan)`.

        A host that has a lifespan of its own enters this one inside it.
        """

        @asynccontextmanager
        async def lifespan() -> AsyncIterator[None]:
            async with self:
                yield

        return lifespan()

    def health(self) -> Health:
        """For readiness and liveness checks. It waits for nothing, and any thread may call it."""
        return examine(self._assembly)

    def portal(self) -> Portal:
        """A door for other threads and for sync code. See `Portal`."""
        return Portal(self)

    # Actors

    async def spawn(
        self, factory: Callable[[], _A], name: str | None = None, **options: Unpack[SpawnOptions]
    ) -> Ref[_A]:
        """Start an actor at `/name`, and return once its `on_start` has. A crash restarts it.

        If `name` is taken, `if_exists` may `"join"` the actor that has it, or `"replace"` it.
        """
        system = None if self._assembly is None else self._assembly.system
        if system is None or system.closed or running_loop() is not system.loop:
            system = self._open_system()
            system.check_loop("The runtime")
        if options or name is not None:
            return await spawn(system.root, factory, name, options)
        cell, starting = system.root.spawn(factory, None, SPAWNED)
        return ref_to(cell) if starting is None else await once_started(system.root, cell, starting)

    def supervisor(self, path: str) -> SupervisorRef:
        """The supervisor or pool at `path`. `"/"` is the runtime's own."""
        node = find(self._open_system(), path)
        if not isinstance(node, SupervisorNode):
            raise DefinitionError(f"{path} is an actor, not a supervisor. Look it up with ref().")
        return SupervisorRef(node)

    def actors(self) -> list[ActorInfo]:
        """Every live actor and supervisor in this process, parents first."""
        assembly = self._assembly
        if assembly is None or assembly.system.closed:
            return []
        nodes = walk(assembly.root)
        if (services := assembly.services) is not None:
            for cell in list(services.entities.cells.values()):
                nodes += [cell, *walk(cell)]
        for part in assembly.parts:
            nodes += part.nodes()
        return [_describe(node) for node in nodes if node.phase is not ENDED]

    def inspect(self, ref: Ref[object] | SupervisorRef) -> "ActorReport":
        """What an actor, pool or supervisor is doing. It waits for nothing, and loads nothing."""
        from regrow.runtime.actor_report import report_on

        self._open_system()
        assert self._assembly is not None
        return report_on(self._assembly, ref)

    def subscribe(
        self,
        listener: Callable[[ActorEvent], object],
        kinds: EventKind | Iterable[EventKind] = EVENT_KINDS,
    ) -> Cancellable:
        """Call `listener`, a plain function, on the event loop soon after each event, in order."""
        wanted = [kinds] if isinstance(kinds, str) else list(kinds)
        for kind in wanted:
            check_choice(kind, "The kind of event", EVENT_KINDS)
        is_async = inspect.iscoroutinefunction(listener) or inspect.isasyncgenfunction(listener)
        if is_async or not callable(listener):
            raise DefinitionError(
                "A listener is a plain function. To do async work, have it tell an actor:"
                " runtime.subscribe(lambda event: ref.tell(Auditor.note, event))"
            )
        return self._events.subscribe(listener, wanted, later=True)

    def dead_letters(self) -> list[DeadLetter]:
        """The latest 1,000 messages that this process could not handle, oldest first."""
        return list(self._events.dead_letters)

    # Workflows

    def run(  # type: ignore[override]
        self, workflow: "Workflow[_P, _R]", id: str | None = None, **options: Unpack[RunOptions]
    ) -> "Run[_P, _R]":
        """A handle on the run `id` of `workflow`, or on a new one. Making it touches nothing.

        The options belong to the first `start`. A repeat with others joins the run as it is.
        """
        from regrow.runtime.workflow_plan import handle_on

        engine = None if self._assembly is None else self._assembly.engine
        return handle_on(workflow, id, options, self._plan, engine, self._engine)

    async def schedule(self, schedule: "Schedule") -> None:
        """Store `schedule`, in place of any of its name. It lasts until `unschedule`.

        Raises `Conflict` if the code declares a schedule of that name.
        """
        from regrow.runtime.workflow_plan import check_known
        from regrow.workflows.schedules import stored
        from regrow.workflows.schedules.schedule import Schedule

        check_type(schedule, "The schedule", Schedule)
        engine = self._engine()
        check_known(self._plan, schedule._spec)
        addition = stored.addition(schedule, engine.codecs, engine.wall())
        await stored.send(engine.router, self._plan.schedules, schedule.name, addition)

    async def unschedule(self, name: str) -> None:
        """Remove the stored schedule of that name, if there is one. Its runs go on."""
        from regrow.workflows.schedules import stored
        from regrow.workflows.schedules.schedule import check_schedule_name

        await stored.send(
            self._engine().router, self._plan.schedules, check_schedule_name(name), None
        )

    async def schedules(
        self, *, after: str | None = None, limit: int = 1_000
    ) -> "list[ScheduleInfo]":
        """A page of the stored schedules, in the order of their names, from beyond `after`."""
        from regrow.workflows.schedules.stored import list_schedules

        return await list_schedules(self._stored().writer, after, limit)

    def acquire(self, limit: Limit, group: str | None = None) -> AbstractAsyncContextManager[None]:
        """Wait for a permit of `limit`, and hold it for the `async with` block.

        In a step, `group` is that of its run by default.
        """
        from regrow.workflows.engine.acquiring import acquiring

        return acquiring(self._engine, limit, group)

    _acquire = acquire

    async def ticks(self, schedule: str, *, limit: int = 100) -> "list[Tick]":
        """What became of the latest ticks of the schedule with that name, oldest first."""
        from regrow.workflows.schedules.runner import read_ticks

        return await read_ticks(self._stored().writer, schedule, limit)

    async def runs(
        self,
        *,
        status: "RunStatus | Collection[RunStatus] | None" = None,
        workflow: "Workflow[..., object] | str | None" = None,
        labels: Mapping[str, str] | None = None,
        group: str | None = None,
        search: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        after: "RunInfo | str | None" = None,
        limit: int = 100,
    ) -> "list[RunInfo]":
        """A page of the runs created from `since` to `until`, the newest first.

        A run must have all of `labels`, and `search` in its id, in any letter case.
        For the next page, pass the last run of this one, or its id, as `after`.
        """
        from regrow.workflows.definition import Workflow
        from regrow.workflows.store.reading import list_runs

        return await list_runs(
            self._engine().writer,
            status=status,
            workflow=workflow.name if isinstance(workflow, Workflow) else workflow,
            labels=labels,
            group=group,
            search=search,
            since=since,
            until=until,
            after=after,
            limit=limit,
        )

    async def dry_run(self) -> "list[StuckRun]":
        """Replay the store's live runs against this code, and list those that would be stuck.

        It executes and writes nothing. Before a deploy, call it without opening the runtime.
        """
        if self._assembly is None or self._assembly.system.closed:
            from regrow.runtime.dry_run import dry_run_closed

            return await dry_run_closed(self._plan, self)
        from regrow.workflows.engine.dry_run import dry_run

        engine = self._engine()
        return await dry_run(engine.writer, engine.body_host)

    def _engine(self) -> "Engine":
        engine = None if self._assembly is None else self._assembly.engine
        if engine is None or engine.system.closed or running_loop() is not engine.system.loop:
            self._stored()  # which says what is wrong
            assert engine is not None
        if (sender := current.get()) is not None and sender._guarded:
            sender._check_not_abandoned()
        return engine

    # Durable actors

    def entity(self, kind: type[_D], key: str) -> Ref[_D]:
        """The durable actor of class `kind` under `key`. It loads on its first message."""
        name, plan = check_entity_class(kind), self._plan
        registered = plan.entities.get(name)
        if registered is None and (not plan.client or plan.store in (None, ":memory:")):
            raise DefinitionError(
                f"This runtime does not know the entity {kind.__name__}."
                f" Pass Runtime(store=..., entities=[{kind.__name__}])."
            )
        if registered is not None and registered is not kind and kind not in self._redefined:
            if is_redefinition(registered, kind):
                self._redefined.add(kind)
                logger("regrow.actors", entity=name).warning(
                    "an entity's class has been defined again, and this runtime still runs the"
                    " definition that it was given; make a new Runtime to use the new one"
                )
        return DurableRef(self, name, check_text(key, "An entity's key", 512), registered or kind)

    async def keys(
        self, kind: type[DurableActor[Any]], *, after: str | None = None, limit: int = 1_000
    ) -> list[str]:
        """A page of the keys of `kind` that have stored state, in order, from beyond `after`."""
        from regrow.actors.durable import archive

        return await archive.keys(self._stored().writer, check_entity_class(kind), after, limit)

    async def delete(self, kind: type[DurableActor[Any]], key: str) -> None:
        """Delete an entity's state, timers and `once` keys, after the messages already queued."""
        entity = self.entity(kind, key)
        assert isinstance(entity, DurableRef)
        await entity._command(DELETE)

    async def stored_dead_letters(
        self, *, after: DeadLetter | None = None, limit: int = 1_000
    ) -> list[DeadLetter]:
        """A page of the store's dead letters, oldest first. Their arguments are plain `kwargs`."""
        from regrow.actors.durable import archive

        return await archive.dead_letters(self._stored().writer, after, limit)

    async def redeliver(self, letter: DeadLetter | str) -> None:
        """Send a stored dead letter, or the one with this id, to its actor again."""
        from regrow.actors.durable import archive

        id = letter if isinstance(letter, str) else letter.id
        if id is None:
            raise DefinitionError("Only a stored dead letter can be delivered again.")
        await archive.redeliver(self._stored(), id)

    async def backup(self, path: str | PathLike[str]) -> None:
        """Copy the store as it is now into a new SQLite file, without pausing any work."""
        from regrow.storage.maintenance import backup

        writer = self._stored().writer
        await writer.committed()
        await backup(writer.store, path)

    async def verify(self) -> list[str]:
        """Read every checksum in the store, and describe each problem. A sound one has none."""
        from regrow.storage.maintenance import verify

        return [str(problem) for problem in await verify(self._stored().writer.store)]

    def topic(self, topic: Topic[_T]) -> TopicRef[_T]:
        """A handle by which to publish to `topic`, read it, and manage its subscriptions."""
        from regrow.actors.topics.bound import BoundTopic

        return BoundTopic(self, topic)

    def _stored(self) -> "DurableServices":
        services = services_of(self, "This call")
        services.system.check_loop("The runtime")
        return services

    def _home(self) -> Directory:
        return self

    def _open_system(self) -> System:
        if self._assembly is None:
            raise DefinitionError("This runtime is not open yet. Use it in `async with runtime:`.")
        if self._assembly.system.closed:
            raise ActorStopped("This runtime has been closed.")
        return self._assembly.system


def _describe(node: Node) -> ActorInfo:
    durability = getattr(node, "durability", None)
    ref: Ref[Actor] = durability.ref if durability and node.role == "entity" else Ref(node)
    return ActorInfo(node.path, node.role, max(node.attempt - 1, 0), node.queued, ref)


async def _close(assembly: "Assembly", *, at_once: bool) -> None:
    """Close in full, even in a cancelled scope. Being cancelled meanwhile only hurries it."""
    system = assembly.system
    closing = system.shutdown_task(assembly.close(), assembly.kill_overdue)
    cancelled: asyncio.CancelledError | None = None
    with anyio.CancelScope(shield=True):
        while not closing.done():
            if at_once or cancelled is not None:
                system.clock.call_soon(assembly.kill_overdue)
            try:
                await asyncio.wait([closing])
            except asyncio.CancelledError as error:
                if cancelled is not None and assembly.services is not None:
                    assembly.services.writer.abort()  # asked twice: do not wait for the store
                cancelled = error
    if cancelled is not None:
        closing.cancelled() or closing.exception()
        raise cancelled
    closing.result()
