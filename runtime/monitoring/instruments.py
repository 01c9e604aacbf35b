"""The Prometheus metrics of one registry, which any number of runtimes may share."""

import os
import threading
from collections.abc import Sequence
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.multiprocess import MultiProcessCollector

from regrow.actors.log import logger, printable
from regrow.storage.errors import DefinitionError

MOST_SERIES = 500  # of one metric; names made at run time would otherwise grow without end
LONGEST_LABEL = 100
OTHER = "other"
_FIXED = ("runtime", "outcome", "status")  # labels with a few known values

_QUICK = (0.0001, 0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0)
_SLOW = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1_800.0)
_LONG = (
    0.01,
    0.1,
    0.5,
    1.0,
    5.0,
    30.0,
    60.0,
    300.0,
    1_800.0,
    3_600.0,
    21_600.0,
    86_400.0,
    604_800.0,
)

_M = TypeVar("_M", Counter, Gauge, Histogram)


class MetricFamily(Generic[_M]):
    """A metric with a bound on its series. The first label is always `runtime`."""

    def __init__(
        self,
        kind: type[_M],
        name: str,
        help: str,
        labels: Sequence[str] = (),
        fixed: Sequence[str] = _FIXED,
        **options: Any,
    ) -> None:
        self._name = f"regrow_{name}"
        self._labels = ("runtime", *labels)
        self._fixed = fixed
        self.metric: _M = kind(self._name, help, self._labels, registry=None, **options)
        self._series: dict[tuple[str, ...], _M] = {}
        self._overflowed = False

    def __getitem__(self, values: tuple[str, ...]) -> _M:
        if (series := self._series.get(values)) is not None:
            return series
        if len(self._series) < MOST_SERIES:
            shown = (printable(value[:LONGEST_LABEL]) for value in values)
            return self._series.setdefault(values, self.metric.labels(*shown))
        if not self._overflowed:
            self._overflowed = True
            logger("regrow").warning(
                f"a metric has {MOST_SERIES} series, and labels any more {OTHER!r}",
                metric=self._name,
            )
        pairs = zip(self._labels, values, strict=True)
        return self.metric.labels(
            *(value if name in self._fixed else OTHER for name, value in pairs)
        )


def _counter(name: str, help: str, *labels: str) -> MetricFamily[Counter]:
    return MetricFamily(Counter, name, help, labels)


def _gauge(name: str, help: str, *labels: str) -> MetricFamily[Gauge]:
    return MetricFamily(Gauge, name, help, labels, multiprocess_mode="livesum")


def _histogram(
    name: str, help: str, buckets: Sequence[float], *labels: str
) -> MetricFamily[Histogram]:
    return MetricFamily(Histogram, name, help, labels, buckets=buckets)


class Instruments:
    def __init__(self) -> None:
        self.messages = _counter("messages", "Messages handled.", "actor", "message", "outcome")
        self.message_seconds = _histogram(
            "message_seconds", "Time in a message's handler.", _QUICK, "actor", "message"
        )
        self.crashes = _counter("crashes", "Crashes of actors and supervisors.", "actor")
        self.restarts = _counter("restarts", "Restarts of actors and supervisors.", "actor")
        self.dead_letters = _counter("dead_letters", "Messages that nobody handled.", "actor")
        self.budgets_exceeded = MetricFamily(
            Counter, "budgets_exceeded", "Work stopped at a budget.", ["limit"], (*_FIXED, "limit")
        )
        self.actors = _gauge("actors", "Actors in memory.", "actor")
        self.queued = _gauge(
            "queued_messages", "Messages in mailboxes, or waiting for room.", "actor"
        )
        self.runs_started = _counter("runs_started", "Runs started.", "workflow")
        self.runs_ended = _counter("runs_ended", "Runs ended.", "workflow", "status")
        self.run_seconds = _histogram(
            "run_seconds", "Time from a run's start to its end.", _LONG, "workflow"
        )
        self.runs = _gauge("runs", "Unfinished runs that this process owns.", "workflow", "status")
        self.attempts = _counter(
            "step_attempts", "Attempts of steps ended.", "workflow", "step", "outcome"
        )
        self.step_seconds = _histogram(
            "step_seconds", "Time in an attempt of a step.", _SLOW, "workflow", "step"
        )
        self.step_cpu = _counter("step_cpu_seconds", "Processor time of steps.", "workflow", "step")
        self.held = _gauge("resources_held", "What running steps hold.", "resource")
        self.capacity = _gauge("resources_capacity", "What steps may hold at once.", "resource")
        self.limit_held = _gauge("limit_held", "Permits of a limit that are held.", "limit")
        self.limit_waiting = _gauge("limit_waiting", "Those who wait for a permit.", "limit")
        self.limit_concurrency = _gauge(
            "limit_concurrency", "How many may hold a limit at once.", "limit"
        )
        self.lag = _gauge(
            "subscription_lag_events",
            "Events that a subscription has yet to deal with.",
            "topic",
            "subscription",
        )
        self.lag_seconds = _gauge(
            "subscription_lag_seconds", "The age of the oldest of those.", "topic", "subscription"
        )
        self.loop_lag = _histogram(
            "loop_lag_seconds", "How late the event loop ran a timer.", _QUICK
        )
        self.commit_seconds = _histogram("commit_seconds", "Time in a commit.", _QUICK)
        self.writes = _counter("committed_writes", "Writes committed.")
        self.store_failing = _gauge("store_failing", "1 while the store fails.")


_made: WeakKeyDictionary[CollectorRegistry, Instruments] = WeakKeyDictionary()
_making = threading.Lock()


def instruments_in(registry: CollectorRegistry) -> Instruments:
    with _making:
        if (instruments := _made.get(registry)) is None:
            instruments = Instruments()
            _register(registry, [family.metric for family in vars(instruments).values()])
            _made[registry] = instruments
        return instruments


def _register(registry: CollectorRegistry, metrics: Sequence[Any]) -> None:
    for done, metric in enumerate(metrics):
        try:
            registry.register(metric)
        except ValueError as error:
            for registered in metrics[:done]:
                registry.unregister(registered)
            raise DefinitionError(
                f"The registry has a metric under one of regrow's names. Rename it. {error}"
            ) from None


def exposed(registry: CollectorRegistry) -> CollectorRegistry:
    """In prometheus-client's multiprocess mode, any one worker answers for them all."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return registry
    MultiProcessCollector(gathered := CollectorRegistry())  # type: ignore[no-untyped-call]
    return gathered
