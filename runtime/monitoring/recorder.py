"""Turns what one runtime reports into its Prometheus metrics."""

from collections.abc import Mapping
from functools import partial
from typing import get_args

from prometheus_client import Gauge

from regrow.actors.errors import BudgetExceeded
from regrow.actors.events import ActorEvent
from regrow.actors.topics.bound import address_of
from regrow.runtime.components import Components
from regrow.runtime.inspection.limits import read_limits
from regrow.runtime.inspection.topics import lag_of
from regrow.runtime.monitoring.instruments import OTHER, MetricFamily
from regrow.runtime.monitoring.listener import (
    Census,
    MonitorListener,
    ResultLabel,
    label_of,
    outcome_of_step,
)
from regrow.runtime.monitoring.options import Metrics
from regrow.storage.paging import read_all
from regrow.storage.retry import THROUGH_OUTAGES
from regrow.storage.table import Query, shard_of
from regrow.storage.tables.runs import RUNS
from regrow.storage.tables.topics import SUBSCRIPTIONS
from regrow.storage.writer import Writer
from regrow.workflows.admission import messages
from regrow.workflows.execution.observing import RunEvent
from regrow.workflows.store.records import FINAL, RunStatus

_UNFINISHED = [status for status in get_args(RunStatus) if status not in FINAL]


class MetricsRecorder(MonitorListener):
    def __init__(self, metrics: Metrics, components: Components) -> None:
        self._name = metrics._name
        self._all = metrics._instruments
        self._components = components
        self._levels: dict[MetricFamily[Gauge], dict[Gauge, float]] = {}
        # Prometheus sees no increase in a series that is born at 1, and a first failure matters.
        for workflow in components.plan.workflows:
            self._all.runs_ended[self._name, workflow, "failed"].inc(0)

    def handled(self, actor: str, message: str, outcome: ResultLabel, seconds: float) -> None:
        self._all.messages[self._name, actor, message, outcome].inc()
        self._all.message_seconds[self._name, actor, message].observe(seconds)

    def happened(self, event: ActorEvent) -> None:
        if "step" in event.labels:  # its faults are counted with its attempts
            return
        if event.kind == "budget_exceeded":
            self._exceeded(event.error)
        elif "run" in event.labels:
            return
        elif event.kind == "restarted":
            self._all.restarts[self._name, self._label(event.path)].inc()
        elif event.kind == "dead_letter":
            self._all.dead_letters[self._name, self._label(event.path)].inc()
        else:
            self._all.crashes[self._name, self._label(event.path)].inc()

    def _label(self, path: str) -> str:
        system = self._components.system
        if (node := system.find(path)) is not None:
            return label_of(node)
        kind = self._components.plan.entities.get(path[1:].partition("/")[0])
        return OTHER if kind is None else kind.__name__

    def _exceeded(self, error: BaseException | None) -> None:
        if isinstance(error, BudgetExceeded):
            self._all.budgets_exceeded[self._name, error.limit].inc()

    def progressed(self, event: RunEvent) -> None:
        every, workflow = self._all, (self._name, event.workflow)
        seconds = max(event.time - event.started, 0.0)
        if event.kind == "run_started":
            every.runs_started[workflow].inc()
        elif event.kind == "run_ended":
            every.runs_ended[*workflow, event.status].inc()
            every.run_seconds[workflow].observe(seconds)
        elif event.kind == "step_ended" and event.step is not None:
            step = (*workflow, event.step)
            every.attempts[*step, outcome_of_step(event)].inc()
            every.step_seconds[step].observe(seconds)
            if event.usage is not None and (cpu := event.usage.cpu or 0.0) > 0:
                every.step_cpu[step].inc(cpu)
            self._exceeded(event.error)

    def committed(self, seconds: float, writes: int) -> None:
        self._all.commit_seconds[self._name,].observe(seconds)
        self._all.writes[self._name,].inc(writes)

    def lagged(self, seconds: float) -> None:
        self._all.loop_lag[self._name,].observe(seconds)

    def counted(self, census: Census) -> None:
        self._level(self._all.actors, {(actor,): n for actor, n in census.actors.items()})
        self._level(self._all.queued, {(actor,): census.queued[actor] for actor in census.actors})

    def tick(self) -> None:
        if (engine := self._components.engine) is None:
            return
        capacity = engine.admission.capacity
        held = dict.fromkeys(capacity, 0.0) | engine.admission.held()
        self._level(self._all.capacity, {(name,): most for name, most in capacity.items()})
        self._level(self._all.held, {(name,): amount for name, amount in held.items()})
        self._level(self._all.store_failing, {(): engine.writer.failure is not None})

    async def read_store(self) -> None:
        engine = self._components.engine
        assert engine is not None
        counts = {}
        if shards := sorted(engine.router.local):
            mine = Query(RUNS, [("status", "in", _UNFINISHED), ("shard", "in", shards)])
            count = partial(engine.writer.store.count, mine, ("workflow", "status"))
            # Through outages, which keeps `store_failing` up.
            counts = await engine.writer.retrying(count, retry=THROUGH_OUTAGES)
        self._level(self._all.runs, counts)
        await self._read_limits(engine.writer, engine.router.local)
        await self._read_lags(engine.writer, engine.router.local)

    # Only the owner of its shard reports a limit or a subscription, so that processes add up.

    async def _read_limits(self, writer: Writer, shards: set[int]) -> None:
        every, now = self._all, self._components.system.clock.wall()
        uses = await read_limits(writer, now) if messages.SHARD in shards else []
        self._level(every.limit_held, {(use.name,): use.held for use in uses})
        self._level(every.limit_waiting, {(use.name,): use.waiting for use in uses})
        self._level(
            every.limit_concurrency,
            {(use.name,): use.concurrency for use in uses if use.concurrency},
        )

    async def _read_lags(self, writer: Writer, shards: set[int]) -> None:
        events: dict[tuple[str, ...], float] = {}
        ages: dict[tuple[str, ...], float] = {}
        query = Query(SUBSCRIPTIONS, order=("topic", "name"))
        for row in await read_all(writer.select, query) if shards else ():
            if shard_of("/", address_of(row.topic, row.name)) in shards:
                found, now = await lag_of(writer, row), self._components.system.clock.wall()
                oldest = found.oldest_unread
                events[row.topic, row.name] = found.lag
                ages[row.topic, row.name] = max(now - oldest.timestamp(), 0.0) if oldest else 0.0
        self._level(self._all.lag, events)
        # Whole seconds, since a gauge is moved by differences, which would not cancel exactly.
        self._level(self._all.lag_seconds, {labels: round(age) for labels, age in ages.items()})

    def close(self) -> None:
        for family in list(self._levels):
            self._level(family, {})

    def _level(self, family: MetricFamily[Gauge], values: Mapping[tuple[str, ...], float]) -> None:
        """Move this runtime's share of a gauge, so that runtimes under one name add up."""
        before = self._levels.get(family, {})
        now = dict.fromkeys(before, 0.0)
        for labels, value in values.items():
            series = family[self._name, *labels]
            now[series] = now.get(series, 0.0) + value
        for series, value in now.items():
            series.inc(value - before.get(series, 0.0))
        self._levels[family] = now
