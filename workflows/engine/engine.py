"""The workflows of one open runtime: it takes their letters, and starts and stops their runs."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from regrow.actors.directory import walk
from regrow.actors.durable.services import DurableServices
from regrow.actors.log import logger
from regrow.actors.mail.delivery import Answer, Delivery
from regrow.actors.node import Node
from regrow.storage.codec import pack
from regrow.storage.errors import DefinitionError
from regrow.storage.table import shard_of
from regrow.workflows.admission.accounts import Admission, Demand
from regrow.workflows.admission.gates import RunGate
from regrow.workflows.engine import residency
from regrow.workflows.engine.body_host import EngineBodyHost
from regrow.workflows.engine.control import Control
from regrow.workflows.engine.deadlocks import RunDeadlocks
from regrow.workflows.engine.loaded_runs import LoadedRuns
from regrow.workflows.engine.outcomes import Outcomes
from regrow.workflows.engine.recovery import Recovery
from regrow.workflows.execution import launching
from regrow.workflows.execution.cache import Cache
from regrow.workflows.execution.durations import Durations
from regrow.workflows.execution.execution import Execution
from regrow.workflows.execution.isolation import Isolator
from regrow.workflows.execution.observing import Observer
from regrow.workflows.specs import StepSpec, WorkflowSpec
from regrow.workflows.store.names import RUN, digest
from regrow.workflows.store.records import Watcher

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class Engine:
    def __init__(
        self,
        services: DurableServices,
        workflows: Mapping[str, WorkflowSpec],
        capacity: Mapping[str, float],
        isolator: Isolator,
        observers: list[Observer],
        substitutes: Mapping[str, Callable[..., Any]],
    ) -> None:
        self.services = services
        self.system = system = services.system
        self.clock = clock = system.clock
        self.wall, self.random = clock.wall, system.random
        self.router, self.writer, self.codecs = services.router, services.writer, services.codecs
        self.workflows = workflows
        self.isolator = isolator
        self.observers = observers
        self.substitutes = substitutes  # by a step's name: what to call, on the loop, in its place
        self.admission = Admission(capacity, clock.monotonic, clock.call_later)
        self.setting = EngineBodyHost(workflows, self.codecs, system.directory, lambda: self)
        self.loaded = LoadedRuns(self)
        self.recovery = Recovery(self)
        self.control = Control(self)
        self.outcomes = Outcomes(self)
        self.deadlocks = RunDeadlocks(self)
        self.cache = Cache(self.writer, clock)
        self.durations = Durations(self.writer, clock)
        self.gates = {
            name: RunGate(workflow.concurrency, self.recovery.give_place)
            for name, workflow in workflows.items()
            if workflow.concurrency is not None
        }
        self._shards: set[int] = set()
        self._held: dict[str, list[Delivery]] | None = {}  # until the supervision tree is up
        self._checked: WeakSet[StepSpec] = WeakSet()
        self._usable: WeakSet[StepSpec] = WeakSet()
        self._stopping = self._rushed = False
        self._changed = asyncio.Event()
        for workflow in workflows.values():
            workflow.check()
            workflow.signature(self.codecs)
        self.router.recipients[RUN] = self
        self.router.handover.steps = self.busy_shards

    def log(self, **fields: object) -> "FilteringBoundLogger":
        return logger("regrow.workflows", **fields)

    def serves(self, shard: int) -> bool:
        return shard in self._shards and not self._stopping

    def code_for(self, name: str, version: int) -> WorkflowSpec | None:
        """Older code must leave a run alone, or the journal would fit neither version."""
        workflow = self.workflows.get(name)
        return workflow if workflow is not None and workflow.version >= version else None

    # Steps

    def check_step(self, step: StepSpec) -> None:
        if step not in self._checked and not self.runs_inline(step):
            self.isolator.check(step.isolation, step.name, step.work, step.limits)
            self._checked.add(step)

    def objection(self, step: StepSpec) -> str | None:
        """Why `step` can never work here."""
        if step in self._usable:
            return None
        if step.isolation != "loop":
            try:
                self.check_step(step)
            except DefinitionError as error:
                return str(error)
        if (reason := self.setting.objection(step)) is None:
            self._usable.add(step)
        return reason

    def demand_of(self, step: StepSpec) -> Demand:
        """A step waits for its thread or worker in admission, in turn, and not as if it ran."""
        if step.isolation == "loop" or self.runs_inline(step):
            return step.demand
        return replace(step.demand, pool=self.isolator.pool(step.isolation))

    def runs_inline(self, step: StepSpec) -> bool:
        return (self.system.simulated and step.isolation != "wasm") or step.name in self.substitutes

    def counts_fuel(self, step: StepSpec) -> bool:
        return step.isolation in ("loop", "thread", "process", "wasm")

    # Letters

    def send(self, id: str, message: str, payload: object) -> None:
        self.router.send(self.router.compose(RUN, id, message, pack(payload)))

    def answer_watcher(self, watcher: Watcher, run: Execution) -> None:
        outcome = (run.outcome, None) if run.status == "completed" else (None, run.outcome)
        self.send(watcher.run, "reply", Answer(watcher.token, *outcome))

    def set_alarm(self, run: Execution, due: float | None) -> None:
        """The one stored timer that wakes a run which is not in memory."""
        id = f"wake-{digest(run.id)}"
        if due is None:
            self.router.cancel(RUN, run.id, id)
        else:
            self.router.send(self.router.compose(RUN, run.id, "wake", pack(None), due=due, id=id))

    def deliver(self, delivery: Delivery) -> None:
        # What it leads to is written after the letter, and so can commit no sooner.
        id = delivery.row.key
        if self.system.closed:  # from a read of the inbox that was still under way
            self.router.hand_back(delivery)
            return
        if self._held is not None:
            if delivery.future is None and id not in self.loaded.runs:
                self._held.setdefault(id, []).append(delivery)
                return
            self.release_held(id)
        self.control.take(delivery)

    def release_held(self, id: str) -> None:
        """Somebody in the tree needs this run before the tree is up."""
        for delivery in self._held.pop(id, ()) if self._held else ():
            self.control.take(delivery)

    # Its life

    def begin(self) -> None:
        """The actors that steps may need have started."""
        held, self._held = self._held or {}, None
        for deliveries in held.values():
            for delivery in deliveries:
                self.control.take(delivery)
        self._resume()

    def _resume(self) -> None:
        self.recovery.resume()
        # Runs that only wait are not loaded, so nothing else would look at a cycle among them.
        for gate in self.gates.values():
            self.deadlocks.consider(gate.holders if gate.line else ())

    async def acquire(self, shards: frozenset[int]) -> None:
        await self.recovery.survey(shards)
        self._shards |= shards
        if self._held is None:
            self._resume()
        self.outcomes.rouse()

    def busy_shards(self) -> Iterator[int]:
        for run in self.loaded.runs.values():
            yield from (run.shard for attempt in run.attempts.values() if attempt.under_way)
            for number in run.operations:
                if not run.journal.calls[number].watching:
                    yield run.shard

    async def release(self, shards: frozenset[int]) -> None:
        self._shards -= shards
        await self._let_go(lambda id: shard_of(RUN, id) in shards)
        if self._held is None:
            self.recovery.resume()  # the places that those runs held are free here now
        self.outcomes.rouse()

    def abort(self) -> None:
        self._shards.clear()
        self._forget(lambda _: True)
        self.recovery.abort()
        self.deadlocks.abort()
        self.loaded.abort()
        self.outcomes.rouse()

    def nodes(self) -> list[Node]:
        cells = [run.cell for run in self.loaded.runs.values() if run.cell is not None]
        return [node for cell in cells for node in (cell, *walk(cell))]

    async def stop(self) -> None:
        self._stopping = True
        self.deadlocks.abort()
        await self._let_go(lambda _: True, closing=True)
        self.durations.save(now=True)
        self.writer.after(partial(self.outcomes.rouse, closing=True))

    def kill_overdue(self) -> None:
        self._rushed = True
        self._cut_short()
        self._changed.set()

    def close(self) -> None:
        self.abort()
        self.outcomes.rouse(closing=True)

    def _cut_short(self) -> None:
        for run in list(self.loaded.runs.values()):
            if run.operations:
                launching.stop_watching(run, every=True)
                run.poke()
            for attempt in list(run.attempts.values()):
                attempt.cut("shutdown")

    def _forget(self, gone: Callable[[str], bool]) -> None:
        self.recovery.forget(gone)
        for gate in self.gates.values():
            gate.forget(gone)
        for id in [id for id in self._held or () if gone(id)]:
            for delivery in self._held.pop(id) if self._held else ():
                self.router.hand_back(delivery)

    async def _let_go(self, leaves: Callable[[str], bool], *, closing: bool = False) -> None:
        """Start nothing more for these runs, and wait until they have left memory.

        Only `closing` may be hurried. After a hand-over, a run that stayed could write over the
        rows of its new owner.
        """
        loaded = self.loaded
        self._forget(leaves)
        runs = [run for run in loaded.runs.values() if leaves(run.id)]
        for run in runs:
            run.leaving = True
        for run in reversed(runs):
            run.step_back()
            residency.review(run)
        if self._rushed:
            self._cut_short()
        loaded.on_change = self._changed.set
        while any(map(leaves, [*loaded.runs, *loaded.visits])):
            if closing and self._rushed and not any(r.attempts for r in loaded.runs.values()):
                break  # what is left waits for the store, or replays; its rows say so
            self._changed.clear()
            await self._changed.wait()
