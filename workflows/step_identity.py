"""What sets a step's definition apart from any other, as text that is the same in every process.

A function at the top of a module is known by its name. One that a factory made is known also by
its code and the values that it closes over, as they are when it is first asked for.
"""

import functools
import inspect
import sys
import uuid
import weakref
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from regrow.workflows.specs import Definition, StepSpec
from regrow.workflows.store.spelling import spell

_DEPTH = 8  # of one value; what lies deeper, as a cycle does, counts as an unknown object


class Identity(NamedTuple):
    text: str
    # The class of an object that cannot be described. With one, `text` holds only in this process.
    unknown: str | None


_known: weakref.WeakKeyDictionary[Any, Identity] = weakref.WeakKeyDictionary()
_tokens: dict[int, str] = {}  # by the id of a live object


def identity_of(work: object) -> Identity:
    with suppress(KeyError, TypeError):
        return _known[work]
    describer = _Describer()
    identity = Identity(describer.value(work), describer.unknown)
    with suppress(TypeError):
        _known[work] = identity
    return identity


def describe_default(value: object) -> str:
    """For a default that cannot be stored. It belongs to a definition, which is told apart."""
    return spell(value, depth=_DEPTH)


class _Describer:
    def __init__(self) -> None:
        self.unknown: str | None = None
        self._within: list[int] = []

    def value(self, value: object) -> str:
        return spell(value, self._other, _DEPTH)

    def _other(self, value: Any) -> str:
        if id(value) in self._within:  # a function that calls itself
            return f"outer {self._within.index(id(value))}"
        self._within.append(id(value))
        try:
            return self._describe(value)
        finally:
            self._within.pop()

    def _describe(self, value: Any) -> str:
        if isinstance(value, Definition) and isinstance(value._spec, StepSpec):
            return self.value(value._spec.work)
        if inspect.ismodule(value):
            return _module_name(value.__name__)
        if isinstance(value, CodeType):
            return self.value((value.co_code, value.co_consts, value.co_names))
        if isinstance(value, functools.partial):
            return self.value((value.func, value.args, value.keywords))
        if inspect.ismethod(value):
            return self.value((value.__func__, value.__self__))
        if isinstance(value, staticmethod | classmethod):
            return self.value(value.__func__)
        if value is ...:
            return "..."
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
        if isinstance(module, str) and isinstance(name, str):
            named = f"{_module_name(module)}:{name}"
            if _goes_by(value, module, name):
                return named
            if inspect.isfunction(value):
                held = value.__defaults__, value.__kwdefaults__, _closed_over(value)
                return named + self.value((value.__code__, *held))
            if isinstance(value, type):
                return named + self.value((value.__bases__, _members(value)))
        self.unknown = self.unknown or type(value).__qualname__
        return _token(value)


def _goes_by(value: object, module: str, name: str) -> bool:
    """Whether its name leads to it, or to a step or other wrapper around it."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found is value or inspect.unwrap(found, stop=lambda one: one is value) is value


def _closed_over(function: Any) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            values.append(...)
    return values


def _members(cls: type) -> dict[str, object]:
    """What its own body defines, less what Python and regrow add."""
    return {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith(("__", "_regrow", "_abc")) and not inspect.isdatadescriptor(member)
    } | {name: vars(cls).get(name) for name in ("__init__", "__call__")}


def _token(value: object) -> str:
    if (token := _tokens.get(id(value))) is None:
        token = uuid.uuid4().hex
        with suppress(TypeError):  # there is no telling when its id is used again
            weakref.finalize(value, _tokens.pop, id(value), None)
            _tokens[id(value)] = token
    return token


def _module_name(name: str) -> str:
    """That of a script is the one that it would be imported by."""
    module = sys.modules.get(name)
    if name not in ("__main__", "__mp_main__") or module is None:
        return name
    if (spec := getattr(module, "__spec__", None)) is not None:
        return str(spec.name)
    if (file := getattr(module, "__file__", None)) is None:
        return name
    path = Path(file).absolute()
    parts = [path.stem]
    while (path := path.parent).name and (path / "__init__.py").exists():
        parts.insert(0, path.name)
    return ".".join(parts)
