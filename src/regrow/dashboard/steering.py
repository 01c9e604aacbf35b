"""The commands that the dashboard's buttons give."""

from typing import Literal

from msgspec import Struct

from regrow.dashboard.parameters import job_in
from regrow.dashboard.source import Source
from regrow.runtime.admin import bulk, commands, redelivery
from regrow.runtime.inspection.visiting import require_writable
from regrow.storage.errors import StoreError
from regrow.storage.writer import Writer

_COMMAND_SECONDS = 3.0


class CommandForm(Struct, forbid_unknown_fields=True):
    id: str  # of a run, or of a dead letter
    action: Literal[
        "signal", "pause", "resume", "cancel", "retry", "abandon", "delete", "redeliver"
    ]
    accept_changes: bool = False
    name: str = ""
    value: str = "null"  # JSON, as it was typed
    key: str | None = None  # of a signal, so that sending it again does no harm


class BulkForm(Struct, forbid_unknown_fields=True):
    """Asks for the next batch of a command to all that match."""

    job: dict[str, str]  # the parameters with which it was counted
    progress: bulk.BulkProgress
    accept_changes: bool = False


async def require_commands(writer: Writer) -> None:
    if (failure := writer.failure) is not None:
        raise StoreError(f"No command was stored. {failure}")
    await require_writable(writer.store)


async def give(source: Source, form: CommandForm, by: str) -> commands.CommandResult:
    async with source.writer() as writer:
        await require_commands(writer)
        if form.action == "redeliver":
            return await redelivery.redeliver(writer, form.id, by)
        if form.action == "signal":
            value = commands.parse_json(form.value.encode(), "The signal's value")
            return await commands.signal(
                writer, form.id, form.name, value, by, _COMMAND_SECONDS, form.key
            )
        accepting = form.accept_changes and form.action == "retry"
        return await commands.steer(
            writer, form.id, form.action, by, _COMMAND_SECONDS, accept_changes=accepting
        )


async def give_all(source: Source, form: BulkForm, by: str) -> object:
    job = job_in(form.job, accept_changes=form.accept_changes)
    async with source.writer() as writer:
        await require_commands(writer)
        progress = await bulk.advance(writer, job, form.progress, by)
        if not progress.done:
            return {"progress": progress}
        text = await bulk.conclusion(writer.store, job, progress, _COMMAND_SECONDS)
        return {"progress": progress, "text": text}
