"""The record of what really happened, which is kept outside regrow and outside its processes."""

import time
from typing import Any, NamedTuple

# A worker's end of a pipe, which a full disk does not affect. Small notes are written atomically.
pipe = None


class Note(NamedTuple):
    what: str
    job: str
    value: Any
    time: float
    life: int  # which start of a worker wrote it


def note(what, job="", value=None):
    if pipe is not None:
        pipe.send((what, job, value, time.time()))
