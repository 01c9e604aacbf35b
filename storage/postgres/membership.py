"""Being a member of a PostgreSQL store: joining, keeping the lease, and owning shards."""

import asyncio
import os
import socket
import time
from collections.abc import Collection
from contextlib import suppress

from regrow.storage.errors import Fenced, StoreError
from regrow.storage.migrations import current_format
from regrow.storage.postgres.link import Link
from regrow.storage.postgres.literals import inline
from regrow.storage.postgres.liveness import NOW, Judge, holder
from regrow.storage.postgres.notices import Notices
from regrow.storage.postgres.server import Server
from regrow.storage.postgres.session import Purpose, Session
from regrow.storage.postgres.statements import OWN_ROW
from regrow.storage.sql import SWEEP, enlisting
from regrow.storage.store import Member
from regrow.storage.tasks import LostTasks

RECONNECT_SECONDS = 0.05


class Membership:
    def __init__(self, server: Server, reading: Link) -> None:
        self.epoch = 0  # kept after leaving, so that a late commit is fenced
        self._process = os.getpid(), socket.gethostname()
        self.notices = Notices()
        self.standbys = False  # whether the server had synchronous ones at the last look
        self._address = address = server.address
        self._link = Link(server, Purpose(), self._prepare)
        self._reading = reading
        self._judge = Judge(address)
        self._keeper: asyncio.Task[None] | None = None
        self._cut = asyncio.Event()
        self._valid_until = 0.0
        self._locking = True  # the others judge this member by its lock as well as its lease
        self._notify = f"NOTIFY {address.channel}, 'members'"

    @property
    def identity(self) -> tuple[int, int, str]:
        """The values for `OWN_ROW`."""
        return self.epoch, *self._process

    def valid(self) -> bool:
        # Not the loop's clock, which may not have been read since the process was paused.
        return time.monotonic() < self._valid_until and (self._link.connected or not self._locking)

    async def close(self) -> None:
        self.notices.stop()
        try:
            await self._stop_keeping()
        finally:
            await self._link.close()

    async def join(self, client: bool) -> int:
        await self._stop_keeping()
        async with self._link.use(self._address.lease) as session:
            await self._remove(session)
            asked = time.monotonic()
            lock = (
                "NULL" if session.pooled else f"pg_advisory_lock({self._address.key}, epoch::int)"
            )
            async with session.transaction():
                # Known before the commit, so that a retry removes it if the answer is lost.
                self.epoch = await session.value(
                    "WITH joined AS (INSERT INTO members "
                    "(pid, host, client, batch, renewed, expires, format) VALUES ($1, $2, $3, 0, "
                    f"{_renewed(session)}, {NOW} + $4, {current_format()}) RETURNING epoch) "
                    f"SELECT epoch, {lock}::text, "
                    f"pg_notify('{self._address.channel}', 'members')::text FROM joined",
                    *self._process,
                    int(client),
                    self._address.lease,
                )
        self._locking = not session.pooled
        self._valid_until = asked + self._address.lease
        self._keeper = asyncio.create_task(self._keep(), name="regrow-lease")
        self._keeper.add_done_callback(LostTasks().note)
        return int(self.epoch)

    async def enlist(self, if_needed: bool) -> None:
        # One at a time, or two could each find that there is no other.
        turn = f"SELECT pg_advisory_xact_lock({self._address.key}, -1)"
        await self._announce(self._link, f"{turn}; {enlisting(self.epoch, if_needed)}")

    async def resign(self) -> None:
        async with self._link.use(self._address.lease) as session:
            await session.write(f"UPDATE members SET client = 1 WHERE {OWN_ROW}", *self.identity)

    async def leave(self) -> None:
        await self._stop_keeping()
        await self._link.run(self._address.lease, self._remove)

    async def _remove(self, session: Session) -> None:
        # On a borrowed session, any such lock is another client's.
        unlock = "" if session.pooled else "SELECT pg_advisory_unlock_all();"
        await session.write(
            f"DELETE FROM members WHERE {inline(OWN_ROW, self.identity)}; {';'.join(SWEEP)};"
            "DELETE FROM receipts WHERE created < now() - interval '7 days';"
            f"{unlock} {self._notify}"
        )

    async def members(self) -> list[Member]:
        rows = await self._reading.read(self._address.lease, self._judge.query)
        if self._keeper is not None and 0 < self._valid_until < time.monotonic():
            self._judge.note_outage()  # such as a standby that holds up every renewal
        self.standbys = any(row["standbys"] for row in rows)
        members = self._judge.members(rows)
        # Finding itself missing is how a process learns that its epoch has gone to another.
        return [m for m in members if m.epoch != self.epoch or (m.pid, m.host) == self._process]

    async def evict(self, epochs: Collection[int]) -> None:
        # Judged again under the row's lock, in case it has just come back.
        await self._announce(
            self._reading,
            f"DELETE FROM members WHERE epoch = ANY({_array(epochs)}) AND {self._judge.gone};"
            f"{';'.join(SWEEP)}",
        )

    async def claim(self, shards: Collection[int]) -> None:
        # The lock on our own row keeps an eviction from missing the shards claimed beside it.
        async with self._link.use(self._address.lease) as session:
            listed = await session.write(
                f"WITH me AS (SELECT epoch FROM members WHERE {OWN_ROW} FOR KEY SHARE), "
                "claimed AS (INSERT INTO owners SELECT unnest($4::bigint[]), epoch FROM me "
                "ON CONFLICT DO NOTHING) SELECT epoch FROM me",
                *self.identity,
                sorted(shards),
            )
        if not listed:
            raise self.fenced()

    async def free(self, shards: Collection[int]) -> None:
        await self._announce(
            self._link,
            f"DELETE FROM owners WHERE epoch = {self.epoch:d} AND shard = ANY({_array(shards)})",
        )

    async def _announce(self, link: Link, change: str) -> None:
        async with link.use(self._address.lease) as session:
            await session.write(f"{change}; {self._notify}")
        if session.pooled:
            self.notices.tell("members")

    def fenced(self) -> Fenced:
        return Fenced(
            f"This process (epoch {self.epoch}) is no longer a member of {self._address.name}."
        )

    async def _prepare(self, session: Session) -> None:
        if self._locking or not session.pooled:
            self._valid_until = 0.0
        session.connection.add_termination_listener(lambda _: self._cut.set())
        if not session.pooled:
            if self._keeper is not None:
                # The server may not have noticed that our last connection is dead.
                listed = f"EXISTS (SELECT FROM members WHERE {inline(OWN_ROW, self.identity)})"
                await session.write(
                    "SELECT pg_terminate_backend(pid) "
                    f"FROM ({holder(self._address, str(self.epoch))}) AS former WHERE {listed};"
                    f"SELECT pg_advisory_lock({self._address.key}, {self.epoch:d}) WHERE {listed}"
                )
            self._locking = True
            await session.connection.add_listener(self._address.channel, self.notices.heard)
        self.notices.tell("mail")  # whatever was announced meanwhile
        self.notices.tell("members")

    async def _keep(self) -> None:
        lease, pause = self._address.lease, RECONNECT_SECONDS
        while True:
            if self.valid():
                with suppress(TimeoutError):
                    async with asyncio.timeout(lease / 4):
                        await self._cut.wait()
            self._cut.clear()
            try:
                async with self._link.use(lease) as session:
                    asked = time.monotonic()
                    listed = await session.write(
                        f"UPDATE members SET renewed = {_renewed(session)}, expires = {NOW} + $4 "
                        f"WHERE {OWN_ROW}",
                        *self.identity,
                        lease,
                    )
            except StoreError:  # the writer reports an outage
                self._judge.note_outage()
                self._cut.set()
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, 0.5)
                continue
            pause = RECONNECT_SECONDS
            self._locking = not session.pooled
            self._valid_until = asked + lease if listed else 0.0
            if not listed:
                self.notices.tell("members")
                return

    async def _stop_keeping(self) -> None:
        keeper, self._keeper = self._keeper, None
        if keeper is not None:
            keeper.cancel()
            await asyncio.wait([keeper])
        self._valid_until = 0.0


def _renewed(session: Session) -> str:
    return "0" if session.pooled else NOW


def _array(numbers: Collection[int]) -> str:
    return f"ARRAY[{','.join(f'{number:d}' for number in numbers)}]::bigint[]"
