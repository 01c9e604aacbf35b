"""The name under which a class is stored with an error, and which loaded class a name means."""

import sys

from regrow.storage.codec.scope import defined_in, import_name, module_name, subclasses

# Part of the store's format: regrow's errors go by these modules, wherever they are defined.
_STORED_IN = {
    name: f"regrow.{module}"
    for module, names in {
        "storage.errors": "Rejected RegrowError DefinitionError EncodingError StoreError "
        "StoreMissing StoreUnavailable Fenced BatchRefused",
        "actors.errors": "ActorCrashed ActorStopped MailboxFull Deadlock NotFound Conflict "
        "ResourceExhausted BudgetExceeded",
        "actors.node": "Killed FailedStart",
        "actors.breaker": "CircuitOpen",
        "actors.histories.machine": "InvalidTransition",
        "workflows.errors": "StepFailed RunFailed RunCancelled RunStuck",
        "workflows.cells": "Halted",
        "testing.standstill": "Standstill",
    }.items()
    for name in names.split()
}


def _is_regrows(module: str) -> bool:
    return module.startswith("regrow.") and not module.startswith("regrow.cli.")


def stored_name(cls: type) -> tuple[str, str]:
    """Its module and its qualified name."""
    module, name = str(module_name(cls)), cls.__qualname__
    if _is_regrows(module):
        return _STORED_IN.get(name, "regrow.errors"), name
    if "<locals>" in name:  # all that one function makes share that name, so look for its own
        names = getattr(sys.modules.get(module), "__dict__", {})
        own = f"{name.rpartition('.')[0]}.{cls.__name__}"
        name = next((key for key, value in list(names.items()) if value is cls), own)
    if module == "__main__" and issubclass(cls, BaseException):
        return f"{module}/{import_name(module)}", name  # another script may import this one
    return module, name


def named_class(module: str, name: str, base: type) -> type | None:
    """The loaded subclass of `base` that was stored under that name. It imports nothing.

    A script is `__main__` or has a name by how it was started, and classes move between modules.
    So where the module has no such class, it is the only one of that name, if only one is loaded.
    """
    module, _, script = module.partition("/")
    for place in (module,) if script in ("", import_name(module)) else (script, module):
        if (found := defined_in(place, name)) is not None and issubclass(found, base):
            return found
    own = _is_regrows(module)
    alike = [
        cls
        for cls in subclasses(base)
        if _goes_by(cls, name) and _is_regrows(str(cls.__module__)) == own
    ]
    if exact := [cls for cls in alike if stored_name(cls)[0].partition("/")[0] == module]:
        return exact[0]  # a class that is local to a function: the one defined last
    if "<locals>" not in name:  # leave out those that a reload has replaced
        alike = [cls for cls in alike if defined_in(cls.__module__, name) is cls]
    return alike[0] if len(alike) == 1 else None


def _goes_by(cls: type, name: str) -> bool:
    qualified = cls.__qualname__
    return qualified == name or ("<locals>" in qualified and stored_name(cls)[1] == name)
