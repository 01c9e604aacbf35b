"""Everything that is done on one SQLite connection. These calls block."""

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any, TypeVar

from regrow.storage.batch import Batch, Changes, escape
from regrow.storage.errors import BatchRefused, Fenced, StoreUnavailable
from regrow.storage.migrations import current_format
from regrow.storage.sql import SQLITE, SWEEP, enlisting
from regrow.storage.sqlite import statements
from regrow.storage.sqlite.errors import busy, code_of
from regrow.storage.sqlite.files import StoreFiles
from regrow.storage.sqlite.locks import WriteLock
from regrow.storage.store import Member
from regrow.storage.table import Key, Query, Row, Table

LOCK_WAIT_SECONDS = 1.0  # then the caller hears of it, and may try again or give up
WAL_LIMIT_BYTES = 16 << 20
WAL_REUSED_BYTES = 4 << 20  # about here SQLite checkpoints, and writes its log again from the top
FEW_ROWS = 16  # a commit this small costs little more than its fsync
COMPACT_PAGES = 512  # a few milliseconds of holding the write lock
HEAVY_ROW_BYTES = 8192

T = TypeVar("T")


def _pauses() -> Iterator[bool]:
    """Sleeps between tries at a lock, until it is time to give up.

    SQLite's own wait backs off to 100 ms, and so starves beside a process that never pauses.
    """
    deadline, pause = time.monotonic() + LOCK_WAIT_SECONDS, 0.0002
    while time.monotonic() <= deadline:
        time.sleep(pause)
        yield True
        pause = min(pause * 1.1, 0.005)


