"""Finds the steps that can never work, before one of them has had an effect."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from regrow.storage.codec import Codecs, Signature
from regrow.storage.codec.compiler import Deferred
from regrow.storage.codec.records import DictRecord, Record
from regrow.storage.codec.shape import Shape, Unstorable
from regrow.storage.codec.unions import Union
from regrow.workflows.decorated import is_decorated, layers
from regrow.workflows.specs import Definition, StepSpec, WorkflowSpec

_MOST_FUNCTIONS = 1_000  # that are searched for steps, for one workflow


class _Flaw(NamedTuple):
    problem: str
    path: tuple[str, ...] = ()
    unresolved: bool = False  # a name is missing, which is a mistake wherever it stands


def _flaw(shape: Shape, seen: set[Shape], in_record: bool) -> _Flaw | None:
    """An annotation that takes some useful value has none: `Socket | None` takes None."""
    settled = shape.settled()
    if isinstance(settled, Unstorable):
        return _Flaw(settled.problem, (), isinstance(shape, Deferred) and shape._shape is None)
    if settled in seen:
        return None
    seen.add(settled)
    if isinstance(settled, Record):
        for field in settled.fields:
            if field.required or not isinstance(settled, DictRecord):
                if flaw := _flaw(field.shape, seen, True):
                    return flaw._replace(path=(field.name, *flaw.path))
        return None
    parts = [*dict.fromkeys(_parts(settled))]
    flaws = [flaw for part in parts if (flaw := _flaw(part, seen, in_record))]
    if isinstance(settled, Union):
        optional = any(part.settled().types == frozenset({type(None)}) for part in parts)
        if len(flaws) + optional < len(parts):
            return None
        in_record = optional
    # A record's collection of what cannot be stored may always be empty.
    return next((flaw for flaw in flaws if flaw.unresolved or not in_record), None)


def _parts(shape: Shape) -> Iterator[Shape]:
    if isinstance(shape, Union):
        yield from shape._given
        return
    for held in list(vars(shape).values()):
        for part in held if isinstance(held, list | tuple) else (held,):
            if isinstance(part, Shape):
                yield part


def _objection(shape: Shape, what: str) -> str | None:
    try:
        flaw = _flaw(shape, set(), False)
    except Exception:  # a class that cannot be examined is judged by its values
        return None
    if flaw is None:
        return None
    subject = f"`{'.'.join(flaw.path)}`" if flaw.path else "it"
    return f"{what} can never be stored: {subject} {flaw.problem.rstrip('.')}."


def unusable_result(codecs: Codecs, step: StepSpec) -> str | None:
    """Why `step` must not start: its effect would be had, and its result lost."""
    return _objection(step.signature(codecs).result._shape, f"the result of step {step.name}")


def _unusable(signature: Signature, function: object, owner: str) -> Iterator[str | None]:
    yield _objection(signature.result._shape, f"the result of {owner}")
    if not is_decorated(function):  # else any argument may be the wrapper's to supply
        for name in sorted(signature._arguments.required):
            yield _objection(signature._arguments._shapes[name], f"the argument {name} of {owner}")


def unusable_annotations(workflow: WorkflowSpec, codecs: Codecs) -> list[str]:
    """Its own, and those of the steps that it names."""
    found = [*_unusable(workflow.signature(codecs), workflow.body, f"workflow {workflow.name}")]
    for step in workflow.steps() or _named_steps(workflow.body):
        found += _unusable(step.signature(codecs), step.function, f"step {step.name}")
    return [reason for reason in dict.fromkeys(found) if reason is not None]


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
