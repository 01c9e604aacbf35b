"""Schedules as users declare them, and the rules for overlap and for missed ticks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import ClassVar, Literal, TypeAlias

from regrow.actors.settings import check_name
from regrow.actors.units import Duration, check_choice, seconds
from regrow.storage.codec import Codecs, signature_of
from regrow.storage.errors import DefinitionError
from regrow.storage.table import check_text
from regrow.workflows.definition import Workflow
from regrow.workflows.schedules.calendar import Calendar, Cron, Interval, time_zone
from regrow.workflows.specs import WorkflowSpec, spec_of

LATE = 60.0  # a tick that is older than this was missed
SHORTEST_PERIOD = 0.01

Overlap: TypeAlias = Literal["skip", "allow", "cancel"]
Missed: TypeAlias = Literal["latest", "all", "skip"]


@dataclass(frozen=True)
class Tick:
    """What became of one tick of a schedule: the id of its `run`, or why it was `skipped`."""

    due: datetime
    run: str | None
    skipped: str | None


@dataclass(frozen=True)
class TickRules:
    """When a schedule ticks, and which of its ticks start a run."""

    name: str
    calendar: Calendar
    overlap: Overlap
    missed: Missed

    def run_id(self, tick: float) -> str:
        time = datetime.fromtimestamp(tick, UTC).isoformat().removesuffix("+00:00")
        return f"{self.name}@{time}Z"

    def skips(self, ticks: Sequence[float], now: float, going: str | None) -> list[str | None]:
        """Why each of the ticks now due starts no run. `going` is the last run, if it is."""
        missed: str | None = None if self.missed == "all" else "it was missed"
        last = missed if self.missed == "skip" and now - ticks[-1] > LATE else None
        reasons = [*[missed] * (len(ticks) - 1), last]
        if going is not None and self.overlap == "skip":
            return [reason or f"run {going} had not ended" for reason in reasons]
        return reasons


class Schedule:
    """Starts `workflow(*args)` at each tick of `cron` in `zone`, or `every` so often.

    `Schedule.TICK` among `args` stands for the time of the tick. While the last run has not ended,
    `overlap` says whether a tick is skipped, starts its run all the same, or cancels that one
    first. Of the ticks that were `missed` while no process ran, the latest starts a run, or all
    do, or none.
    """

    TICK: ClassVar[object] = object()

    def __init__(
        self,
        name: str,
        workflow: Workflow[..., object],
        *args: object,
        cron: str | None = None,
        every: Duration | None = None,
        zone: str | tzinfo = "UTC",
        overlap: Literal["skip", "allow", "cancel"] = "skip",
        missed: Literal["latest", "all", "skip"] = "latest",
    ) -> None:
        self.name = check_schedule_name(name)
        owner = f"Schedule {name!r}"
        check_choice(overlap, f"{owner}: overlap", ("skip", "allow", "cancel"))
        check_choice(missed, f"{owner}: missed", ("latest", "all", "skip"))
        self._workflow, self._spec, self._args = workflow, spec_of(workflow), args
        self._zone = time_zone(zone, owner)
        calendar: Calendar
        if cron is not None and every is None:
            calendar = Cron(cron, self._zone, owner)
        elif cron is None and every is not None:
            if (period := seconds(every, f"{owner}: every")) < SHORTEST_PERIOD:
                raise DefinitionError(f"{owner}: every is under the least, {SHORTEST_PERIOD} s.")
            calendar = Interval(period)
        else:
            raise DefinitionError(f"{owner} needs either cron='0 2 * * *' or every=60, not both.")
        self._rules = TickRules(name, calendar, overlap, missed)
        try:
            if not hasattr(self._spec.body, "__wrapped__"):  # a decorator may supply arguments
                signature_of(self._spec.body).bind(None, *args)
        except TypeError as error:
            raise DefinitionError(f"{owner} cannot call {workflow.name}: {error}.") from None

    def _input(self, codecs: Codecs, time: datetime) -> bytes:
        """Its arguments, with `time` for each `TICK`."""
        arguments = [time if each is self.TICK else each for each in self._args]
        return self._spec.signature(codecs).encode(arguments, {}, input_name(self.name, self._spec))


def input_name(schedule: str, workflow: WorkflowSpec) -> str:
    return f"The input that schedule {schedule!r} gives {workflow.name}"


def check_schedule_name(name: str) -> str:
    check_name(name, "A Schedule")
    return check_text(name, "A schedule's name", 255)


def schedules_by_name(schedules: Iterable[Schedule]) -> dict[str, Schedule]:
    found: dict[str, Schedule] = {}
    for schedule in schedules:
        if not isinstance(schedule, Schedule):
            raise DefinitionError(f"{schedule!r} is not a Schedule(name, workflow, cron=...).")
        if found.setdefault(schedule.name, schedule) is not schedule:
            raise DefinitionError(f"Two schedules are named {schedule.name!r}.")
    return found
