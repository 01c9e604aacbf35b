"""The socket under an asyncpg connection. Reaching it is our only use of a private attribute."""

import os
import socket
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias, cast

import asyncpg

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

# As in libpq, an option has no effect on a system that lacks it.
_TCP_OPTIONS = {
    "keepalives_idle": getattr(socket, "TCP_KEEPIDLE", getattr(socket, "TCP_KEEPALIVE", None)),
    "keepalives_interval": getattr(socket, "TCP_KEEPINTVL", None),
    "keepalives_count": getattr(socket, "TCP_KEEPCNT", None),
    "tcp_user_timeout": getattr(socket, "TCP_USER_TIMEOUT", None),
}

_adopted: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def socket_of(connection: Connection) -> socket.socket:
    return cast(socket.socket, cast(Any, connection)._transport.get_extra_info("socket"))


def adopt(connection: Connection, options: Mapping[str, int]) -> None:
    """Apply libpq's TCP options to the socket, and keep it from forked children."""
    _adopted.add(connection)
    ours = None if connection.is_closed() else socket_of(connection)
    if ours is None or ours.family not in (socket.AF_INET, socket.AF_INET6):
        return
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, options.get("keepalives", 1) != 0)
    for name, option in _TCP_OPTIONS.items():
        if option is not None and options.get(name, 0) > 0:
            try:
                ours.setsockopt(socket.IPPROTO_TCP, option, options[name])
            except OSError as error:
                raise ValueError(f"this system does not allow {name}={options[name]}") from error


def _drop_inherited() -> None:
    """Or a forked child would keep its dead parent's sessions, and their locks, alive."""
    for connection in _adopted:
        if not connection.is_closed():
            with suppress(OSError, AttributeError), open(os.devnull, "rb") as nothing:
                # The number stays taken, since the inherited transport still refers to it.
                os.dup2(nothing.fileno(), socket_of(connection).fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited)
