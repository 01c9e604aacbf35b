"""`regrow signal`, `pause`, `resume`, `cancel`, `retry`, `abandon`, `delete` and `redeliver`."""

from typing import Literal

import click

from regrow.cli.bulk import AllOptions, carry_out, scope_options
from regrow.cli.filters import letter_filter, run_filter
from regrow.cli.options import json_argument, operator, seconds, store_option, write
from regrow.cli.output import say
from regrow.runtime.admin import commands, redelivery
from regrow.runtime.admin.bulk import LettersJob, RunsJob
from regrow.runtime.inspection.letters import LetterFilter
from regrow.runtime.inspection.run_lists import RunFilter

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


def _steer(store: str, id: str, action: commands.Action, wait: float, **more: bool) -> None:
    _tell(write(store, lambda writer: commands.steer(writer, id, action, operator(), wait, **more)))


def _command(action: commands.Action, help: str) -> click.Command:
    @click.command(action, help=help)
    @click.argument("id")
    @store_option
    @wait_option
    def command(id: str, store: str, wait: float) -> None:
        _steer(store, id, action, wait)

    return command


def _command_for_many(action: Literal["retry", "cancel"], help: str) -> click.Command:
    @click.command(action, help=f"{help}\n\nGive its ID, or --all with any of the filters.")
    @click.argument("id", required=False)
    @store_option
    @wait_option
    @scope_options
    @run_filter
    def command(
        id: str | None, store: str, wait: float, scope: AllOptions, filter: RunFilter, **more: bool
    ) -> None:
        scope.check(id, filtered=filter != RunFilter())
        if id is None:
            carry_out(store, RunsJob(action, filter, **more), scope, wait)
        else:
            _steer(store, id, action, wait, **more)

    return command


pause = _command("pause", "Let a run's running steps finish, and start no more.")
resume = _command("resume", "Let a paused run go on.")
abandon = _command("abandon", "End a run as cancelled, running no code and no undo.")
delete = _command("delete", "Delete all that is stored of a run that has ended, and its children.")
cancel = _command_for_many("cancel", "Cancel a run's pending calls, and then run its undo actions.")
retry = click.option(
    "--accept-changes", is_flag=True, help="Go on even where its code no longer fits its journal."
)(_command_for_many("retry", "Give a failed or stuck run's failed steps fresh attempts."))


@click.command()
@click.argument("id", required=False)
@store_option
@scope_options
@letter_filter
def redeliver(id: str | None, store: str, scope: AllOptions, filter: LetterFilter) -> None:
    """Send a stored dead letter to its actor again.

    Give its ID, as `regrow dead-letters` lists it, or --all with any of the filters.
    """
    scope.check(id, filtered=filter != LetterFilter())
    if id is None:
        carry_out(store, LettersJob("redeliver", filter), scope, 0.0)
    else:
        _tell(write(store, lambda writer: redelivery.redeliver(writer, id, operator())))
