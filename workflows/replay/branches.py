"""A number that tells a body's task from its siblings, in whatever order they were started.

Branches that are made from a set start in another order in each process. Their calls may look
alike, as those of `flow.uuid()` do, but what the branches were given differs. The number's high
half goes by the arguments that cannot change. Its low half goes also by the fields of records and
by free variables, which tell more branches apart unless a sibling changes them.
"""

import inspect
import weakref
import zlib
from collections.abc import Collection
from contextlib import suppress
from types import FrameType
from typing import Any

from regrow.storage.codec.scope import import_name
from regrow.workflows.decorated import layers
from regrow.workflows.identity import captured
from regrow.workflows.specs import StepSpec
from regrow.workflows.store.spelling import Speller, parts_of

_HALF = 31  # bits
LOW = (1 << _HALF) - 1
_MOST_NODES = 64

_steps: weakref.WeakKeyDictionary[StepSpec, int] = weakref.WeakKeyDictionary()


class _Frozen(Speller):
    most_text = 256

    def parts(self, value: Any) -> Collection[Any] | None:
        return None if type(value).__hash__ is None else parts_of(value)


class _Fields(_Frozen):
    def parts(self, value: Any) -> Collection[Any] | None:
        if isinstance(value, list | dict | set):
            return None  # where siblings gather their results
        if (parts := parts_of(value)) is not None or callable(value) or inspect.ismodule(value):
            return parts
        held = getattr(value, "__dict__", {}).items()
        return {name: one for name, one in held if type(one) in (str, int) and name[0] != "_"}


def _number(speller: type[Speller], values: list[object], start: int) -> int:
    with suppress(Exception):  # from a getter of the user's; the number is only a preference
        start = zlib.crc32(" ".join(map(speller(_MOST_NODES).spell, values)).encode(), start)
    return start & LOW


def branch_of(frame: FrameType, parent: int | None) -> int:
    """`frame` is the task's outermost one of the user's, and `parent` the number of its maker."""
    code, values, parent = frame.f_code, frame.f_locals, parent or 0
    count = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
    given = [code.co_name, *map(values.get, code.co_varnames[:count])]
    low = _number(_Fields, [*given, *map(values.get, code.co_freevars)], parent & LOW)
    return _number(_Frozen, given, parent >> _HALF) << _HALF | low


def with_step(branch: int | None, step: StepSpec) -> int:
    """Tells apart steps of one name too, by what they hold, which a new deploy leaves alone."""
    if (number := _steps.get(step)) is None:
        held: list[object] = [getattr(step.work, "__qualname__", None)]
        for layer in layers(step.function):
            held += import_name(getattr(layer, "__module__", "")), getattr(layer, "__self__", layer)
            held += [*getattr(layer, "args", ()), *getattr(layer, "keywords", {}).values()]
            held += captured(layer).values() if inspect.isfunction(layer) else ()
        number = _steps[step] = _number(_Fields, held, 0)
    return (branch or 0) ^ number
