"""The names and ids that workflows put in the store."""

import hashlib
import re
from collections.abc import Iterator

from regrow.storage.errors import DefinitionError
from regrow.storage.table import check_text

RUN = "@run"  # the kind of a run's durable address
SCHEDULE = "@schedule"  # that of a schedule's
RESULT_OF = "the result of"  # begins the name of a call that waits for another run
ANSWER_TO = "the answer to"  # and that of one which has asked it a question

_CHILD = re.compile(r"~(\d+)\.(\d+)(\.\d+)?$")


def check_name(name: object, what: str, owner: object = None) -> str:
    if name is None:
        raise DefinitionError(f"{owner!r} has no name of its own. Give the {what} one: name='...'.")
    if not isinstance(name, str) or not name:
        raise DefinitionError(f"A {what}'s name is {name!r}. Give a string that is not empty.")
    check_text(name, f"A {what}'s name")
    return name


def check_run_id(id: object) -> str:
    if not isinstance(id, str) or not id:
        raise DefinitionError(f"A run's id is {id!r}. Give a string that is not empty.")
    check_text(id, "A run's id", 1024 if call_of_child(id) else 512)
    return id


def child_id(parent: str, generation: int, number: int, attempt: int) -> str:
    """The `~` keeps a child on its parent's shard."""
    return f"{parent}~{generation}.{number}" + (f".{attempt}" if attempt > 1 else "")


def call_of_child(id: str) -> int | None:
    """The number of the call that started it, if `id` has the form of a child run's."""
    found = _CHILD.search(id) if "~" in id else None
    return None if found is None else int(found[2])


def ancestors(id: str) -> Iterator[tuple[str, int]]:
    """The runs above a child, the nearest first, each with the generation that it came from."""
    while (found := _CHILD.search(id)) is not None:
        id = id[: found.start()]
        yield id, int(found[1])


def call_key(run: str, nonce: str | None, generation: int, number: int) -> str:
    """A step's `ctx.key`. A run that began in store format 1 has no nonce, and keeps its keys."""
    return f"{run}:{generation}:{number}" + ("" if nonce is None else f":{nonce}")


def reply_token(nonce: str | None, generation: int, number: int, attempt: int) -> str:
    """What the reply to a call must bear, so that one meant for an earlier run is ignored."""
    return f"{generation}.{number}.{attempt}" + ("" if nonce is None else f".{nonce}")


def step_states(run: str) -> str:
    """The `kind` under which the actor-class steps of a run save their state."""
    return f"@step/{run}"


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
