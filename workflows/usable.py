"""Finds the steps that can never work, before one of them has had an effect."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from regrow.storage.codec import Codecs
from regrow.storage.codec.compiler import Deferred
from regrow.storage.codec.containers import Dict, Items
from regrow.storage.codec.records import DictRecord, Record
from regrow.storage.codec.shape import Shape, Unstorable
from regrow.storage.codec.unions import Union
from regrow.workflows.decorated import layers
from regrow.workflows.specs import Definition, StepSpec, WorkflowSpec

_MOST_FUNCTIONS = 1_000  # that are searched for steps, for one workflow
_NO_VALUE = ("typing.Never", "typing.NoReturn")


class _Flaw(NamedTuple):
    problem: str
    path: tuple[str, ...] = ()
    unresolved: bool = False  # a name is missing


def _flaw(shape: Shape, seen: set[Shape], strict: bool, in_record: bool = False) -> _Flaw | None:
    settled = shape.settled()
    if settled in seen or settled.name in _NO_VALUE:
        return None
    if isinstance(settled, Unstorable):
        return _Flaw(settled.problem, (), isinstance(shape, Deferred) and shape._shape is None)
    seen.add(settled)
    if isinstance(settled, Record):
        for field in settled.fields:
            needed = field.required or not isinstance(settled, DictRecord)
            if needed and (flaw := _flaw(field.shape, seen, strict, True)):
                return flaw._replace(path=(field.name, *flaw.path))
        return None
    found = [_flaw(part, seen, strict, in_record) for part in _parts(settled)]
    flaws = [flaw for flaw in found if flaw]
    may_be_empty = isinstance(settled, Items | Dict) and (in_record or not strict)
    if may_be_empty or (isinstance(settled, Union) and None in found):
        # Some value fits. A missing name is still a mistake, but records often leave one unused.
        flaws = [flaw for flaw in flaws if flaw.unresolved and (strict or not in_record)]
    return next(iter(flaws), None)


def _parts(shape: Shape) -> Iterator[Shape]:
    for held in [shape._given] if isinstance(shape, Union) else list(vars(shape).values()):
        parts = held if isinstance(held, list | tuple) else (held,)
        yield from (part for part in parts if isinstance(part, Shape))


def _objection(shape: Shape, what: str, strict: bool) -> str | None:
    with suppress(Exception):  # a class that cannot be examined is judged by its values
        if flaw := _flaw(shape, set(), strict):
            subject = f"`{'.'.join(flaw.path)}`" if flaw.path else "it"
            return f"{what} can never be stored: {subject} {flaw.problem.rstrip('.')}."
    return None


def unusable_result(codecs: Codecs, step: StepSpec) -> str | None:
    """Why `step` must not start: its effect would be had, and its result lost."""
    what = f"the result of step {step.name}"
    return _objection(step.signature(codecs).result._shape, what, strict=False)


def unusable_annotations(workflow: WorkflowSpec, codecs: Codecs) -> list[str]:
    """Its own, and those of the steps that it names, even if an empty value would fit."""
    shapes: list[tuple[Shape, str]] = []
    specs: list[WorkflowSpec | StepSpec] = [workflow]
    for spec in [*specs, *(workflow.steps() or _named_steps(workflow.body))]:
        signature = spec.signature(codecs)
        owner = f"{'workflow' if spec is workflow else 'step'} {spec.name}"
        shapes.append((signature.result._shape, f"the result of {owner}"))
        if isinstance(spec, StepSpec) and spec.shares_arguments:
            continue
        for name in sorted(signature._arguments.required):  # under a decorator, none is
            shapes.append((signature._arguments._shapes[name], f"the argument {name} of {owner}"))
    reasons = (_objection(shape, what, strict=True) for shape, what in shapes)
    return list(dict.fromkeys(filter(None, reasons)))


def _named_steps(body: object) -> list[StepSpec]:
    """Those that `body` names, itself or through the plain functions that it names."""
    steps: dict[StepSpec, None] = {}
    functions: list[object] = [layer for layer in layers(body) if inspect.isfunction(layer)]
    for function in functions:
        for value in _named_by(function):
            for layer in layers(value) if inspect.isfunction(value) else (value,):
                if (step := _step_of(layer)) is not None:
                    steps[step] = None
                    break
                fresh = inspect.isfunction(layer) and layer not in functions
                if fresh and len(functions) < _MOST_FUNCTIONS:
                    functions.append(layer)
    return list(steps)


def _step_of(value: Any) -> StepSpec | None:
    """By its type, since `isinstance` would run the code of a lazy proxy."""
    declared = issubclass(type(value), Definition)
    return value._spec if declared and isinstance(value._spec, StepSpec) else None


def _named_by(function: Any) -> list[object]:
    names = list(dict.fromkeys(_names_in(function.__code__)))
    found = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    seen: set[int] = set()
    for value in found:
        if id(value) not in seen:
            seen.add(id(value))
            if type(value) is ModuleType:
                found += [vars(value)[name] for name in names if name in vars(value)]
            elif type(value) in (dict, list, tuple):  # a table of steps
                items = value.values() if isinstance(value, dict) else value
                found += [item for item in items if _step_of(item)]
    return found


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
