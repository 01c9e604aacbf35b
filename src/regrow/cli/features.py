"""`regrow topics`, `schedules` and `limits`."""

import time
from collections.abc import Iterator, Sequence
from datetime import datetime

import click

from regrow.cli import output
from regrow.cli.options import json_option, limit_option, read, store_option
from regrow.runtime.inspection.limits import LimitListing, limit_page
from regrow.runtime.inspection.schedules import latest_ticks, schedule_page
from regrow.runtime.inspection.topics import TopicListing, topic_page

_after_option = click.option("--after", metavar="NAME", help="Go on from this one.")


def _note_next(names: Sequence[str], limit: int) -> None:
    if len(names) == limit:
        output.note_more(names[-1])


def _topic_rows(topic: TopicListing) -> Iterator[Sequence[object]]:
    own = topic.name, topic.events, topic.last_event
    for each in topic.subscriptions:
        age = each.oldest_unread and output.length(time.time() - each.oldest_unread.timestamp())
        yield *own, each.name, each.lag, age
    if not topic.subscriptions:
        yield *own, "(none)", None, None
    if unlisted := topic.total_subscriptions - len(topic.subscriptions):
        yield *own, f"({unlisted:,} more)", None, None


@click.command()
@store_option
@_after_option
@limit_option
@json_option
def topics(store: str, after: str | None, limit: int, as_json: bool) -> None:
    """List durable topics. A subscription's lag is the number of events it has yet to deal with."""
    found = read(store, lambda store: topic_page(store, after, limit))
    if as_json:
        output.print_json(found)
    else:
        headings = "TOPIC", "EVENTS", "LAST EVENT", "SUBSCRIPTION", "LAG", "OLDEST UNREAD"
        rows = [row for topic in found for row in _topic_rows(topic)]
        output.listing(headings, rows, "No durable topics.", (1, 4, 5))
    _note_next([each.name for each in found], limit)


@click.command()
@click.argument("name", required=False)
@store_option
@_after_option
@limit_option
@json_option
def schedules(name: str | None, store: str, after: str | None, limit: int, as_json: bool) -> None:
    """List the declared and the stored schedules, or the latest ticks of NAME, newest first."""
    if name is not None:
        if after is not None:
            raise click.UsageError(
                "--after goes with the list of schedules. For more ticks, raise -n."
            )
        _list_ticks(store, name, limit, as_json)
        return
    found = read(store, lambda store: schedule_page(store, after, limit))
    if as_json:
        output.print_json(found)
    else:
        rows = [
            (
                *(each.name, each.workflow, each.times, "stored" if each.stored else "declared"),
                *(each.next_tick, each.last_run),
            )
            for each in found
        ]
        headings = "SCHEDULE", "WORKFLOW", "TIMES", "KIND", "NEXT TICK", "LAST RUN"
        output.listing(headings, rows, "No schedules.")
    _note_next([each.name for each in found], limit)


def _list_ticks(store: str, name: str, limit: int, as_json: bool) -> None:
    ticks = read(store, lambda store: latest_ticks(store, name, limit))
    if as_json:
        output.print_json(ticks)
    else:
        rows = [(tick.due, tick.run, tick.skipped) for tick in ticks]
        output.listing(("TICK", "RUN", "SKIPPED"), rows, "No ticks.")


def _limit_rows(limit: LimitListing) -> Iterator[Sequence[object]]:
    def row(group: str, held: int, waiting: int, paused: datetime | None) -> Sequence[object]:
        return limit.name, group, held, waiting, paused

    yield *row("(all)", limit.held, limit.waiting, limit.paused_until), limit.allows
    if any(each.group for each in limit.groups):
        for each in limit.groups:
            yield *row(each.group or "(none)", each.held, each.waiting, each.paused_until), None
        if unlisted := limit.total_groups - len(limit.groups):
            yield limit.name, f"({unlisted:,} more)", None, None, None, None


@click.command()
@store_option
@click.option(
    "--groups",
    type=click.IntRange(0, 10_000),
    default=20,
    show_default=True,
    help="The most groups to list for one limit. Those with the most waiting come first.",
)
@_after_option
@limit_option
@json_option
def limits(store: str, groups: int, after: str | None, limit: int, as_json: bool) -> None:
    """List the limits, with how many permits are held and waited for, in all and by group."""
    found = read(store, lambda store: limit_page(store, time.time(), after, limit, groups))
    if as_json:
        output.print_json(found)
    else:
        headings = "LIMIT", "GROUP", "HELD", "WAITING", "PAUSED UNTIL", "ALLOWS"
        rows = [row for each in found for row in _limit_rows(each)]
        output.listing(headings, rows, "No limit has been used.", (2, 3))
    _note_next([each.name for each in found], limit)
