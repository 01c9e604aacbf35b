"""Carried variables for a step in a worker process or on an executor.

A `ContextVar` cannot be pickled, so the other side finds it where a module holds it.
"""

import sys
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

from regrow.actors.ambient import current
from regrow.actors.baggage import Variable
from regrow.runtime.isolation import wire
from regrow.runtime.isolation.functions import MAIN_NAMES, Script


class Carried(NamedTuple):
    name: str
    homes: tuple[tuple[str, str], ...]  # the modules that hold it, and under which names
    value: bytes


def gather() -> list[Carried]:
    """What the running step was given."""
    cell = getattr(current.get(), "_cell", None)
    if cell is None or cell.system.baggage is None:
        return []
    return [
        Carried(each.name, _homes(each.variable), wire.dump(value, f"The variable {each.name!r}"))
        for each, value in cell.system.baggage.take()
        if isinstance(each, Variable)
    ]


@lru_cache(maxsize=64)
def _homes(variable: ContextVar[Any]) -> tuple[tuple[str, str], ...]:
    return tuple(
        (home, name)
        for home, module in list(sys.modules.items())
        if issubclass(type(module), type(sys))  # cffi puts objects there that only claim to be
        # Not `vars`, which would make a lazily loaded module load.
        for name, value in list(object.__getattribute__(module, "__dict__").items())
        if value is variable
    )


def restore(carried: list[Carried], script: Script | None) -> None:
    """Call it once the step's module is imported, and with that whichever holds a variable."""
    for each in carried:
        for home, name in each.homes:
            for alias in MAIN_NAMES if home in MAIN_NAMES else (home,):
                variable = getattr(sys.modules.get(alias), name, None)
                if isinstance(variable, ContextVar) and variable.name == each.name:
                    variable.set(wire.load(each.value, script))
