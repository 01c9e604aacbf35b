"""The public surface, as one line for each thing that a program may rely on.

`python -m tests.release.surface` adds what is new to surface.txt, and never takes a line out.
"""

import importlib
import inspect
import typing
from pathlib import Path

import click

import regrow
from docs.reference import HANDLES, MODULES, PLUGINS, SLOW_MODULE, SPECIAL
from regrow.cli import main
from regrow.dashboard import Dashboard
from regrow.workflows import specs

RECORD = Path(__file__).with_name("surface.txt")


def of_function(path, function):
    if inspect.iscoroutinefunction(function):
        yield f"{path} is awaited"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [p for p in parameters if p.default is p.empty and p.kind not in variadic]
    yield f"{path} requires {len(required)}"
    for position, parameter in enumerate(parameters):
        name, kind = parameter.name, parameter.kind
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            if isinstance(options, typing.ForwardRef):  # imported only for the type checker
                options = getattr(specs, options.__forward_arg__)
            yield from (f"{path}({option}=)" for option in options.__annotations__)
        elif kind in variadic:
            yield f"{path}({'*' if kind is parameter.VAR_POSITIONAL else '**'})"
        else:
            where = "" if kind is parameter.KEYWORD_ONLY else f" at {position}"
            name = "_" if kind is parameter.POSITIONAL_ONLY else name
            yield f"{path}({name}={default_of(parameter)}){where}"


def default_of(parameter):
    plain = isinstance(parameter.default, bool | int | float | str | None)
    return repr(parameter.default) if plain else ""


def of_class(path, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("regrow.")]
    for base in cls.__mro__[1:]:
        if getattr(regrow, base.__name__, None) is base or base.__module__ == "builtins":
            yield from [f"{path} is a {base.__name__}"] * (base is not object)
    if any("__init__" in vars(base) for base in ours) and cls.__name__ not in HANDLES:
        yield from of_function(path, cls.__init__)
    if cls.__name__ in PLUGINS:
        return
    for base in ours:
        for name in (*vars(base), *inspect.get_annotations(base)):
            if name == "__init__" or (name.startswith("_") and name not in SPECIAL):
                continue
            yield f"{path}.{name}"
            if inspect.isfunction(member := getattr(cls, name, None)) or inspect.ismethod(member):
                yield from of_function(f"{path}.{name}", member)


def of_module(module):
    for name in module.__all__:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        yield path
        if inspect.isfunction(value):
            yield from of_function(path, value)
        elif isinstance(value, type):
            yield from of_class(path, value)
        elif typing.get_origin(value) is typing.Literal:
            yield from (f"{path} may be {choice!r}" for choice in typing.get_args(value))


def of_command(path, command):
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    required = sum(parameter.required for parameter in command.params)
    arguments = sum(isinstance(parameter, click.Argument) for parameter in command.params)
    # A line for each number that works, since an argument that becomes optional breaks nobody.
    yield from (f"{path} requires {n}" for n in range(required, max(required, arguments) + 1))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from of_command(f"{path} {name}", command.get_command(context, name))


def of_dashboard():
    dashboard = Dashboard("unopened.db")
    yield from (f"route {route.path}" for route in dashboard._app.routes)
    yield from (f"route /api/{page}" for page in dashboard._api.pages)


def current():
    found = {line for module in MODULES for line in of_module(module)}
    return {*found, *of_command("$ regrow", main), *of_dashboard()}


def current_of_slow_module():
    return set(of_module(importlib.import_module(SLOW_MODULE)))


def recorded(*, of_slow_module=False):
    lines = RECORD.read_text().splitlines()
    return {line for line in lines if line.startswith(SLOW_MODULE) == of_slow_module}


if __name__ == "__main__":
    lines = {*RECORD.read_text().splitlines(), *current(), *current_of_slow_module()}
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)))
