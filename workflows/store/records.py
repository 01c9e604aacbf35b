"""What the store keeps about a run and its calls beyond their columns. Part of its format."""

from typing import Literal, TypeAlias

from msgspec import Struct

RunStatus: TypeAlias = Literal[
    "pending",
    "running",
    "waiting",
    "paused",
    "undoing",
    "stuck",
    "completed",
    "failed",
    "cancelled",
]
"""Where a run stands. The last three are final, though `retry` can reopen a failed run."""

FINAL = ("completed", "failed", "cancelled")

StuckOn: TypeAlias = Literal["code", "poison", "undo", "store"]
Cause: TypeAlias = Literal["error", "cancel", "shutdown", "death", "kill"]


class ResourceUsage(Struct, omit_defaults=True):
    """What a step, or a run with its child runs, has used. `None` where it was not measured.

    `wall` and `cpu` are seconds, summed over attempts. `storage` is the bytes of arguments,
    results and items of streams, `peak_memory` the most that one attempt held, and `spent` what
    `ctx.spend` was told.
    """

    steps: int = 0
    wall: float = 0.0
    cpu: float | None = None
    fuel: int | None = None
    storage: int = 0
    peak_memory: int | None = None
    spent: dict[str, float] = {}


def add_usage(total: ResourceUsage, part: ResourceUsage, sign: int = 1) -> None:
    total.steps += sign * part.steps
    total.wall += sign * part.wall
    total.storage += sign * part.storage
    if part.cpu is not None:
        total.cpu = (total.cpu or 0.0) + sign * part.cpu
    if part.fuel is not None:
        total.fuel = (total.fuel or 0) + sign * part.fuel
    if part.peak_memory is not None:
        total.peak_memory = max(total.peak_memory or 0, part.peak_memory)
    for name, amount in part.spent.items():
        total.spent[name] = total.spent.get(name, 0.0) + sign * amount


def sum_usage(*parts: ResourceUsage | None) -> ResourceUsage:
    total = ResourceUsage()
    for part in parts:
        if part is not None:
            add_usage(total, part)
    return total


def used(total: ResourceUsage, resource: str) -> float:
    metered = {"cpu": total.cpu, "fuel": total.fuel, "storage": total.storage}.get(resource)
    return (metered or 0) + total.spent.get(resource, 0.0)


class FailedAttempt(Struct):
    """An attempt that gave no result."""

    attempt: int
    started: float
    ended: float
    cause: Cause
    error: str
    site: str | None = None  # file:line at which the error was raised


class CallDetail(Struct, omit_defaults=True):
    """What few calls have."""

    setbacks: list[FailedAttempt] = []
    interruptions: int = 0
    spared: int = 0  # attempts that do not count against its `Retry`
    usage: ResourceUsage | None = None  # beyond the row's own columns; a child run's totals
    loose: bool = False  # a replay may claim it, but need not
    child: str | None = None
    child_status: str | None = None
    step: str | None = None  # where the call goes by a graph node's name
    note: str | None = None  # what it waits for; why it was skipped; why its child is stuck
    cached: bool = False
    began: float | None = None  # the start of its latest attempt, if not the first
    branch: int | None = None  # tells the body's task that made it from that task's siblings
    undo: bool = False  # an undo action made it
    resumed: int = 0  # starts that went by the number of the attempt before them
    written: int = 0  # the weight of its items in the run's streams, as of its last attempt's end


class Note(Struct):
    """Something that was done to a run from outside, or refused."""

    time: float
    action: str
    text: str = ""


class Watcher(Struct):
    """Another run's call that waits for this one's result."""

    run: str
    token: str
    workflow: str | None = None  # whose result it expects


class StepTurn(Struct):
    """The place that an evicted run's steps keep in the backlog of some limits."""

    permit: str
    limits: str
    position: int


class OutputMark(Struct, frozen=True, omit_defaults=True):
    """How far what the body of this generation wrote and labelled is stored."""

    seen: int = -1  # all up to the outcome at this position, or with 0 up to its first outcome
    recent: tuple[int, ...] = ()  # outcomes after which it wrote, for when a retry lowers `seen`
    earlier_calls: int = 0  # of earlier generations, so that a stream's calls differ in number
    by_body: int = 0  # the weight of the body's items, in all generations
    by_earlier_calls: int = 0  # and that of the items of earlier generations' steps


class RunDetail(Struct, omit_defaults=True):
    paused: bool = False
    stuck_on: StuckOn | None = None
    undone: bool = False  # an undo action has begun
    culprits: list[int] = []  # the calls whose errors failed it
    carried: ResourceUsage | None = None  # by earlier generations, and by what its body wrote
    first_input: bytes | None = None  # once `continue_as_new` has replaced it
    watchers: list[Watcher] = []
    notes: list[Note] = []
    waits_for: str | None = None  # a reason that none of its calls gives
    mark: OutputMark | None = None  # once it has written to a stream, or labelled itself
    asked: bool = False  # it has had a question, so it may have rows in that table
    first_time: float | None = None  # on its body's clock, if that was read before any outcome
    turns: list[StepTurn] = []
    holds: str | None = None  # the limits that its permit is for, once that is granted
    own_deadline: float | None = None  # the seconds that it was given in place of its workflow's


class StartCommand(Struct, omit_defaults=True):
    """The arguments of a "start" command."""

    workflow: str
    version: int
    deadline: float  # seconds from when it is taken, or from `due` if that is later
    input: bytes
    structure: bytes | None = None
    labels: dict[str, str] = {}
    group: str | None = None
    priority: int = 0
    due: float | None = None  # the end of its delay
    own_deadline: bool = False  # `deadline` is an option of this run


class Signalled(Struct):
    """The arguments of a "signal" command."""

    name: str
    value: bytes
    plain: bool = False
    key: str | None = None
    audit: str | None = None  # the id of its audit record, if an operator sent it


class CommandOptions(Struct):
    """The arguments of "pause", "resume", "cancel", "retry" and "abandon" commands."""

    accept_changes: bool = False
    by: str = ""  # for the run's notes
    audit: str | None = None
