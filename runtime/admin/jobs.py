"""The audit records of a *job*, which is one command to all that match a filter.

A job has a record of its own, and one for each command that it gave. Those are found by their ids,
which hold the job's id and their number in it, and sort after all other records.
"""

from regrow.runtime.inspection.processes import new_id
from regrow.storage.store import Store
from regrow.storage.table import Condition, Query
from regrow.storage.tables.operations import AUDIT

JOB_ID = "^all-[0-9a-f]{20}$"
_MEMBER = "of-"
NOT_IN_A_JOB: Condition = ("id", "<", _MEMBER)


def new_job_id() -> str:
    return f"all-{new_id()[:20]}"


def member_id(job: str, number: int) -> str:
    """It ends at random, as it is also the id of a message, and a batch may be tried twice."""
    return f"{_MEMBER}{job}-{number:016}-{new_id()[:8]}"


def members_of(job: str) -> list[Condition]:
    return [("id", ">", f"{_MEMBER}{job}-"), ("id", "<", f"{_MEMBER}{job}.")]


def is_member(record: str, job: str) -> bool:
    return record.startswith(f"{_MEMBER}{job}-")


async def last_number(store: Store, job: str) -> int:
    """How many commands the job has stored."""
    query = Query(AUDIT, members_of(job), ("id",), True, limit=1, without=AUDIT.names[1:])
    return max((int(row.id.split("-")[-2]) for row in await store.select(query)), default=0)
