"""A run's row, in memory and in the store. Each change is a method that changes both together."""

from collections.abc import Callable, Mapping
from typing import cast

from regrow.storage.codec import pack
from regrow.storage.errors import EncodingError
from regrow.storage.table import shard_of
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.storage.writer import Writer
from regrow.workflows.store.commands import RunFacts
from regrow.workflows.store.labels import (
    check_labels,
    index_labels,
    indexed,
    labels_of,
    labels_text,
)
from regrow.workflows.store.names import RUN
from regrow.workflows.store.records import (
    FINAL,
    Note,
    OutputMark,
    ResourceUsage,
    RunDetail,
    RunStatus,
    StartCommand,
    StepTurn,
    StuckOn,
    Watcher,
    sum_usage,
)

KEPT_NOTES = 100
_NO_DETAIL = pack(RunDetail())
_ENDS = cast(tuple[RunStatus, ...], FINAL)

# Where a run may go from each status. A status is stored only when the run comes to rest, so it
# may seem to skip one, as from "pending" to "completed".
TRANSITIONS: Mapping[RunStatus, tuple[RunStatus, ...]] = {
    "pending": ("running", "waiting", "paused", "undoing", "stuck", *_ENDS),
    "running": ("waiting", "paused", "undoing", "stuck", *_ENDS),
    "waiting": ("running", "paused", "undoing", "stuck", *_ENDS),
    "paused": ("pending", "running", "waiting", "undoing", "stuck", *_ENDS),
    "undoing": ("paused", "stuck", *_ENDS),
    "stuck": ("pending", "running", "waiting", "paused", "undoing", *_ENDS),
    "completed": (),
    "failed": ("pending",),  # by a retry
    "cancelled": ("pending",),  # a child, by a retry of its parent
}


