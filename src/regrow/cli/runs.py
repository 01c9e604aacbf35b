"""`regrow runs`, `show`, `why` and `audit`."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime

import click
import msgspec

from regrow.actors.units import suggestion
from regrow.cli import output, run_extras
from regrow.cli.filters import run_filter
from regrow.cli.options import (
    at_option,
    cursor,
    json_option,
    limit_option,
    read,
    store_option,
)
from regrow.cli.output import StatusCell, say, table, took
from regrow.runtime.admin.commands import AuditRecord, audit_trail, job_trail
from regrow.runtime.inspection import why as reasons
from regrow.runtime.inspection.finding import find_run
from regrow.runtime.inspection.listings import tally
from regrow.runtime.inspection.pages import Page
from regrow.runtime.inspection.report import AttemptReport, CallReport, RunReport, run_report
from regrow.runtime.inspection.run_lists import RunFilter, run_counts, run_page
from regrow.storage.store import Store
from regrow.storage.tables.runs import RUNS
from regrow.workflows.store.kinds import kind_named
from regrow.workflows.store.reading import RunInfo

_LARGEST_READ = 1 << 20  # bytes of a value that would be cut short anyway


@click.command()
@store_option
@run_filter
@click.option("--after", metavar="ID", help="Go on from this run.")
@at_option
@limit_option
@json_option
def runs(
    store: str,
    filter: RunFilter,
    after: str | None,
    at: float | None,
    limit: int,
    as_json: bool,
) -> None:
    """List runs, the newest first."""
    start, workflow = cursor(after, at), filter.workflow

    async def work(store: Store) -> tuple[Page[RunInfo], int | None, str]:
        page = await run_page(store, filter, start, limit)
        matches = sum((await run_counts(store, filter)).values()) if page.more else None
        known = {} if page.rows or workflow is None else await tally(store, RUNS, "workflow")
        return page, matches, "" if workflow in known else suggestion(workflow, known)

    page, matches, hint = read(store, work)
    found = page.rows
    if as_json:
        output.print_json(found)
    else:
        rows = [
            (
                run.id,
                run.workflow,
                StatusCell(run.status),
                run.created,
                took(run.created, run.ended),
            )
            for run in found
        ]
        output.listing(
            ("ID", "WORKFLOW", "STATUS", "CREATED", "TOOK"), rows, f"No runs.{hint}", [4]
        )
    if page.next is not None:
        output.note_more(page.next.after, page.next.at, matches)


@click.command()
@click.argument("id")
@store_option
@click.option(
    "--after", type=click.IntRange(0, 2**62), metavar="N", help="Go on from call or item N."
)
@click.option("--stream", metavar="NAME", help="List the items of this stream instead.")
@limit_option
@json_option
def show(
    id: str, store: str, after: int | None, stream: str | None, limit: int, as_json: bool
) -> None:
    """Show a run with its labels, calls, attempts, streams and open questions.

    With --json, each call comes with its arguments and its result or traceback.
    """
    if stream is not None:
        run_extras.list_items(store, id, stream, after or 0, limit, as_json=as_json)
        return

    async def work(store: Store) -> tuple[RunReport, run_extras.Extras, str]:
        largest = None if as_json else _LARGEST_READ
        run = await run_report(
            store, id, after=after or 0, limit=limit, largest=largest, call_values=as_json
        )
        story = "" if as_json or run.status == "completed" else await reasons.why(store, id)
        return run, await run_extras.read_extras(store, id, largest), story

    run, extras, story = read(store, work)
    if as_json:
        output.print_json(msgspec.structs.asdict(run) | msgspec.structs.asdict(extras))
    else:
        _print_run(run, extras, story)
    if limit == len(run.calls) < run.total_calls:
        output.note_more(run.calls[-1].number)


def _print_run(run: RunReport, extras: run_extras.Extras, story: str) -> None:
    facts = {
        "Run": run.id,
        "Workflow": f"{run.workflow}, version {run.version}",
        "Status": StatusCell(run.status),
        "Parent": run.parent,
        "Group": run.group,
        "Labels": run.labels and json.dumps(run.labels, ensure_ascii=False),
        "Generation": run.generation if run.generation > 1 else None,
        "Created": run.created,
        "Took": took(run.created, run.ended),
        "Input": output.value(run.input, 500),
        "Result": run.status == "completed" and output.value(run.result, 500),
        "Critical path": " > ".join(node.name for node in run.graph or () if node.critical),
    }
    click.echo(table((), [(label, fact) for label, fact in facts.items() if fact]))
    if run.calls:
        headings = "#", "CALL", "STATUS", "AT", "TOOK", ""
        rows = [row for call in run.calls for row in _call_rows(call, run.created)]
        click.echo(f"\n{table(headings, rows, (0, 3, 4))}")
    run_extras.print_extras(extras)
    if run.audit:
        click.echo(
            f"\n{table(_COMMANDS[1:], [_command_row(each)[1:] for each in run.audit[::-1]])}"
        )
    if story:
        say(f"\n{story}")


def _raised_at(attempt: AttemptReport) -> str:
    return f" (raised at {attempt.site})" if attempt.site else ""


def _call_rows(call: CallReport, zero: datetime) -> Iterator[Sequence[object]]:
    def times(started: datetime | None, ended: datetime | None) -> tuple[str, str]:
        return f"+{took(zero, started)}" if started else "", took(started, ended)

    plain = kind_named(call.kind).plain_name or call.kind == call.name
    name = call.name if plain else f"{call.kind} {call.name}"
    if call.undo:
        name = f"{name} (undo)"
    attempts = call.attempts if len(call.attempts) > 1 else []
    remark = output.clipped((not attempts and call.error) or call.child or call.note or "", 200)
    if call.error and len(call.attempts) == 1:
        remark += _raised_at(call.attempts[0])
    yield str(call.number), name, StatusCell(call.status), *times(call.started, call.ended), remark
    for each in attempts:
        label, error = f"  attempt {each.number}", output.clipped(each.error or "", 200)
        error += _raised_at(each)
        yield "", label, StatusCell(each.status), *times(each.started, each.ended), error


@click.command()
@click.argument("id")
@store_option
def why(id: str, store: str) -> None:
    """Say what a run waits for, at which line and until when; or why it failed or is stuck."""
    say(read(store, lambda store: reasons.why(store, id)))


_COMMANDS = "RUN", "GIVEN", "BY", "COMMAND", "OUTCOME", ""


def _command_row(record: AuditRecord) -> Sequence[object]:
    command, remark = f"{record.action} {record.detail}".strip(), record.reason
    if record.action.endswith(" all"):
        command, remark = output.clipped(command, 120), f"{remark} (--job {record.id})"
    else:
        command = output.clipped(command, 60)
    return record.run, record.time, record.by, command, StatusCell(record.outcome), remark


@click.command()
@click.argument("id", required=False)
@store_option
@click.option(
    "--job", metavar="ID", help="List those that one --all gave, with the refused ones first."
)
@limit_option
@json_option
def audit(id: str | None, store: str, job: str | None, limit: int, as_json: bool) -> None:
    """List the commands given here or on the dashboard, or those to the run ID, newest first."""
    if id is not None and job is not None:
        raise click.UsageError("Give a run's ID or --job, and not both.")

    async def work(store: Store) -> list[AuditRecord]:
        if job is not None:
            return await job_trail(store, job, limit)
        records = await audit_trail(store, id, limit)
        if id is not None and not records:
            await find_run(store, id)
        return records

    records = read(store, work)
    if as_json:
        output.print_json(records)
    else:
        output.listing(_COMMANDS, list(map(_command_row, records)), "No commands.")
