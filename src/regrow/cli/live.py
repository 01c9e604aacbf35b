"""`regrow tree`, `top` and `inspect`, which ask each live process to show itself."""

import asyncio
import os
import shutil
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar, get_args

import click

from regrow.cli import output
from regrow.cli.options import json_option, seconds, store_option
from regrow.cli.output import StatusCell, safe, table
from regrow.runtime.inspection.inspector import Opened
from regrow.runtime.inspection.listings import tally
from regrow.runtime.inspection.live_actor import InspectRequest, LiveActor
from regrow.runtime.inspection.processes import (
    Inspection,
    ProcessReport,
    inspect_in,
    live_members,
    look_at,
    not_in_memory,
)
from regrow.runtime.inspection.snapshot import TreeLine
from regrow.runtime.inspection.tree_summary import MOST_OPENED
from regrow.runtime.inspection.visiting import asking
from regrow.storage.tables.runs import RUNS
from regrow.storage.writer import Writer
from regrow.workflows.store.records import RunStatus

_NOBODY = "No process has this store open."
_SHORTEST_INTERVAL = 0.25
_FIGURES = "RESTARTS", "QUEUED", "CPU"
_T = TypeVar("_T")


def _ask(location: str, work: Callable[[Writer], Awaitable[_T]]) -> _T:
    async def visit() -> _T:
        async with asking(location) as writer:
            return await work(writer)

    return asyncio.run(visit())


async def _look(writer: Writer, opened: Opened | None = None) -> list[ProcessReport]:
    processes = await look_at(writer, await live_members(writer.store), opened=opened)
    if (failure := writer.failure) is not None:
        raise failure
    return processes


def _heading(process: ProcessReport) -> str:
    name = f"Process {process.pid} on {safe(process.host)}, with {process.shards} shards"
    if (snapshot := process.snapshot) is None:
        return f"{name}, did not answer. Its event loop may be held up."
    return f"{name}: CPU {snapshot.cpu:.0%}, loop lag {output.length(snapshot.lag)}"


def _cells(line: TreeLine) -> Sequence[object]:
    state: object = StatusCell(line.state)
    if line.count is not None:
        state = "" if line.kind == "more" else f"{line.count:,} in memory"
    remark = f"{line.message}()" if line.message else line.error and f"last crash: {line.error}"
    kind, remark = "" if line.kind == "more" else line.kind, output.clipped(remark or "", 100)
    return kind, state, line.restarts, line.queued, f"{line.cpu:.1%}", remark


def _branches(lines: Sequence[TreeLine]) -> list[str]:
    """Each line's name, behind the strokes that join it to its parent."""
    unicode = "utf" in (sys.stdout.encoding or "").lower()
    tee, elbow, pipe = ("├─ ", "└─ ", "│  ") if unicode else ("|- ", "`- ", "|  ")
    continuing: set[int] = set()
    names = []
    for line in reversed(lines):
        strokes = [pipe if depth in continuing else "   " for depth in range(1, line.depth)]
        if line.depth:
            strokes.append(tee if line.depth in continuing else elbow)
        continuing = {line.depth, *(depth for depth in continuing if depth < line.depth)}
        name = f"({line.count:,} more)" if line.kind == "more" else line.name
        names.append("".join([*strokes, name]))
    return names[::-1]


@click.command()
@store_option
@click.option(
    "--open", "paths", multiple=True, metavar="PATH", help="Show all the children of this one."
)
@json_option
def tree(store: str, paths: Sequence[str], as_json: bool) -> None:
    """Show each live process's supervision tree, with restarts, queue depths and CPU."""
    opened = {f"/{path.strip('/')}": MOST_OPENED for path in paths}
    processes = _ask(store, lambda writer: _look(writer, opened))
    if as_json:
        output.print_json(processes)
        return
    parts = []
    for process in processes:
        parts.append(_heading(process))
        if lines := process.snapshot and process.snapshot.tree:
            named = zip(_branches(lines), lines, strict=True)
            rows = [(name, *_cells(line)) for name, line in named]
            parts.append(table(("ACTOR", "KIND", "STATE", *_FIGURES, ""), rows, (3, 4, 5)))
    click.echo("\n\n".join(parts) or _NOBODY)
    trees = (process.snapshot.tree for process in processes if process.snapshot)
    cut = (
        line.path.removesuffix("/...") or "/" for t in trees for line in t if line.kind == "more"
    )
    if closed := next((path for path in cut if path not in opened), None):
        output.say(f"For those that are left out, add --open {output.quoted(closed)}", err=True)


@click.command()
@click.argument("path")
@store_option
@json_option
def inspect(path: str, store: str, as_json: bool) -> None:
    """Show what the actor at PATH is doing, in each live process that has it.

    It works on an actor that hangs. An entity's path is /KIND/KEY.
    """

    async def ask(writer: Writer) -> list[Inspection]:
        if not (members := await live_members(writer.store)):
            raise click.ClickException(_NOBODY)
        found = await inspect_in(writer, members, InspectRequest(path, attributes=True))
        if (failure := writer.failure) is not None:
            raise failure
        return found

    if not (found := _ask(store, ask)):
        raise not_in_memory(path)
    if as_json:
        output.print_json(found)
    else:
        click.echo("\n\n".join(map(_inspection, found)))
    if not any(each.actor for each in found):
        sys.exit(1)