class RunState:
    # Each step reads these many times, and slots are the quickest to read.
    __slots__ = (
        "id", "workflow", "shard", "nonce", "version", "generation", "input", "created", "started",
        "deadline", "status", "awake", "outcome", "baggage", "parent", "detail", "damage",
        "group", "priority", "due", "final", "held", "accept_changes", "_labels", "_writer",
        "_wall",
        "permit", "limits",
    )  # fmt: skip

    def __init__(
        self,
        writer: Writer,
        wall: Callable[[], float],
        row: RunRow,
        detail: RunDetail,
        damage: EncodingError | None = None,
    ) -> None:
        self._writer, self._wall = writer, wall
        self.id, self.workflow, self.shard, self.nonce = row.id, row.workflow, row.shard, row.nonce
        self.version, self.generation, self.input = row.version, row.generation, row.input
        self.created, self.started, self.deadline = row.created, row.started, row.deadline
        self.status: RunStatus = row.status  # type: ignore[assignment]
        self.awake, self.final = bool(row.awake), row.status in FINAL
        self.outcome, self.baggage, self.parent = row.outcome, row.baggage, row.parent
        self.group, self.priority, self.due = row.group, row.priority or 0, row.due
        self.permit, self.limits = row.permit, row.limits
        self._labels = row.labels
        self.detail = detail
        self.damage = damage  # its rows cannot be read, so `detail` is not theirs
        self.accept_changes = False  # the next replay may differ from the journal
        self._derive_held()

    def _derive_held(self) -> None:
        """Whether its row says that its body must stand still."""
        self.held = self.started is None or self.detail.paused or self.detail.stuck_on is not None

    @classmethod
    def create(
        cls,
        writer: Writer,
        wall: Callable[[], float],
        id: str,
        start: StartCommand,
        *,
        nonce: str,
        parent: str | None,
        baggage: bytes | None,
        pending: bool,
    ) -> "RunState":
        now = wall()
        due = start.due if start.due is not None and start.due > now else None
        pending = pending or due is not None
        detail = RunDetail(own_deadline=start.deadline if start.own_deadline else None)
        row = RunRow(
            id=id,
            shard=shard_of(RUN, id),
            workflow=start.workflow,
            version=start.version,
            status="pending" if pending else "running",
            awake=1,
            generation=1,
            parent=parent,
            created=now,
            started=None if pending else now,
            updated=now,
            ended=None,
            deadline=(due or now) + start.deadline,
            input=start.input,
            outcome=None,
            detail=pack(detail) if start.own_deadline else _NO_DETAIL,
            structure=start.structure,
            baggage=baggage,
            nonce=nonce,
            group=start.group,
            priority=start.priority or None,
            labels=labels_text(start.labels),
            due=due,
        )
        writer.put(RUNS, row)
        if start.labels or start.group is not None:
            index_labels(writer, id, now, indexed(start.labels, start.group))
        return cls(writer, wall, row, detail)

    @property
    def labels(self) -> dict[str, str]:
        return labels_of(self._labels)

    def facts(self) -> RunFacts:
        input = self.detail.first_input or self.input
        return RunFacts(self.id, self.workflow, self.status, self.parent, self.detail.undone, input)

    def _write(self, **columns: object) -> None:
        self._derive_held()
        self._writer.update(RUNS, (self.id,), **columns)

    def _save(self, **columns: object) -> None:
        """Write its detail too."""
        if self.damage is None:
            columns["detail"] = pack(self.detail)
        self._write(updated=self._wall(), **columns)

    def _move(self, status: RunStatus, outcome: bytes | None) -> dict[str, object]:
        """The one place where the status changes. Returns the columns to write."""
        if status != self.status and status not in TRANSITIONS.get(self.status, (status,)):
            raise AssertionError(f"Run {self.id!r} cannot go from {self.status} to {status}.")
        self.status, self.outcome, self.final = status, outcome, status in FINAL
        return {"status": status, "outcome": outcome}

    # Changes of status

    def publish(self, status: RunStatus, outcome: bytes | None) -> None:
        self._write(**self._move(status, outcome), updated=self._wall())

    def get_stuck(self, error: bytes, on: StuckOn, culprits: list[int]) -> None:
        columns = self._move("stuck", error)
        self.detail.stuck_on, self.detail.culprits, self.accept_changes = on, culprits, False
        self._save(**columns)

    def finish(self, status: RunStatus, outcome: bytes | None, culprits: list[int]) -> None:
        columns, detail = self._move(status, outcome), self.detail
        detail.culprits, detail.watchers = culprits, []
        detail.paused, detail.stuck_on, detail.waits_for = False, None, None
        self.awake = False
        self._save(**columns, ended=self._wall(), awake=0)

    def reopen(self, deadline: float) -> None:
        columns = self._move("pending", None)
        self.started, self.deadline = None, deadline
        self._save(**columns, started=None, ended=None, deadline=deadline)

    # Changes that its status follows when it is next published

    def start(self) -> None:
        self.started = self._wall()
        self._write(started=self.started)

    def end_delay(self) -> None:
        self.due = None
        self._write(due=None)

    def set_paused(self, paused: bool, by: str) -> None:
        self.detail.paused = paused
        self.note("pause" if paused else "resume", by)

    def retry(self, accept_changes: bool, by: str) -> None:
        self.detail.stuck_on, self.detail.culprits, self.accept_changes = None, [], accept_changes
        self.note("retry, accepting changes" if accept_changes else "retry", by)

    def end_retry(self) -> None:
        self.accept_changes = False

    def recover(self) -> None:
        """A new process may have mended code, or rows that can be read."""
        if self.damage is None and self.detail.stuck_on in ("code", "store"):
            self.detail.stuck_on = None
            self._save()

    def release(self) -> None:
        """Let its body go on, whatever holds it."""
        if self.held:
            self.detail.paused, self.detail.stuck_on = False, None
            self.started = self.started or self._wall()
            self._save(started=self.started)

    def begin_undo(self) -> None:
        if not self.detail.undone:
            self.detail.undone = True
            self._save()

    # The rest of its row

    def continue_as_new(self, input: bytes, version: int, carried: ResourceUsage) -> None:
        self.generation, self.version, self.detail.carried = self.generation + 1, version, carried
        self.detail.first_time = None
        self.replace_input(input, generation=self.generation, version=version)

    def replace_input(self, input: bytes, **columns: object) -> None:
        self.detail.first_input, self.input = self.detail.first_input or self.input, input
        self._save(input=input, **columns)

    def set_labels(self, labels: Mapping[str, str]) -> None:
        """Add or replace these. Past the limits it raises `EncodingError`, and changes nothing."""
        before = self.labels
        after = check_labels({**before, **labels})
        if changed := dict(after.items() - before.items()):
            self._labels = labels_text(after)
            self._write(labels=self._labels)
            index_labels(self._writer, self.id, self.created, dict(sorted(changed.items())))

    def note_questions(self) -> None:
        if not self.detail.asked:
            self.detail.asked = True
            self._save()

    def set_first_time(self, time: float) -> None:
        if time != self.detail.first_time:
            self.detail.first_time = time
            self._save()

    def set_permit(
        self, permit: str | None, *, waits_for: str | None = None, holds: str | None = None
    ) -> None:
        self.permit, self.limits, self.detail.holds = permit, waits_for, holds
        self._save(permit=permit, limits=waits_for)

    def set_turns(self, turns: list[StepTurn]) -> None:
        self.detail.turns = turns
        self._write(detail=pack(self.detail))

    def set_mark(self, mark: OutputMark) -> None:
        self.detail.mark = mark
        self._save()

    def add_usage(self, usage: ResourceUsage) -> None:
        """What belongs to none of its calls."""
        self.detail.carried = sum_usage(self.detail.carried, usage)
        self._save()

    def set_awake(self, awake: bool) -> None:
        if awake != self.awake:
            self.awake = awake
            self._write(awake=int(awake))

    def set_baggage(self, baggage: bytes | None) -> None:
        self.baggage = baggage
        self._write(baggage=baggage)

    def set_structure(self, structure: bytes | None) -> None:
        self._write(structure=structure)

    def set_waits_for(self, what: str | None) -> None:
        if what != self.detail.waits_for and not self.final:
            self.detail.waits_for = what
            self._save()

    def add_watcher(self, watcher: Watcher) -> None:
        if watcher not in self.detail.watchers:
            self.detail.watchers.append(watcher)
            self._save()

    def note(self, action: str, text: str = "") -> None:
        self.detail.notes.append(Note(self._wall(), action, text))
        del self.detail.notes[:-KEPT_NOTES]
        self._save()
