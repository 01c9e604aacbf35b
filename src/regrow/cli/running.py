"""`regrow run`."""

import asyncio
import logging
from contextlib import suppress
from types import ModuleType
from typing import Any

import click

from regrow.actors.actor import DurableActor
from regrow.actors.durable.state_store import state_type
from regrow.cli import output
from regrow.cli.loading import load
from regrow.cli.options import check_exists, create_option, json_argument, optional_store, read
from regrow.cli.output import StatusCell, say
from regrow.runtime.dry_run import closed_codecs
from regrow.runtime.inspection.processes import workers
from regrow.runtime.inspection.why import why
from regrow.runtime.runtime import Runtime
from regrow.runtime.serve import serve
from regrow.storage.codec import Codecs, readable, signature_of
from regrow.storage.codec.signature import Arguments
from regrow.storage.encryption.keys import Encryption, from_environment
from regrow.storage.errors import DefinitionError, EncodingError, StoreError, StoreUnavailable
from regrow.storage.migrations import require_current
from regrow.storage.opening import make_store
from regrow.storage.store import Store
from regrow.storage.table import Query
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.definition import Workflow
from regrow.workflows.run import Run
from regrow.workflows.specs import WorkflowSpec
from regrow.workflows.store.call_rows import count_calls
from regrow.workflows.store.explain import describe
from regrow.workflows.store.journal import OPEN
from regrow.workflows.store.kinds import IN_HISTORY, WAIT, of_kind
from regrow.workflows.store.reading import LARGE, read_calls, read_run
from regrow.workflows.store.records import FINAL

_FIRST_POLL, _LONGEST_POLL = 0.01, 0.25


def _arguments(workflow: WorkflowSpec, codecs: Codecs, given: list[object]) -> Arguments:
    """The first reading of the JSON that fits: by name, as the one argument, or by position."""
    names = list(signature_of(workflow.body).parameters)[1:]
    readings: list[tuple[list[object], dict[str, Any]]] = [(given, {})]
    for value in given:
        if isinstance(value, dict):
            by_name = len(names) != 1 or list(value) == names
            readings.insert(0 if by_name else 1, ([], value))
        elif isinstance(value, list):
            readings.insert(0 if len(names) != 1 else 1, (value, {}))
    errors, what = [], f"The input of {workflow.name}"
    for args, kwargs in readings:
        try:
            return workflow.signature(codecs).from_plain(args, kwargs, what)
        except (EncodingError, TypeError) as error:
            errors.append(error)
    # One that at least binds says more about what is wrong.
    best = min(errors, key=lambda error: isinstance(error, TypeError))
    raise click.ClickException(f"{str(best).rstrip('.')}.")


def _keys(module: ModuleType, workflow: Workflow[..., Any]) -> Encryption | None:
    """Those of the module's runtime, as for `serve`, or else those in REGROW_KEY."""
    for each in vars(module).values():
        if isinstance(each, Runtime) and workflow.name in each._plan.workflows:
            return each._plan.encryption or from_environment()
    return from_environment()


def _host(
    module: ModuleType, workflow: Workflow[..., Any], store: str, keys: Encryption | None
) -> Runtime:
    """A runtime with what the workflow may need, and with no child, schedule or alert."""
    values = list(vars(module).values())
    for each in values:
        if isinstance(each, Runtime) and workflow.name in (plan := each._plan).workflows:
            return Runtime(
                store=store,
                workflows=[Workflow(spec) for spec in plan.workflows.values()],
                entities=list(plan.entities.values()),
                resources=plan.resources,
                capacity=plan.capacity,
                executors=plan.executors,
                keep=None,
                encryption=keys,
            )
    workflows = {each.name: each for each in [*values, workflow] if isinstance(each, Workflow)}
    entities = []
    for each in values:
        if isinstance(each, type) and DurableActor in each.__mro__[1:]:
            with suppress(DefinitionError):  # a base class that leaves its state open
                state_type(each)
                entities.append(each)
    return Runtime(
        store=store,
        workflows=list(workflows.values()),
        entities=entities,
        keep=None,
        encryption=keys,
    )


def _served(location: str, keys: Encryption | None) -> bool:
    """Whether a service is at work on the store. A runtime that opens it will say what is wrong."""

    async def look(store: Store) -> tuple[int, bool]:
        return await store.format(), bool(await workers(store))

    try:
        found, served = read(location, look, keys)
    except StoreUnavailable:
        raise
    except StoreError:
        return False
    require_current(make_store(location).name, found)  # only the service upgrades its store
    return served


