"""Which processes have the store open, and which of them owns each shard.

These belong to the running processes and not to the data, so a backup or a copy leaves them out.
"""

from typing import Any, NamedTuple

from regrow.storage.table import Table


class MemberRow(NamedTuple):
    epoch: int
    pid: int
    host: str
    client: int
    batch: int  # PostgreSQL: the last batch applied
    renewed: float  # PostgreSQL: by the database's clock, or 0 for a member that holds no lock
    expires: float  # PostgreSQL: the end of its lease
    format: int  # of its release. An earlier one does not give it, and so cannot join


class OwnerRow(NamedTuple):
    shard: int
    epoch: int


class SnapshotRow(NamedTuple):
    """What a process answered when it was last asked to show itself."""

    epoch: int
    request: str  # the id of the letter that asked
    snapshot: bytes


MEMBERS = Table("members", MemberRow, serial=True)
OWNERS = Table("owners", OwnerRow)
SNAPSHOTS = Table("snapshots", SnapshotRow)

TABLES: tuple[Table[Any], ...] = (MEMBERS, OWNERS, SNAPSHOTS)
