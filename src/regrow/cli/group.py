"""The list of commands. Each is imported only when it is run."""

from importlib import import_module

import click

# By heading: each command's name, its module under regrow.cli, and its line in the help.
_COMMANDS: dict[str, list[tuple[str, str, str]]] = {
    "Work with your code": [
        ("demo", "demo.command", "Watch a supervised workflow survive kill -9"),
    ],
}
_MODULES = {name: module for section in _COMMANDS.values() for name, module, _ in section}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _MODULES:
            return None
        module = import_module(f"regrow.cli.{_MODULES[name]}")
        command: click.Command = getattr(module, name.replace("-", "_"))
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, commands in _COMMANDS.items():
            with formatter.section(heading):
                formatter.write_dl([(name, summary) for name, _, summary in commands])


@click.group("regrow", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="regrow", prog_name="regrow", message="%(prog)s %(version)s")
def main() -> None:
    """Look into a regrow store, and steer its runs, with the service up or down."""
