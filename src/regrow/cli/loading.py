"""From MODULE:NAME to the user's object. No other part of the command line imports their code."""

import importlib
import inspect
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import click

from regrow.actors.units import suggestion
from regrow.runtime.runtime import Runtime
from regrow.storage.encryption.keys import from_environment
from regrow.workflows.replay.endings import raised_at

_T = TypeVar("_T")


def failure(what: str, error: BaseException) -> click.ClickException:
    """An error in the user's code, as one line that says where it was raised."""
    site, text = raised_at(error), str(error)
    if isinstance(error, SyntaxError) and error.filename:
        site, text = f"{error.filename}:{error.lineno}", error.msg
    where = f" at {site}" if site else ""
    return click.ClickException(f"{what}{where}. {type(error).__name__}: {text}")


def import_module(name: str) -> ModuleType:
    """`name` is a module's, as seen from the working directory, or a file's path."""
    folder = os.getcwd()
    if name.endswith(".py") or "/" in name or os.sep in name:
        path = Path(name if name.endswith(".py") else f"{name}.py").expanduser().absolute()
        if not path.is_file():
            raise click.ClickException(f"There is no file {path}.")
        # Under the name that the service knows it by, since stored errors name their modules.
        root = path.parent
        while (root / "__init__.py").exists() and root != root.parent:
            root = root.parent
        sys.path.insert(0, folder)
        folder, name = str(root), ".".join(path.relative_to(root).with_suffix("").parts)
    sys.path.insert(0, folder)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            near = suggestion(name, [each.stem for each in Path(folder).glob("*.py")])
            raise click.ClickException(
                f"There is no module {name!r} in {folder} or among the installed ones.{near}"
            ) from None
        raise failure(f"Importing {name} failed", error) from None


def load(target: str, kind: type[_T]) -> tuple[ModuleType, _T]:
    """The object that `target` names, or what it returns if it is a function of no arguments."""
    where, _, name = target.rpartition(":")
    if not (where and name):
        raise click.UsageError(f"{target!r} is not MODULE:NAME, as in app:{kind.__name__.lower()}.")
    found: object = (module := import_module(where))
    fitting = [key for key, value in vars(module).items() if isinstance(value, kind)]
    others = f" Its {kind.__name__}s are: {', '.join(fitting)}." if fitting else ""
    try:
        for part in name.split("."):
            found = getattr(found, part)
    except AttributeError:
        hint = suggestion(name, fitting) or others
        raise click.ClickException(f"{where} has no {name!r}.{hint}") from None
    if inspect.isfunction(found) and not inspect.iscoroutinefunction(found):
        try:
            found = found()
        except (Exception, SystemExit) as error:
            raise failure(f"Calling {name}() failed", error) from None
    if not isinstance(found, kind):
        raise click.ClickException(
            f"{target} is a {type(found).__name__}, not a {kind.__name__}.{others}"
        )
    return module, found


def load_runtime(target: str, store: str | None) -> Runtime:
    """The same object, since the user's code may refer to it, but on `store` if that is given.

    If it has no keys of its own, it gets those in REGROW_KEY.
    """
    runtime = load(target, Runtime)[1]
    if store is not None:
        runtime._plan = replace(runtime._plan, store=store)
    if runtime._plan.encryption is None and (keys := from_environment()) is not None:
        runtime._plan = replace(runtime._plan, encryption=keys)
    return runtime
