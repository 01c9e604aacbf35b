"""Whether two workflows of one name are one definition, reloaded or imported twice."""

import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

from regrow.actors.log import logger
from regrow.storage.errors import DefinitionError
from regrow.workflows.decorated import layers
from regrow.workflows.specs import Definition, StepSpec, WorkflowSpec

_DATA = (str, bytes, int, float, type(None))


def check_same(registered: WorkflowSpec, given: WorkflowSpec) -> None:
    """Raise `DefinitionError` unless a run of `registered` is what the caller of `given` means."""
    if given is registered or registered in given.copies:
        return
    if not _Comparison().alike(registered, given, False):
        raise DefinitionError(
            f"Two workflows are named {given.name!r}: {registered.origin()} is registered, and "
            f"{given.origin()} is another. Give one its own name: @workflow(name='...'). If you "
            "have changed its definition, make a new Runtime."
        )
    given.copies.add(registered)
    if _text(_innermost(registered.body)) != _text(_innermost(given.body)):
        logger("regrow.workflows", workflow=given.name).warning(
            "a workflow has been defined again with other code, and this runtime runs the code "
            "that it was made with. Make a new Runtime to run the other"
        )


def is_reloaded(one: WorkflowSpec, other: WorkflowSpec) -> bool:
    """Whether they are one definition, and not two that one factory has made alike."""
    codes = [getattr(_innermost(each.identity()), "__code__", each) for each in (one, other)]
    return codes[0] is not codes[1] and _Comparison().alike(one, other, False)


class _Comparison:
    def __init__(self) -> None:
        self._met: dict[tuple[int, int], object] = {}

    def alike(self, one: Any, other: Any, reloaded: bool) -> bool:
        """Where a module has run twice, so `reloaded`, its objects can only be of like classes."""
        if one is other or (id(one), id(other)) in self._met:
            return True
        self._met[id(one), id(other)] = one, other  # kept, so that their ids stay theirs
        if isinstance(one, Definition) and isinstance(other, Definition):
            return self.alike(one._spec, other._spec, reloaded)
        if isinstance(one, WorkflowSpec) and isinstance(other, WorkflowSpec):
            return one.name == other.name and self.alike(one.identity(), other.identity(), True)
        if isinstance(one, StepSpec) and isinstance(other, StepSpec):
            return one.name == other.name and self.alike(one.work, other.work, reloaded)
        if isinstance(one, type) and isinstance(other, type):
            return _same_place(one, other)
        if not _same_place(type(one), type(other)):
            return False
        if inspect.isfunction(one):
            return self._functions(one, other)
        if isinstance(one, Mapping):
            return self.alike([*one.items()], [*other.items()], reloaded)
        if isinstance(one, list | tuple):
            pairs = zip(one, other, strict=False)
            return len(one) == len(other) and all(self.alike(*pair, reloaded) for pair in pairs)
        with suppress(Exception):
            if one == other:
                return True
        if not reloaded or isinstance(one, _DATA):
            return False
        kind: Any = type(one)
        if kind.__eq__ is object.__eq__ and not isinstance(one, Enum):
            return True
        # Equal values of a class that was itself reloaded are unequal, but look the same.
        with suppress(Exception):
            return type(one) is not type(other) and repr(one) == repr(other)
        return False

    def _functions(self, one: Any, other: Any) -> bool:
        inner, other_inner = _innermost(one), _innermost(other)
        if not _same_place(inner, other_inner):
            return False
        code = getattr(inner, "__code__", None)
        reloaded = code is not getattr(other_inner, "__code__", None)
        # All that a factory makes have one name, and all lambdas too.
        made = "<" in getattr(inner, "__qualname__", "")
        if made and _text(inner) != _text(other_inner):
            return False
        if one is inner and reloaded and not made:
            return True
        return self.alike(_captured(one), _captured(other), reloaded)


def _innermost(function: object) -> Any:
    return [*layers(function)][-1]


def _captured(function: Any) -> list[object]:
    found: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    return found


def _same_place(one: object, other: object) -> bool:
    if getattr(one, "__qualname__", None) != getattr(other, "__qualname__", None):
        return False
    if getattr(one, "__module__", None) == getattr(other, "__module__", None):
        return True
    return (file := _file(one)) is not None and file == _file(other)


def _file(defined: object) -> str | None:
    names = getattr(defined, "__globals__", None)
    if names is None:
        names = getattr(sys.modules.get(getattr(defined, "__module__", "")), "__dict__", {})
    path = names.get("__file__")
    return os.path.realpath(path) if isinstance(path, str) else None


def _text(function: object) -> object:
    """What its code says, wherever in its file that stands."""
    code = getattr(function, "__code__", function)
    if not inspect.iscode(code):
        return None
    constants = [_text(each) if inspect.iscode(each) else each for each in code.co_consts]
    return code.co_code, code.co_names, constants
