"""When each alert fires and clears. Each clears well below where it fires, so as not to flap."""

from collections import Counter, deque

from regrow.actors.events import ActorEvent
from regrow.actors.units import seconds
from regrow.runtime.components import Components
from regrow.runtime.monitoring.listener import Census, MonitorListener, ResultLabel, outcome_of_step
from regrow.runtime.monitoring.notifier import MOST_FIRING, Notifier
from regrow.runtime.monitoring.options import Alerts
from regrow.storage.codec import describe_error
from regrow.storage.retry import THROUGH_OUTAGES
from regrow.storage.table import Condition, Query
from regrow.storage.tables.runs import RUNS
from regrow.workflows.execution.observing import RunEvent
from regrow.workflows.replay.endings import summary
from regrow.workflows.store.wording import without_values

MOST_TRACKED = 10_000  # subjects of one rule
FEWEST_CALLS = 20  # a share of fewer says little
GROWING_LOOKS = 3  # in a row, so that a burst which is being worked off is left alone
_UNREAD = ("input", "detail", "structure", "baggage")


class _Rule(MonitorListener):
    def __init__(
        self, components: Components, notifier: Notifier, limit: float, within: float
    ) -> None:
        self._components = components
        self._notifier = notifier
        self._limit = limit
        self._within = within
        self._now = components.system.clock.monotonic
        self._begin()

    def _begin(self) -> None:
        pass


class RestartStorm(_Rule):
    """It counts crashes, since an actor that cannot start again reports no restart."""

    def _begin(self) -> None:
        self._crashes: dict[str, deque[float]] = {}  # the one that crashed longest ago first

    def happened(self, event: ActorEvent) -> None:
        if event.kind not in ("crashed", "gave_up") or "run" in event.labels:
            return
        path, now = event.path, self._now()
        times = self._crashes.pop(path, None) or deque(maxlen=int(self._limit))
        times.append(now)
        self._crashes[path] = times
        if len(times) == self._limit and now - times[0] <= self._within:
            last = "" if event.error is None else f" The last was {summary(event.error)}"
            detail = f"{path} crashed {len(times)} times within {self._within:g} s.{last}"
            self._notifier.fire("restart_storm", path, detail)
        if len(self._crashes) > MOST_TRACKED:
            firing = self._notifier.firing["restart_storm"]
            del self._crashes[next(each for each in self._crashes if each not in firing)]

    def tick(self) -> None:
        while self._crashes:
            path, times = next(iter(self._crashes.items()))
            if self._now() - times[-1] <= self._within:
                return
            del self._crashes[path]
            detail = f"{path} has not crashed for {self._within:g} s."
            self._notifier.clear("restart_storm", path, detail)


class StuckRunRule(_Rule):
    """It reads the store, since a run that is stuck leaves memory and outlasts the process."""

    async def read_store(self) -> None:
        engine, notifier = self._components.engine, self._notifier
        assert engine is not None
        loaded = engine.loaded

        def unsettled(id: str) -> bool:
            """Its row may be about to change: at a start, new code gets another try."""
            run = loaded.runs.get(id)
            return id in loaded.recovering or id in loaded.visits or bool(run and run.busy)

        if firing := list(notifier.firing["stuck_run"]):
            query = Query(RUNS, [("id", "in", firing)], without=(*_UNREAD, "outcome"))
            statuses = {row.id: row.status for row in await engine.writer.select(query)}
            for id in firing:
                if (status := statuses.get(id, "gone")) != "stuck":
                    notifier.clear("stuck_run", id, f"Run {id!r} is {status}.")
        if not engine.router.local or len(notifier.firing["stuck_run"]) >= MOST_FIRING:
            return
        shards = sorted(engine.router.local)
        where: list[Condition] = [("status", "=", "stuck"), ("shard", "in", shards)]
        query = Query(RUNS, where, ("created", "id"), limit=MOST_FIRING, without=_UNREAD)
        for row in await engine.writer.select(query):
            run = loaded.runs.get(row.id)
            if not unsettled(row.id) and (run is None or run.state.status == "stuck"):
                reason = without_values(describe_error(row.outcome or b"")[1])
                notifier.fire("stuck_run", row.id, reason)


