"""A run's open questions: those that it has not answered yet, and those that its body waits for."""

from datetime import datetime
from typing import Any

from msgspec import Struct

from regrow.runtime.inspection.report import shown
from regrow.storage.table import Condition, Query
from regrow.storage.tables.questions import QUESTIONS
from regrow.workflows.store.journal import OPEN
from regrow.workflows.store.kinds import of_kind
from regrow.workflows.store.reading import Reader, read_calls
from regrow.workflows.store.wording import as_datetime


class UnansweredQuestion(Struct):
    name: str
    asked: datetime
    taken: bool  # its handler has begun; otherwise it is queued
    value: Any


class AwaitedQuestion(Struct):
    name: str
    site: str | None
    until: datetime | None


class OpenQuestions(Struct):
    total: int  # of the unanswered, of which the list has the earliest
    unanswered: list[UnansweredQuestion]
    awaited: list[AwaitedQuestion]


async def open_questions(
    reader: Reader, run: str, *, limit: int = 100, largest: int | None = None
) -> OpenQuestions:
    """A value of over `largest` bytes is left out."""
    its: list[Condition] = [("run", "=", run)]
    rows = await reader.select(Query(QUESTIONS, its, ("number",), limit=limit, without=("askers",)))
    total = len(rows) if len(rows) < limit else (await reader.count(Query(QUESTIONS, its)))[()]
    waits = of_kind(lambda kind: kind.takes_question)
    calls = await read_calls(reader, run, waits, ("status", "in", [*OPEN]))
    return OpenQuestions(
        total,
        [
            UnansweredQuestion(
                row.name, as_datetime(row.asked), row.call is not None, shown(row.value, largest)
            )
            for row in rows
        ],
        [
            AwaitedQuestion(
                call.name, call.site, None if call.due is None else as_datetime(call.due)
            )
            for call in calls
            if not call.loose
        ],
    )
