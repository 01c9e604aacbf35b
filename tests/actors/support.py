import asyncio
import os
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import suppress

import pytest

from regrow import Actor, ActorCrashed, Child, Rejected
from regrow.actors.system import System


class Boom(Exception):
    pass


class No(Rejected):
    pass


class Probe(Actor):
    """Does whatever it is sent."""

    async def ping(self):
        return self.ctx.attempt

    async def do(self, work, *args):
        return await work(*args)

    async def within(self, work):
        """Call a plain function with this actor's ctx."""
        return work(self.ctx)

    async def note(self, notes, value):
        notes.append(value)

    async def fail(self, error=Boom):
        raise error

    async def quit(self):
        self.ctx.stop()


class Script:
    """Makes children that write their starts and stops to one log, and misbehave on cue."""

    def __init__(self):
        self.log = []
        self.bad_starts = Counter()  # how many more times each child fails to start
        self.cues = {}  # "start a" or "stop a": an async function that the hook calls with its ctx
        self.errors = {}  # what each child's last on_stop was given

    def factory(self):
        return Scripted(self)

    def child(self, name, **options):
        return Child(name, self.factory, **options)

    def children(self, names):
        return [self.child(name) for name in names]

    def take(self):
        taken = ", ".join(self.log)
        self.log.clear()
        return taken


class Scripted(Probe):
    def __init__(self, script):
        self.script = script

    async def on_start(self):
        name = self.ctx.key
        if self.script.bad_starts[name] > 0:
            self.script.bad_starts[name] -= 1
            self.script.log.append(f"fail {name}")
            raise Boom(name)
        await self._step(f"start {name}")

    async def on_stop(self, error):
        self.script.errors[self.ctx.key] = error
        await self._step(f"stop {self.ctx.key}")

    async def _step(self, step):
        self.script.log.append(step)
        if cue := self.script.cues.get(step):
            await cue(self.ctx)


async def forever(*_):
    await asyncio.Event().wait()


async def rest():
    """Give the loop more passes than any chain of hand-offs in these tests takes."""
    for _ in range(150):
        await asyncio.sleep(0)


async def begun(awaitable):
    """A Task for `awaitable` that has taken its first step."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0)
    return task


async def occupy(ref):
    """Keep the actor inside a handler until the returned event is set."""
    inside, gate = asyncio.Event(), asyncio.Event()

    async def wait():
        inside.set()
        await gate.wait()

    ref.tell(Probe.do, wait)
    await inside.wait()
    return gate


async def crash(ref):
    with suppress(ActorCrashed):
        await ref.ask(Probe.fail)
    await rest()


def refs(runtime, parent, names):
    return [runtime.ref(Probe, f"{parent}/{name}") for name in names]


def paths(runtime):
    return [actor.path for actor in runtime.actors()]


def record(runtime, *kinds):
    events = []
    runtime.subscribe(events.append, kinds)
    return events


def launch(source):
    """Start a Python program. Its output is to be read from the pipes."""
    return subprocess.Popen(
        [sys.executable, "-u", "-c", textwrap.dedent(source)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"NO_COLOR": "1"},
    )


def finish(process):
    """The exit code, stdout and stderr of a program that must end by itself."""
    with process:
        try:
            out, err = process.communicate(timeout=60)
        finally:
            process.kill()
    return process.returncode, out, err


@pytest.fixture
def script():
    return Script()


@pytest.fixture(autouse=True)
def no_internal_failures(monkeypatch, caplog):
    """asyncio would only log a failure in one of regrow's own Tasks or callbacks."""
    failures, adopt = [], System.adopt

    def check(task):
        users = task.get_coro().__qualname__.startswith(("Portal.", "Background."))
        if not users and not task.cancelled() and task.exception():
            failures.append(task.exception())

    def adopt_and_check(system, task):
        adopt(system, task)
        task.add_done_callback(check)

    monkeypatch.setattr(System, "adopt", adopt_and_check)
    yield
    logged = [each.getMessage() for each in caplog.get_records("call") if each.name == "asyncio"]
    assert not failures
    assert not [line for line in logged if line.startswith("Exception in callback")]