class _Progress:
    """Prints each step as it ends, and each wait or back-off as it begins."""

    def __init__(self, store: Store, id: str) -> None:
        self._store, self._id = store, id
        self._generation = self._position = self._ended = 0
        self._said: set[str] = set()

    async def report(self, row: RunRow) -> None:
        if row.generation != self._generation:
            self._generation, self._position, self._ended = row.generation, 0, 0
        store, id = self._store, self._id
        ended = await read_calls(store, id, ("position", ">", self._position))
        total = (await count_calls(store, id, IN_HISTORY)).total()
        for call in sorted(ended, key=lambda call: call.position or 0):
            self._position = call.position or 0
            if call.kind.in_history:
                self._ended += 1
                began, end = call.started, call.ended
                facts = [output.length(end - began)] if began and end else []
                facts += [f"{call.attempts} attempts"] * (call.attempts > 1)
                cells = (
                    f"[{self._ended}/{total}]",
                    StatusCell(call.status),
                    call.name,
                    ", ".join(facts),
                )
                click.echo(output.table((), [cells]), err=True)
        waits = await read_calls(
            store, id, ("status", "in", OPEN), of_kind(lambda kind: kind.launch is WAIT)
        )
        retries = await read_calls(store, id, ("status", "=", "pending"), ("due", "!=", None))
        lines = [describe(call) for call in (*waits, *retries)]
        if row.status in ("pending", "paused"):
            lines += (await why(store, id)).split("\n")
        for line in dict.fromkeys(lines):
            if line not in self._said:
                say(line, err=True)
        self._said = set(lines)


async def _follow(store: Store, id: str, quiet: bool) -> RunRow:
    progress, pause = _Progress(store, id), _FIRST_POLL
    while True:
        for row in await store.select(Query(RUNS, [("id", "=", id)], without=LARGE)):
            if not quiet:
                await progress.report(row)
            if row.status in (*FINAL, "stuck"):
                return await read_run(store, id)
        await asyncio.sleep(pause := min(pause * 1.5, _LONGEST_POLL))


class _OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage()


@click.command(context_settings={"ignore_unknown_options": True})  # for negative numbers
@click.argument("target", metavar="MODULE:WORKFLOW")
@click.argument("json", required=False)
@optional_store
@create_option
@click.option("--id", help="The run's id. The same id and input join the run that there is.")
@click.option("-q", "--quiet", is_flag=True, help="Print no progress.")
def run(
    target: str, json: str | None, store: str | None, create: bool, id: str | None, quiet: bool
) -> None:
    """Run a workflow or a graph, with progress on standard error, and print its result as JSON.

    JSON is its one argument, a list of them, or an object of them by name; or @FILE, or - for
    standard input. With no store it runs in memory. If a service is at work on the store, the
    service runs it.
    """
    given = [] if json is None else [json_argument(json)]
    module, workflow = load(target, Workflow)
    location = store or ":memory:"
    keys = _keys(module, workflow)
    served = store is not None and _served(store, keys)
    runtime = (
        Runtime(store=store, keep=None, encryption=keys)
        if served
        else _host(module, workflow, location, keys)
    )
    arguments = _arguments(workflow._spec, closed_codecs(runtime._plan, runtime), given)
    handle: Run[..., object] = runtime.run(workflow, id)
    if not (logger := logging.getLogger("regrow")).hasHandlers():
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(_OneLine())
        handler.setLevel(logging.CRITICAL if quiet else logging.WARNING)
    created = store is not None and not check_exists(store, create=create)

    async def main() -> None:
        async with runtime:
            await handle.start(*arguments[0], **arguments[1])
            if created:
                say(f"Created the store {make_store(location).name}.", err=True)
            if not quiet:
                where = ", in the service" if served else ""
                say(f"Run {handle.id!r} of {workflow.name}{where}", err=True)
            await handle.status()  # one that was stuck gets its try under this code first
            opened = runtime._stored().writer.store
            row = await _follow(opened, handle.id, quiet)
            if row.status != "completed":
                raise click.ClickException(await why(opened, handle.id))
            output.print_json(readable(row.outcome or b""))

    try:
        serve(main)
    except SystemExit:
        if location != ":memory:":
            say(f"Interrupted. To follow it again, give --id {output.quoted(handle.id)}.", err=True)
        raise SystemExit(130) from None
