"""A number that tells a body's task from its siblings, in whatever order they were started.

Branches that are made from a set start in another order in each process. Their calls may look
alike, as those of `flow.uuid()` do, but the arguments that the branches were given differ.
"""

import zlib
from inspect import CO_VARARGS
from types import FrameType

from regrow.workflows.store.spelling import spell

_MOST_ITEMS = 16
_MOST_TEXT = 256


def branch_of(frame: FrameType, parent: int | None) -> int:
    """`frame` is the task's outermost one of the user's, and `parent` the number of its maker."""
    code, values = frame.f_code, frame.f_locals
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & CO_VARARGS)
    words = [code.co_name, *(_word(values.get(name)) for name in code.co_varnames[:count])]
    return zlib.crc32(" ".join(words).encode(), parent or 0)


def _word(value: object) -> str:
    """A member of a set is hashable. What is not may be large, or be changed by the siblings."""
    if type(value) is str or type(value) is bytes:
        return ascii(value[:_MOST_TEXT])
    if type(value).__hash__ is None:
        return ""
    try:
        if isinstance(value, tuple | frozenset) and len(value) > _MOST_ITEMS:
            return ""
        return spell(value, depth=2)
    except Exception:  # a getter of the user's; the number is only a preference
        return ""
