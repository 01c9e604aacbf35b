"""What happened in a simulation, in order, for a person to read."""

from collections import deque
from collections.abc import Callable, Iterator

from regrow.actors.events import ActorEvent
from regrow.actors.mail.delivery import path_of
from regrow.storage.batch import Batch
from regrow.storage.tables.actors import INBOX, MAIL, STATES
from regrow.storage.tables.runs import CALL_CHANGES, CALLS, RUNS, SIGNALS
from regrow.storage.tables.topics import EVENTS, SUBSCRIPTIONS
from regrow.workflows.execution.observing import RunEvent

KEPT_LINES = 200
LONGEST_LINE = 200


class Timeline:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._lines: deque[tuple[float, str]] = deque(maxlen=KEPT_LINES)
        self._count = 0

    def note(self, text: str) -> None:
        self._count += 1
        self._lines.append((self._now(), text))

    def note_actor(self, event: ActorEvent) -> None:
        text = f"{event.path} {event.kind.replace('_', ' ')}"
        if event.message is not None:
            text += f" in {event.message}"
        if event.reason is not None:
            text += f": {event.reason}"
        self.note(text + _cause(event.error))

    def note_run(self, event: RunEvent) -> None:
        verb = "started" if event.kind.endswith("started") else event.status
        if event.step is None:
            text = f"run {event.run} of {event.workflow} {verb}"
        else:
            text = f"run {event.run}: step {event.step} {verb} (attempt {event.attempt})"
        self.note(text + _cause(event.error))

    def note_commit(self, batch: Batch) -> None:
        self.note(f"commit: {', '.join(dict.fromkeys(_contents(batch))) or 'bookkeeping'}")

    def __str__(self) -> str:
        lines = [f"  {_clock(time):>16}  {_printable(text)}" for time, text in self._lines]
        if left_out := self._count - len(lines):
            lines.insert(0, f"  ({left_out} earlier events are left out)")
        return "\n".join(lines) or "  (nothing happened)"


def _contents(batch: Batch) -> Iterator[str]:
    for changes in batch.changes.values():
        table, rows = changes.table, [*changes.puts(), *changes.appended]
        if table in (RUNS, CALLS, CALL_CHANGES, SIGNALS):
            yield from (f"run {key[0]}" for key in (*changes.rows, *changes.patches))
        elif table is STATES:
            yield from (f"state of {path_of(row.kind, row.key)}" for row in rows)
        elif table in (MAIL, INBOX):
            for row in rows:
                if not row.kind.startswith("@"):  # regrow's own stored messages would only confuse
                    what = "timer" if getattr(row, "due", 0) else "mail"
                    yield f"{what} for {path_of(row.kind, row.key)}"
        elif table is EVENTS:
            yield from (f"{row.type} on topic {row.topic}" for row in rows)
        elif table is SUBSCRIPTIONS:
            yield from (f"subscription {row.name} at {row.position}" for row in rows)


def _cause(error: BaseException | None) -> str:
    if error is None:
        return ""
    try:
        return f": {type(error).__name__}: {error}".removesuffix(": ")
    except Exception:
        return f": {type(error).__name__}"


def _clock(time: float) -> str:
    minutes, milliseconds = divmod(round(time * 1000), 60_000)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days}d ' if days else ''}{hours:02}:{minutes:02}:{milliseconds / 1000:06.3f}"


def _printable(text: str) -> str:
    if len(text) > LONGEST_LINE:
        text = text[: LONGEST_LINE - 3] + "..."
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
