"""The options and hosts of a PostgreSQL URL."""

import asyncio
import re
import socket
import subprocess
import traceback
from urllib.parse import urlsplit

import pytest

from regrow.storage.errors import StoreError, StoreUnavailable
from regrow.storage.opening import make_store
from regrow.storage.postgres.address import from_keywords, parse
from regrow.storage.postgres.sockets import socket_of
from regrow.storage.table import Query
from regrow.storage.tables.actors import STATES
from tests.storage.helpers import Proxy, batch_of, opened, state, writing


@pytest.fixture
def anyio_backend():
    return "asyncio"


def place_of(url):
    return urlsplit(url).netloc.rpartition("@")[2]


def with_hosts(url, *places):
    return url.replace(place_of(url), ",".join(places), 1)


@pytest.fixture
def silent():
    """A host that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def closed():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unheard.getsockname()[1]}"


@pytest.mark.parametrize(
    "options",
    [
        "connect_timeout=5&channel_binding=prefer&gssencmode=disable&sslsni=1&sslcompression=0",
        "ssl=false&target_session_attrs=read-write&load_balance_hosts=random&sslcertmode=allow",
        "client_encoding=SJIS&options=-c%20work_mem%3D2MB&sslmode=&connect_timeout=0&my.own=1",
    ],
)
async def test_libpqs_options_are_not_taken_for_settings(postgres_url, options):
    async with opened(f"{postgres_url}&{options}") as db:
        await db.commit(batch_of(STATES, state("😀")))
        assert await db.select(Query(STATES)) == [state("😀")]


@pytest.mark.parametrize(
    ("option", "name"),
    [("", "regrow"), ("fallback_application_name=a", "a"), ("application_name=b", "b")],
)
async def test_the_server_is_told_the_applications_name(postgres_url, option, name):
    async with opened(f"{postgres_url}&{option}") as db, db._writing.use(None) as session:
        assert await session.value("SHOW application_name") == name


@pytest.mark.parametrize("anyio_backend", ["asyncio", ("asyncio", {"use_uvloop": True})])
async def test_asyncpgs_private_transport_gives_the_socket_and_it_has_the_keepalives(postgres_url):
    url = f"{postgres_url}&keepalives=1&keepalives_interval=7&keepalives_count=3"
    async with opened(url) as db, db._writing.use(None) as session:
        ours = socket_of(session.connection)
        assert ours.getsockname()[1] == await session.value("SELECT inet_client_port()")
        assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 7
        assert ours.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 3


@pytest.mark.parametrize(
    "option",
    [
        "channel_binding=require",
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "requirepeer=postgres",
        "sslcertmode=require",
        "sslcrldir=/lists",
        "sslsni=0",
        "scram_client_key=hunter2",
        "sslmode=requier",
        "ssl=maybe",
        "ssl=require&sslmode=prefer",
        "sslrootcert=system&sslmode=require",
        "hostaddr=127.0.0.1&sslmode=verify-full",
        "target_session_attrs=standby",
        "connect_timeout=soon",
        "keepalives_idle=1.5",
        "pooler=yes",
        "service=unheard-of",
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name_before_connecting(option):
    with pytest.raises(StoreError, match=option.partition("=")[0]) as caught:
        make_store(f"postgresql://me:hunter2@127.0.0.1/db?sslpassword=hunter2&{option}")
    assert "hunter2" not in str(caught.value)


def test_a_demand_for_security_counts_in_the_environment_and_in_a_service(monkeypatch, tmp_path):
    (tmp_path / "services").write_text("[shop]\nhost=127.0.0.1\ngssencmode=require\n")
    monkeypatch.setenv("PGSERVICEFILE", str(tmp_path / "services"))
    with pytest.raises(StoreError, match="gssencmode"):
        make_store("postgresql://?service=shop")
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(StoreError, match="PGCHANNELBINDING"):
        make_store("postgresql://127.0.0.1/db")
    make_store("postgresql://127.0.0.1/db?channel_binding=disable")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("sslmod=require", "option sslmod .* remove it"),
        ("sslmode=verify-ca&sslrootcert=/no/such.crt", "/no/such.crt, its sslrootcert"),
        ("keepalives_count=99999", "keepalives_count"),
    ],
)
async def test_an_option_that_fails_in_connecting_is_named(postgres_url, option, cause):
    with pytest.raises(StoreError, match=cause) as caught:
        await make_store(f"{postgres_url}&{option}").open()
    assert type(caught.value) is StoreError


@pytest.mark.parametrize("url", ["me:1234?hunter=2@host/db", "host/db?password=a&hunter2"])
def test_a_password_that_reads_as_an_option_is_not_quoted(url):
    with pytest.raises(StoreError, match="Percent-encode") as caught:
        make_store(f"postgresql://{url}")
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("postgresql://a:1,[::1],b:3/db?port=2", [("a", 1), ("::1", 2), ("b", 3)]),
        ("postgresql:///db?host=a,b&port=1,2", [("a", 1), ("b", 2)]),
        ("postgresql:///db?host=a:1&host=b:2", [("a", 1), ("b", 2)]),
        ("host=/sql/my-shop:north port=1", [("/sql/my-shop:north", 1)]),
        ("postgresql://%2Frun%2Fpg:1/db", [("/run/pg", 1)]),
        ("postgresql://a:1/db?hostaddr=127.0.0.1", [("127.0.0.1", 1)]),
        ("host=::1 port=1", [("::1", 1)]),
        ("host = a,/run/pg port='1,2'", [("a", 1), ("/run/pg", 2)]),
        ("port=1", [(None, 1)]),
    ],
)
def test_hosts_may_be_listed_in_each_of_libpqs_ways(text, hosts, monkeypatch):
    monkeypatch.delenv("PGHOST", raising=False)
    assert parse(text if "://" in text else from_keywords(text)).options.hosts == hosts


def test_keywords_are_read_as_libpq_reads_them_and_show_no_password():
    text = r"host=db user=me@corp dbname='a/b c' password='hunter \'2\\+&' schema=s sslmode=require"
    address = parse(from_keywords(text))
    assert (address.password, address.schema) == ("hunter '2\\+&", "s")
    assert address.options.asyncpg == {"user": "me@corp", "dbname": "a/b c", "sslmode": "require"}
    assert "hunter" not in repr(address)
    for bad in ("password='hunter2", "password=a hunter2", "password=a hunter=2"):
        with pytest.raises(StoreError, match="at character") as caught:
            from_keywords(f"host=db {bad}")
        assert "hunter" not in "".join(traceback.format_exception_only(caught.value))


async def test_hosts_that_are_silent_or_closed_are_passed_over(postgres_url, silent, closed):
    url = with_hosts(postgres_url, silent, closed, place_of(postgres_url))
    async with opened(f"{url}&connect_timeout=1") as db:
        await db.commit(batch_of(STATES, state("a")))
        assert await db.select(Query(STATES)) == [state("a")]


async def test_when_no_host_will_do_each_cause_is_given(postgres_url, closed):
    url = with_hosts(postgres_url, closed, place_of(postgres_url))
    cause = rf"{re.escape(closed)}: .*; {re.escape(place_of(postgres_url))}: it is a standby, or"
    with pytest.raises(StoreUnavailable, match=cause):
        await make_store(f"{url}&default_transaction_read_only=on").open()


async def test_a_host_that_falls_silent_is_left_by_every_connection(postgres_url):
    async with Proxy(postgres_url) as proxy:
        url = with_hosts(proxy.url, place_of(proxy.url), place_of(postgres_url))
        async with writing(f"{url}&lease=0.5&connect_timeout=0") as writer:
            await writer.store.join(client=False)
            writer.put(STATES, state("a"))
            assert await writer.select(Query(STATES)) == [state("a")]
            proxy.flowing.clear()
            writer.put(STATES, state("a", 2))
            async with asyncio.timeout(15):  # sooner than the commit itself would give up
                assert await writer.select(Query(STATES)) == [state("a", 2)]


@pytest.mark.slow
async def test_tls_is_used_and_verified_as_the_url_demands(postgres_cluster, monkeypatch):
    url, data = postgres_cluster.url, postgres_cluster.data
    for option in ("ssl=require", "ssl=true", "requiressl=1", "sslrootcert=system"):
        with pytest.raises(StoreError, match="offers no TLS"):
            await make_store(f"{url}?{option}").open()

    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=db"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.crt"
    owner = data.stat().st_uid
    subprocess.run(f"{make} {files}".split(), cwd=data, user=owner, check=True, capture_output=True)
    postgres_cluster.configure(ssl="on")
    postgres_cluster.restart()
    with pytest.raises(StoreError, match="certificate is not trusted"):
        await make_store(f"{url}?sslrootcert=system").open()

    monkeypatch.setenv("SSL_CERT_FILE", str(data / "server.crt"))  # the system's authorities
    own = f"sslmode=verify-full&sslrootcert={data}/server.crt"
    for option in ("ssl=require", "sslrootcert=system&ssl_min_protocol_version=TLSv1.3", own):
        async with opened(f"{url}?{option}") as db, db._writing.use(None) as session:
            assert await session.value("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
    with pytest.raises(StoreError, match="certificate is not trusted"):
        await make_store(f"{url.replace('127.0.0.1', 'localhost')}?sslrootcert=system").open()
