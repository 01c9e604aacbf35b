"""All that is stored of a run. Pruning and `delete` both go by this."""

from typing import Any

from regrow.storage.table import Table
from regrow.storage.tables.actors import ONCE, STATES
from regrow.storage.tables.questions import QUESTIONS
from regrow.storage.tables.runs import CALL_CHANGES, CALLS, HOLDS, LABELS, RUNS, SIGNALS
from regrow.storage.tables.streams import STREAM_ITEMS, STREAMS
from regrow.storage.writer import Writer
from regrow.workflows.store.names import RUN, step_states

# The tables whose key begins with a run's id.
BY_RUN: tuple[Table[Any], ...] = (
    RUNS,
    LABELS,
    HOLDS,
    CALLS,
    CALL_CHANGES,
    SIGNALS,
    QUESTIONS,
    STREAMS,
    STREAM_ITEMS,
)


def remove_run(writer: Writer, id: str) -> None:
    """Delete the rows of one run. Each of its children is a run of its own."""
    for table in BY_RUN:
        writer.delete(table, id)
    writer.delete(ONCE, RUN, id)
    writer.delete(STATES, step_states(id))
