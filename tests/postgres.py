"""PostgreSQL for tests: a fresh schema on a given server, or a private throw-away cluster.

There are also a PgBouncer and a streaming standby, each on a free loopback port.

python -m tests.postgres start DIR   # prints the URL to put in REGROW_TEST_POSTGRES
python -m tests.postgres stop DIR
"""

import asyncio
import glob
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

VARIABLE = "REGROW_TEST_POSTGRES"
WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"  # for a standby


def binaries():
    """The folder of the newest installed server's programs, or None."""
    found = glob.glob("/usr/lib/postgresql/*/bin/pg_ctl")
    newest = max(found, key=lambda path: int(re.search(r"\d+", path)[0]), default=None)
    program = newest or shutil.which("pg_ctl")
    return Path(program).parent if program else None


def pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


# The servers refuse to run as root.
_USER = {"user": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}


@contextmanager
def server_folder():
    """Not under tmp_path, which only its owner may enter."""
    with tempfile.TemporaryDirectory(prefix="regrow-postgres-") as folder:
        if _USER:
            shutil.chown(folder, "postgres")
        yield Path(folder)


class Cluster:
    """A server of our own in `folder`, on a free loopback port. It skips fsync, for speed."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.data = self.folder / "data"

    @property
    def place(self):
        return f"127.0.0.1:{(self.folder / 'port').read_text()}"

    @property
    def url(self):
        return f"postgresql://postgres@{self.place}/postgres"

    def start(self):
        if not self.data.exists():
            self._create(
                "initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"
            )
        if self._run("pg_ctl", "status", check=False).returncode:
            self._run("pg_ctl", "start", "--wait", "--log", self.folder / "log")
        return self.url

    def stop(self, mode="fast"):
        """`mode="immediate"` is a crash of the server."""
        if self.data.exists() and not self._run("pg_ctl", "status", check=False).returncode:
            self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def configure(self, **settings):
        """They take effect at the next start."""
        with (self.data / "postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())

    def follow(self, primary):
        """Start as a streaming standby of `primary`."""
        copying = ("-d", primary.url, "-R", "--no-sync", "--checkpoint=fast", "--no-manifest")
        self._create("pg_basebackup", *copying)
        self.start()

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def _create(self, *command):
        self.folder.mkdir(parents=True, exist_ok=True)
        if os.geteuid() == 0:
            shutil.chown(self.folder, "postgres")
        self._run(*command)
        (self.folder / "port").write_text(str(port := free_port()))
        self.configure(
            listen_addresses="127.0.0.1",
            port=port,
            unix_socket_directories="",
            fsync="off",
            shared_buffers="32MB",
            max_connections=200,
            wal_retrieve_retry_interval="50ms",
        )

    def _run(self, program, *arguments, check=True):
        if binaries() is None:
            raise RuntimeError("PostgreSQL is not installed: pg_ctl was not found.")
        done = subprocess.run(
            [binaries() / program, "-D", self.data, *arguments],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **_USER,
        )
        if check and done.returncode:
            log = self.folder / "log"
            tail = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}{tail}")
        return done


class Pooler:
    """A PgBouncer before the server at `url`. Its own `url` has no options."""

    def __init__(self, url, mode="transaction", **settings):
        self._server = urlsplit(url)
        self._port = free_port()
        self._settings = {"pool_mode": mode, "default_pool_size": 8, **settings}
        self.url = f"postgresql://{self._server.username}@127.0.0.1:{self._port}{self._server.path}"

    def __enter__(self):
        with ExitStack() as stack:
            self._folder = stack.enter_context(server_folder())
            server = self._server
            login = f"password='{unquote(server.password)}'" if server.password else ""
            (self._folder / "users").write_text(f'"{server.username}" "secret"\n')
            settings = {
                "listen_addr": "127.0.0.1",
                "listen_port": self._port,
                "unix_socket_dir": "",
                "auth_type": "trust",
                "auth_file": self._folder / "users",
                "server_login_retry": 0.1,
                "log_connections": 0,
                **self._settings,
            }
            (self._folder / "ini").write_text(
                f"[databases]\n{server.path[1:]} = host={server.hostname} "
                f"port={server.port or 5432} user={server.username} {login}\n[pgbouncer]\n"
                + "".join(f"{name} = {value}\n" for name, value in settings.items())
            )
            stack.callback(self.kill)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self):
        with (log := self._folder / "log").open("w") as file:
            command = [pgbouncer(), self._folder / "ini"]
            self._process = subprocess.Popen(command, cwd="/", stdout=file, stderr=file, **_USER)
        while "process up" not in log.read_text():
            assert self._process.poll() is None, log.read_text()
            time.sleep(0.005)

    def kill(self):
        self._process.kill()
        self._process.wait()


def execute(url, sql):
    """Run SQL on the server, from code that may or may not be inside an event loop."""
    return _call(url, "execute", sql)


def fetch(url, sql):
    return [tuple(row) for row in _call(url, "fetch", sql)]


def _call(url, method, sql):
    import asyncpg

    async def run():
        connection = await asyncpg.connect(url, statement_cache_size=0)
        try:
            return await getattr(connection, method)(sql)
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, run()).result()


def require(present, missing):
    """Skip a test that lacks something, unless this is CI, which must run them all."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(missing)
    return present


