"""Values and errors on their way between the host and a process that it trusts.

Pickle is used only here, in passing. What is stored goes through the codec afterwards.
"""

import io
import pickle
import struct
import traceback
from types import FunctionType
from typing import Any, NamedTuple

from regrow.actors.errors import BudgetPart
from regrow.actors.interrupt import enter
from regrow.runtime.isolation.functions import MAIN_NAMES, Script, import_main
from regrow.storage.errors import EncodingError

HEADER = struct.Struct("!I")
MOST_BYTES = 64 * 2**20  # well above what can be stored, since pickle may be the wordier
_MOST_TEXT = 64_000


class RemoteTraceback(Exception):
    """The traceback of an error in another process, shown as that error's cause."""


class Failure(NamedTuple):
    forms: list[bytes]  # pickles of the error, the most faithful first
    summary: str
    traceback: str


class WorkerAnswer(NamedTuple):
    value: bytes | None
    failure: Failure | None
    limit: BudgetPart | None
    cpu: float  # of the worker's whole life
    fuel: int | None
    peak_memory: int | None
    reusable: bool


def frame(*message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


def dump(value: object, what: str) -> bytes:
    try:
        data = enter(pickle.dumps, (value, pickle.HIGHEST_PROTOCOL), {})
    except MemoryError:
        raise
    except Exception as error:
        raise EncodingError(
            f"{what} cannot pass between processes: {error}. Use plain data, or classes defined at"
            " the top level of a module."
        ) from error
    if len(data) > MOST_BYTES:
        raise EncodingError(
            f"{what} takes {len(data):,} bytes, and the limit for a stored value is 16 MiB."
            " Keep the data elsewhere and pass its name."
        )
    return data


class _Unpickler(pickle.Unpickler):
    script: Script | None = None

    def find_class(self, module: str, name: str) -> Any:
        if module not in MAIN_NAMES:
            return super().find_class(module, name)
        found = import_main(self.script)
        for part in name.split("."):
            found = getattr(found, part)
        return found


def load(data: bytes, script: Script | None = None) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.script = script
    return enter(unpickler.load, (), {})


def plain(value: object, depth: int = 0) -> object:
    """`value` in a form that the other side can unpickle without importing anything."""
    if value is None or type(value) in (bool, int, float):
        return value
    if depth < 4 and isinstance(value, dict):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if depth < 4 and isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    return str(value)[:_MOST_TEXT]


def load_result(step: str, data: bytes) -> object:
    try:
        return load(data)
    except Exception as error:
        raise EncodingError(
            f"The result of step {step!r} cannot be rebuilt outside its process: {error!r}."
            " Return plain data."
        ) from error


def _rebuild(kind: type[BaseException], args: tuple[Any, ...], state: dict[str, Any]) -> Any:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


class _ErrorPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Pickle calls the class with `args`, which a custom `__init__` refuses or misreads.
        kind = type(value)
        if (
            isinstance(value, BaseException)
            and not isinstance(value, BaseExceptionGroup)
            and isinstance(kind.__init__, FunctionType)
            and not isinstance(kind.__reduce__, FunctionType)
        ):
            return _rebuild, (kind, value.args, vars(value))
        return NotImplemented


class _Likeness:
    """Pickles as an error of class `kind`, with as much of `error` as can be pickled."""

    def __init__(self, kind: type, error: BaseException) -> None:
        args = tuple(arg if _pickled(arg) else repr(arg)[:_MOST_TEXT] for arg in error.args)
        self._parts = kind, args, {k: v for k, v in vars(error).items() if _pickled(v)}

    def __reduce__(self) -> Any:
        return _rebuild, self._parts


def _pickled(value: object) -> bytes | None:
    file = io.BytesIO()
    try:
        _ErrorPickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception:
        return None
    return file.getvalue() if file.tell() <= MOST_BYTES // 16 else None


def pack_error(error: BaseException) -> Failure:
    bases = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
    importable = [kind for kind in bases if _pickled(kind)][:2]
    forms = [_pickled(error), *(_pickled(_Likeness(kind, error)) for kind in importable)]
    return Failure(
        [form for form in forms if form and not isinstance(error, KeyboardInterrupt)],
        "".join(traceback.format_exception_only(error)).strip()[:_MOST_TEXT],
        "".join(traceback.format_exception(error))[-_MOST_TEXT:],
    )


def unpack_error(failure: Failure) -> BaseException:
    error: BaseException = RuntimeError(failure.summary)
    for form in failure.forms:
        try:
            error = load(form)
        except Exception:
            continue
        break
    error.__cause__ = RemoteTraceback(f"\n{failure.traceback.rstrip()}")
    return error