class Database:
    def __init__(
        self, connection: sqlite3.Connection, name: str, files: StoreFiles | None = None
    ) -> None:
        self.connection = connection
        self.name = name
        self.files = files
        self._wal = None if files is None else files.log
        self._rows_written = 0
        self._unchecked_bytes = 0
        self._padded_bytes = 0
        self._displaced = self._checkpointed = False

    @property
    def write_lock(self) -> WriteLock | None:
        return None if self.files is None else self.files.write_lock

    def close(self) -> None:
        if self.files is None:
            self.connection.close()
        else:
            self.files.close(self.connection)

    def execute_waiting(self, sql: str, values: Sequence[Any] = ()) -> int:
        """Run a statement that needs a lock, and return how many rows it changed."""
        pauses = None
        while True:
            try:
                return self.connection.execute(sql, values).rowcount
            except sqlite3.OperationalError as error:
                pauses = pauses or _pauses()
                if code_of(error) != sqlite3.SQLITE_BUSY or not next(pauses, False):
                    raise

    def exclusively(self, job: Callable[..., T], *args: object) -> T:
        """Do `job` under the write lock, which is kept for as long as a transaction is open.

        It returns only if the next process to open the store will find what `job` wrote.
        """
        if (files := self.files) is None:
            return job(self, *args)
        lock = files.write_lock
        if lock and not lock.acquire() and not any(lock.acquire() for _ in _pauses()):
            raise busy()
        try:
            if self._displaced or not files.holding:  # else the look afterwards will do
                self.require_in_place()
            result = job(self, *args)
            if not files.surely_in_place():
                self.require_in_place()
            return result
        finally:
            if lock and not self.connection.in_transaction:
                lock.release()

    def require_in_place(self) -> None:
        if (files := self.files) is None or (gone := files.displaced()) is None:
            self._displaced = self._checkpointed = False
            return
        self._displaced = True
        if files.write_lock and gone != files.index and not self._checkpointed:
            # Through the open descriptors, what was confirmed can still reach the database. And
            # an empty log cannot damage whatever has taken the database's place.
            with suppress(sqlite3.Error):
                self._checkpointed = self._empty_wal()
        raise StoreUnavailable(
            f"The store {self.name} cannot be used: {gone} was deleted, renamed or replaced while "
            "it was open. Stop every process on the store, see that the right database is at that "
            "path, and start them again."
        )

    def begin(self) -> None:
        self.execute_waiting("BEGIN IMMEDIATE")

    def finish(self) -> None:
        self.execute_waiting("COMMIT")

    def roll_back(self) -> None:
        if self.connection.in_transaction:  # some errors have rolled it back already
            self.connection.execute("ROLLBACK")

    def abandon(self) -> None:
        """End a transaction that spans several jobs, and give up the write lock that it kept."""
        self.roll_back()
        if self.write_lock is not None:
            self.write_lock.release()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        self.begin()
        try:
            yield self.connection
            self.finish()
        finally:
            self.roll_back()

    def value(self, sql: str) -> Any:
        return self.connection.execute(sql).fetchall()[0][0]

    def format(self) -> int:
        return int(self.value("PRAGMA user_version"))

    def commit(self, batch: Batch, epoch: int) -> None:
        if batch.receipt:
            return
        # A cached statement keeps a copy of what was last bound to it, so large values all go
        # through the one for a single row.
        heavy = batch.size > batch.rows * HEAVY_ROW_BYTES
        most = 1 if heavy else statements.most_values(self._rows_written)
        try:
            try:
                self._apply(batch.changes.values(), epoch, most, pad=batch.rows <= FEW_ROWS)
            except UnicodeEncodeError:
                self._apply(batch.escaped(), epoch, most, pad=False)
        except (
            OverflowError,
            sqlite3.DataError,
            sqlite3.IntegrityError,
            sqlite3.InterfaceError,
            sqlite3.ProgrammingError,
        ) as error:
            raise BatchRefused(f"The store {self.name} refused a value: {error}.") from error
        batch.receipt = 1
        self._rows_written += batch.rows
        self._bound_wal(batch.size + batch.rows * 4096)

    def _apply(self, changed: Iterable[Changes], epoch: int, most: int, *, pad: bool) -> None:
        """Each statement is fenced, so the fence needs a look only if none changed a row."""
        pad = pad and self._wal_has_grown()
        rest = statements.writing(changed, most, epoch)
        first = [*islice(rest, 2)]
        # Most commits put rows in one table. A lone statement is a transaction by itself, and has
        # to win back the GIL once, not three times.
        if epoch and len(first) == 1 and not pad:
            if not self.execute_waiting(*first[0]):
                self._fence(epoch)
            return
        self.begin()
        try:
            if pad:
                self._pad_wal()
            if not self._execute(chain(first, rest)):
                self._fence(epoch)
            self.finish()
        finally:
            self.roll_back()

    def _execute(self, work: Iterable[statements.Statement]) -> int:
        """Return how many rows were changed."""
        return sum(self.connection.execute(sql, values).rowcount for sql, values in work)

    def _fence(self, epoch: int) -> None:
        sql = "SELECT 1 FROM members WHERE epoch = ?"
        if epoch and not self.connection.execute(sql, (epoch,)).fetchall():
            raise Fenced(f"This process (epoch {epoch}) is no longer a member of {self.name}.")

    def _wal_has_grown(self) -> bool:
        if self.files is None or self._padded_bytes >= WAL_REUSED_BYTES:
            return False
        try:
            return self.files.log_size() != self._padded_bytes
        except OSError:
            return False

    def _pad_wal(self) -> None:
        """Double a young log with zeros, which SQLite ignores. Call it under the write lock.

        An fsync takes twice as long when the file has grown, as it would at every commit.
        """
        assert self._wal is not None
        with suppress(OSError), open(self._wal, "ab") as log:
            size = log.tell()
            self._padded_bytes = max(size, min(2 * size, WAL_REUSED_BYTES))
            log.write(bytes(self._padded_bytes - size))

    def _bound_wal(self, written: int) -> None:
        """SQLite restarts its log only at a moment with no reader, so make one if none came."""
        self._unchecked_bytes += written
        if self._wal is None or self._unchecked_bytes < WAL_LIMIT_BYTES // 4:
            return
        self._unchecked_bytes = 0
        with suppress(OSError, sqlite3.Error):  # the commit stands, whatever happens here
            if os.stat(self._wal).st_size > WAL_LIMIT_BYTES:
                self._empty_wal()

    def _empty_wal(self) -> bool:
        """Move the log into the database. False if a reader was in the way."""
        self._padded_bytes = 0
        self.value("PRAGMA busy_timeout = 20")
        try:
            return not self.value("PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            self.value("PRAGMA busy_timeout = 0")

    def get(self, table: Table[Row], keys: Sequence[Key]) -> list[Row | None]:
        try:
            return statements.read(self.connection, table, keys) if keys else []
        except UnicodeEncodeError:
            return statements.read(self.connection, table, [escape(key) for key in keys])
        except sqlite3.OperationalError as error:
            with self._despite_bad_text(error):
                return self.get(table, keys)

    def select(self, query: Query[Row]) -> list[Row]:
        try:
            rows = self.connection.execute(*SQLITE.select(query)).fetchall()
        except sqlite3.OperationalError as error:
            with self._despite_bad_text(error):
                return self.select(query)
        return list(map(query.table.make, rows))

    @contextmanager
    def _despite_bad_text(self, error: sqlite3.OperationalError) -> Iterator[None]:
        """One changed bit turns a blob into text, which must not hide the rows read with it."""
        if "decode to UTF-8" not in str(error) or self.connection.text_factory is not str:
            raise error
        self.connection.text_factory = lambda raw: raw.decode(errors="replace")
        try:
            yield
        finally:
            self.connection.text_factory = str

    def count(self, query: Query[Any], by: Sequence[str]) -> dict[Key, int]:
        rows = self.connection.execute(*SQLITE.count(query, by)).fetchall()
        return {row[:-1]: row[-1] for row in rows}

    def join(self, host: str, client: bool, former: int, register: Callable[[int], None]) -> int:
        with self.transaction() as connection:
            self.delete_members([former])
            epoch = connection.execute(
                "INSERT INTO members VALUES (NULL, ?, ?, ?, 0, 0, 0, ?)",
                (os.getpid(), host, client, current_format()),
            ).lastrowid
            assert epoch is not None
            register(epoch)  # before anyone can see the row and take its owner for dead
        return epoch

    def enlist(self, epoch: int, if_needed: bool) -> None:
        with self.transaction() as connection:
            connection.execute(enlisting(epoch, if_needed))

    def resign(self, epoch: int) -> None:
        with self.transaction() as connection:
            connection.execute("UPDATE members SET client = 1 WHERE epoch = ?", (epoch,))

    def remove(self, epochs: Collection[int]) -> None:
        with self.transaction():
            self.delete_members(epochs)

    def delete_members(self, epochs: Collection[int]) -> None:
        self.connection.executemany("DELETE FROM members WHERE epoch = ?", [(e,) for e in epochs])
        for sql in SWEEP:
            self.connection.execute(sql)

    def members(self, alive: Callable[[int], bool]) -> list[Member]:
        rows = self.connection.execute(
            "SELECT pid, host, epoch, client, "
            "(SELECT group_concat(shard) FROM owners WHERE owners.epoch = members.epoch) "
            "FROM members ORDER BY epoch"
        ).fetchall()
        return [
            Member(
                pid,
                host,
                epoch,
                frozenset(map(int, shards.split(",")) if shards else ()),
                bool(client),
                "alive" if alive(epoch) else "dead",
            )
            for pid, host, epoch, client, shards in rows
        ]

    def claim(self, shards: Collection[int], epoch: int) -> None:
        rows = ",".join(f"({shard:d}, {epoch:d})" for shard in shards)
        with self.transaction() as connection:
            self._fence(epoch)
            if rows:
                connection.execute(f"INSERT OR IGNORE INTO owners VALUES {rows}")

    def free(self, shards: Collection[int], epoch: int) -> None:
        numbers = ",".join(f"{shard:d}" for shard in shards)
        with self.transaction() as connection:
            connection.execute(
                f"DELETE FROM owners WHERE epoch = ? AND shard IN ({numbers})", (epoch,)
            )

    def begin_reading(self) -> None:
        """For the rest of this connection's life.

        SQLite's own lock keeps the view only until this process closes a descriptor of the index.
        """
        if (files := self.files) is not None and not files.block_checkpoints():
            any(files.block_checkpoints() for _ in _pauses())
        self.connection.execute("BEGIN")
        self.serials()  # the first read fixes the view

    def serials(self) -> dict[str, int]:
        return dict(self.connection.execute("SELECT name, seq FROM sqlite_sequence").fetchall())

    def add(self, table: Table[Row], rows: Sequence[Row]) -> None:
        batch = Batch()
        for row in rows:
            batch.put(table, row)
        self._execute(statements.writing(batch.changes.values(), statements.MOST_VALUES))

    def advance(self, serials: Mapping[str, int]) -> None:
        reached = self.serials()
        for name, number in serials.items():
            if number > reached.get(name, 0):
                self.connection.execute("DELETE FROM sqlite_sequence WHERE name = ?", (name,))
                self.connection.execute("INSERT INTO sqlite_sequence VALUES (?, ?)", (name, number))

    def check(self) -> list[str]:
        self.begin_reading()
        found = self.connection.execute("PRAGMA integrity_check").fetchall()
        return [text for (text,) in found if text != "ok"]

    def compact(self) -> bool:
        before = self.value("PRAGMA freelist_count")
        if not before:
            return False
        self.value(f"PRAGMA busy_timeout = {LOCK_WAIT_SECONDS * 1000:.0f}")
        try:
            # execute() would step it once, which frees one page.
            self.connection.executescript(f"PRAGMA incremental_vacuum({COMPACT_PAGES})")
        finally:
            self.value("PRAGMA busy_timeout = 0")
        if 0 < self.value("PRAGMA freelist_count") < before:
            return True
        self._empty_wal()  # the file shrinks at a checkpoint
        return False
