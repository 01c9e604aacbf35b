"""The questions that runs have been asked. An answer that has a key is kept in `once`."""

from typing import NamedTuple

from regrow.storage.table import Table


class QuestionRow(NamedTuple):
    """A question that has no answer yet."""

    run: str
    number: int  # orders it among the run's questions and signals
    name: str
    id: str  # a digest of its name and key, or else the id of the message that brought it
    keyed: int  # 1 if its answer is to be kept for a repeat
    asked: float
    call: int | None  # the call that took it; None while it is queued
    value: bytes
    askers: bytes  # the return addresses of those who wait for its answer


QUESTIONS = Table("questions", QuestionRow, key=2)

TABLES = (QUESTIONS,)
