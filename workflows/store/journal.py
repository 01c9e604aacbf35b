"""A run's recorded calls: what was asked, how it ended, and in what order the body saw that."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, cast

from msgspec import Struct

from regrow.storage.codec import pack, unpack
from regrow.storage.tables.runs import CALL_CHANGES, CALLS, CallChangesRow, CallRow
from regrow.storage.writer import Writer
from regrow.workflows.store.call_rows import RecentCalls
from regrow.workflows.store.kinds import ATTEMPT, KINDS, SKIP, STOP, Kind, kind_named
from regrow.workflows.store.records import (
    CallDetail,
    Cause,
    FailedAttempt,
    ResourceUsage,
    add_usage,
)

Status: TypeAlias = Literal["pending", "running", "completed", "failed", "cancelled", "skipped"]
StopReason: TypeAlias = Literal["cancel", "deadline", "limit", "force"]

OPEN = ("pending", "running")
_STEP = KINDS["step"]
KEPT_FAILURES = 20  # for each call: its first attempt's, and the latest
_ERROR_TEXT = 1_000
_AT_REST = ("pending", "waiting", "paused")  # as the `child_status` of a call
_WATCHING = "watching"  # as the `note` of a call
MOST_RECENT_BYTES = 128 << 10  # in `call_changes`, all of which any look at the run has to read
_UNWEIGHED_BYTES = 1_024  # of its changes, by which the writer's count of waiting bytes may lag
_CHANGE_BYTES = 100  # about what a change takes, beside its values


class Call(Struct, eq=False, gc=False):
    """A `CallRow` that can change. A step is "running" only while an attempt may be under way."""

    number: int
    kind: Kind
    name: str
    arguments: bytes | None
    made_after: int
    site: str | None
    status: Status = "pending"
    position: int | None = None
    attempts: int = 0
    started: float | None = None
    ended: float | None = None
    due: float | None = None
    wall: float = 0.0
    cpu: float | None = None
    outcome: bytes | None = None
    detail: CallDetail | None = None

    @classmethod
    def of(cls, row: CallRow) -> "Call":
        call = cls(
            row.number, kind_named(row.kind), row.name, row.arguments, row.made_after, row.site,
            cast(Status, row.status), row.position, row.attempts, row.started, row.ended, row.due,
            row.wall, row.cpu, row.outcome,
        )  # fmt: skip
        if row.detail is not None:
            call.detail = unpack(row.detail, f"Call {row.number} of run {row.run!r}", CallDetail)
        return call

    def row(self, run: str) -> CallRow:
        detail = None if self.detail is None else pack(self.detail)
        return CallRow(
            run, self.number, self.kind.name, self.name, self.arguments, self.status,
            self.made_after, self.position, self.attempts, self.started, self.ended, self.due,
            self.wall, self.cpu, self.site, self.outcome, detail,
        )  # fmt: skip

    @property
    def loose(self) -> bool:
        return self.detail is not None and self.detail.loose

    @property
    def watching(self) -> bool:
        """It is an operation that only waits for something, and has no effect."""
        return self.detail is not None and self.detail.note == _WATCHING

    @property
    def failures(self) -> list[FailedAttempt]:
        return [] if self.detail is None else self.detail.setbacks

    @property
    def was_cut_off(self) -> bool:
        """Its last attempt began, and may have had its effect, but came to no end of its own."""
        return bool(self.failures) and self.failures[-1].cause in ("death", "shutdown", "kill")

    @property
    def resumes(self) -> bool:
        """Its process ended under its last attempt, so the next one goes by the same number."""
        if self.detail is None or not self.failures or self.attempts <= self.detail.spared:
            return False
        return self.failures[-1].cause in ("death", "shutdown")

    @property
    def starts(self) -> int:
        """How often it has been started. Unlike `attempts`, this rises after a crash too."""
        return self.attempts + (0 if self.detail is None else self.detail.resumed)

    def ensure_detail(self) -> CallDetail:
        """Its `detail`, which is made on first use since most calls need none."""
        if self.detail is None:
            self.detail = CallDetail()
        return self.detail

    def usage(self) -> ResourceUsage:
        return usage_of((self,))

    # Its changes, which its journal stores with the next `write` or `close`

    def launch(self, now: float, *, watching: bool = False) -> None:
        self.started = self.started or now
        if watching:
            self.note(_WATCHING)

    def start(self, *, counted: bool = True) -> None:
        """A child run or a stored message is under way for it."""
        self.status = "running"
        self.attempts += counted

    def start_attempt(self, now: float) -> None:
        resumed = False
        if (detail := self.detail) is not None:
            detail.note = None
            if detail.setbacks or detail.spared:
                detail.began, resumed = now, self.resumes
                detail.resumed += resumed
        self.status, self.due = "running", None
        self.attempts += not resumed
        if self.started is None:
            self.started = now

    def end_attempt(self, wall: float, cpu: float | None, succeeded: bool) -> None:
        self.wall += wall
        if cpu is not None:
            self.cpu = (self.cpu or 0.0) + cpu
        if succeeded:
            self.site = None  # only explains a call that is open or has failed

    def postpone(self, due: float | None) -> None:
        self.status, self.due = "pending", due

    def set_timer(self, started: float, due: float | None, site: str | None) -> None:
        self.started, self.due, self.site = started, due, site

    def record_failure(self, cause: Cause, error: str, now: float, site: str | None = None) -> None:
        detail, error = self.ensure_detail(), error[:_ERROR_TEXT]
        began = detail.began or self.started or now
        detail.setbacks.append(FailedAttempt(self.attempts, began, now, cause, error, site))
        if len(detail.setbacks) > KEPT_FAILURES:
            del detail.setbacks[1]

    def count(self, *, interruptions: int = 0, spared: int = 0) -> CallDetail:
        detail = self.ensure_detail()
        detail.interruptions += interruptions
        detail.spared += spared
        return detail

    def add_usage(self, usage: ResourceUsage) -> None:
        detail = self.ensure_detail()
        detail.usage = detail.usage or ResourceUsage()
        add_usage(detail.usage, usage)

    def set_written(self, weight: int) -> None:
        self.ensure_detail().written = weight

    def note(self, text: str | None) -> None:
        self.ensure_detail().note = text

    def set_cached(self, now: float) -> None:
        self.ensure_detail().cached, self.started = True, now

    def set_branch(self, branch: int) -> None:
        self.ensure_detail().branch = branch

    def set_undo(self) -> None:
        self.ensure_detail().undo = True

    def set_work(self, name: str) -> None:
        """Name its step or workflow, for a call that goes by a graph node's name."""
        self.ensure_detail().step = name

    def set_child(self, id: str, status: str) -> None:
        detail = self.ensure_detail()
        detail.child, detail.child_status = id, status

    def reopen(self) -> None:
        """Forget its outcome, but not what its attempts so far did."""
        self.status, self.position, self.outcome = "pending", None, None
        self.ended = self.due = None
        detail = self.ensure_detail()
        detail.spared, detail.interruptions, detail.note = self.attempts, 0, None


