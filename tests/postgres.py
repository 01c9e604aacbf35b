"""PostgreSQL for tests: a fresh schema on a given server, or a private throw-away cluster.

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
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

VARIABLE = "REGROW_TEST_POSTGRES"


def binaries():
    """The folder of the newest installed server's programs, or None."""
    found = glob.glob("/usr/lib/postgresql/*/bin/pg_ctl")
    newest = max(found, key=lambda path: int(re.search(r"\d+", path)[0]), default=None)
    program = newest or shutil.which("pg_ctl")
    return Path(program).parent if program else None


class Cluster:
    """A server of our own in `folder`, on a free loopback port. It skips fsync, for speed."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        self.data = self.folder / "data"

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{(self.folder / 'port').read_text()}/postgres"

    def start(self):
        if not self.data.exists():
            self._create()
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

    def _create(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        if os.geteuid() == 0:
            shutil.chown(self.folder, "postgres")
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        (self.folder / "port").write_text(str(port))
        with (self.data / "postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = ''\n"
                "fsync = off\nshared_buffers = 32MB\nmax_connections = 200\n"
            )

    def _run(self, program, *arguments, check=True):
        if binaries() is None:
            raise RuntimeError("PostgreSQL is not installed: pg_ctl was not found.")
        # The server refuses to run as root.
        user = {"user": "postgres", "extra_groups": []} if os.geteuid() == 0 else {}
        done = subprocess.run(
            [binaries() / program, "-D", self.data, *arguments],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **user,
        )
        if check and done.returncode:
            log = self.folder / "log"
            tail = log.read_text()[-2000:] if log.exists() else ""
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}{tail}")
        return done


def execute(url, sql):
    """Run SQL on the server, from code that may or may not be inside an event loop."""
    import asyncpg

    async def run():
        connection = await asyncpg.connect(url)
        try:
            await connection.execute(sql)
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, run()).result()


def _server():
    if not os.environ.get(VARIABLE):
        pytest.skip(f"no PostgreSQL: set {VARIABLE} (python -m tests.postgres start DIR)")
    return os.environ[VARIABLE]


@pytest.fixture
def postgres_url():
    """The URL of a PostgreSQL store that does not exist yet. Add options with "&lease=1"."""
    server, schema = _server(), f"test_{uuid.uuid4().hex}"
    yield f"{server}{'&' if '?' in server else '?'}schema={schema}"
    execute(server, f"DROP SCHEMA IF EXISTS {schema} CASCADE")


@pytest.fixture
def postgres_cluster():
    """A running `Cluster` that the test may stop and restart. It takes seconds to make."""
    _server()
    if binaries() is None:
        pytest.skip("no PostgreSQL server programs are installed")
    # Not under tmp_path, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="regrow-postgres-") as folder:
        cluster = Cluster(folder)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop("immediate")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["start", folder]:
            print(Cluster(folder).start())
        case ["stop", folder]:
            Cluster(folder).stop()
        case _:
            sys.exit("usage: python -m tests.postgres start|stop DIR")
