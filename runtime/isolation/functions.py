"""Naming a function so that another process can import it, the user's script included."""

import ast
import importlib
import os
import sys
from collections.abc import Callable
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from regrow.storage.errors import DefinitionError

# A worker imports the script under the name that `multiprocessing` uses, so its guard stays shut.
MAIN_ALIAS = "__mp_main__"
MAIN_NAMES = ("__main__", MAIN_ALIAS)
GUARD_ADVICE = "Put the code that starts the program under `if __name__ == '__main__':`."

importing = False  # this process is a worker, and is importing a step's module


class Script(NamedTuple):
    path: str
    package: str | None


class FunctionAddress(NamedTuple):
    module: str
    name: str
    wrappers: int  # how many times to follow `__wrapped__` from what the module holds


def main_script() -> Script | None:
    main = sys.modules.get("__main__")
    path = getattr(main, "__file__", None)
    if path is None or not os.path.isfile(path):
        return None
    return Script(os.path.abspath(path), getattr(main, "__package__", None))


def address_of(step: str, function: Callable[..., Any]) -> FunctionAddress:
    """Where a worker finds `function`, or a `DefinitionError` that says why it cannot."""

    def refuse(why: str) -> DefinitionError:
        return DefinitionError(f"Step {step!r} cannot be imported by a worker process: {why}")

    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
    if not name or "<" in name:
        what = "is defined inside a function" if "<locals>" in name else "has no name of its own"
        raise refuse(f"it {what}. Define it with `def` at the top level of a module.")
    if module in MAIN_NAMES:
        script = main_script()
        if script is None:
            raise refuse("it was defined interactively, not in a file. Move it to a module.")
        if not _has_guard(script.path):
            raise refuse(f"importing {script.path} would run the program again. {GUARD_ADVICE}")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    for wrappers in range(16):
        if found is function:
            return FunctionAddress(module, name, wrappers)
        found = getattr(found, "__wrapped__", None)
    raise refuse(f"{module}.{name} is not that function. Give it a top-level name of its own.")


@lru_cache(maxsize=8)
def _has_guard(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            tree = ast.parse(file.read())
    except (OSError, SyntaxError, ValueError):
        return True  # the worker's import will tell
    return any(
        isinstance(part, ast.Name) and part.id == "__name__"
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.Match)
        for part in ast.walk(node.test if isinstance(node, ast.If) else node.subject)
    )


def import_main(script: Script | None) -> Any:
    """The host's script as a module of this process."""
    for name in MAIN_NAMES:
        path = getattr(sys.modules.get(name), "__file__", None)
        if script is None or (path and os.path.abspath(path) == script.path):
            return sys.modules[name]
    assert script is not None
    loader = SourceFileLoader(MAIN_ALIAS, script.path)
    module = type(sys)(MAIN_ALIAS)
    module.__file__, module.__package__, module.__loader__ = script.path, script.package, loader
    sys.modules[MAIN_ALIAS] = module
    try:
        exec(loader.source_to_code(loader.get_data(script.path), script.path), vars(module))
    except BaseException:
        del sys.modules[MAIN_ALIAS]
        raise
    return module


def resolve(step: str, address: FunctionAddress, script: Script | None) -> Callable[..., Any]:
    global importing
    importing = True
    try:
        if address.module in MAIN_NAMES:
            found = import_main(script)
        else:
            found = importlib.import_module(address.module)
        for part in address.name.split("."):
            found = getattr(found, part)
        for _ in range(address.wrappers):
            found = found.__wrapped__
    except (Exception, SystemExit) as error:
        advice = "Define it at the top level of a module on sys.path, outside any main guard."
        raise DefinitionError(
            f"Step {step!r} cannot be imported by a worker process: looking for"
            f" {address.module}.{address.name} raised {type(error).__name__}: {error}. {advice}"
        ) from error
    finally:
        importing = False
    function: Callable[..., Any] = found
    return function
