"""All that is stored of a run. Pruning and `delete` both go by this."""

from typing import Any

from regrow.storage.table import Table
from regrow.storage.tables.actors import ONCE, STATES
from regrow.storage.tables.questions import QUESTIONS
from regrow.storage.tables.runs import CALL_CHANGES, CALLS, HOLDS, LABELS, RUNS, SIGNALS
from regrow.storage.tables.streams import STREAM_ITEMS, STREAMS
from regrow.storage.writer import Writer
from regrow.workflows.store.names import RUN, step_states

# The tables whose key begins with a run's id, but for its own row and the holds of others on it.
_CONTENTS: tuple[Table[Any], ...] = (
    LABELS,
    CALLS,
    CALL_CHANGES,
    SIGNALS,
    QUESTIONS,
    STREAMS,
    STREAM_ITEMS,
)


def remove_run(writer: Writer, id: str) -> None:
    """Delete the rows of one run. Each of its children is a run of its own."""
    writer.delete(RUNS, id)
    writer.delete(HOLDS, id)
    remove_contents(writer, id)


def remove_contents(writer: Writer, id: str) -> None:
    """Delete all that a new run of this id could take for its own."""
    for table in _CONTENTS:
        writer.delete(table, id)
    writer.delete(ONCE, RUN, id)
    writer.delete(STATES, step_states(id))
