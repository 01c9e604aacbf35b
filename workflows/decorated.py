"""Steps and bodies under a decorator, which may supply, take or look for any of their arguments.

The annotations are the inner function's, but the wrapper gets each call just as it was made.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from typing import Any

from regrow.storage.codec import Codec, Codecs, Signature, pack, plain, signature_of
from regrow.storage.codec.shape import Room, Shape
from regrow.storage.errors import EncodingError

_Call = tuple[tuple[Any, ...], dict[str, Any]]

# Stored beside the arguments where their names alone do not give the call back: how many leading
# parameters the wrapper supplies, and how many arguments went by position.
_LAYOUT = "_regrow_call"
_UNTYPED = -1  # as the first of those: the wrapper has parameters of its own
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_SUPPLIED = object()
_MOST_LAYERS = 100


def layers(function: object) -> Iterator[Any]:
    """`function`, and each one that it wraps, from the outside in."""
    for _ in range(_MOST_LAYERS):
        if function is None:
            return
        yield function
        if isinstance(function, functools.partial):
            function = function.func
        else:
            function = getattr(function, "__wrapped__", None)


def is_decorated(function: object) -> bool:
    return any(hasattr(layer, "__wrapped__") for layer in layers(function))


def is_async(function: object) -> bool:
    """Whether calling it gives something to await on the caller's event loop."""
    for layer in layers(function):
        call = getattr(type(layer), "__call__", None)  # noqa: B004
        if inspect.iscoroutinefunction(layer) or inspect.iscoroutinefunction(call):
            return True
        if _runs_a_loop(layer if inspect.isfunction(layer) else call):
            return False
    return False


def _runs_a_loop(wrapper: object) -> bool:
    """Such a wrapper makes a blocking function of an async one."""
    if not inspect.isfunction(wrapper):
        return False
    code = wrapper.__code__
    names = {*code.co_names, *code.co_freevars}
    return bool(
        names & {"run_until_complete", "run_coroutine_threadsafe"}
        or ("run" in names and names & {"asyncio", "anyio", "trio", "uvloop"})
    )


def signature_for(codecs: Codecs, function: Callable[..., Any], skip: int) -> Signature:
    """The signature of a function for which `is_decorated` holds."""
    return codecs.derived((function, skip, _LAYOUT), lambda: _Decorated(codecs, function, skip))


class _ByName(Shape):
    """Reads the arguments without their layout, which plays no part in comparing two calls."""

    def __init__(self, variants: Mapping[int, Shape]) -> None:
        self.name, self._variants = variants[0].name, variants

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        return self._variants[0].pack(value, depth, room)

    def unpack(self, data: Any, loose: bool) -> Any:
        supplied = 0
        if type(data) is dict and _LAYOUT in data:
            data = dict(data)
            supplied = data.pop(_LAYOUT)[0]
        return self._variants.get(supplied, self._variants[0]).unpack(data, loose)


