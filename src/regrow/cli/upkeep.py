"""`regrow backup`, `verify`, `prune` and `copy`."""

import asyncio
import os
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack

import click

from regrow.cli import output
from regrow.cli.options import (
    duration,
    json_option,
    operator,
    optional_store,
    read,
    require_store,
    store_option,
    write,
)
from regrow.cli.output import counted, say
from regrow.runtime.admin import pruning
from regrow.runtime.inspection.visiting import opened, reading
from regrow.storage import maintenance
from regrow.storage.codec.wire import jsonable
from regrow.storage.encryption.keys import from_environment
from regrow.storage.errors import StoreError
from regrow.storage.opening import is_connection_string, make_store
from regrow.storage.writer import Writer


def _contents(counts: Mapping[str, int]) -> str:
    runs, states = counted(counts["runs"], "run"), counted(counts["states"], "stored state")
    return f"{runs} and {states}, in {counted(sum(counts.values()), 'row')}"


@click.command()
@click.argument("path")
@store_option
def backup(path: str, store: str) -> None:
    """Write the store, as it is at one instant, to the new SQLite file PATH. It may be in use."""
    if is_connection_string(path):
        raise click.UsageError("A backup is a SQLite file. To fill a database, use `regrow copy`.")
    counts = read(store, lambda store: maintenance.backup(store, path))
    say(f"Backed up {_contents(counts)}, to {path}.")


@click.command()
@store_option
@json_option
def verify(store: str, as_json: bool) -> None:
    """Check the store's structure and every value's checksum, and fail if anything is wrong."""
    problems = read(store, maintenance.verify)
    if as_json:
        output.print_json([jsonable(problem._asdict()) for problem in problems])
    else:
        rows = [(e.table, e.key and ", ".join(map(repr, e.key)), e.text) for e in problems]
        output.listing(("TABLE", "KEY", "PROBLEM"), rows, "The store is sound.")
    if problems:
        raise click.ClickException(f"The store has {counted(len(problems), 'problem')}.")


@click.command()
@store_option
@click.option(
    "--older-than", "age", type=duration, required=True, metavar="DURATION", help="Such as 7d."
)
@click.option("--dry-run", is_flag=True, help="Only count what would be deleted.")
def prune(store: str, age: float, dry_run: bool) -> None:
    """Delete the runs that ended before a time, and dead letters, once keys and commands as old.

    Live runs and entities are never touched. A start or a once key that has been pruned is no
    longer known as a repeat.
    """
    before = time.time() - age

    async def work(writer: Writer) -> dict[str, int]:
        old = await pruning.old_rows(writer.store, before)
        await pruning.prune(writer, age, operator())
        left = await pruning.old_rows(writer.store, before)
        return {noun: max(count - left[noun], 0) for noun, count in old.items()}

    counts = (
        read(store, lambda store: pruning.old_rows(store, before))
        if dry_run
        else write(store, work)
    )
    runs, letters, keys = (counted(count, noun) for noun, count in counts.items())
    say(f"{'Would delete' if dry_run else 'Deleted'} {runs}, {letters} and {keys}.")


async def _refuse_used(location: str) -> None:
    """Look before opening it for writing, which would upgrade it."""
    async with AsyncExitStack() as stack:
        try:
            store = await stack.enter_async_context(reading(location, None))
        except StoreError:  # it is new, or opening it will say what is wrong
            return
        await maintenance.require_empty(store)


@click.command()
@click.argument("stores", metavar="[SOURCE] TARGET", nargs=-1, required=True)
@optional_store
def copy(stores: tuple[str, ...], store: str | None) -> None:
    """Copy a stopped store into a new or empty one, wholly or not at all.

    Either may be a SQLite file or a postgresql:// URL. Without SOURCE, it copies from --store.
    Waiting runs, timers and mail go on when the service starts on TARGET.

    With REGROW_NEW_KEY, the copy is encrypted with that key alone. An encrypted SOURCE needs its
    keys in REGROW_KEY.
    """
    if len(stores) > 2:
        raise click.UsageError("Give one SOURCE and one TARGET.")
    source = stores[0] if len(stores) == 2 else require_store(store)
    if os.environ.get("REGROW_NEW_KEY") == "":
        raise click.UsageError(
            "REGROW_NEW_KEY is empty, so the copy would get no new key. Put the key in it, or unset"
            " it to copy the store as it is."
        )
    new_key = from_environment("REGROW_NEW_KEY")
    if new_key is not None and len(new_key._secrets) > 1:
        raise click.UsageError("REGROW_NEW_KEY takes one key. Old keys go in REGROW_KEY.")
    target = make_store(stores[-1])
    if target.name == ":memory:":
        raise click.UsageError("A copy in memory would be gone at once. Give a file or a URL.")

    async def work() -> dict[str, int]:
        async with reading(source) as original:
            await maintenance.require_stopped(original)  # before the target is created
            await _refuse_used(stores[-1])
            async with opened(target):
                return await maintenance.copy(original, target, new_key)

    how = "" if new_key is None else ", encrypted with the new key"
    say(f"Copied {_contents(asyncio.run(work()))}, to {target.name}{how}.")
