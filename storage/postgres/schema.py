"""The store's own schema: refusing one that is not ours, creating it, and migrating it."""

from regrow.storage import tables
from regrow.storage.errors import StoreError, StoreMissing
from regrow.storage.migrations import check_format, current_format, upgrade
from regrow.storage.postgres.address import Address
from regrow.storage.postgres.link import Connection
from regrow.storage.sql import POSTGRES, quoted

_OWN_TABLES = (
    "CREATE TABLE regrow_format (number bigint NOT NULL)",
    "INSERT INTO regrow_format VALUES (0)",
    # The last batch of each writer that is not a member, such as the command line.
    "CREATE TABLE receipts (writer text PRIMARY KEY, batch bigint NOT NULL, "
    "created timestamptz NOT NULL DEFAULT now())",
)


async def _format(connection: Connection, address: Address) -> int:
    """The store's format, or 0 for a schema that is missing or empty."""
    names = await connection.fetchval(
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
    found: int = await connection.fetchval(sql)
    check_format(address.name, found)
    return found


async def prepare(connection: Connection, address: Address, create: bool, read_only: bool) -> None:
    encoding = connection.get_settings().server_encoding
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(
            f"The database of {address.name} has the encoding {encoding}, which cannot hold all "
            "text. Use a database with the encoding UTF8."
        )
    found = await _format(connection, address)
    if found == 0 and not create:
        raise StoreMissing(
            f"There is no store at {address.name}. Check the database and the schema."
        )
    check_format(address.name, found, read_only=read_only)
    if found == current_format():
        return
    # Taken before the transaction begins, so that it sees what the last holder made. On an error
    # the connection is closed, and the lock goes with it.
    await connection.execute(f"SELECT pg_advisory_lock({address.key}, -1)")
    found = await _format(connection, address)
    statements = upgrade(found, POSTGRES)
    if found == 0:
        statements += _OWN_TABLES
        # IF NOT EXISTS would ask for a privilege that the owner of a ready-made schema may lack.
        sql = "SELECT 1 FROM pg_namespace WHERE nspname = $1"
        if not await connection.fetchval(sql, address.schema):
            statements.insert(0, f"CREATE SCHEMA {quoted(address.schema)}")
    statements.append(f"UPDATE regrow_format SET number = {current_format()}")
    await connection.execute(";".join(statements))  # one transaction
    await connection.execute(f"SELECT pg_advisory_unlock({address.key}, -1)")


async def check(connection: Connection, address: Address) -> list[str]:
    """The columns that are missing, and the indexes that the server has marked as broken."""
    columns = await connection.fetch(
        "SELECT table_name::text, column_name::text FROM information_schema.columns "
        "WHERE table_schema = $1",
        address.schema,
    )
    present = {tuple(column) for column in columns}
    broken = await connection.fetch(
        "SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid "
        "JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = $1 AND NOT indisvalid",
        address.schema,
    )
    return [
        f"column {table.name}.{name} is missing"
        for table in tables.TABLES
        for name in table.names
        if (table.name, name) not in present
    ] + [f"index {row[0]} is not valid" for row in broken]
