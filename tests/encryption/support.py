"""Keys, a small service, and ways to see a store's bytes."""

import base64
import sqlite3
from contextlib import closing
from pathlib import Path

from regrow import DurableActor, Encryption, Flow, Runtime, Signal, step, workflow
from tests.postgres import fetch

ONE, TWO, THREE = (base64.b64encode(bytes(range(n, n + 32))).decode() for n in (1, 101, 201))

go = Signal[str]("go")
looked_up = []


@step(cache=3_600)
async def look_up(text: str) -> str:
    looked_up.append(text)
    return text.upper()


@workflow
async def shout(flow: Flow, text: str) -> str:
    return await look_up(text)


@workflow
async def converse(flow: Flow, text: str) -> str:
    return f"{await look_up(text)} {await flow.wait(go)}"


class Note(DurableActor[str]):
    async def add(self, text: str = "") -> str:
        self.state += text
        return self.state

    async def spoil(self, text: str) -> None:
        raise ValueError(text)


def service(store, *keys, **options):
    encryption = Encryption(*keys) if keys else None
    return Runtime(
        store=store, workflows=[shout, converse], entities=[Note], encryption=encryption, **options
    )


def note(runtime, key, text=""):
    return runtime.entity(Note, key).ask(Note.add, text)


def sql(location, statement):
    """Run a statement beside regrow, on either kind of store, and return its rows."""
    if str(location).startswith("postgres"):
        server, _, schema = location.rpartition("schema=")
        return fetch(f"{server}search_path={schema}", statement)
    with closing(sqlite3.connect(location)) as database, database:
        return database.execute(statement).fetchall()


def literal(location, blob):
    on_server = str(location).startswith("postgres")
    return f"'\\x{blob.hex()}'" if on_server else f"x'{blob.hex()}'"


def files_with(folder, text):
    """The names of the files below `folder` that hold `text`, as it is or in hex."""
    forms = text.encode(), text.encode().hex().encode()
    found = set()
    for path in Path(folder).rglob("*"):
        try:
            content = path.read_bytes() if path.is_file() else b""
        except FileNotFoundError:  # a server's files come and go
            continue
        if any(form in content for form in forms):
            found.add(path.name)
    return found