def _inspection(found: Inspection) -> str:
    process = f"Process {found.pid} on {safe(found.host)}"
    if found.actor is None:
        return f"{process} did not answer. Its event loop may be held up, or its regrow is older."
    rows = [
        ("" if at else label, line)
        for label, lines in _actor_facts(found.actor).items()
        for at, line in enumerate(filter(None, lines))
    ]
    return f"{process}\n{table((), rows)}"


def _actor_facts(actor: LiveActor) -> dict[str, Sequence[object]]:
    def counts(by_name: dict[str, int]) -> list[str]:
        return [f"{count:,} {name}" for name, count in by_name.items()]

    unlisted = actor.total_children - len(actor.children)
    return {
        "Path": [actor.path],
        "Class": [actor.class_name],
        "Phase": [StatusCell(actor.phase)],
        "Last error": [actor.error],
        "Handling": [actor.message],
        "Stack": actor.stack,
        "Queued": counts(actor.queued),
        "Held": counts(actor.held),
        "Open replies": counts(actor.open_replies),
        "Timers": [f"{name} in {output.length(left)}" for name, left in actor.timers],
        "Children": [*actor.children, unlisted and f"({unlisted:,} more)"],
        "Attributes": [f"{name} = {text}" for name, text in (actor.attributes or {}).items()],
    }


class _Frames:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._since = time.time() - 10.0

    async def next(self) -> str:
        store, processes = self._writer.store, await _look(self._writer)
        since, now = self._since, time.time()
        ended = await tally(store, RUNS, "status", ("ended", ">=", since), ("ended", "<", now))
        self._since, counts = now, await tally(store, RUNS, "status")
        runs = [f"{counts[each]:,} {each}" for each in get_args(RunStatus) if each in counts]
        rate, failures = sum(ended.values()) / (now - since), ended.get("failed", 0) / (now - since)
        lines = [
            f"Runs: {', '.join(runs) or 'none'}",
            f"Ending: {rate:,.1f} a second, of which {failures:,.1f} fail",
            *(map(_heading, processes) if processes else [_NOBODY]),
        ]
        busiest = sorted(
            (
                (line, process.pid)
                for process in processes
                for line in (process.snapshot.tree if process.snapshot else ())
                if line.kind not in ("supervisor", "more")
            ),
            key=lambda found: (
                not found[0].troubled,
                -round(found[0].cpu, 3),
                -found[0].queued,
                -found[0].restarts,
            ),
        )
        room = max(shutil.get_terminal_size().lines - len(lines) - 3, 1)
        rows = [(str(pid), output.clipped(e.path, 40), *_cells(e)) for e, pid in busiest[:room]]
        if rows:
            lines += "", table(("PID", "ACTOR", "KIND", "STATE", *_FIGURES, ""), rows, (4, 5, 6))
        return "\n".join(lines)


@contextmanager
def _screen() -> Iterator[Callable[[str], None]]:
    """The whole terminal, for as long as this lasts."""
    from rich.console import Console
    from rich.text import Text

    with Console().screen() as screen:
        yield lambda frame: screen.update(Text.from_ansi(frame, no_wrap=True, overflow="crop"))


@contextmanager
def _on_q(quit: Callable[[], object]) -> Iterator[None]:
    if sys.platform == "win32" or not sys.stdin.isatty():
        yield
        return
    import termios
    import tty

    def pressed() -> None:
        if not (keys := os.read(descriptor, 64)) or b"q" in keys.lower():
            quit()

    loop, descriptor = asyncio.get_running_loop(), sys.stdin.fileno()
    settings = termios.tcgetattr(descriptor)
    tty.setcbreak(descriptor)
    loop.add_reader(descriptor, pressed)
    try:
        yield
    finally:
        loop.remove_reader(descriptor)
        termios.tcsetattr(descriptor, termios.TCSADRAIN, settings)


@click.command()
@store_option
@click.option("--interval", type=seconds, default="1s", metavar="DURATION", show_default=True)
def top(store: str, interval: float) -> None:
    """Watch troubled and busy actors, until q or Ctrl-C. Into a pipe or a file, it prints once."""

    async def watch(writer: Writer) -> None:
        frames, task = _Frames(writer), asyncio.current_task()
        if not sys.stdout.isatty():
            click.echo(await frames.next())
            return
        assert task is not None
        with _on_q(task.cancel), _screen() as draw:
            while True:
                draw(await frames.next())
                await asyncio.sleep(max(interval, _SHORTEST_INTERVAL))

    with suppress(KeyboardInterrupt, asyncio.CancelledError):
        _ask(store, watch)
