"""The options that choose runs or dead letters, for a listing and for a command to all of them."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeAlias, get_args

import click

from regrow.cli.options import moment
from regrow.runtime.inspection.letters import LetterFilter
from regrow.runtime.inspection.run_lists import RunFilter
from regrow.workflows.store.records import RunStatus

Callback: TypeAlias = Callable[..., None]


def gathered(
    name: str, kind: Any, *options: Callable[[Callback], Callback]
) -> Callable[[Callback], Callback]:
    """Adds `options`, and hands them to the command as one argument: a Struct with their names."""

    def decorate(command: Callback) -> Callback:
        @wraps(command)
        def gather(**given: Any) -> None:
            value = kind(**{field: given.pop(field) for field in kind.__struct_fields__})
            command(**given, **{name: value})

        decorated: Callback = gather
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def _statuses(ctx: object, param: object, given: Sequence[str]) -> tuple[str, ...]:
    return tuple(one.strip().lower() for each in given for one in each.split(","))


def _labels(ctx: object, param: object, given: Sequence[str]) -> tuple[tuple[str, str], ...]:
    labels: dict[str, str] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"{text!r} is not NAME=VALUE, as in customer=acme.")
        if labels.setdefault(name, value) != value:
            raise click.BadParameter(f"A run has one value for {name!r}, and two were given.")
    return tuple(labels.items())


_since = click.option(
    "--since", type=moment, metavar="WHEN", help="Created since, as 2h or 2025-03-01."
)
_until = click.option("--until", type=moment, metavar="WHEN", help="Created before.")

run_filter = gathered(
    "filter",
    RunFilter,
    click.option(
        *("--status", "statuses"),
        multiple=True,
        callback=_statuses,
        help=f"Any of: {', '.join(get_args(RunStatus))}.",
    ),
    click.option("--workflow", metavar="NAME", help="Only the runs of this workflow."),
    click.option(
        *("--label", "labels"),
        multiple=True,
        callback=_labels,
        metavar="NAME=VALUE",
        help="Only those with this label. Repeat it for those with several.",
    ),
    click.option("--group", metavar="NAME", help="Only those of this group."),
    click.option("--search", metavar="TEXT", help="Only those whose id holds this, in any case."),
    _since,
    _until,
)
letter_filter = gathered(
    "filter",
    LetterFilter,
    click.option("--to", metavar="PATH", help="Only those for this path, or for one below it."),
    click.option("--message", metavar="NAME", help="Only the messages of this name."),
    click.option(
        "--search", metavar="TEXT", help="Only those with this in their path, message or reason."
    ),
    _since,
    _until,
)
