"""What asyncpg's errors mean for a store."""

import re
import ssl

import asyncpg

from regrow.storage.errors import BatchRefused, StoreError, StoreUnavailable
from regrow.storage.postgres.address import Address

DRIVER_ERRORS = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    OSError,
    OverflowError,
    ValueError,
)

# SQLSTATE classes.
_PASSING = ("08", "25", "40", "53", "55", "57", "58")
_BAD_VALUE = ("21", "22", "23", "54")
_HARMLESS = (*_BAD_VALUE, "40", "42")  # to the connection

# PgBouncer gives all its errors one SQLSTATE. Waiting does not mend these.
_POOLER_REFUSALS = re.compile(
    "unsupported startup parameter|no such (database|user)|authentication failed|SSL required"
    '|login rejected|" does not exist'
)
_CUT_OFF = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


class ConnectionLost(StoreUnavailable):
    """The connection has closed, and a new one may work at once."""


def _class_of(error: BaseException) -> str:
    return (getattr(error, "sqlstate", None) or "")[:2]


def _cause(error: BaseException) -> str:
    # The lines after the first may quote a whole row.
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


def spares_connection(error: BaseException) -> bool:
    return _class_of(error) in _HARMLESS or isinstance(error, StoreError)


def explain(name: str, error: Exception) -> StoreError:
    """For an error on a connection that was open."""
    if isinstance(error, TimeoutError):
        return StoreUnavailable(f"The store {name} does not answer.")
    bad_value = isinstance(error, ValueError | OverflowError) and not isinstance(error, OSError)
    if bad_value or _class_of(error) in _BAD_VALUE:
        return BatchRefused(f"The store {name} refused a value: {_cause(error)}.")
    if isinstance(error, asyncpg.ConnectionDoesNotExistError):
        if not isinstance(error.__cause__, asyncpg.PostgresError):
            return _lost(name)
        error = error.__cause__  # the server's last words
    if not isinstance(error, asyncpg.PostgresError):
        # Once a server has said farewell to an idle connection, asyncpg calls that one busy.
        return _lost(name)
    if "statement pooling" in str(error):
        return StoreError(
            f"The store {name} is behind a pooler in statement mode, which allows no "
            "transactions. Use transaction mode or session mode."
        )
    if _class_of(error) in _PASSING:
        kind = ConnectionLost if error.sqlstate.startswith("57P") else StoreUnavailable
        return kind(f"The store {name} is unavailable: {_cause(error)}.")
    if isinstance(error, asyncpg.InsufficientPrivilegeError):
        return StoreError(
            f"The store {name} failed: {_cause(error)}. Connect as the owner of its schema, or "
            "have one made for this role: CREATE SCHEMA name AUTHORIZATION role."
        )
    return StoreError(f"The store {name} failed: {_cause(error)}.")


def _lost(name: str) -> StoreError:
    return ConnectionLost(
        f"The store {name} is unavailable: the connection was closed, as it is when the server "
        "restarts or the network fails."
    )


def explain_connecting(address: Address, error: Exception) -> tuple[str, bool]:
    """Why a host gave no connection, and whether that may pass by itself."""
    if isinstance(error, TimeoutError):
        return "it does not answer", True
    if isinstance(error, asyncpg.ConnectionDoesNotExistError) and error.__cause__:
        error = error.__cause__ if isinstance(error.__cause__, asyncpg.PostgresError) else error
    cause = _cause(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}). Check sslrootcert", False
    if isinstance(error, ssl.SSLError) and not isinstance(error, _CUT_OFF):
        return f"TLS failed ({cause}). Check sslrootcert, sslcert, sslkey and sslpassword", False
    if "rejected SSL upgrade" in cause:
        return "the server offers no TLS, which sslmode demands", False
    if isinstance(error, asyncpg.InterfaceError | asyncpg.InternalClientError):
        if not isinstance(error, ValueError) and not re.search("authentication|gssapi|sspi", cause):
            return "it closed the connection, as a server does when it restarts", True
    elif isinstance(error, OSError) or (
        _class_of(error) in _PASSING and not _POOLER_REFUSALS.search(cause)
    ):
        return cause, True
    if named := [option for option in address.options.settings if option in cause]:
        cause += f". The option {max(named, key=len)} was sent as a setting: correct or remove it"
    return cause, False
