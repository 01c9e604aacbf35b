"""`regrow serve`, `check` and `graph`."""

import asyncio
import logging
import os

import click

from regrow.cli import output
from regrow.cli.loading import load, load_runtime
from regrow.cli.options import (
    check_exists,
    create_option,
    json_option,
    optional_store,
    read,
    require_store,
)
from regrow.cli.output import counted, say
from regrow.runtime.inspection.finding import find_run
from regrow.runtime.inspection.listings import tally
from regrow.runtime.inspection.report import structure_of
from regrow.runtime.serve import serve as run_until_signalled
from regrow.storage.opening import make_store
from regrow.storage.tables.runs import RUNS
from regrow.workflows.graphs.graph import Graph
from regrow.workflows.graphs.mermaid import flowchart
from regrow.workflows.store.records import FINAL


@click.command()
@click.argument("target", metavar="MODULE:RUNTIME")
@optional_store
@create_option
def serve(target: str, store: str | None, create: bool) -> None:
    """Run a Runtime until SIGINT or SIGTERM, and then close it cleanly.

    A store that is given takes the place of the runtime's own. It must exist, unless you add
    --create.
    """
    runtime = load_runtime(target, store)
    if store is not None:
        check_exists(store, create=create)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s %(message)s")

    async def main() -> None:
        location = runtime._plan.store
        place = "with no store" if location is None else f"on {make_store(location).name}"
        async with runtime:
            say(f"Serving {target} {place}, as process {os.getpid()}.", err=True)
            await asyncio.Event().wait()

    run_until_signalled(main)


@click.command()
@click.argument("target", metavar="MODULE:RUNTIME")
@optional_store
@json_option
def check(target: str, store: str | None, as_json: bool) -> None:
    """Replay the store's live runs against this code, and fail if any would be stuck.

    It executes no step and writes nothing, so the old code may still be serving.
    """
    runtime = load_runtime(target, store)
    own = runtime._plan.store
    location = require_store(None if own is None else os.fspath(own))
    counts = read(location, lambda store: tally(store, RUNS, "status"), runtime._plan.encryption)
    live = counted(sum(n for status, n in counts.items() if status not in FINAL), "live run")
    stuck = asyncio.run(runtime.dry_run())
    if as_json:
        output.print_json(stuck)
    elif not stuck:
        say(f"Replayed {live}. None would be stuck.")
    else:
        for run in stuck:
            which = f"Run {run.id!r}" if run.id else "Any run"
            say(f"{which} of {run.workflow}: {run.reason}")
    if count := sum(1 for run in stuck if run.id):
        raise click.ClickException(f"{count:,} of {live} would be stuck under this code.")
    if stuck:
        raise click.ClickException("New runs would be stuck under this code.")


@click.command()
@click.argument("target", metavar="[MODULE:NAME]", required=False)
@click.option("--run", "id", metavar="ID", help="The graph that this run was started with.")
@optional_store
def graph(target: str | None, id: str | None, store: str | None) -> None:
    """Print a Graph as a Mermaid flowchart, from your code or from a stored run."""
    if target is not None and id is None:
        say(load(target, Graph)[1].mermaid().rstrip())
    elif id is not None and target is None:
        row = read(require_store(store), lambda store: find_run(store, id, ("input", "outcome")))
        if (nodes := structure_of(row)) is None:
            raise click.ClickException(f"Run {id!r} is of {row.workflow}, which is not a Graph.")
        say(flowchart(nodes).rstrip())
    else:
        raise click.UsageError("Give either MODULE:NAME or --run ID.")