class _Decorated(Signature):
    """Tries a call against the inner parameters, less none, one or more of the leading ones."""

    def __init__(self, codecs: Codecs, function: Callable[..., Any], skip: int) -> None:
        whole = signature_of(function)
        listed = list(whole.parameters.values())
        positions = [one for one in listed if one.kind in _POSITIONAL][skip:]
        others = [one for one in listed if one.kind not in _POSITIONAL]
        variants = {at: [*positions[at:], *others] for at in range(len(positions) + 1)}
        if _has_own_parameters(function, skip, [one.name for one in listed]):
            variants[_UNTYPED] = [Parameter("args", Parameter.VAR_POSITIONAL)]
        self._declared = whole.replace(parameters=variants[0])
        self._variants = {
            supplied: codecs.signature(_stand_in(function, whole, parameters))
            for supplied, parameters in variants.items()
        }
        self._names = {
            supplied: [one.name for one in parameters if one.kind in _POSITIONAL]
            for supplied, parameters in variants.items()
        }
        vars(self).update(vars(self._variants[0]))
        self._codec = Codec(_ByName({at: each._arguments for at, each in self._variants.items()}))

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> bytes:
        fitting: bytes | None = None
        refusals: list[Exception] = []
        for supplied, variant in self._possible(kwargs):
            try:
                blob = variant.encode(args, kwargs, what)
                if supplied or (kwargs and len(args) < len(self._names[0])):
                    blob = pack(plain(blob, what) | {_LAYOUT: [supplied, len(args)]})
                # Under another parameter's annotation, an int might come back as a float.
                if (not supplied and self._complete(args, kwargs)) or (
                    [*map(type, self.decode(blob, what)[0])] == [*map(type, args)]
                ):
                    return blob
                fitting = fitting or blob
            except (EncodingError, TypeError) as refusal:
                refusals.append(refusal)
        if fitting is None:
            raise _likeliest(refusals, self._complete(args, kwargs))
        return fitting

    def decode(self, blob: bytes, what: str) -> _Call:
        blob, supplied, count = _split(blob, what)
        if supplied not in self._variants:
            raise EncodingError(f"{what} was stored for other parameters than it has today.")
        return self._as_made(self._variants[supplied].decode(blob, what), supplied, count)

    def from_plain(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> _Call:
        refusals: list[Exception] = []
        for supplied, variant in self._possible(kwargs):
            try:
                return self._as_made(variant.from_plain(args, kwargs, what), supplied, len(args))
            except (EncodingError, TypeError) as refusal:
                refusals.append(refusal)
        raise _likeliest(refusals, self._complete(args, kwargs))

    def _possible(self, kwargs: Mapping[str, Any]) -> Iterator[tuple[int, Signature]]:
        """The wrapper does not supply a parameter that the caller names."""
        for supplied, variant in self._variants.items():
            if supplied <= 0 or kwargs.keys().isdisjoint(self._names[0][:supplied]):
                yield supplied, variant

    def _complete(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        try:
            self._declared.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def _as_made(self, call: _Call, supplied: int, count: int | None) -> _Call:
        (args, kwargs), names = call, self._names[supplied]
        if count is None or len(args) > len(names):
            return call
        return args[:count], dict(zip(names[count:], args[count:], strict=False)) | kwargs


def _likeliest(refusals: list[Exception], complete: bool) -> Exception:
    """Where parameters are left over, the wrapper supplies the leading ones as a rule."""
    misfits = [refusal for refusal in refusals if isinstance(refusal, EncodingError)]
    return refusals[0] if complete or not misfits else misfits[-1]


def _split(blob: bytes, what: str) -> tuple[bytes, int, int | None]:
    data = plain(blob, what) if _LAYOUT.encode() in blob else None
    if not isinstance(data, dict) or _LAYOUT not in data:
        return blob, 0, None
    supplied, count = data.pop(_LAYOUT)
    return pack(data), supplied, count


def _has_own_parameters(function: object, skip: int, inner: list[str]) -> bool:
    """As a wrapper has that takes an id, and passes on the object that it stands for."""
    for layer in layers(function):
        if inspect.isfunction(layer) and hasattr(layer, "__wrapped__"):
            code = layer.__code__
            if set(code.co_varnames[skip : code.co_argcount]) - set(inner):
                return True
    return False


def _stand_in(function: Any, whole: inspect.Signature, parameters: list[Parameter]) -> Any:
    """A function with these parameters, none of them required, that takes any other keyword."""

    def stand_in() -> None: ...

    lenient = [
        one if one.kind in _VARIADIC or one.default is not one.empty
        else one.replace(default=_SUPPLIED)
        for one in parameters
    ]  # fmt: skip
    if not any(one.kind is one.VAR_KEYWORD for one in lenient):
        lenient.append(Parameter("_regrow_keywords", Parameter.VAR_KEYWORD))
    stand_in.__name__ = getattr(function, "__name__", type(function).__name__)
    vars(stand_in).update(__wrapped__=function, __signature__=whole.replace(parameters=lenient))
    return stand_in
