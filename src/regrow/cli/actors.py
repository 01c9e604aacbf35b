"""`regrow entities`, `state` and `dead-letters`."""

import click

from regrow.cli import output
from regrow.cli.options import json_option, limit_option, read, store_option
from regrow.runtime.inspection import listings
from regrow.storage.store import Store


@click.command()
@click.argument("kind", required=False)
@store_option
@click.option("--search", metavar="TEXT", help="Only the keys that hold this.")
@click.option("--after", metavar="KEY", help="Go on from this key.")
@limit_option
@json_option
def entities(
    kind: str | None, store: str, search: str | None, after: str | None, limit: int, as_json: bool
) -> None:
    """List the kinds of entity that have stored state, or the keys of KIND.

    Durable actors that are stored under their paths are of the kind "/".
    """
    if kind is None:
        if search is not None or after is not None:
            raise click.UsageError("Name the KIND whose keys are to be listed.")
        kinds = read(store, listings.kinds)
        if as_json:
            output.print_json(kinds)
        else:
            counts = [(each.kind, each.count) for each in kinds]
            output.listing(("KIND", "COUNT"), counts, "No entities.", [1])
        return

    async def work(store: Store) -> list[listings.Entity]:
        return await listings.entities(store, kind, search=search, after=after, limit=limit)

    found = read(store, work)
    if as_json:
        output.print_json(found)
    else:
        rows = [(each.key, each.version, each.updated) for each in found]
        output.listing(("KEY", "VERSION", "UPDATED"), rows, "No keys.", [1])
    if len(found) == limit:
        output.note_more(found[-1].key)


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
    found = read(store, lambda store: listings.state(store, *address, None))
    if as_json:
        output.print_json(found)
        return
    output.say(output.value(found.state))
    notes = [f"Version {found.version}, updated {output.moment(found.updated)}."]
    if found.later_events:
        notes.append("That is a snapshot, and these events came after it:")
    for event in found.later_events:
        notes.append(f"  {event.position} {event.type} {output.value(event.data, 200)}")
    for mail in found.mail:
        timer = mail.due and f"A timer for {mail.message} is due at {output.moment(mail.due)}."
        notes.append(timer or f"A message {mail.message} waits.")
    output.say("\n".join(notes), err=True)


@click.command()
@store_option
@click.option("--after", metavar="ID", help="Go on from this dead letter.")
@limit_option
@json_option
def dead_letters(store: str, after: str | None, limit: int, as_json: bool) -> None:
    """List the stored messages that could not be handled, the newest first."""
    largest = None if as_json else 1 << 16
    found = read(
        store, lambda store: listings.dead_letters(store, after=after, limit=limit, largest=largest)
    )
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
    if len(found) == limit:
        output.note_more(found[-1].id)
