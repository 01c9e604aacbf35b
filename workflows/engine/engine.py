"""The workflows of one open runtime: it takes their commands, and starts and stops their runs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from regrow.actors.directory import walk
from regrow.actors.log import logger
from regrow.actors.mail.delivery import Delivery
from regrow.actors.node import Node
from regrow.storage.errors import DefinitionError
from regrow.storage.table import shard_of
from regrow.workflows.admission.gates import RunGate
from regrow.workflows.engine.body_host import EngineBodyHost
from regrow.workflows.engine.deadlocks import RunDeadlocks
from regrow.workflows.engine.intake import CommandIntake
from regrow.workflows.engine.loaded_runs import LoadedRuns
from regrow.workflows.engine.recovery import Recovery
from regrow.workflows.engine.results import RunResults
from regrow.workflows.execution.host import RunHost
from regrow.workflows.store.names import RUN

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


class Engine(RunHost):
    loaded: LoadedRuns
    body_host: EngineBodyHost

    def __post_init__(self) -> None:
        super().__post_init__()
        workflows = self.workflows
        self.body_host = EngineBodyHost(workflows, self.codecs, self.system.directory, lambda: self)
        self.loaded = LoadedRuns(self)
        self.recovery = Recovery(self)
        self.intake = CommandIntake(self)
        self.results = RunResults(self)
        self.deadlocks = RunDeadlocks(self)
        self.gates = {
            name: RunGate(workflow.concurrency, self.recovery.give_slot)
            for name, workflow in workflows.items()
            if workflow.concurrency is not None
        }
        self._shards: set[int] = set()
        self._held: dict[str, list[Delivery]] | None = {}  # until the supervision tree is up
        self._stopping = self._overdue = False
        for workflow in workflows.values():
            workflow.check()
            workflow.signature(self.codecs)
            for step in workflow.steps() if workflow.shared_limits else ():
                if (clash := step.clash(workflow.shared_limits)) is not None:
                    raise DefinitionError(clash)
        self.router.recipients[RUN] = self

    def log(self, **fields: object) -> "FilteringBoundLogger":
        return logger("regrow.workflows", **fields)

    def serves(self, shard: int) -> bool:
        return shard in self._shards and not self._stopping

    def deliver(self, delivery: Delivery) -> None:
        # What it leads to is written after the command, and so can commit no sooner.
        id = delivery.row.key
        if self.system.closed:  # from a read of the inbox that was still under way
            self.router.hand_back(delivery)
            return
        if self._held is not None:
            if delivery.future is None and id not in self.loaded.runs:
                self._held.setdefault(id, []).append(delivery)
                return
            self.release_held(id)
        self.intake.take(delivery)

    def release_held(self, id: str) -> None:
        """Somebody in the tree needs this run before the tree is up."""
        for delivery in self._held.pop(id, ()) if self._held else ():
            self.intake.take(delivery)

    # Its life

    def begin(self) -> None:
        """The actors that steps may need have started."""
        held, self._held = self._held or {}, None
        for workflow in self.workflows.values():  # a deploy may have made room for their backlog
            self.permits.declare(workflow.shared_limits)
        for deliveries in held.values():
            for delivery in deliveries:
                self.intake.take(delivery)
        self._resume()

    def _resume(self) -> None:
        self.recovery.resume()
        # Runs that only wait are not loaded, so nothing else would look at a cycle among them.
        for gate in self.gates.values():
            self.deadlocks.consider(gate.holders if gate.line else ())

    async def acquire(self, shards: frozenset[int]) -> None:
        await self.recovery.find_runs(shards)
        self._shards |= shards
        if self._held is None:
            self._resume()
        self.results.wake_all()

    def busy_shards(self) -> Iterator[int]:
        for run in self.loaded.runs.values():
            yield from (run.state.shard for attempt in run.attempts.values() if attempt.under_way)
            for number in run.operations:
                if not run.journal.calls[number].watching:
                    yield run.state.shard

    async def release(self, shards: frozenset[int]) -> None:
        self._shards -= shards
        await self._evict(lambda id: shard_of(RUN, id) in shards)
        if self._held is None:
            self.recovery.resume()  # the slots that those runs held are free here now
        self.results.wake_all()

    def abort(self) -> None:
        self._shards.clear()
        self.permits.abort()  # first, or what the runs let go of would be granted to others
        self._forget(lambda _: True)
        self.recovery.abort()
        self.deadlocks.abort()
        self.loaded.abort()
        self.results.wake_all()

    def nodes(self) -> list[Node]:
        cells = [run.cell for run in self.loaded.runs.values() if run.cell is not None]
        return [node for cell in cells for node in (cell, *walk(cell))]

    async def stop(self) -> None:
        self._stopping = True
        self.deadlocks.abort()
        await self._evict(lambda _: True, closing=True)
        self.durations.save(now=True)
        self.writer.after(partial(self.results.wake_all, closing=True))

    def kill_overdue(self) -> None:
        self._overdue = True
        self._kill_steps()
        self.loaded.changed()

    def close(self) -> None:
        self.abort()
        self.results.wake_all(closing=True)

    def _kill_steps(self) -> None:
        for run in list(self.loaded.runs.values()):
            if run.operations:
                run.launcher.cancel_operations()
                run.poke()
            for attempt in list(run.attempts.values()):
                attempt.kill("shutdown")

    def _forget(self, evicted: Callable[[str], bool]) -> None:
        self.recovery.forget(evicted)
        self.intake.forget(evicted)
        for gate in self.gates.values():
            gate.forget(evicted)
        for id in [id for id in self._held or () if evicted(id)]:
            for delivery in self._held.pop(id) if self._held else ():
                self.router.hand_back(delivery)

    async def _evict(self, evicted: Callable[[str], bool], *, closing: bool = False) -> None:
        """Start nothing more for these runs, and wait until they are evicted.

        Only `closing` may be hurried. After a hand-over, a run that stayed could write over the
        rows of its new owner.
        """
        loaded = self.loaded
        self._forget(evicted)
        runs = [run for run in loaded.runs.values() if evicted(run.id)]
        for run in runs:
            run.residency.begin_evicting()
        for run in reversed(runs):
            run.stop_launching()
            run.residency.review()
        if self._overdue:
            self._kill_steps()
        while any(map(evicted, [*loaded.runs, *loaded.visits])):
            if closing and self._overdue and not any(r.attempts for r in loaded.runs.values()):
                break  # what is left waits for the store, or replays; its rows say so
            await loaded.next_change()