def usage_of(calls: Iterable[Call]) -> ResourceUsage:
    total = ResourceUsage()
    steps, size, wall, cpu = 0, 0, 0.0, None
    for call in calls:
        if call.kind.is_work and (call.started is not None or call.status in OPEN):
            steps += 1
        size += len(call.arguments or b"") + len(call.outcome or b"")
        wall += call.wall
        if call.cpu is not None:
            cpu = (cpu or 0.0) + call.cpu
        if call.detail is not None and call.detail.usage is not None:
            add_usage(total, call.detail.usage)
    if steps or size or wall or cpu is not None:
        add_usage(total, ResourceUsage(steps, wall, cpu, storage=size))
    return total


class Journal:
    __slots__ = (
        "calls", "open", "astir", "stops", "size", "_run", "_writer", "_number", "_position",
        "_recent", "_changes", "_recent_size", "_gathered", "_weighed",
    )  # fmt: skip

    def __init__(self, run: str, writer: Writer) -> None:
        self._run = run
        self._writer = writer
        self.calls: dict[int, Call] = {}
        self.open: dict[int, Call] = {}
        # The open calls, less the children at rest, of which there may be too many to go through.
        self.astir: dict[int, Call] = {}
        self.stops: list[Call] = []
        self.size = 0  # bytes of the arguments and outcomes that it has been given
        self._number = self._position = 0
        self._recent: dict[int, Call] = {}  # those that `call_changes` has
        self._changes = self._recent_size = 0  # the number of their last row, and their bytes
        self._gathered: list[object] = []  # the changes that the writer has for its next commit
        self._weighed = 0  # of `_recent_size`, what the writer has been told of

    def load(self, rows: Iterable[CallRow], changes: Iterable[CallChangesRow]) -> None:
        recent = RecentCalls.of(changes)
        self._changes, self._recent_size, self._weighed = recent.changes, recent.size, recent.size
        calls = self.calls = {row.number: Call.of(row) for row in recent.over(rows)}
        self._recent = {number: calls[number] for number in recent.rows}
        size = last = 0
        for call in calls.values():
            if call.status in OPEN:
                self.open[call.number] = call
                self._sort(call)
            if call.kind.launch is STOP:
                self.stops.append(call)
            size += len(call.arguments or b"") + len(call.outcome or b"")
            if call.made_after > last:
                last = call.made_after
            if call.position is not None and call.position > last:
                last = call.position
        self.size, self._position, self._number = size, last, max(calls, default=0)

    def add(
        self, kind: Kind, name: str, arguments: bytes | None, made_after: int, site: str | None
    ) -> Call:
        """A new call, which the caller goes on to `write` or `close`."""
        self._number = number = self._number + 1
        call = Call(number, kind, name, arguments, made_after, site)
        self.calls[number] = self.open[number] = self.astir[number] = call
        if arguments is not None:
            self.size += len(arguments)
        return call

    def add_running(
        self,
        name: str,
        arguments: bytes,
        made_after: int,
        site: str | None,
        branch: int | None,
        now: float,
    ) -> Call:
        """A new call of a step, which is written with its first attempt started."""
        self._number = number = self._number + 1
        call = Call(number, _STEP, name, arguments, made_after, site, "running", None, 1, now)
        self.calls[number] = self.open[number] = self.astir[number] = self._recent[number] = call
        self.size += (size := len(arguments))
        detail = None
        if branch is not None:
            call.detail = CallDetail(branch=branch)
            size += len(detail := pack(call.detail))
        self._store((number, name, arguments, made_after, now, site, detail), size + _CHANGE_BYTES)
        return call

    def _sort(self, call: Call) -> None:
        """Say whether an open call is `astir`."""
        if call.detail is not None and call.detail.child_status in _AT_REST:
            self.astir.pop(call.number, None)
        else:
            self.astir[call.number] = call

    def write(self, call: Call) -> None:
        number, outcome, size = call.number, call.outcome, _CHANGE_BYTES
        arguments = detail = None
        if number not in self._recent:
            self._recent[number] = call
            if (arguments := call.arguments) is not None:
                size += len(arguments)
        if outcome is not None:
            size += len(outcome)
        if call.detail is not None:
            size += len(detail := pack(call.detail))
            if number in self.open:
                self._sort(call)
        change = (
            number, call.kind.name, call.name, arguments, call.status, call.made_after,
            call.position, call.attempts, call.started, call.ended, call.due, call.wall, call.cpu,
            call.site, outcome, detail,
        )  # fmt: skip
        self._store(change, size)

    def complete(
        self, call: Call, result: bytes, now: float, wall: float, cpu: float | None
    ) -> None:
        """As `Call.end_attempt` and `close`, if its `detail` is as it was when it started."""
        number = call.number
        self._position = position = self._position + 1
        call.status, call.outcome, call.ended = "completed", result, now
        call.position, call.site = position, None
        call.wall = wall = call.wall + wall
        call.cpu = cpu = cpu if call.cpu is None else call.cpu + (cpu or 0.0)
        del self.open[number], self.astir[number]
        self.size += (size := len(result))
        if number in self._recent:
            self._store((number, position, now, wall, cpu, result), size + _CHANGE_BYTES)
        else:
            self.write(call)

    def _store(self, change: tuple[object, ...], size: int) -> None:
        """`call_rows.py` describes the forms of a change."""
        self._recent_size = total = self._recent_size + size
        if total > MOST_RECENT_BYTES:
            return self._move_recent()
        if not self._gathered:
            self._changes += 1
            self._gathered = self._writer.gather(CALL_CHANGES, self._run, self._changes)
        self._gathered.append(change)
        if total > self._weighed + _UNWEIGHED_BYTES:
            self._writer.weigh(total - self._weighed)
            self._weighed = total

    def _move_recent(self) -> None:
        for call in self._recent.values():
            self._writer.put(CALLS, call.row(self._run))
        self._forget_recent()

    def _forget_recent(self) -> None:
        if self._changes:
            self._writer.delete(CALL_CHANGES, self._run)
        self._recent, self._changes, self._recent_size, self._weighed = {}, 0, 0, 0

    def close(self, call: Call, status: Status, outcome: bytes | None, now: float) -> None:
        call.status, call.outcome, call.ended = status, outcome, now
        self.open.pop(call.number, None)
        self.astir.pop(call.number, None)
        if outcome is not None:
            self.size += len(outcome)
        if call.kind.awaited:  # its outcome is next in the order in which the body sees them
            self._position = call.position = self._position + 1
        self.write(call)

    def stop(self, reason: StopReason, error: bytes | None, now: float) -> Call:
        call = self.add(KINDS["stop"], reason, None, self._position, None)
        self.stops.append(call)
        self.close(call, "completed", error, now)
        return call

    def stopped_by(self, reason: StopReason) -> bool:
        return bool(self.stops) and any(stop.name == reason for stop in self.stops)

    def loosen(self, call: Call) -> None:
        call.ensure_detail().loose = True
        call.position = None
        self.write(call)

    def reclaim(self, call: Call, made_after: int) -> None:
        """The body has made a loose call again."""
        call.ensure_detail().loose, call.made_after = False, made_after
        if call.number not in self.open and call.kind.awaited:
            self._position = call.position = self._position + 1
        self.write(call)

    def replace_result(self, call: Call, result: bytes) -> None:
        call.outcome = result
        self.write(call)

    def recover(self, now: float) -> None:
        """It has been read from the store, so no attempt that it calls running is."""
        for call in self.open.values():
            if call.kind.launch is ATTEMPT and call.status == "running":
                call.record_failure("death", "cut off by the death of its process", now)
                call.count(interruptions=1)
                call.postpone(call.due)
                self.write(call)

    def continue_after(self, position: int) -> None:
        """Give out no position up to this one, though a retry may have taken its outcome back."""
        self._position = max(self._position, position)

    def clear(self) -> None:
        self._writer.delete(CALLS, self._run)
        self._forget_recent()
        self.calls, self.open, self.astir, self.stops = {}, {}, {}, []
        self._number = self._position = self.size = 0

    def _remove(self, call: Call) -> None:
        del self.calls[call.number]
        self.open.pop(call.number, None)
        self.astir.pop(call.number, None)
        if call.kind.launch is STOP:
            self.stops.remove(call)
        if self._recent.pop(call.number, None) is not None:
            self._move_recent()
        self._writer.delete(CALLS, self._run, call.number)

    def usage(self) -> ResourceUsage:
        return usage_of(self.calls.values())

    def rewind(self, culprits: Iterable[int], *, stops: bool) -> int | None:
        """Give fresh attempts to the calls that a retry is about.

        Those are the `culprits`, and the failed steps that no later work was built on. A failure
        that the body worked around stays, or a fallback and the step it replaced would both take
        effect. What the body did after seeing them it may not do again, so that is loosened.
        Gives the first position that was taken back.
        """
        calls = list(self.calls.values())
        last_work = max((c.made_after for c in calls if c.kind.has_effect), default=0)
        blamed = set(culprits)
        reopened = {
            call.number: call.position
            for call in calls
            if call.position is not None
            and (
                call.number in blamed
                or (call.kind.launch is STOP and stops)
                or (call.kind.is_work and call.status == "failed" and call.position > last_work)
            )
        }
        if not reopened:
            return None
        first = min(reopened.values())
        for call in calls:
            later = call.made_after >= first
            withdrawn = call.status == "cancelled" and (call.position or 0) > first
            if call.kind.launch is STOP:
                if stops:
                    self._remove(call)
                continue
            if call.kind.launch is SKIP and later:  # the node may yet run
                self._remove(call)
                continue
            if call.kind.is_timeout:
                if later or (call.position or 0) >= first:  # it is set afresh
                    self._remove(call)
                continue
            if call.number in reopened or withdrawn:
                call.reopen()
                self.open[call.number] = call
            elif not later:
                continue
            if later:
                self.loosen(call)
            else:
                self.write(call)
        return first
