"""Finding the server among a URL's hosts, and telling whether a pooler stands before it."""

import asyncio
import os
import ssl
import weakref
from typing import Any
from urllib.parse import urlencode

import asyncpg

from regrow.storage.errors import StoreError, StoreUnavailable
from regrow.storage.postgres import sockets
from regrow.storage.postgres.address import Address
from regrow.storage.postgres.errors import DRIVER_ERRORS, explain_connecting
from regrow.storage.postgres.options import Host
from regrow.storage.postgres.sockets import Connection

CACHED_STATEMENTS = 256

_GRACE = 0.1  # seconds for which a connect that nobody wants may go on
_STANDBY = "pg_is_in_recovery()"
_READ_ONLY = "current_setting('transaction_read_only')::bool"
# For each target_session_attrs, what a host must be, in order of preference.
_WANTED = {
    "any": (f"NOT {_STANDBY}", "true"),  # a standby would show an earlier moment
    "primary": (f"NOT {_STANDBY}",),
    "read-write": (f"NOT {_READ_ONLY}",),
    "read-only": (_READ_ONLY,),
    "standby": (_STANDBY,),
    "prefer-standby": (_STANDBY, "true"),
}


class Server:
    """Makes the connections of one store, all to the same host."""

    def __init__(self, address: Address, *, read_only: bool) -> None:
        self.address = address
        self.read_only = read_only
        options = address.options
        if not read_only and options.target in ("read-only", "standby"):
            raise StoreError(
                f"The store {address.name} has target_session_attrs={options.target}, and regrow "
                "must write to it. Remove that option."
            )
        self.pooled = options.pooler == "transaction"
        self._wanted = _WANTED[options.target if read_only else "read-write"]
        self._hosts = list(options.hosts)  # the most promising first
        self._host: Host | None = None
        self._connections: weakref.WeakSet[Connection] = weakref.WeakSet()

    def note_silence(self) -> None:
        """Try the other hosts before the present one."""
        self._hosts.sort(key=lambda host: host == self._host)

    async def connect(self) -> tuple[Connection, bool]:
        """A new connection, and whether each of its transactions may get another session."""
        causes: dict[Host, str] = {}
        hosts = list(self._hosts)
        for wanted in self._wanted:
            unsuitable = []
            for host in hosts:
                try:
                    async with asyncio.timeout(self.address.options.connect_seconds):
                        found = await self._try(host, wanted)
                except DRIVER_ERRORS as error:
                    causes[host], passing = explain_connecting(self.address, error)
                    if not passing:  # nor does libpq go on after a wrong password
                        raise StoreError(
                            f"The store {self.address.name} cannot be opened: {causes[host]}. "
                            "Check its URL."
                        ) from error
                    continue
                if found is not None:
                    self._choose(host, *found)
                    return found
                unsuitable.append(host)
                causes[host] = (
                    f"it does not match target_session_attrs={self.address.options.target}"
                    if self.read_only
                    else "it is a standby, or is set to be read-only"
                )
            hosts = unsuitable
        each = (cause if len(causes) == 1 else f"{host}: {cause}" for host, cause in causes.items())
        raise StoreUnavailable(
            f"The store {self.address.name} cannot be reached: {'; '.join(each)}. Check its "
            "address, and that the primary server is running."
        )

    def _choose(self, host: Host, connection: Connection, pooled: bool) -> None:
        if host != self._host:
            # A former primary may still answer, with what is no longer true.
            for former in list(self._connections):
                former.terminate()
        self._host, self.pooled = host, pooled
        self._hosts.sort(key=lambda each: each != host)
        self._connections.add(connection)

    async def _try(self, host: Host, wanted: str) -> tuple[Connection, bool] | None:
        options, expected = self.address.options, self.pooled
        while True:
            connection = await _connect(
                host=host.name,
                port=host.port,
                password=self.address.password,
                # Last, so that it wins. In some encodings a character can swallow a backslash.
                server_settings={**options.settings, "client_encoding": "UTF8"},
                target_session_attrs="any",
                timeout=options.connect_seconds or 1e9,
                # A cached statement has a name, and lives in the session.
                statement_cache_size=0 if expected else CACHED_STATEMENTS,
                max_cached_statement_lifetime=0,
                **await _security(options.asyncpg, host),
            )
            try:
                sockets.adopt(connection, options.sockets)
                suitable, pooled = await _holds(connection, wanted), expected
                if suitable and options.pooler is None:
                    # A pooler makes up the process id that it greets a client with. Nothing that a
                    # client can see proves session mode, so only the URL can promise that.
                    greeted = connection.get_server_pid()
                    pooled = await _holds(connection, f"pg_backend_pid() <> {greeted:d}")
            except BaseException:
                connection.terminate()
                raise
            if suitable and pooled == expected:
                return connection, pooled
            connection.terminate()
            if not suitable:
                return None
            expected = pooled


