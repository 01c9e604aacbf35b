"""Sends a stored dead letter again on an operator's word, with the service up or down."""

import time

from regrow.actors.durable.archive import redelivery_of
from regrow.actors.errors import NotFound
from regrow.actors.mail.delivery import path_of
from regrow.runtime.admin.commands import CommandResult, confirm, enter
from regrow.runtime.inspection.finding import similar
from regrow.runtime.inspection.processes import new_id, workers
from regrow.storage.tables.actors import DEAD_LETTERS, DeadLetterRow, MailRow
from regrow.storage.writer import Writer
from regrow.workflows.store.names import RUN


def put_back(writer: Writer, letter: DeadLetterRow, by: str, record: str) -> None:
    """Move `letter` to the inbox. That is the whole command, so its record is `taken` at once."""
    once, baggage = redelivery_of(letter)
    mail = MailRow(
        *(record, letter.shard, letter.kind, letter.key, letter.message, letter.arguments),
        position=time.time_ns() // 1_000,
        due=0.0,
        period=None,
        once=once,
        reply_to=None,
        deliveries=0,
        baggage=baggage,
    )
    writer.delete(DEAD_LETTERS, letter.id)
    detail = f"{letter.message} to {path_of(letter.kind, letter.key)}, dead letter {letter.id}"
    run = letter.key if letter.kind == RUN else None
    enter(writer, mail, by, "redeliver", run, detail, "taken")


async def redeliver(writer: Writer, id: str, by: str) -> CommandResult:
    store = writer.store
    [letter] = await store.get(DEAD_LETTERS, [(id,)])
    if letter is None:
        hint = await similar(store, DEAD_LETTERS, "id", id)
        raise NotFound(
            f"There is no stored dead letter {id[:200]!r}. It may have been delivered again.{hint}"
        )
    up = await workers(store)
    put_back(writer, letter, by, new_id())
    await confirm(writer, "redelivery")
    text = f"Sent {letter.message} to {path_of(letter.kind, letter.key)} again."
    if not up:
        return CommandResult("stored", f"{text} It is handled when the service starts.")
    return CommandResult("taken", f"{text} If it fails again, it becomes a new dead letter.")
