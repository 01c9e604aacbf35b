"""Being a member of a PostgreSQL store.

A member is alive while its lease lasts, by the database's clock. One of its connections also
holds an advisory lock, which the server drops when the process is killed, so that the others need
not wait for the lease. The same connection listens for notices.
"""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from regrow.storage.errors import Fenced, StoreError
from regrow.storage.migrations import current_format
from regrow.storage.postgres.address import Address
from regrow.storage.postgres.link import Connection, Link
from regrow.storage.sql import SWEEP, enlisting
from regrow.storage.store import Liveness, Member, Notice

GRACE_SECONDS = 0.4  # for a live member to come back after its connection was cut
RESTART_GRACE_SECONDS = 3  # for all of them to come back after the server was down
RECONNECT_SECONDS = 0.05

_NOW = "extract(epoch FROM clock_timestamp())::float8"
_STARTED = "extract(epoch FROM pg_postmaster_start_time())::float8"
_EXPIRED = f"(expires < {_NOW} AND {_STARTED} + {RESTART_GRACE_SECONDS} < {_NOW})"


class Membership:
    def __init__(self, address: Address, settings: str, reading: Link) -> None:
        self.epoch = 0  # kept after leaving, so that a late commit is fenced
        self.callback: Callable[[Notice], None] | None = None
        self._address = address
        self._link = Link(address, settings, self._prepare)
        self._reading = reading
        self._keeper: asyncio.Task[None] | None = None
        self._cut = asyncio.Event()
        self._valid_until = 0.0
        self._suspects: dict[tuple[int, float], float] = {}
        self._notify = f"NOTIFY {address.channel}, 'members'"
        self._unlocked = (
            f"(pg_try_advisory_xact_lock_shared({address.key}, epoch::int) "
            f"AND (renewed > {_STARTED} OR {_STARTED} + {RESTART_GRACE_SECONDS} < {_NOW}))"
        )

    def valid(self) -> bool:
        # Not the loop's clock, which may not have been read since the process was paused.
        return time.monotonic() < self._valid_until and self._link.connected

    async def close(self) -> None:
        try:
            await self._stop_keeping()
        finally:
            await self._link.close()

    async def join(self, client: bool) -> int:
        await self._stop_keeping()
        async with self._link.use(self._address.lease) as connection:
            await self._remove(connection)
            asked = time.monotonic()
            epoch: int = await connection.fetchval(
                "WITH joined AS (INSERT INTO members "
                "(pid, host, client, batch, renewed, expires, format) "
                f"VALUES ($1, $2, $3, 0, {_NOW}, {_NOW} + $4, {current_format()}) RETURNING epoch) "
                f"SELECT epoch, pg_advisory_lock({self._address.key}, epoch::int)::text, "
                f"pg_notify('{self._address.channel}', 'members')::text FROM joined",
                os.getpid(),
                socket.gethostname(),
                int(client),
                self._address.lease,
            )
        self.epoch = epoch
        self._valid_until = asked + self._address.lease
        self._keeper = asyncio.create_task(self._keep(), name="regrow-lease")
        return self.epoch

    async def enlist(self, if_needed: bool) -> None:
        # One at a time, or two could each find that there is no other.
        async with self._link.use(self._address.lease) as connection:
            await connection.execute(
                f"SELECT pg_advisory_xact_lock({self._address.key}, -1);"
                f"{enlisting(self.epoch, if_needed)}; {self._notify}"
            )

    async def resign(self) -> None:
        async with self._link.use(self._address.lease) as connection:
            await connection.execute("UPDATE members SET client = 1 WHERE epoch = $1", self.epoch)

    async def leave(self) -> None:
        await self._stop_keeping()
        async with self._link.use(self._address.lease) as connection:
            await self._remove(connection)

    async def _remove(self, connection: Connection) -> None:
        await connection.execute(
            f"DELETE FROM members WHERE epoch = {self.epoch:d}; {';'.join(SWEEP)};"
            "DELETE FROM receipts WHERE created < now() - interval '7 days';"
            f"SELECT pg_advisory_unlock_all(); {self._notify}"
        )

    async def members(self) -> list[Member]:
        async with self._reading.use(self._address.lease) as connection:
            rows = await connection.fetch(
                "SELECT pid, host, epoch, client, renewed, "
                "ARRAY(SELECT shard FROM owners WHERE owners.epoch = members.epoch), "
                f"{_EXPIRED}, {self._unlocked} FROM members ORDER BY epoch"
            )
        now, before, members = time.monotonic(), self._suspects, []
        self._suspects = {}
        for pid, host, epoch, client, renewed, shards, expired, unlocked in rows:
            liveness: Liveness = "dead" if expired else "alive"
            if unlocked and not expired:
                # One that came back in between has renewed, and so is a new suspect.
                since = self._suspects[epoch, renewed] = before.get((epoch, renewed), now)
                liveness = "dead" if now - since >= GRACE_SECONDS else "unsure"
            members.append(Member(pid, host, epoch, frozenset(shards), bool(client), liveness))
        return members

    async def evict(self, epochs: Collection[int]) -> None:
        # Judged again under the row's lock, in case it has just come back.
        async with self._reading.use(self._address.lease) as connection:
            await connection.execute(
                f"DELETE FROM members WHERE epoch = ANY({_array(epochs)}) "
                f"AND ({_EXPIRED} OR {self._unlocked}); {';'.join(SWEEP)}; {self._notify}"
            )

    async def claim(self, shards: Collection[int]) -> None:
        # The lock on our own row keeps an eviction from missing the shards claimed beside it.
        async with self._link.use(self._address.lease) as connection:
            listed = await connection.fetchval(
                "WITH me AS (SELECT epoch FROM members WHERE epoch = $1 FOR KEY SHARE), "
                "claimed AS (INSERT INTO owners SELECT unnest($2::bigint[]), epoch FROM me "
                "ON CONFLICT DO NOTHING) SELECT epoch FROM me",
                self.epoch,
                sorted(shards),
            )
        if not listed:
            raise self.fenced()

    async def free(self, shards: Collection[int]) -> None:
        async with self._link.use(self._address.lease) as connection:
            await connection.execute(
                f"DELETE FROM owners WHERE epoch = {self.epoch:d} "
                f"AND shard = ANY({_array(shards)}); {self._notify}"
            )

    def fenced(self) -> Fenced:
        return Fenced(
            f"This process (epoch {self.epoch}) is no longer a member of {self._address.name}."
        )

    def _tell(self, notice: Notice) -> None:
        if self.callback is not None:
            self.callback(notice)

    def _heard(self, connection: Any, pid: int, channel: str, payload: object) -> None:
        self._tell("mail" if payload == "mail" else "members")

    async def _prepare(self, connection: Connection) -> None:
        self._valid_until = 0.0
        connection.add_termination_listener(lambda _: self._cut.set())
        if self._keeper is not None:
            # The server may not have noticed that our last connection is dead.
            key = self._address.key
            await connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' "
                f"AND (classid, objid, objsubid) = ({key}, {self.epoch:d}, 2) AND granted "
                "AND mode = 'ExclusiveLock' AND database = "
                "(SELECT oid FROM pg_database WHERE datname = current_database());"
                f"SELECT pg_advisory_lock({key}, {self.epoch:d})"
            )
        await connection.add_listener(self._address.channel, self._heard)
        self._tell("mail")  # whatever was announced meanwhile
        self._tell("members")

    async def _keep(self) -> None:
        lease, pause = self._address.lease, RECONNECT_SECONDS
        while True:
            if self.valid():
                with suppress(TimeoutError):
                    async with asyncio.timeout(lease / 4):
                        await self._cut.wait()
            self._cut.clear()
            try:
                async with self._link.use(lease) as connection:
                    asked = time.monotonic()
                    listed = await connection.fetchval(
                        f"UPDATE members SET renewed = {_NOW}, expires = {_NOW} + $2 "
                        "WHERE epoch = $1 RETURNING true",
                        self.epoch,
                        lease,
                    )
            except StoreError:  # the writer reports an outage
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, 0.5)
                continue
            pause = RECONNECT_SECONDS
            self._valid_until = asked + lease if listed else 0.0
            if not listed:
                self._tell("members")
                return

    async def _stop_keeping(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper is not None:
            keeper.cancel()
            await asyncio.wait([keeper])
        self._valid_until = 0.0


def _array(numbers: Collection[int]) -> str:
    return f"ARRAY[{','.join(f'{number:d}' for number in numbers)}]::bigint[]"
