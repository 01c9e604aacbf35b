"""`regrow entities`, `state` and `dead-letters`."""

import click

from regrow.cli import output
from regrow.cli.filters import letter_filter
from regrow.cli.options import at_option, cursor, json_option, limit_option, read, store_option
from regrow.runtime.inspection import entities as stored
from regrow.runtime.inspection.letters import LetterFilter, letter_page
from regrow.runtime.inspection.pages import Cursor, Page
from regrow.storage.store import Store


@click.command()
@click.argument("kind", required=False)
@store_option
@click.option("--search", metavar="TEXT", help="Only the keys that hold this, in any case.")
@click.option("--after", metavar="KEY", help="Go on from this key.")
@limit_option
@json_option
def entities(
    kind: str | None, store: str, search: str | None, after: str | None, limit: int, as_json: bool
) -> None:
    """List the kinds of entity that have state, timers or mail, or the keys of KIND.

    Durable actors that are stored under their paths are of the kind "/".
    """
    if kind is None:
        if search is not None or after is not None:
            raise click.UsageError("Name the KIND whose keys are to be listed.")
        kinds = read(store, stored.kinds)
        if as_json:
            output.print_json(kinds)
        else:
            counts = [(each.kind, each.count) for each in kinds]
            output.listing(("KIND", "COUNT"), counts, "No entities.", [1])
        return

    async def work(store: Store) -> tuple[Page[stored.Entity], int | None]:
        page = await stored.entity_page(store, kind, search, Cursor(after), limit)
        return page, await stored.count(store, kind, search) if page.more else None

    page, matches = read(store, work)
    found = page.rows
    if as_json:
        output.print_json(found)
    else:
        rows = [(each.key, each.version, each.updated) for each in found]
        output.listing(("KEY", "VERSION", "UPDATED"), rows, "No keys.", [1])
    if page.next is not None:
        output.note_more(page.next.after, matches=matches)


@click.command()
@click.argument("kind")
@click.argument("key", required=False)
@store_option
@json_option
def state(kind: str, key: str | None, store: str, as_json: bool) -> None:
    """Show the stored state of an entity, with its timers and the mail that waits for it.

    For a durable actor in the supervision tree, give its path alone, as in /billing/ledger.
    """
    if key is None and not kind.startswith("/"):
        raise click.UsageError(f"Give a key too. `regrow entities {kind}` lists them.")
    address = ("/", kind) if key is None else (kind, key)
    found = read(store, lambda store: stored.state(store, *address, None))
    if as_json:
        output.print_json(found)
        return
    if found.updated is None:
        notes = ["It has stored no state, so it has the first state of its class."]
    else:
        output.say(output.value(found.state))
        notes = [f"Version {found.version}, updated {output.moment(found.updated)}."]
    if found.later_events:
        notes.append("That is a snapshot, and these events came after it:")
    for event in found.later_events:
        notes.append(f"  {event.position} {event.type} {output.value(event.data, 200)}")
    notes += map(_describe_mail, found.mail)
    if (unlisted := found.total_mail - len(found.mail)) > 0:
        notes.append(f"{unlisted:,} more are not listed.")
    output.say("\n".join(notes), err=True)


def _describe_mail(mail: stored.MailEntry) -> str:
    arguments = f" Its arguments: {output.value(mail.arguments, 200)}" if mail.arguments else ""
    if mail.due is None:
        return f"A message {mail.message} waits.{arguments}"
    period = "" if mail.period is None else f", and then every {output.length(mail.period)}"
    return f"A timer for {mail.message} is due at {output.moment(mail.due)}{period}.{arguments}"


@click.command()
@store_option
@letter_filter
@click.option("--after", metavar="ID", help="Go on from this dead letter.")
@at_option
@limit_option
@json_option
def dead_letters(
    store: str, filter: LetterFilter, after: str | None, at: float | None, limit: int, as_json: bool
) -> None:
    """List the stored messages that could not be handled, the newest first."""
    largest = None if as_json else 1 << 16
    start = cursor(after, at)
    page = read(store, lambda store: letter_page(store, filter, start, limit, largest))
    found = page.rows
    if as_json:
        output.print_json(found)
    else:
        rows = [
            (
                *(each.id, each.time, each.path),
                f"{each.message} {output.value(each.arguments, 50)}",
                each.reason,
            )
            for each in found
        ]
        output.listing(("ID", "TIME", "TO", "MESSAGE", "REASON"), rows, "No dead letters.")
    if page.next is not None:
        output.note_more(page.next.after, page.next.at)
