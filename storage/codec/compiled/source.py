"""Writing and running source code for a record's fields."""

import functools
import keyword
import types
from collections.abc import Iterable
from typing import Any

from regrow.storage.codec.records import DictRecord, Record
from regrow.storage.codec.shape import NoneType


def filled(template: str, **parts: str | Iterable[str]) -> str:
    """A part that is no `str` is a block, and is indented as its place is."""
    for name, part in parts.items():
        if not isinstance(part, str):
            indent = template.partition(f"{{{name}}}")[0].rpartition("\n")[2]
            parts[name] = "\n".join(part).replace("\n", f"\n{indent}") or "pass"
    return template.format(**parts)


def define(name: str, source: str, namespace: dict[str, Any]) -> Any:
    """The function `name` of `source`, with `namespace` as its globals."""
    # The watchdog and the logs tell regrow's frames from the user's by their `__name__`.
    namespace = {"__name__": __name__, "NoneType": NoneType, **namespace}
    exec(_compiled(source), namespace)
    return namespace[name]


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> types.CodeType:
    return compile(source, "<regrow codec>", "exec")


def is_plain_name(name: object) -> bool:
    """Whether it can stand in source code as it is."""
    if type(name) is not str or keyword.iskeyword(name):
        return False
    return name.isascii() and name.isidentifier() and not name.startswith("__")


def has_plain_names(record: Record) -> bool:
    """A key with a `$` may be one of the codec's own."""
    keys = [field.key for field in record.fields] + ([record.tag[0]] if record.tag else [])
    return all(is_plain_name(field.name) for field in record.fields) and all(
        type(key) is str and not key.startswith("$") for key in keys
    )


def place_of_fields(record: Record) -> str | None:
    """Where a value has its fields: "slots", "__dict__" or "items".

    None where reading one may run the user's code.
    """
    if isinstance(record, DictRecord):
        return "items"
    cls = record.cls
    if not isinstance(cls.__getattribute__, types.WrapperDescriptorType):
        return None
    declared = {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}
    holders = [type(declared.get(field.name)) for field in record.fields]
    if all(one is types.MemberDescriptorType or one.__name__ == "_tuplegetter" for one in holders):
        return None if "__getattr__" in declared else "slots"
    if any(hasattr(one, "__set__") or hasattr(one, "__delete__") for one in holders):
        return None
    return "__dict__"