class GrowingMailbox(_Rule):
    def _begin(self) -> None:
        self._depths: dict[str, deque[int]] = {}

    def counted(self, census: Census) -> None:
        before, self._depths = self._depths, {}
        for path, depth in census.deep.items():
            if depth >= self._limit:
                depths = self._depths[path] = before.get(path) or deque(maxlen=GROWING_LOOKS)
                depths.append(depth)
                if len(depths) == GROWING_LOOKS and depth >= depths[0]:
                    detail = f"{depth:,} messages wait for {path}, which is not catching up."
                    self._notifier.fire("growing_mailbox", path, detail)
        for path in list(self._notifier.firing["growing_mailbox"]):
            if path not in census.deep:
                self._notifier.clear("growing_mailbox", path, f"{path} has caught up.")


class ErrorRate(_Rule):
    def _begin(self) -> None:
        self._fresh: Counter[tuple[str, bool]] = Counter()  # by subject, and whether it failed
        self._past: deque[tuple[float, Counter[tuple[str, bool]]]] = deque()
        self._window: Counter[tuple[str, bool]] = Counter()

    def handled(self, actor: str, message: str, outcome: ResultLabel, seconds: float) -> None:
        key = actor, outcome == "error"
        if key in self._fresh or len(self._fresh) + len(self._window) < MOST_TRACKED:
            self._fresh[key] += 1
        elif key in self._window:
            self._fresh[key] = 1

    def progressed(self, event: RunEvent) -> None:
        if event.kind == "step_ended" and event.status != "cancelled":
            self.handled(f"{event.workflow}/{event.step}", "", outcome_of_step(event), 0.0)

    def tick(self) -> None:
        now, window, notifier = self._now(), self._window, self._notifier
        if self._fresh:
            window.update(self._fresh)
            self._past.append((now, self._fresh))
            self._fresh = Counter()
        while self._past and now - self._past[0][0] > self._within:
            window -= self._past.popleft()[1]
        failing = [subject for subject, failed in window if failed]
        for subject in dict.fromkeys([*failing, *notifier.firing["error_rate"]]):
            errors = window[subject, True]
            calls = errors + window[subject, False]
            detail = f"{errors:,} of {calls:,} calls of {subject} failed in {self._within:g} s."
            if calls >= FEWEST_CALLS and errors >= self._limit * calls:
                notifier.fire("error_rate", subject, detail)
            elif errors <= self._limit / 2 * calls:
                notifier.clear("error_rate", subject, detail)


class LoopLag(_Rule):
    _late_at = 0.0

    def lagged(self, seconds: float) -> None:
        if seconds >= self._limit:
            self._late_at = self._now()
            self._notifier.fire("loop_lag", "loop", f"The event loop ran {seconds:.2f} s late.")
        elif self._now() - self._late_at > self._within:
            detail = f"The event loop has kept time for {self._within:g} s."
            self._notifier.clear("loop_lag", "loop", detail)


class FailingStore(_Rule):
    _since: float | None = None

    async def read_store(self) -> None:
        """A store counts as failing only while a call waits for it, so this one never gives up."""
        engine = self._components.engine
        assert engine is not None
        query = Query(RUNS, limit=1, without=(*_UNREAD, "outcome"))
        await engine.writer.select(query, retry=THROUGH_OUTAGES)

    def tick(self) -> None:
        if (engine := self._components.engine) is None:
            return
        if (failure := engine.writer.failure) is None:
            self._since = None
            detail = f"The store {engine.writer.store.name} works again."
            self._notifier.clear("failing_store", "store", detail)
            return
        if self._since is None:
            self._since = self._now()
        if self._now() - self._since >= self._limit:
            self._notifier.fire("failing_store", "store", str(failure))


def rules_of(alerts: Alerts, components: Components, notifier: Notifier) -> list[MonitorListener]:
    limits = {
        RestartStorm: alerts.restart_storm,
        StuckRunRule: 1 if alerts.stuck_run else None,
        GrowingMailbox: alerts.growing_mailbox,
        ErrorRate: alerts.error_rate,
        LoopLag: alerts.loop_lag,
        FailingStore: alerts.failing_store,
    }
    within = seconds(alerts.within, "within")
    return [
        rule(components, notifier, seconds(limit, rule.__name__), within)
        for rule, limit in limits.items()
        if limit is not None
    ]
