"""Which members of a PostgreSQL store are alive.

A member is alive while its lease lasts, by the database's clock. One that has a session of its own
also holds an advisory lock, which the server drops when the process is killed, so that the others
need not wait for the lease. One that holds no lock says so by leaving `renewed` at 0.
"""

import time
from typing import Any

from regrow.storage.postgres.address import Address
from regrow.storage.store import Liveness, Member

GRACE_SECONDS = 0.4  # for a live member to come back after its connection was cut
RESTART_GRACE_SECONDS = 3  # for all of them to come back after the server was down

NOW = "extract(epoch FROM clock_timestamp())::float8"
_STARTED = "extract(epoch FROM pg_postmaster_start_time())::float8"
_SETTLED = f"{_STARTED} + {RESTART_GRACE_SECONDS} < {NOW}"


def holder(address: Address, epoch: str) -> str:
    """Selects the backend that holds the lock of the member `epoch`."""
    return (
        "SELECT pg_locks.pid FROM pg_locks WHERE locktype = 'advisory' AND granted "
        f"AND (classid, objid::bigint, objsubid) = ({address.key}, {epoch}, 2) "
        "AND mode = 'ExclusiveLock' "
        "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    )


class Judge:
    def __init__(self, address: Address) -> None:
        expired = f"(expires < {NOW} AND {_SETTLED})"
        # A standby does not see the primary's locks.
        unlocked = (
            "(renewed > 0 AND NOT pg_is_in_recovery() "
            f"AND pg_try_advisory_xact_lock_shared({address.key}, epoch::int) "
            f"AND (renewed > {_STARTED} OR {_SETTLED}))"
        )
        self.gone = f"({expired} OR {unlocked})"
        self.query = (
            "SELECT pid, host, epoch, client, renewed, "
            "ARRAY(SELECT shard FROM owners WHERE owners.epoch = members.epoch), "
            f"{expired}, {unlocked}, "
            "current_setting('synchronous_standby_names') <> '' AS standbys "
            "FROM members ORDER BY epoch"
        )
        self._suspects: dict[tuple[int, float], float] = {}
        self._lenient_until = 0.0

    def note_outage(self) -> None:
        """What cut off this process, such as a failover, has most likely cut off the others."""
        self._lenient_until = time.monotonic() + RESTART_GRACE_SECONDS

    def members(self, rows: list[Any]) -> list[Member]:
        """What the rows of `query` mean, beside those seen before."""
        now, before, members = time.monotonic(), self._suspects, []
        self._suspects = {}
        for pid, host, epoch, client, renewed, shards, expired, unlocked, _ in rows:
            liveness: Liveness = "dead" if expired else "alive"
            if unlocked and not expired:
                # One that came back in between has renewed, and so is a new suspect.
                since = self._suspects[epoch, renewed] = before.get((epoch, renewed), now)
                liveness = "dead" if now - since >= GRACE_SECONDS else "unsure"
            if liveness == "dead" and now < self._lenient_until:
                liveness = "unsure"
            members.append(Member(pid, host, epoch, frozenset(shards), bool(client), liveness))
        return members
