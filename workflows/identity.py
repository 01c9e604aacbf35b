"""What sets a definition apart from any other: a step's in the cache, and a workflow's by its name.

What stands at the top of a module is known by its name. What a factory made is known also by its
code and the values that it closes over. An object that cannot be described is never taken for
another.
"""

import dis
import enum
import functools
import inspect
import logging
import os
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Collection
from contextlib import suppress
from types import CodeType, NoneType
from typing import Any, get_args, get_origin

from regrow.actors.log import logger
from regrow.actors.policies import Limit
from regrow.storage.codec.fingerprint import fields_of
from regrow.storage.codec.scope import import_name
from regrow.storage.errors import DefinitionError
from regrow.workflows.decorated import layers
from regrow.workflows.signals import Signal
from regrow.workflows.specs import Definition, StepSpec, WorkflowSpec
from regrow.workflows.store.spelling import Speller, parts_of

_MOST_NODES = 100_000
_CONTAINERS = (list, tuple, dict, set, frozenset, deque, OrderedDict)
# What Python and regrow add to a class.
_ADDED = ("__dict__", "__weakref__", "__module__", "__firstlineno__", "_abc_", "_regrow")


class Description(Speller):
    """A `text` that is the same in every process, and the `unknown` objects that it numbers."""

    def __init__(self, definition: object) -> None:
        super().__init__(_MOST_NODES)
        self.unknown: list[object] = []
        self.text = self.spell(definition)

    def other(self, value: object) -> str:
        self.unknown.append(value)
        return f"{type(value).__qualname__}#{len(self.unknown)}"

    def parts(self, value: Any) -> Collection[Any] | None:
        cls = type(value)
        if cls in _CONTAINERS:
            return parts_of(value)
        if (parts := _known_parts(value)) is not None:
            return parts
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if isinstance(module, str) and isinstance(name, str):
            return self._defined(value, module, name)
        if (fields := fields_of(value)) is None or isinstance(value, list | dict | set):
            return None
        declared = {field.name: getattr(value, field.name, None) for field in fields}
        return cls, declared | getattr(value, "__dict__", {})

    def _defined(self, value: Any, module: str, name: str) -> Collection[Any] | None:
        named = import_name(module), name
        if _goes_by(value, module, name):
            return named
        if inspect.isfunction(value):
            return *named, value.__code__, captured(value), vars(value)
        if isinstance(value, type):
            own = {key: one for key, one in vars(value).items() if not key.startswith(_ADDED)}
            return *named, type(value), value.__bases__, own
        return None


def _known_parts(value: Any) -> Collection[Any] | None:
    match value:
        case Definition():
            return [value._spec]
        case StepSpec():
            return value.name, value.work
        case WorkflowSpec():
            return value.name, value.identity()
        case Signal():
            return value.name, value._type()
        case Limit():
            return value.name, value.concurrency, value.rate, value.per_group
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
        case functools.partial():
            return value.func, value.args, value.keywords
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return value.fget, value.fset, value.fdel
        case enum.Enum():
            return type(value), value.name, value.value
        case re.Pattern():
            return value.pattern, value.flags
        case logging.Logger():
            return [value.name]
        case slice():
            return value.start, value.stop, value.step
    if inspect.ismodule(value):
        return [import_name(value.__name__)]
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if value is ... or value is NoneType:
        return ()
    if (origin := get_origin(value)) is not None:
        return origin, get_args(value)
    if type(value).__module__ == "pydantic.networks":
        return [str(value)]
    return [value.get_secret_value()] if type(value).__name__ == "SecretStr" else None


def _goes_by(value: object, module: str, name: str) -> bool:
    """Whether its name leads to it, or to a step or other wrapper around it."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value or inspect.unwrap(found, stop=lambda one: one is value) is value


def captured(function: Any) -> dict[str, object]:
    """Its defaults, and the values that it closes over."""
    found = {f"={at}": default for at, default in enumerate(function.__defaults__ or ())}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found | (function.__kwdefaults__ or {})


class _ByPlace(Description):
    """Knows a function or class by its file, since a module may be loaded again, or as a script."""

    def __init__(self, workflow: WorkflowSpec, reloaded: bool) -> None:
        self._reloaded = reloaded
        super().__init__(workflow)

    def _defined(self, value: Any, module: str, name: str) -> Collection[Any] | None:
        names = getattr(value, "__globals__", getattr(sys.modules.get(module), "__dict__", {}))
        file = names.get("__file__")
        place = os.path.realpath(file) if isinstance(file, str) else module, name
        made = "<" in name  # all that a factory makes have one name, and all lambdas too
        if isinstance(value, type) or (self._reloaded and not made):
            return place
        if (inner := getattr(value, "__wrapped__", None)) is not None:
            return inner, _settings(value, module)
        if inspect.isfunction(value):
            return place, value.__code__ if made else None, captured(value)
        return None


def _settings(wrapper: Any, module: str) -> dict[str, object]:
    """What a decorator was given, less what it counts and what a library keeps for itself."""
    if inspect.isfunction(wrapper):
        held, home = captured(wrapper), wrapper.__globals__.get("__name__", "")
        code = dis.get_instructions(wrapper.__code__)
        changed = {one.argval for one in code if one.opname == "STORE_DEREF"}
    else:
        held, home, changed = getattr(wrapper, "__dict__", {}), type(wrapper).__module__, set()
    kinds = object if home.partition(".")[0] == module.partition(".")[0] else str | int | float
    names = held.keys() - changed - set(functools.WRAPPER_ASSIGNMENTS)
    return {name: held[name] for name in sorted(names) if isinstance(held[name], kinds)}


def check_same(registered: WorkflowSpec, given: WorkflowSpec) -> None:
    """Raise `DefinitionError` unless a run of `registered` is what the caller of `given` means."""
    if given is registered or registered in given.copies:
        return
    if not _alike(registered, given):
        raise DefinitionError(
            f"Two workflows are named {given.name!r}: {registered.origin()} is registered, and "
            f"{given.origin()} is another. Give one its own name: @workflow(name='...'). If you "
            "have changed its definition, make a new Runtime."
        )
    given.copies.add(registered)
    if Description(_code(registered.body)).text != Description(_code(given.body)).text:
        logger("regrow.workflows", workflow=given.name).warning(
            "a workflow has been defined again with other code, and this runtime runs the code "
            "that it was made with. Make a new Runtime to run the other"
        )


def is_reloaded(one: WorkflowSpec, other: WorkflowSpec) -> bool:
    """Whether they are one definition, and not two that one factory has made alike."""
    return (bool(one.steps()) or _code(one.body) is not _code(other.body)) and _alike(one, other)


def _code(function: object) -> object:
    inner = [*layers(function)][-1]
    return getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)


def _alike(one: WorkflowSpec, other: WorkflowSpec) -> bool:
    works = ([each.body, *(step.function for step in each.steps())] for each in (one, other))
    reloaded = any(_code(a) is not _code(b) for a, b in zip(*works, strict=False))
    first, second = _ByPlace(one, reloaded), _ByPlace(other, reloaded)
    pairs = zip(first.unknown, second.unknown, strict=True)
    # A module that runs again makes its objects again, so they can only be of like classes.
    return first.text == second.text and (reloaded or all(_equal(*pair) for pair in pairs))


def _equal(one: object, other: object) -> bool:
    with suppress(Exception):
        return one is other or bool(one == other)
    return False
