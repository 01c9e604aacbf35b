"""What the runs of one process share. The engine is their host."""

from collections.abc import Awaitable, Callable, Container, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from regrow.actors.durable.services import DurableServices
from regrow.actors.mail.delivery import REPLY, Answer
from regrow.storage.codec import pack
from regrow.storage.errors import DefinitionError
from regrow.workflows.admission.accounts import Admission, Demand
from regrow.workflows.admission.gates import RunGate
from regrow.workflows.admission.permits import Permits
from regrow.workflows.execution.cache import Cache
from regrow.workflows.execution.cpu_clock import CpuClock
from regrow.workflows.execution.durations import Durations
from regrow.workflows.execution.idle import IdleRuns
from regrow.workflows.execution.isolation import Isolator
from regrow.workflows.execution.observing import Observer
from regrow.workflows.execution.state import RunState
from regrow.workflows.replay.body import BodyHost
from regrow.workflows.specs import StepSpec, WorkflowSpec
from regrow.workflows.store.names import RUN, digest
from regrow.workflows.store.records import StartCommand, Watcher
from regrow.workflows.streams.news import StreamNews
from regrow.workflows.usable import unusable_result

if TYPE_CHECKING:
    from regrow.workflows.execution.execution import Execution

_MOST_USABLE = 1_024  # steps that are remembered, since a body may make them on the fly


class Runs(Protocol):
    """What one run needs of all the runs in memory. `LoadedRuns` says what each method does."""

    @property
    def runs(self) -> "Mapping[str, Execution]": ...

    @property
    def visits(self) -> Container[str]: ...

    def visit(
        self,
        id: str,
        action: "Callable[[Execution | None], object]",
        *,
        deep: bool = False,
        first: Callable[[], Awaitable[object]] | None = None,
    ) -> None: ...

    def create(
        self, id: str, start: StartCommand, baggage: bytes | None, parent: "Execution | None"
    ) -> None: ...

    def came_to_rest(self, run: "Execution") -> None: ...

    def announce(self, state: RunState) -> None: ...

    def remove(self, id: str) -> None: ...


@dataclass(eq=False, repr=False)
class RunHost:
    services: DurableServices
    workflows: Mapping[str, WorkflowSpec]
    capacity: Mapping[str, float]
    isolator: Isolator
    observers: list[Observer]
    substitutes: Mapping[str, Callable[..., Any]]  # by a step's name: what to call on the loop
    # The engine provides these.
    loaded: Runs = field(init=False)
    body_host: BodyHost = field(init=False)
    gates: Mapping[str, RunGate] = field(init=False)

    def __post_init__(self) -> None:
        services = self.services
        self.system = system = services.system
        self.clock = clock = system.clock
        self.wall, self.random = clock.wall, system.random
        self.router, self.writer, self.codecs = services.router, services.writer, services.codecs
        self.admission = Admission(self.capacity, clock.monotonic, clock.call_later)
        self.permits = Permits(self.router)
        self.cache = Cache(self.writer, clock)
        self.durations = Durations(self.writer, clock)
        self.idle = IdleRuns()
        self.cpu_clock = None if system.simulated else CpuClock()
        self.stream_news = StreamNews(system, self.writer)

    def code_for(self, name: str, version: int) -> WorkflowSpec | None:
        """Older code must leave a run alone, or the journal would fit neither version."""
        workflow = self.workflows.get(name)
        return workflow if workflow is not None and workflow.version >= version else None

    # Steps

    def objection(self, step: StepSpec) -> str | None:
        """Why `step` can never work here."""
        if step in (usable := self.body_host.usable_steps):
            return None
        if step.isolation != "loop" and not self.runs_inline(step):
            try:
                self.isolator.check(step.isolation, step.name, step.work, step.limits)
            except DefinitionError as error:
                return str(error)
        if (reason := unusable_result(self.codecs, step)) is None:
            if len(usable) >= _MOST_USABLE:
                usable.clear()
            usable[step] = step.signature(self.codecs)
        return reason

    def isolated_demand(self, step: StepSpec) -> Demand:
        """A step waits for its thread or worker in admission, in turn, and not as if it ran."""
        if self.runs_inline(step):
            return step.demand
        return replace(step.demand, pool=self.isolator.pool(step.isolation))

    def runs_inline(self, step: StepSpec) -> bool:
        return (self.system.simulated and step.isolation != "wasm") or step.name in self.substitutes

    # Commands

    def send(self, id: str, command: str, payload: object) -> None:
        self.router.send(self.router.compose(RUN, id, command, pack(payload)))

    def answer_watcher(self, watcher: Watcher, state: RunState) -> None:
        outcome = (state.outcome, None) if state.status == "completed" else (None, state.outcome)
        self.send(watcher.run, REPLY, Answer(watcher.token, *outcome))

    def set_alarm(self, run: str, due: float | None) -> None:
        """The one stored timer that wakes a run which is not in memory."""
        id = f"wake-{digest(run)}"
        if due is None:
            self.router.cancel(RUN, run, id)
        else:
            self.router.send(self.router.compose(RUN, run, "wake", pack(None), due=due, id=id))
