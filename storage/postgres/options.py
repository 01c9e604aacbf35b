"""What each of libpq's connection options means here.

asyncpg knows only some. It sends the others in a URL to the server as settings, and overlooks them
in the environment and in a service file. So each is honoured or refused here, by its name.
"""

import configparser
import os
import random
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from regrow.storage.errors import StoreError

CONNECT_SECONDS = 10

# asyncpg treats these as libpq does.
_FOR_ASYNCPG = (
    *("user", "dbname", "passfile", "krbsrvname", "gsslib", "sslmode", "sslnegotiation"),
    *("sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
)
_FOR_SOCKETS = (
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    "tcp_user_timeout",
)
# They tune the pools and caches of other clients, or ask for nothing that could be noticed.
_IGNORED = (
    *("client_encoding", "sslcompression", "max_protocol_version"),  # libpq
    *("prepared_statement_cache_size", "statement_cache_size", "async_fallback"),  # SQLAlchemy
    *("connection_limit", "pool_timeout", "supa", "workaround"),  # Prisma, Supabase
)

_VERIFY = "To be sure of the server, use sslmode=verify-full with sslrootcert=system or a file."
# What asyncpg cannot do: the values that ask for none of it, and the way out.
_UNSUPPORTED: dict[str, tuple[tuple[str, ...], str]] = {
    "channel_binding": (("disable", "prefer"), _VERIFY),
    "gssencmode": (("disable", "prefer"), _VERIFY),
    "require_auth": ((), _VERIFY),
    "requirepeer": ((), "Keep the socket in a folder that only the server can write to."),
    "sslcertmode": (("allow",), "A client certificate is sent if there is one."),
    "sslcrldir": ((), "Put the lists in one file, and name it with sslcrl."),
    "sslsni": (("1",), "To keep the host's name out of the handshake, connect by its address."),
    "sslkeylogfile": ((), "Set SSLKEYLOGFILE instead."),
    "gssdelegation": (("0",), "regrow needs no delegated credentials."),
    "min_protocol_version": (("3.0",), "asyncpg speaks version 3.0."),
    "replication": (("0", "false", "off", "no"), "regrow needs an ordinary connection."),
    **dict.fromkeys(
        ("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"),
        ((), "Log in with a password or a certificate."),
    ),
    **dict.fromkeys(("scram_client_key", "scram_server_key"), ((), "Give the password.")),
}
_SSL_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_SWITCH = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_CHOICES = {
    "sslmode": _SSL_MODES,
    "ssl": (*_SSL_MODES, *_SWITCH),
    "requiressl": ("0", "1"),
    "target_session_attrs": (
        *("any", "read-write", "read-only", "primary", "standby", "prefer-standby"),
    ),
    "load_balance_hosts": ("disable", "random"),
    "pooler": ("session", "transaction"),
    "pgbouncer": ("true", "false"),
}
_VARIABLES = {
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "application_name": "PGAPPNAME",
    **{
        option: f"PG{option.replace('_', '').upper()}"
        for option in (
            *("host", "port", "target_session_attrs", "load_balance_hosts", "requiressl"),
            *(option for option in _FOR_ASYNCPG if option[:3] == "ssl" and option != "sslpassword"),
            *("channel_binding", "gssencmode", "require_auth", "requirepeer"),
            *("sslcertmode", "sslcrldir", "sslsni"),
        )
    },
}
KEYWORDS = frozenset(
    (*_FOR_ASYNCPG, *_FOR_SOCKETS, *_IGNORED, *_UNSUPPORTED, *_CHOICES, *_VARIABLES)
) | {"password", "hostaddr", "service", "options", "fallback_application_name"}


class Host(NamedTuple):
    name: str | None  # None leaves it to asyncpg, which tries the usual sockets and localhost
    port: int

    def __str__(self) -> str:
        return f"{self.name or 'localhost'}:{self.port}"


@dataclass(frozen=True, repr=False)
class ConnectionOptions:
    hosts: list[Host]
    password: str | None  # from a service file
    connect_seconds: float | None  # for each host
    target: str
    pooler: str | None  # None if it is to be found out
    application: str  # unless `settings` name another
    asyncpg: dict[str, str]
    sockets: dict[str, int]
    settings: dict[str, str]  # all that is left, for the server to take or refuse


def understand(asked: dict[str, str], name: str) -> ConnectionOptions:
    """Sort out the options of the store `name`, with those of its service and the environment."""
    given = {option: value for option, value in asked.items() if value}
    given = _service(given.pop("service", None), name) | given
    _choose_ssl_mode(given, name)
    if "service" not in asked:
        # asyncpg overlooks it, so its host and database would lead away from an existing store.
        with suppress(StoreError):
            usual = _service(os.environ.get("PGSERVICE"), name)
            given = {k: v for k, v in usual.items() if "ssl" in k or k in _UNSUPPORTED} | given
    inherited = {
        option: value
        for option, variable in _VARIABLES.items()
        if option not in given and (value := os.environ.get(variable))
    }
    given |= inherited
    _choose_ssl_mode(given, name)
    for option, (harmless, way_out) in _UNSUPPORTED.items():
        if option in given and given.pop(option) not in harmless:
            source = f"The variable {_VARIABLES[option]}" if option in inherited else "Its URL"
            source = source if option in asked or option in inherited else "Its service"
            raise StoreError(
                f"The store {name} cannot be opened. {source} asks for {option}, which the driver "
                f"asyncpg does not support. Remove it. {way_out}"
            )
    if given.get("sslrootcert") == "system":
        # Anyone can get a certificate from those authorities, so only its name proves anything.
        if given.setdefault("sslmode", "verify-full") != "verify-full":
            raise StoreError(f"The store {name} has sslrootcert=system. Use sslmode=verify-full.")
    for option in _IGNORED:
        given.pop(option, None)
    seconds = _number(given.pop("connect_timeout", str(CONNECT_SECONDS)), "connect_timeout", name)
    behind_pgbouncer = given.pop("pgbouncer", "false") == "true"
    return ConnectionOptions(
        hosts=_hosts(given, name),
        password=given.pop("password", None),
        connect_seconds=seconds if seconds > 0 else None,
        target=given.pop("target_session_attrs", "any"),
        pooler=given.pop("pooler", "transaction" if behind_pgbouncer else None),
        application=given.pop("fallback_application_name", "regrow"),
        asyncpg={option: given.pop(option) for option in _FOR_ASYNCPG if option in given},
        sockets={
            each: _number(given.pop(each), each, name) for each in _FOR_SOCKETS if each in given
        },
        settings=given,
    )


def _service(service: str | None, name: str) -> dict[str, str]:
    if service is None:
        return {}
    path = os.environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")
    services = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        services.read(path, encoding="utf-8")
        if service not in services and (folder := os.environ.get("PGSYSCONFDIR")):
            services.read(os.path.join(folder, "pg_service.conf"), encoding="utf-8")
        found = dict(services[service])
    except (configparser.Error, UnicodeError, KeyError):  # they may quote a line with a password
        raise StoreError(
            f"The store {name} names the service {service!r}, which cannot be read from {path}."
        ) from None
    return {option: value for option, value in found.items() if value}


def _check_choices(given: dict[str, str], name: str) -> None:
    for option, choices in _CHOICES.items():
        if option in given and given[option] not in choices:
            raise StoreError(
                f"The {option} of {name} must be one of {', '.join(choices)}, "
                f"not {given[option]!r}."
            )


def _choose_ssl_mode(given: dict[str, str], name: str) -> None:
    """Turn `ssl`, which is how SQLAlchemy and JDBC ask for it, into `sslmode`."""
    for option in {"ssl", "sslmode"} & given.keys():
        given[option] = given[option].lower().replace("_", "-")
    _check_choices(given, name)
    if given.pop("requiressl", "0") == "1":
        given.setdefault("ssl", "require")
    if (asked := given.pop("ssl", None)) is not None:
        mode = _SWITCH.get(asked, asked)
        if _SSL_MODES.index(given.setdefault("sslmode", mode)) < _SSL_MODES.index(mode):
            raise StoreError(
                f"The store {name} has ssl={asked} and sslmode={given['sslmode']}. Remove one."
            )


def _hosts(given: dict[str, str], name: str) -> list[Host]:
    names, ports = given.pop("host", "").split(","), given.pop("port", "5432").split(",")
    numeric = given.pop("hostaddr").split(",") if "hostaddr" in given else []
    if numeric and names == [""]:
        names, numeric = numeric, []
    if numeric and given.get("sslmode") == "verify-full":
        raise StoreError(
            f"The store {name} has a hostaddr, and the driver asyncpg cannot check a certificate "
            "against another name than it connects to. Remove hostaddr."
        )
    if len(ports) not in (1, len(names)) or len(numeric) not in (0, len(names)):
        raise StoreError(f"The store {name} needs a port and a hostaddr for each host, or none.")
    hosts = []
    for n, each in enumerate(names):
        split = re.fullmatch(r"(?:\[(.*)\]|([^:]*))(?::(\d+))?", each)
        host, port = (split[1] or split[2], split[3]) if split else (each, None)
        number = _number(port or ports[n % len(ports)] or "5432", "port", name)
        if not 0 < number < 65536:
            raise StoreError(f"The port of {name} must be from 1 to 65535.")
        hosts.append(Host((numeric[n] if numeric else "") or host or None, number))
    if given.pop("load_balance_hosts", "disable") == "random":
        random.SystemRandom().shuffle(hosts)
    return hosts


def _number(text: str, option: str, name: str) -> int:
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise StoreError(f"The {option} of {name} must be a whole number, not {text!r}.")
    return int(text)
