"""Finding what the names in an annotation stand for, without importing anything."""

import builtins
import inspect
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ForwardRef

from regrow.storage.codec.shape import Shape

if sys.version_info >= (3, 14):
    import annotationlib

    def own_annotations(cls: type) -> dict[str, Any]:
        return annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)

else:

    def own_annotations(cls: type) -> dict[str, Any]:
        return inspect.get_annotations(cls)

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function)


def module_name(cls: type) -> str:
    # A spawned worker process knows the main script under another name.
    return "__main__" if cls.__module__ == "__mp_main__" else cls.__module__


def import_name(module: str) -> str:
    """That of a script is the one that it would be imported by."""
    script = sys.modules.get(module) if module in ("__main__", "__mp_main__") else None
    if (spec := getattr(script, "__spec__", None)) is not None:
        return str(spec.name)
    if (file := getattr(script, "__file__", None)) is None:
        return module
    path = Path(file).absolute()
    parts = [path.stem]
    while (path := path.parent).name and (path / "__init__.py").exists():
        parts.insert(0, path.name)
    return ".".join(parts)


def defined_in(module: str, qualname: str) -> type | None:
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def loaded_class(module: str, qualname: str, base: type = object) -> type | None:
    """The loaded subclass of `base` with that name. Of several, the one defined last."""
    if (found := defined_in(module, qualname)) is not None and issubclass(found, base):
        return found
    for cls in subclasses(base):
        if cls.__qualname__ == qualname and module_name(cls) == module:
            return cls
    return None


def subclasses(base: type) -> Iterator[type]:
    pending, seen = [base], set()
    while pending:
        cls = pending.pop()
        if id(cls) not in seen:
            seen.add(id(cls))
            yield cls
            pending += type.__subclasses__(cls)


class Scope:
    """Where an annotation was written: a function, a class or an alias."""

    def __init__(
        self,
        owner: Any = None,
        variables: Mapping[Any, Shape] | None = None,
        in_record: bool = False,
    ) -> None:
        self.owner, self.in_record = owner, in_record
        self.variables = variables or {}
        self.texts: dict[str, Shape] = {}
        self.model_config: Mapping[str, Any] | None = None
        """Set inside a pydantic model, where pydantic may know types that the codec does not."""

    def evaluate(self, annotation: Any) -> Any:
        """What a quoted annotation stands for. Any other is returned as it is."""
        module = getattr(self.owner, "__module__", None)
        if isinstance(annotation, ForwardRef):
            if sys.version_info >= (3, 14):
                try:
                    return annotation.evaluate()
                except NameError:
                    pass
            module = annotation.__forward_module__ or module
            annotation = annotation.__forward_arg__
        if not isinstance(annotation, str):
            return annotation
        names = getattr(self.owner, "__globals__", None)
        if names is None:
            names = getattr(sys.modules.get(module or ""), "__dict__", {})
        return eval(annotation, {}, _Names(self.owner, names))


class _Names(dict[str, Any]):
    """Looks a name up as Python would have, had the annotation not been quoted."""

    def __init__(self, owner: Any, module_names: Mapping[str, Any]) -> None:
        super().__init__({each.__name__: each for each in getattr(owner, "__type_params__", ())})
        self._owner, self._module_names = owner, module_names
        if isinstance(owner, type):
            self.update(
                {name: item for name, item in vars(owner).items() if isinstance(item, type)}
            )
            self.setdefault(owner.__name__, owner)
        elif inspect.isfunction(owner):
            for name, cell in zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True):
                try:
                    self[name] = cell.cell_contents
                except ValueError:  # not assigned yet
                    continue

    def __missing__(self, name: str) -> Any:
        for names in (self._module_names, vars(builtins)):
            if name in names:
                return names[name]
        # The function that defined a local class has returned, but the class is still loaded.
        outer = getattr(self._owner, "__qualname__", "")
        while outer := outer.rpartition(".")[0]:
            around = loaded_class(self._owner.__module__, outer) if outer[-1] != ">" else None
            for parameter in getattr(around, "__type_params__", ()):
                if parameter.__name__ == name:
                    return parameter
            if cls := loaded_class(self._owner.__module__, f"{outer}.{name}"):
                return cls
        raise KeyError(name)
