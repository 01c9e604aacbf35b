"""A question on its way to a run and to its handler, and what the store says of it."""

from collections.abc import Iterator

from msgspec import Struct

from regrow.actors.errors import Conflict
from regrow.actors.mail.delivery import Answer
from regrow.storage.codec import unpack
from regrow.storage.table import Query
from regrow.storage.tables.actors import OnceRow
from regrow.storage.tables.questions import QUESTIONS
from regrow.workflows.store.names import digest
from regrow.workflows.store.reading import Reader


class AskCommand(Struct):
    """The arguments of an "ask" command."""

    name: str
    value: bytes
    key: str | None = None

    def once_key(self) -> str:
        """Under which a run remembers its answer. No signal's key is the same."""
        return digest("question", self.name, self.key)


class TakenQuestion(Struct, array_like=True):
    """The outcome of a body's wait for a question."""

    id: str
    keyed: bool
    value: bytes


def kept_answer(row: OnceRow) -> Answer:
    answer: Answer = unpack(row.answer, f"An answer of run {row.key!r}", Answer)
    return answer


def ended_first(run: str, status: str, name: str) -> Conflict:
    return Conflict(f"Run {run!r} is {status}, so it cannot answer the question {name!r}.")


async def describe_questions(reader: Reader, run: str) -> Iterator[str]:
    """For `explain`."""
    counts = await reader.count(Query(QUESTIONS, [("run", "=", run)]), ("name",))
    queued = await reader.count(
        Query(QUESTIONS, [("run", "=", run), ("call", "=", None)]), ("name",)
    )
    return (
        f"Question {name!r} is {what} ({count:,})."
        for (name,), total in sorted(counts.items())
        for what, count in (
            ("being answered", total - queued.get((name,), 0)),
            ("queued", queued.get((name,), 0)),
        )
        if count > 0
    )
