"""Asks a run a question, from any process. It needs a router, and none of the user's code."""

from regrow.actors.mail.router import MailRouter
from regrow.storage.codec import decode_error, pack
from regrow.storage.tables.actors import ONCE
from regrow.storage.tables.runs import RUNS
from regrow.workflows.store.names import RUN
from regrow.workflows.store.outboxes import look_in_outboxes
from regrow.workflows.store.questions import AskCommand, ended_first, kept_answer
from regrow.workflows.store.reading import Reader, missing
from regrow.workflows.store.records import FINAL
from regrow.workflows.store.sending import stored_commands


async def ask(router: MailRouter, id: str, asked: AskCommand) -> bytes | None:
    """Return the stored form of its answer, or raise what comes in place of one."""
    writer = router.writer
    row = router.compose(RUN, id, "ask", pack(asked))
    # Its owner may have no outbox. Looking after a `NotFound`, as `send` does, would ask a second
    # time when that error is the handler's own.
    if router.system.outboxes and not router.owns(row.shard) and not await writer.get(RUNS, id):
        await look_in_outboxes(router, id)
    while writer.crowded:
        await writer.committed()
    # With no process to take it, the rows say what one would.
    if router.client and router.ownership.sole and not await _may_change(writer, id):
        if (run := await writer.get(RUNS, id)) is None:
            raise missing(id)
        if asked.key is not None and (kept := await writer.get(ONCE, RUN, id, asked.once_key())):
            answer = kept_answer(kept)
            if (error := answer.failure()) is not None:
                raise error
            return answer.value
        if run.status in FINAL:
            raise ended_first(id, run.status, asked.name)
        if run.status == "stuck":
            router.send(row)
            await writer.committed()
            raise decode_error(run.outcome or b"")
    return await router.request(row)


async def _may_change(reader: Reader, id: str) -> bool:
    """Whether a command that is yet to be taken may outdate the run's row."""
    commands = await stored_commands(reader, id)
    return any(command.message in ("start", "retry", "delete") for command in commands)
