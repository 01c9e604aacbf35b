"""The list of commands. Each is imported only when it is run."""

import io
import re
import sys
from importlib import import_module
from typing import Any

import click

from regrow.actors.log import printable
from regrow.actors.units import suggestion
from regrow.storage.errors import RegrowError

# By heading: each command's name, its module under regrow.cli, and its line in the help.
_COMMANDS: dict[str, list[tuple[str, str, str]]] = {
    "Look": [
        ("runs", "runs", "List runs, the newest first"),
        ("show", "runs", "Show a run with its calls and their attempts"),
        ("why", "runs", "Say what a run waits for, or why it failed or is stuck"),
        ("entities", "actors", "List the kinds of entity, or the keys of one"),
        ("state", "actors", "Show an entity's stored state"),
        ("dead-letters", "actors", "List the stored messages that could not be handled"),
        ("topics", "features", "List durable topics, with each subscription's lag"),
        ("schedules", "features", "List schedules, or the latest ticks of one"),
        ("limits", "features", "Show who holds each limit, and who waits for it"),
        ("audit", "runs", "List the commands given here or on the dashboard"),
        ("tree", "live", "Show the live supervision tree"),
        ("top", "live", "Watch the busiest actors"),
        ("inspect", "live", "Show what one live actor is doing"),
        ("dashboard", "dashboard", "Serve the dashboard"),
    ],
    "Steer": [
        ("signal", "steering", "Send a run a signal"),
        ("pause", "steering", "Let its running steps finish, and start no more"),
        ("resume", "steering", "Go on after a pause"),
        ("cancel", "steering", "Cancel it, and run its undo actions"),
        ("retry", "steering", "Give its failed steps fresh attempts"),
        ("abandon", "steering", "End it, running no code and no undo"),
        ("delete", "steering", "Delete all that is stored of it, once it has ended"),
        ("redeliver", "steering", "Send a stored dead letter again"),
    ],
    "Work with your code": [
        ("serve", "hosting", "Run a Runtime until it is told to stop"),
        ("run", "running", "Run a workflow, and print its result"),
        ("check", "hosting", "Find the live runs that this code would leave stuck"),
        ("graph", "hosting", "Print a graph as a Mermaid flowchart"),
        ("demo", "demo.command", "Watch a supervised workflow survive kill -9"),
    ],
    "Look after the store": [
        ("backup", "upkeep", "Write it to a new SQLite file"),
        ("verify", "upkeep", "Check its structure and every checksum"),
        ("prune", "upkeep", "Delete what ended long ago"),
        ("copy", "upkeep", "Copy it, stopped, between SQLite and PostgreSQL"),
    ],
}
_MODULES = {name: module for section in _COMMANDS.values() for name, module, _ in section}
_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S*(?=@)|(password=)[^\s&)]*")


def _fit_to_print(message: str) -> str:
    """An error may quote a store's URL that was typed in the wrong place."""
    masked = _PASSWORD.sub(lambda found: f"{found[1] or found[2]}***", message)
    return "\n".join(map(printable, masked.split("\n")))


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"There is no command {name!r}.{suggestion(name, _MODULES)}")
        module = import_module(f"regrow.cli.{_MODULES[name]}")
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULES))
        for heading, commands in _COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, _, summary in commands])

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may not be UTF-8
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except RegrowError as error:
            raise click.ClickException(_fit_to_print(str(error))) from None
        except click.ClickException as error:
            message = _fit_to_print(error.format_message())
            if isinstance(error, click.UsageError):
                raise click.UsageError(message, error.ctx) from None
            raise click.ClickException(message) from None


@click.group("regrow", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="regrow", prog_name="regrow", message="%(prog)s %(version)s")
@click.option("--store", metavar="PATH|URL", help="As after a command. [env: REGROW_STORE]")
def main(store: str | None) -> None:
    """Look into a regrow store, and steer its runs, with the service up or down."""
