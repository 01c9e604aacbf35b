"""`regrow signal`, `pause`, `resume`, `cancel`, `retry` and `abandon`."""

import click

from regrow.cli.options import json_argument, operator, seconds, store_option, write
from regrow.cli.output import say
from regrow.runtime.admin import commands

wait_option = click.option(
    "--wait",
    type=seconds,
    default="10s",
    metavar="DURATION",
    show_default=True,
    help="How long to wait for a live service's answer.",
)


def _tell(receipt: commands.CommandResult) -> None:
    if receipt.outcome == "refused":
        raise click.ClickException(receipt.text)
    say(receipt.text)


@click.command(context_settings={"ignore_unknown_options": True})  # for negative numbers
@click.argument("id")
@click.argument("name")
@click.argument("json", default="null")
@store_option
@click.option("--key", help="A repeat of the same key does nothing.")
@wait_option
def signal(id: str, name: str, json: str, store: str, key: str | None, wait: float) -> None:
    """Send a run the signal NAME. JSON is its value, @FILE, or - for standard input.

    The run checks the value against the signal's type when it waits for it. One that does not fit
    is refused, and the run goes on waiting.
    """
    value, by = json_argument(json), operator()
    _tell(write(store, lambda writer: commands.signal(writer, id, name, value, by, wait, key)))


def _command(action: commands.Action, help: str) -> click.Command:
    @click.command(action, help=help)
    @click.argument("id")
    @store_option
    @wait_option
    def command(id: str, store: str, wait: float, **more: bool) -> None:
        _tell(
            write(
                store, lambda writer: commands.steer(writer, id, action, operator(), wait, **more)
            )
        )

    return command


pause = _command("pause", "Let a run's running steps finish, and start no more.")
resume = _command("resume", "Let a paused run go on.")
cancel = _command("cancel", "Cancel a run's pending calls, and then run its undo actions.")
abandon = _command("abandon", "End a run as cancelled, running no code and no undo.")
retry = click.option(
    "--accept-changes", is_flag=True, help="Go on even where its code no longer fits its journal."
)(_command("retry", "Give a failed or stuck run's failed steps fresh attempts."))
