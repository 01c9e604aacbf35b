"""The store's own schema: refusing one that is not ours, creating it, and migrating it."""

import asyncio

from regrow.storage.errors import StoreError, StoreMissing
from regrow.storage.formats import tables_of
from regrow.storage.migrations import check_format, current_format, require_unused, upgrading
from regrow.storage.postgres.address import Address
from regrow.storage.postgres.liveness import GRACE_SECONDS, Judge, holder
from regrow.storage.postgres.session import Session
from regrow.storage.sql import POSTGRES, SWEEP, quoted

_OWN_TABLES = (
    "CREATE TABLE regrow_format (number bigint NOT NULL)",
    "INSERT INTO regrow_format VALUES (0)",
    # The last batch of each writer that is not a member, such as the command line.
    "CREATE TABLE receipts (writer text PRIMARY KEY, batch bigint NOT NULL, "
    "created timestamptz NOT NULL DEFAULT now())",
)


async def read_format(session: Session, address: Address) -> int:
    """The store's format, or 0 for a schema that is missing or empty."""
    names = await session.value(
        "SELECT array_agg(relname::text) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
        "WHERE nspname = $1",
        address.schema,
    )
    if not names:
        return 0
    if "regrow_format" not in names:
        raise StoreError(
            f"{address.name} is not a regrow store: the schema {address.schema!r} holds another "
            "application's tables. Name another with ?schema=NAME; this one is untouched."
        )
    sql = f"SELECT number FROM {quoted(address.schema)}.regrow_format"
    found: int = await session.value(sql)
    check_format(address.name, found)
    return found


async def prepare(session: Session, address: Address, create: bool, read_only: bool) -> None:
    encoding = session.connection.get_settings().server_encoding
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(
            f"The database of {address.name} has the encoding {encoding}, which cannot hold all "
            "text. Use a database with the encoding UTF8."
        )
    found = await read_format(session, address)
    if found == 0 and not create:
        raise StoreMissing(
            f"There is no store at {address.name}. Check the database and the schema."
        )
    check_format(address.name, found, read_only=read_only)
    if found == current_format() or not create:  # only a runtime upgrades a store
        return
    judge = Judge(address)
    if found:  # before any lock, so that a refusal does not hold up those who are at work
        await _require_unused(session, address, judge)
    async with session.transaction():
        await session.write(f"SELECT pg_advisory_xact_lock({address.key}, -1)")
        found = await read_format(session, address)
        if found == current_format():
            return
        if found:
            # A process that joins from here on waits, and then fails for want of a column.
            await session.write("LOCK TABLE members IN ACCESS EXCLUSIVE MODE")
            await _require_unused(session, address, judge)
            await session.write(";".join(("DELETE FROM members", *SWEEP)))
        else:
            await _create(session, address)
        with upgrading(address.name, found, POSTGRES) as statements:
            for sql in statements if found else [";".join(statements)]:
                await session.write(sql)
        await session.write(f"UPDATE regrow_format SET number = {current_format()}")


async def _create(session: Session, address: Address) -> None:
    # IF NOT EXISTS would ask for a privilege that the owner of a ready-made schema may lack.
    if not await session.value("SELECT 1 FROM pg_namespace WHERE nspname = $1", address.schema):
        await session.write(f"CREATE SCHEMA {quoted(address.schema)}")
    # The search path leaves out a schema that the role may not use, and they would be temporary.
    usable = f"SELECT FROM {quoted(address.schema)}.regrow_format"
    await session.write(";".join((*_OWN_TABLES, usable)))


async def _require_unused(session: Session, address: Address, judge: Judge) -> None:
    members = judge.members(await session.read(judge.query))
    while {member.liveness for member in members} - {"dead"} == {"unsure"}:
        await asyncio.sleep(GRACE_SECONDS / 4)
        members = judge.members(await session.read(judge.query))
    # A process that is paused has lost its lease, but not its session.
    lock = f"LATERAL ({holder(address, 'epoch')}) AS held"
    paused = await session.read(f"SELECT members.pid, host, held.pid FROM members, {lock}")
    if await read_format(session, address) == current_format():
        return  # another process has upgraded it meanwhile, and those members are of this version
    require_unused(address.name, members)
    for pid, host, backend in paused:
        raise StoreError(
            f"The store {address.name} must be upgraded to format {current_format()}, but an "
            f"earlier version of regrow has it open, in process {pid} on {host}, which is silent. "
            f"Stop it. If it has gone, end its session: SELECT pg_terminate_backend({backend}). "
            "The store is untouched."
        )


async def check(session: Session, address: Address) -> list[str]:
    """The columns that are missing, and the indexes that the server has marked as broken."""
    columns = await session.read(
        "SELECT table_name::text, column_name::text FROM information_schema.columns "
        "WHERE table_schema = $1",
        address.schema,
    )
    present = {tuple(column) for column in columns}
    broken = await session.read(
        "SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid "
        "JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1 AND NOT indisvalid",
        address.schema,
    )
    return [
        f"column {table.name}.{name} is missing"
        for table in tables_of(await read_format(session, address))
        for name in table.names
        if (table.name, name) not in present
    ] + [f"index {row[0]} is not valid" for row in broken]
