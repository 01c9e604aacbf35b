"""Commands to a run, from any process. They need a router, and none of the user's code."""

from regrow.actors.errors import NotFound
from regrow.actors.mail.router import MailRouter
from regrow.storage.codec import Signature, pack, unpack
from regrow.storage.errors import EncodingError
from regrow.storage.paging import read_all
from regrow.storage.table import Condition, Query, shard_of
from regrow.storage.tables.actors import INBOX, MAIL, ONCE, MailRow
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.store import deleting
from regrow.workflows.store.commands import (
    after_commands,
    check_join,
    facts_of,
    has_effect,
    once_key,
    signal_keys,
)
from regrow.workflows.store.names import RUN, ancestors
from regrow.workflows.store.outboxes import look_in_outboxes, tell_of_deleted
from regrow.workflows.store.reading import Reader, missing
from regrow.workflows.store.records import FINAL, CommandOptions, Signalled, StartCommand


def json_signal(name: str, data: object, key: str | None = None) -> Signalled:
    """The run converts `data` to the signal's type when it waits for it, or notes a refusal."""
    return Signalled(name, pack(data), plain=True, key=key)


async def send(
    router: MailRouter,
    id: str,
    command: str,
    payload: StartCommand | Signalled | CommandOptions,
    signature: Signature | None = None,
) -> bool:
    """`command` is "start", "signal", "pause", "resume", "cancel", "retry", "abandon" or "delete".

    True once the run has taken it. False if no process is there to take it yet, and it is stored
    or would have no effect. A start is compared with the first by the workflow's `signature`.
    """
    try:
        taken = await _send(router, id, command, payload, signature)
    except NotFound:
        if not router.system.outboxes or router.owns(shard_of(RUN, id)):  # its owner has looked
            raise
        await look_in_outboxes(router, id)
        taken = await _send(router, id, command, payload, signature)
    if command == "delete":
        await tell_of_deleted(router, [id])
    return taken


async def _send(
    router: MailRouter,
    id: str,
    command: str,
    payload: StartCommand | Signalled | CommandOptions,
    signature: Signature | None,
) -> bool:
    row = router.compose(RUN, id, command, pack(payload))
    while router.writer.crowded:
        await router.writer.committed()
    if not (router.client and router.ownership.sole):
        await router.request(row)
        return True
    if await foresee(router.writer, id, command, payload, signature):
        router.send(row)
        await router.writer.committed()
    return False


async def foresee(
    reader: Reader, id: str, command: str, payload: object, signature: Signature | None = None
) -> bool:
    """Raise what the run's owner is sure to raise. False if the owner is sure to do nothing."""
    # The mail is read first, since taking a command changes the row.
    letters = await stored_commands(reader, id)
    rows = await reader.select(Query(RUNS, [("id", "=", id)], without=("outcome", "structure")))
    try:
        run = after_commands(id, facts_of(rows[0]) if rows else None, letters)
    except EncodingError:
        return True  # it can still be abandoned
    if run is None:
        if command != "start":
            raise missing(id)
        return True
    if isinstance(payload, StartCommand):
        if signature is not None or payload.workflow != run.workflow:
            check_join(run, payload, signature)
        return False
    # The keys that a deleted run has had say nothing about the next run of its id.
    anew = any(letter.message == "delete" for letter in letters)
    if command == "delete" and run.status in FINAL and not anew:
        await deleting.check_parent(reader, id)
        if not any(letter.message == "abandon" for letter in letters):  # that ends its children too
            deleting.check_descendants(id, await deleting.descendants(reader, id))
    if isinstance(payload, Signalled) and payload.key is not None and not anew:
        once = once_key(payload)
        key: list[Condition] = [("kind", "=", RUN), ("key", "=", id), ("once", "=", once)]
        if once in signal_keys(id, letters) or await reader.select(Query(ONCE, key)):
            return False
    return has_effect(run, command, payload)


async def stored_commands(reader: Reader, id: str) -> list[MailRow]:
    """The commands that are stored and not yet taken, for the run and the runs above it."""
    address: list[Condition] = [("kind", "=", RUN), ("key", "in", [id, *dict(ancestors(id))])]
    inbox = await read_all(reader.select, Query(INBOX, address, ("number",)))
    mail = await read_all(reader.select, Query(MAIL, address, ("position", "id")))
    return mail + [MailRow(*unpack(row.letter, "A stored message")) for row in inbox]


async def after_deletes(reader: Reader, id: str) -> RunRow | None:
    """The row of a run that has ended, unless a stored delete outdates it.

    None if a start is on its way to take its id. Raises `NotFound`.
    """
    letters = await stored_commands(reader, id)
    rows = await reader.select(Query(RUNS, [("id", "=", id)]))
    if rows and not any(letter.message == "delete" for letter in letters):
        return rows[0]
    if after_commands(id, facts_of(rows[0]) if rows else None, letters) is None:
        raise missing(id)
    return None


async def has_mail(reader: Reader, id: str) -> bool:
    """Whether a command is on its way to a run, which may be the one that starts it."""
    address: list[Condition] = [("kind", "=", RUN), ("key", "=", id)]
    starts: list[Condition] = [*address, ("message", "=", "start")]
    # In the order in which a command moves, so that it cannot slip between the two reads.
    return bool(
        await reader.select(Query(INBOX, address, limit=1, without=("letter",)))
        or await reader.select(Query(MAIL, starts, limit=1, without=("arguments",)))
    )