async def _connect(**arguments: Any) -> Connection:
    """asyncpg leaves an error to the loop's handler if it is cancelled as its socket connects."""
    connecting: asyncio.Task[Connection] = asyncio.create_task(asyncpg.connect(**arguments))
    try:
        await asyncio.wait([connecting])
    except asyncio.CancelledError:
        connecting.add_done_callback(_discard)
        timer = asyncio.get_running_loop().call_later(_GRACE, connecting.cancel)
        await asyncio.wait([connecting])
        timer.cancel()
        raise
    return connecting.result()


def _discard(connecting: "asyncio.Task[Connection]") -> None:
    if not connecting.cancelled() and connecting.exception() is None:
        connecting.result().terminate()


async def _holds(connection: Connection, condition: str) -> bool:
    """Answers by the count of rows, since fetching one would prepare a statement."""
    sql = f"SET LOCAL statement_timeout = 0; SELECT WHERE {condition}"
    return await connection.execute(sql) == "SELECT 1"


async def _security(given: dict[str, str], host: Host) -> dict[str, Any]:
    """The arguments that tell asyncpg how to log in and to encrypt."""
    mode = given.get("sslmode", "disable" if str(host).startswith("/") else "prefer")
    if mode != "disable":
        verifying = () if mode in ("allow", "prefer") else ("sslrootcert", "sslcrl")
        for option in (*verifying, *(("sslcert", "sslkey") if "sslcert" in given else ())):
            path = given.get(option, "system")
            if path != "system" and not os.access(path, os.R_OK):
                raise ValueError(f"the file {path}, its {option}, cannot be read")
    arguments: dict[str, Any] = {"dsn": f"postgresql://?{urlencode(given)}"}
    if given.get("sslrootcert") == "system":  # which asyncpg takes for a file's name
        arguments["ssl"] = await asyncio.to_thread(_trusting_the_system, given)
    return arguments


def _trusting_the_system(given: dict[str, str]) -> ssl.SSLContext:
    usual = {"sslcert": "postgresql.crt", "sslkey": "postgresql.key", "sslcrl": "root.crl"}
    paths = {option: os.path.expanduser(f"~/.postgresql/{name}") for option, name in usual.items()}
    given = {option: path for option, path in paths.items() if os.path.exists(path)} | given
    context = ssl.create_default_context()
    context.set_alpn_protocols(["postgresql"])
    if "sslcert" in given:
        password = given.get("sslpassword", "")
        context.load_cert_chain(given["sslcert"], given.get("sslkey"), lambda: password)
    if "sslcrl" in given:
        context.load_verify_locations(given["sslcrl"])
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    for bound, attribute in (("min", "minimum_version"), ("max", "maximum_version")):
        if version := given.get(option := f"ssl_{bound}_protocol_version"):
            if (found := ssl.TLSVersion.__members__.get(version.replace(".", "_"))) is None:
                raise ValueError(f"its {option} is not a version of TLS")
            setattr(context, attribute, found)
    return context