def _server():
    missing = f"no PostgreSQL: set {VARIABLE} (python -m tests.postgres start DIR)"
    return require(os.environ.get(VARIABLE), missing)


@pytest.fixture
def postgres_url():
    """The URL of a PostgreSQL store that does not exist yet. Add options with "&lease=1"."""
    server, schema = _server(), f"test_{uuid.uuid4().hex}"
    yield f"{server}{'&' if '?' in server else '?'}schema={schema}"
    execute(server, f"DROP SCHEMA IF EXISTS {schema} CASCADE")


@pytest.fixture
def start_pooler():
    """Starts a `Pooler` that lasts as long as the test, by default before the usual server."""
    server = _server()
    require(pgbouncer(), "PgBouncer is not installed")
    with ExitStack() as stack:
        yield lambda url=server, **settings: stack.enter_context(Pooler(url, **settings))


def through(pooler, url):
    """The store at `url`, reached through `pooler`."""
    return f"{pooler.url}?schema={url.rpartition('schema=')[2]}"


@pytest.fixture
def pooled_url(postgres_url, start_pooler):
    """The store of `postgres_url`, through PgBouncer in transaction mode.

    The pooler hands out its connections in turn, so that no client keeps a session by luck.
    """
    return through(start_pooler(server_round_robin=1), postgres_url)


@pytest.fixture
def session_pooled_url(postgres_url, start_pooler):
    """The same in session mode, with the option that says so."""
    pooler = start_pooler(mode="session", default_pool_size=40)
    return f"{through(pooler, postgres_url)}&pooler=session"


@contextmanager
def _cluster():
    _server()
    require(binaries(), "no PostgreSQL server programs are installed")
    with server_folder() as folder:
        cluster = Cluster(folder)
        try:
            yield cluster
        finally:
            cluster.stop("immediate")


@pytest.fixture
def postgres_cluster():
    """A running `Cluster` that the test may stop and restart. It takes seconds to make."""
    with _cluster() as cluster:
        cluster.start()
        yield cluster


@pytest.fixture
def postgres_standby(postgres_cluster):
    """A running `Cluster` for which the commits of `postgres_cluster` wait."""
    with _cluster() as standby:
        standby.follow(postgres_cluster)
        postgres_cluster.configure(synchronous_standby_names="*")
        postgres_cluster.restart()
        yield standby


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["start", folder]:
            print(Cluster(folder).start())
        case ["stop", folder]:
            Cluster(folder).stop()
        case _:
            sys.exit("usage: python -m tests.postgres start|stop DIR")
