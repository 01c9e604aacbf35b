"""`regrow runs`, `show`, `why` and `audit`."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import get_args

import click

from regrow.actors.units import suggestion
from regrow.cli import output
from regrow.cli.options import at_option, json_option, limit_option, moment, read, store_option
from regrow.cli.output import StatusCell, say, table, took
from regrow.runtime.admin.commands import AuditRecord, audit_trail
from regrow.runtime.inspection import why as reasons
from regrow.runtime.inspection.finding import find_run
from regrow.runtime.inspection.listings import tally
from regrow.runtime.inspection.pages import Cursor, Page
from regrow.runtime.inspection.report import AttemptReport, CallReport, RunReport, run_report
from regrow.runtime.inspection.run_lists import RunFilter, run_counts, run_page
from regrow.storage.store import Store
from regrow.storage.tables.runs import RUNS
from regrow.workflows.store.kinds import kind_named
from regrow.workflows.store.reading import RunInfo
from regrow.workflows.store.records import RunStatus

_LARGEST_READ = 1 << 20  # bytes of a value that would be cut short anyway


@click.command()
@store_option
@click.option("--status", multiple=True, help=f"Any of: {', '.join(get_args(RunStatus))}.")
@click.option("--workflow", metavar="NAME", help="Only the runs of this workflow.")
@click.option("--search", metavar="TEXT", help="Only those whose id holds this, in any case.")
@click.option("--since", type=moment, metavar="WHEN", help="Created since, as 2h or 2025-03-01.")
@click.option("--until", type=moment, metavar="WHEN", help="Created before.")
@click.option("--after", metavar="ID", help="Go on from this run.")
@at_option
@limit_option
@json_option
def runs(
    store: str,
    status: Sequence[str],
    workflow: str | None,
    search: str | None,
    since: datetime | None,
    until: datetime | None,
    after: str | None,
    at: float | None,
    limit: int,
    as_json: bool,
) -> None:
    """List runs, the newest first."""
    statuses = tuple(one.strip().lower() for each in status for one in each.split(","))
    filter = RunFilter(statuses, workflow, search, since, until)

    async def work(store: Store) -> tuple[Page[RunInfo], int | None, str]:
        page = await run_page(store, filter, Cursor(after, at=at), limit)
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
@click.option("--after", type=click.IntRange(0, 2**62), metavar="N", help="Go on from call N.")
@limit_option
@json_option
def show(id: str, store: str, after: int | None, limit: int, as_json: bool) -> None:
    """Show a run with its calls and their attempts.

    With --json, each call comes with its arguments and its result or traceback.
    """

    async def work(store: Store) -> tuple[RunReport, str]:
        largest = None if as_json else _LARGEST_READ
        run = await run_report(
            store, id, after=after or 0, limit=limit, largest=largest, call_values=as_json
        )
        return run, "" if as_json or run.status == "completed" else await reasons.why(store, id)

    run, story = read(store, work)
    if as_json:
        output.print_json(run)
    else:
        _print_run(run, story)
    if limit == len(run.calls) < run.total_calls:
        output.note_more(run.calls[-1].number)


def _print_run(run: RunReport, story: str) -> None:
    facts = {
        "Run": run.id,
        "Workflow": f"{run.workflow}, version {run.version}",
        "Status": StatusCell(run.status),
        "Parent": run.parent,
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
    command = output.clipped(f"{record.action} {record.detail}".strip(), 60)
    return record.run, record.time, record.by, command, StatusCell(record.outcome), record.reason


@click.command()
@click.argument("id", required=False)
@store_option
@limit_option
@json_option
def audit(id: str | None, store: str, limit: int, as_json: bool) -> None:
    """List the commands given here or on the dashboard, or those to the run ID, newest first."""

    async def work(store: Store) -> list[AuditRecord]:
        records = await audit_trail(store, id, limit)
        if id is not None and not records:
            await find_run(store, id)
        return records

    records = read(store, work)
    if as_json:
        output.print_json(records)
    else:
        output.listing(_COMMANDS, list(map(_command_row, records)), "No commands.")
