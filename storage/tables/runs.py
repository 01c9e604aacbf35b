"""What workflows keep: runs, their journals and signals, cached results and past durations."""

from typing import NamedTuple

from regrow.storage.table import Table


class RunRow(NamedTuple):
    id: str
    shard: int
    workflow: str
    version: int
    status: str
    awake: int  # 1 if a start-up must look at it; otherwise a letter or a stored timer wakes it
    generation: int
    parent: str | None
    created: float
    started: float | None  # when it got its place under the workflow's `concurrency`
    updated: float
    ended: float | None
    deadline: float
    input: bytes
    outcome: bytes | None  # the result, or the error that ended it or has it stuck
    detail: bytes
    structure: bytes | None  # a graph's nodes and edges
    baggage: bytes | None
    nonce: str | None = None  # sets its steps' keys apart from an earlier run's of the same id
    group: str | None = None
    priority: int | None = None  # None stands for 0
    labels: str | None = None  # a JSON object
    due: float | None = None  # the end of its `delay`, until that has come
    permit: str | None = None  # the id of its permit of the workflow's `limits`
    limits: str | None = None  # their names, until that is granted


class LabelRow(NamedTuple):
    """One of a run's labels, or its group, in the index by which runs are found."""

    run: str
    name: str
    label: str  # name and value in one, since PostgreSQL misjudges how common a pair of columns is
    created: float  # the run's


class HoldRow(NamedTuple):
    """A body has dealt with another run and may ask for it again, so that run is not pruned."""

    run: str
    holder: str
    generation: int  # of the holder


class CallRow(NamedTuple):
    """One recorded call of a run's body, or an order to stop it."""

    run: str
    number: int
    kind: str
    name: str
    arguments: bytes | None
    status: str
    made_after: int  # the position of the last outcome that the body had seen
    position: int | None  # the order in which the body sees outcomes
    attempts: int
    started: float | None
    ended: float | None
    due: float | None  # the end of a sleep, a wait or a back-off
    wall: float
    cpu: float | None
    site: str | None  # file:line
    outcome: bytes | None
    detail: bytes | None


class CallChangesRow(NamedTuple):
    """What one commit changed in a run's journal. It overrides `calls`, until it is moved there."""

    run: str
    number: int  # rises with each row
    changes: bytes  # a list of them, in the forms that `workflows/store/call_rows.py` reads


class SignalRow(NamedTuple):
    """A signal that no wait has taken yet."""

    run: str
    number: int
    name: str
    value: bytes
    plain: int  # 1 if it came as JSON, and is yet to be converted to the signal's type
    sent: float
    audit: str | None  # its audit record, if an operator sent it


class CacheRow(NamedTuple):
    digest: str  # of the step's name and arguments
    step: str
    result: bytes
    created: float
    expires: float


class DurationRow(NamedTuple):
    step: str
    seconds: float  # a moving average over its completed attempts


RUNS = Table(
    "runs",
    RunRow,
    indexes=(
        ("created", "id"),
        ("status", "created", "id"),
        ("workflow", "created", "id"),
        ("awake", "id"),
        ("ended",),
    ),
)
LABELS = Table("run_labels", LabelRow, key=2, indexes=(("label", "created", "run"),))
HOLDS = Table("run_holds", HoldRow, key=2, indexes=(("holder",),))
CALLS = Table("calls", CallRow, key=2)
CALL_CHANGES = Table("call_changes", CallChangesRow, key=2)
SIGNALS = Table("signals", SignalRow, key=2)
CACHE = Table("step_cache", CacheRow, indexes=(("expires",),))
DURATIONS = Table("step_durations", DurationRow)

TABLES = (RUNS, LABELS, HOLDS, CALLS, CALL_CHANGES, SIGNALS, CACHE, DURATIONS)
