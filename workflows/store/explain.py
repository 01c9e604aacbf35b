"""Why a run stands where it does, in words, from its rows alone."""

from collections.abc import Iterator

from regrow.storage.codec import describe_error
from regrow.storage.errors import EncodingError
from regrow.storage.table import Query
from regrow.storage.tables.runs import SIGNALS, RunRow
from regrow.workflows.store.journal import OPEN, Call
from regrow.workflows.store.kinds import ATTEMPT, STOP, of_kind
from regrow.workflows.store.questions import describe_questions
from regrow.workflows.store.reading import Reader, detail_of, error_text, read_calls, read_run
from regrow.workflows.store.records import FINAL, RunDetail
from regrow.workflows.store.wording import limits_in_words, moment

_MOST_SHOWN = 20  # of each kind of line
_STOPS = {
    "cancel": "It has been cancelled.",
    "deadline": "It is past its deadline.",
    "limit": "It is past a limit.",
}


async def explain(reader: Reader, id: str) -> str:
    row = await read_run(reader, id, ("input", "structure", "baggage"))
    lines = [
        f"Run {id!r} of {row.workflow} is {row.status}, since {moment(row.ended or row.updated)}."
    ]
    if row.outcome is not None and row.status != "completed":
        lines += _cause(row.outcome)
    try:
        detail = detail_of(row)
        calls = await read_calls(reader, id, ("status", "in", [*OPEN, "failed"]))
        stops = await read_calls(reader, id, of_kind(lambda kind: kind.launch is STOP))
    except EncodingError as error:
        return "\n".join([*lines, str(error)])
    if row.status not in FINAL:
        lines += _waits_for(row, detail)
        lines += [_STOPS[stop.name] for stop in stops if stop.name in _STOPS]
        lines += _some([c for c in calls if c.status in OPEN and not c.loose], "calls are open")
        queued = await reader.count(Query(SIGNALS, [("run", "=", id)]), ("name",))
        lines += [f"Signal {name!r} is queued ({n:,})." for (name,), n in sorted(queued.items())]
        lines += await describe_questions(reader, id) if detail.asked else ()
        lines.append(f"Its deadline is {moment(row.deadline)}.")
    if row.status != "completed":
        lines += _some([call for call in calls if call.status == "failed"], "calls have failed")
    if row.status in FINAL and detail.undone:
        lines.append("Its undo actions have run.")
    for note in detail.notes[-_MOST_SHOWN:]:
        lines.append(f"{moment(note.time)}: {note.action}{f' ({note.text})' if note.text else ''}")
    return "\n".join(lines)


def _cause(outcome: bytes) -> list[str]:
    kind, message, traceback = describe_error(outcome)
    if not kind.startswith("Run"):
        return [f"It was rejected with {error_text(outcome)}"]
    # A stuck body's own traceback shows the line to fix.
    if kind == "RunStuck" and traceback.startswith("Traceback"):
        return [
            message,
            traceback.partition("\nThe above exception was the direct cause")[0].strip(),
        ]
    return [message]


def _waits_for(row: RunRow, detail: RunDetail) -> Iterator[str]:
    if row.due is not None:
        yield f"It is delayed until {moment(row.due)}."
    if detail.waits_for is not None:
        yield f"It waits for {detail.waits_for}."
    elif row.limits is not None:
        yield f"It waits for {limits_in_words(row.limits)}."
    elif row.status == "pending" and row.due is None:
        yield f"It waits for a slot under the concurrency of {row.workflow}."
    if row.status == "paused":
        yield "It waits for resume()." if detail.paused else "It waits for its parent's resume()."


def _some(calls: list[Call], what: str) -> Iterator[str]:
    for call in calls[:_MOST_SHOWN]:
        yield describe(call)
        for failure in call.failures:
            where = f" (raised at {failure.site})" if failure.site else ""
            yield f"  Attempt {failure.attempt} at {moment(failure.ended)}: {failure.error}{where}"
    if len(calls) > _MOST_SHOWN:
        yield f"{len(calls) - _MOST_SHOWN:,} more {what}."


def describe(call: Call) -> str:
    """One sentence on a call that is open or has failed."""
    where = f" at {call.site}" if call.site else ""
    until = f", until {moment(call.due)}" if call.due is not None else ""
    detail, name, kind = call.detail, call.name, call.kind
    if call.status == "failed":
        if kind.launch is ATTEMPT and call.failures:
            return f"Step {name}{where} failed."
        is_wait = kind.takes_signal or kind.takes_question
        return f"{'The wait for ' * is_wait}{name}{where}: {error_text(call.outcome)}"
    if detail is not None and detail.child is not None:
        return f"It waits for child run {detail.child!r} of {name}{where}: {detail.child_status}."
    if kind.launch is not ATTEMPT:
        return kind.waiting.format(name=name, where=where, until=until)
    if call.status == "running":
        began = (detail and detail.began) or call.started or 0.0
        return f"Step {name}{where} is on attempt {call.attempts}, since {moment(began)}."
    if call.due is not None:
        return f"Step {name}{where} backs off{until}."
    if detail is not None and detail.note is not None:
        return f"Step {name}{where} waits for {detail.note}."
    return f"Step {name}{where} waits to start."
