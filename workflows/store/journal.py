"""A run's recorded calls: what was asked, how it ended, and in what order the body saw that."""

from collections.abc import Iterable
from typing import Literal, TypeAlias, cast

from regrow.storage.codec import pack, unpack
from regrow.storage.tables.runs import CALLS, CallRow
from regrow.storage.writer import Writer
from regrow.workflows.store.records import CallDetail, ResourceUsage, add_usage

Kind: TypeAlias = Literal[
    "step",
    "child",
    "skip",  # a graph node that does not run
    "op",  # an operation of a Ref or a Run; "running" once it is stored mail
    "tell",  # anything that is done at once, with nothing to await
    "sleep",
    "wait",
    "value",
    "stop",  # not a call, but an event among their outcomes
]
Status: TypeAlias = Literal["pending", "running", "completed", "failed", "cancelled", "skipped"]
StopReason: TypeAlias = Literal["cancel", "deadline", "limit", "force"]

OPEN = ("pending", "running")
WORK = ("step", "child")
WATCHING = "watching"  # as the `note` of a call


class Call:
    """A `CallRow` that can change. A step is "running" only while an attempt may be under way."""

    __slots__ = CallRow._fields[1:]

    def __init__(
        self, number: int, kind: Kind, name: str, arguments: bytes | None, made_after: int
    ) -> None:
        self.number = number
        self.kind = kind
        self.name = name
        self.arguments = arguments
        self.status: Status = "pending"
        self.made_after = made_after
        self.position: int | None = None
        self.attempts = 0
        self.started: float | None = None
        self.ended: float | None = None
        self.due: float | None = None
        self.wall = 0.0
        self.cpu: float | None = None
        self.site: str | None = None
        self.outcome: bytes | None = None
        self.detail: CallDetail | None = None

    @classmethod
    def of(cls, row: CallRow) -> "Call":
        call = cls(row.number, cast(Kind, row.kind), row.name, row.arguments, row.made_after)
        call.status = cast(Status, row.status)
        call.position, call.attempts = row.position, row.attempts
        call.started, call.ended, call.due = row.started, row.ended, row.due
        call.wall, call.cpu, call.site, call.outcome = row.wall, row.cpu, row.site, row.outcome
        if row.detail is not None:
            call.detail = unpack(row.detail, f"Call {row.number} of run {row.run!r}", CallDetail)
        return call

    @property
    def loose(self) -> bool:
        return self.detail is not None and self.detail.loose

    @property
    def watching(self) -> bool:
        """It is an operation that only waits for something, and has no effect."""
        return self.detail is not None and self.detail.note == WATCHING

    def ensure_detail(self) -> CallDetail:
        """Its `detail`, which is made on first use since most calls need none."""
        if self.detail is None:
            self.detail = CallDetail()
        return self.detail

    def usage(self) -> ResourceUsage:
        size = len(self.arguments or b"") + len(self.outcome or b"")
        counted = self.kind in WORK and (self.started is not None or self.status in OPEN)
        usage = ResourceUsage(int(counted), self.wall, self.cpu, storage=size)
        if self.detail is not None and self.detail.usage is not None:
            add_usage(usage, self.detail.usage)
        return usage

    def reopen(self) -> None:
        """Forget its outcome, but not what its attempts so far did."""
        self.status, self.position, self.outcome = "pending", None, None
        self.ended = self.due = None
        detail = self.ensure_detail()
        detail.spared, detail.interruptions, detail.note = self.attempts, 0, None


class Journal:
    def __init__(self, run: str, writer: Writer, calls: Iterable[Call] = ()) -> None:
        self._run = run
        self._writer = writer
        self.calls = {call.number: call for call in calls}
        self.open = {n: call for n, call in self.calls.items() if call.status in OPEN}
        self.stops = [call for call in self.calls.values() if call.kind == "stop"]
        self._number = max(self.calls, default=0)
        self._position = max(
            (max(call.position or 0, call.made_after) for call in self.calls.values()), default=0
        )

    def add(self, kind: Kind, name: str, arguments: bytes | None, made_after: int) -> Call:
        """A new call, which the caller goes on to `write` or `close`."""
        self._number = number = self._number + 1
        call = self.calls[number] = self.open[number] = Call(
            number, kind, name, arguments, made_after
        )
        return call

    def write(self, call: Call) -> None:
        row = CALLS.make(
            (
                self._run,
                call.number,
                call.kind,
                call.name,
                call.arguments,
                call.status,
                call.made_after,
                call.position,
                call.attempts,
                call.started,
                call.ended,
                call.due,
                call.wall,
                call.cpu,
                call.site,
                call.outcome,
                None if call.detail is None else pack(call.detail),
            )
        )
        self._writer.put(CALLS, row)

    def close(self, call: Call, status: Status, outcome: bytes | None, now: float) -> None:
        call.status, call.outcome, call.ended = status, outcome, now
        self.open.pop(call.number, None)
        self.place(call)

    def place(self, call: Call) -> None:
        """Put its outcome next in the order in which the body sees them."""
        if call.kind != "tell":
            self._position = call.position = self._position + 1
        self.write(call)

    def stop(self, reason: StopReason, error: bytes | None, now: float) -> Call:
        call = self.add("stop", reason, None, self._position)
        self.stops.append(call)
        self.close(call, "completed", error, now)
        return call

    def stopped_by(self, reason: StopReason) -> bool:
        return any(stop.name == reason for stop in self.stops)

    def loosen(self, call: Call) -> None:
        call.ensure_detail().loose = True
        call.position = None
        self.write(call)

    def remove(self, call: Call) -> None:
        del self.calls[call.number]
        self.open.pop(call.number, None)
        if call.kind == "stop":
            self.stops.remove(call)
        self._writer.delete(CALLS, self._run, call.number)

    def usage(self) -> ResourceUsage:
        total = ResourceUsage()
        for call in self.calls.values():
            add_usage(total, call.usage())
        return total

    def rewind(self, culprits: Iterable[int], *, stops: bool) -> None:
        """Give fresh attempts to the calls that a retry is about.

        Those are the `culprits`, and the failed steps that no later work was built on. A failure
        that the body worked around stays, or a fallback and the step it replaced would both take
        effect. What the body did after seeing them it may not do again, so that is loosened.
        """
        calls = list(self.calls.values())
        last_work = max((c.made_after for c in calls if c.kind in (*WORK, "op")), default=0)
        blamed = set(culprits)
        reopened = {
            call.number: call.position
            for call in calls
            if call.position is not None
            and (
                call.number in blamed
                or (call.kind == "stop" and stops)
                or (call.kind in WORK and call.status == "failed" and call.position > last_work)
            )
        }
        if not reopened:
            return
        first = min(reopened.values())
        for call in calls:
            later = call.made_after >= first
            withdrawn = call.status == "cancelled" and (call.position or 0) > first
            if call.kind == "stop":
                if stops:
                    self.remove(call)
                continue
            if call.kind == "skip" and later:  # the node may yet run
                self.remove(call)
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
