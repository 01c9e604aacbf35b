"""`--all`: the count, the question and the progress of a command to all that match."""

import sys

import click
from msgspec import Struct

from regrow.cli.filters import gathered
from regrow.cli.options import operator, read, write
from regrow.cli.output import counted, say
from regrow.runtime.admin import bulk
from regrow.runtime.inspection.pages import search_text
from regrow.storage.writer import Writer


class AllOptions(Struct):
    all: bool
    yes: bool
    dry_run: bool

    def check(self, id: str | None, *, filtered: bool) -> None:
        if id is None and not self.all:
            raise click.UsageError("Give an ID, or --all for all that match the filters.")
        if id is not None and (self.all or self.dry_run or filtered):
            raise click.UsageError(
                "An ID names one. Leave it out for --all, --dry-run or a filter."
            )


scope_options = gathered(
    "scope",
    AllOptions,
    click.option("--all", is_flag=True, help="All that match the filters. It counts them first."),
    click.option("-y", "--yes", is_flag=True, help="With --all, do not ask."),
    click.option("--dry-run", is_flag=True, help="With --all, only count."),
)


def carry_out(store: str, job: bulk.BulkJob, scope: AllOptions, wait: float) -> None:
    for name in ("search", "to"):  # such as a shell variable that was never set
        if (text := getattr(job.filter, name, None)) is not None and not search_text(text):
            raise click.UsageError(
                f"--{name} is empty, and would match all. Leave it out for that."
            )
    start = read(store, lambda store: bulk.count(store, job))
    many = counted(start.total, "run" if isinstance(job, bulk.RunsJob) else "dead letter")
    say(f"{many} to {job.action} ({bulk.in_words(job)}).")
    if scope.dry_run or not start.total:
        return
    if not scope.yes:
        click.confirm(f"{job.action.capitalize()} {many}?", abort=True, err=True)

    async def work(writer: Writer) -> str:
        progress, by, in_place = start, operator(), sys.stderr.isatty()
        try:
            while not progress.done:
                progress = await bulk.advance(writer, job, progress, by)
                line = f"{progress.given + progress.skipped:,} of {progress.total:,}"
                click.echo(f"\r{line}" if in_place else line, nl=not in_place, err=True)
        finally:
            if in_place:
                click.echo(err=True)
            if not progress.done:
                say("It stopped part-way. `regrow audit` says how far it came.", err=True)
        return await bulk.conclusion(writer.store, job, progress, wait)

    say(write(store, work))
