"""Orders to a run, from any process. They take a post office, and none of the user's code."""

from regrow.actors.durable.post import Post
from regrow.actors.errors import Conflict
from regrow.storage.codec import pack
from regrow.storage.table import Condition, Query
from regrow.storage.tables.actors import INBOX, MAIL
from regrow.storage.tables.runs import RUNS, RunRow
from regrow.workflows.names import RUN
from regrow.workflows.reading import Reader, missing
from regrow.workflows.records import FINAL, Order, Signalled, Start


def json_signal(name: str, data: object, key: str | None = None) -> Signalled:
    """The run converts `data` to the signal's type when it waits for it, or notes a refusal."""
    return Signalled(name, pack(data), plain=True, key=key)


async def send(post: Post, id: str, message: str, payload: Start | Signalled | Order) -> bool:
    """`message` is "start", "signal", "pause", "resume", "cancel", "retry" or "abandon".

    True once the run has taken it. False if it is stored, but no process is there to take it yet.
    """
    letter = post.letter(RUN, id, message, pack(payload))
    while post.writer.crowded:
        await post.writer.committed()
    if not (post.client and post.ownership.sole):
        await post.request(letter)
        return True
    row = await post.writer.get(RUNS, id)
    if row is not None:
        foresee(row, message, payload)
    elif message != "start" and not await has_mail(post.writer, id):
        raise missing(id)
    post.send(letter)
    await post.writer.committed()
    return False


def foresee(row: RunRow, message: str, payload: object) -> None:
    """Refuse now what the run's owner is sure to refuse."""
    if isinstance(payload, Start):
        if payload.workflow != row.workflow:
            raise taken(row.id, row.workflow)
    elif message == "retry":
        if row.status not in ("failed", "stuck"):
            raise not_retried(row.id, row.status)
    elif row.status in FINAL and message != "cancel":
        raise Conflict(f"Run {row.id!r} is {row.status} already, so it takes no {message}.")


def taken(id: str, workflow: str) -> Conflict:
    return Conflict(f"The id {id!r} is taken by a run of {workflow}. Give this one another id.")


def not_retried(id: str, status: str) -> Conflict:
    return Conflict(f"Run {id!r} is {status}. Only a failed or stuck run can be retried.")


async def has_mail(reader: Reader, id: str) -> bool:
    """Whether a letter is on its way to a run, which may be the one that starts it."""
    address: list[Condition] = [("kind", "=", RUN), ("key", "=", id)]
    # In the order in which a letter moves, so that it cannot slip between the two reads.
    return bool(
        await reader.select(Query(INBOX, address, limit=1, without=("letter",)))
        or await reader.select(Query(MAIL, address, limit=1, without=("arguments",)))
    )
