"""Commands to a run, from any process. They need a router, and none of the user's code."""

from regrow.actors.mail.router import MailRouter
from regrow.storage.codec import Signature, pack, unpack
from regrow.storage.errors import EncodingError
from regrow.storage.paging import pages
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import INBOX, MAIL, ONCE, MailRow
from regrow.storage.tables.runs import RUNS
from regrow.workflows.store.commands import RunFacts, check_join, has_effect, once_key
from regrow.workflows.store.names import RUN, call_of_child
from regrow.workflows.store.reading import Reader, detail_of, missing
from regrow.workflows.store.records import CommandOptions, Signalled, StartCommand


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
    """`command` is "start", "signal", "pause", "resume", "cancel", "retry" or "abandon".

    True once the run has taken it. False if no process is there to take it yet, and it is stored
    or would have no effect. A start is compared with the first by the workflow's `signature`.
    """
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
    on_its_way, reopening = await has_mail(reader, id), await _retry_waits(reader, id)
    rows = await reader.select(Query(RUNS, [("id", "=", id)], without=("outcome", "structure")))
    if not rows:
        if command != "start" and not on_its_way:
            raise missing(id)
        return True
    try:
        detail = detail_of(row := rows[0])
    except EncodingError:
        return True  # it can still be abandoned
    input = detail.first_input or row.input
    run = RunFacts(id, row.workflow, row.status, row.parent, detail.undone, input)
    if isinstance(payload, StartCommand):
        if signature is not None or payload.workflow != row.workflow:
            check_join(run, payload, signature)
        return False
    if isinstance(payload, Signalled) and payload.key is not None:
        key: list[Condition] = [("key", "=", id), ("once", "=", once_key(payload))]
        if await reader.select(Query(ONCE, [("kind", "=", RUN), *key])):
            return False
    if reopening and row.status == "failed" and not detail.undone:
        run = run._replace(status="pending")
    return has_effect(run, command, payload)


async def _retry_waits(reader: Reader, id: str) -> bool:
    """Whether a retry of the run, or of a run above it, is stored and not yet taken."""
    ids = [id]
    while call_of_child(ids[-1]) is not None:
        ids.append(ids[-1].rpartition("~")[0])
    address: list[Condition] = [("kind", "=", RUN), ("key", "in", ids)]
    async for rows in pages(reader.select, Query(INBOX, address, ("number",), limit=100)):
        if any(MailRow(*unpack(row.letter, "A stored message")).message == "retry" for row in rows):
            return True
    retries = Query(MAIL, [*address, ("message", "=", "retry")], limit=1)
    return bool(await reader.select(retries))


async def has_mail(reader: Reader, id: str) -> bool:
    """Whether a command is on its way to a run, which may be the one that starts it."""
    address: list[Condition] = [("kind", "=", RUN), ("key", "=", id)]
    # In the order in which a command moves, so that it cannot slip between the two reads.
    return bool(
        await reader.select(Query(INBOX, address, limit=1, without=("letter",)))
        or await reader.select(Query(MAIL, address, limit=1, without=("arguments",)))
    )
