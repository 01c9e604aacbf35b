"""Steps and bodies under a decorator, which may supply, take or look for any of their arguments.

The annotations are the inner function's, but the wrapper gets each call just as it was made.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any, TypeVar

from regrow.storage.codec import Codec, Codecs, Signature, pack, plain, signature_of
from regrow.storage.codec.signature import _POSITIONAL, _VARIADIC, LAYOUT, Arguments
from regrow.storage.errors import EncodingError

_T = TypeVar("_T")
_UNTYPED = -1  # in place of a number of supplied parameters: the wrapper has parameters of its own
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
    """Whether it is an `async def`, or wraps one."""
    return any(map(_is_async_def, layers(function)))


def may_block(function: object) -> bool:
    """Whether a call of it starts in a plain `def`, as it does under a plain wrapper."""
    outer = (layer for layer in layers(function) if not isinstance(layer, functools.partial))
    return not _is_async_def(next(outer))


def _is_async_def(layer: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (layer, type(layer).__call__)))


def is_wrong_call(function: object, error: BaseException | None) -> bool:
    """Whether `error` is Python's refusal of the arguments that reached `function`."""
    if type(error) is not TypeError:
        return False
    names = (f"{layer.__qualname__}() " for layer in layers(function) if inspect.isfunction(layer))
    return str(error).startswith(tuple(names))


def signature_for(codecs: Codecs, function: Callable[..., Any], skip: int) -> Signature:
    """The signature of a function for which `is_decorated` holds."""
    return codecs.derived((function, skip, LAYOUT), lambda: _Decorated(codecs, function, skip))


class _Decorated(Signature):
    """Stores a call under the inner parameters, less as few of the leading ones as make it fit.

    Where that does not give the call back, `LAYOUT` holds how many were left out, how many
    arguments went by position, and an untyped copy of each of those that came back changed.
    """

    def __init__(self, codecs: Codecs, function: Callable[..., Any], skip: int) -> None:
        whole = signature_of(function)
        listed = list(whole.parameters.values())
        positions = [one for one in listed if one.kind in _POSITIONAL][skip:]
        others = [one for one in listed if one.kind not in _POSITIONAL]
        variants = {at: [*positions[at:], *others] for at in range(len(positions) + 1)}
        if _has_own_parameters(function, skip, [one.name for one in listed]):
            variants[_UNTYPED] = [Parameter("args", Parameter.VAR_POSITIONAL)]
        self._variants = {
            supplied: codecs.signature(_stand_in(function, whole, parameters))
            for supplied, parameters in variants.items()
        }
        self._required = codecs.signature(function, skip)._arguments.required
        self._untyped: Codec = codecs.value(Any)
        vars(self).update(vars(self._variants[0]))

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> bytes:
        supplied, blob = self._fit(Signature.encode, args, kwargs, what)
        back = self._variants[supplied].decode(blob, what)[0]
        copies = [*self._copies(args, back, what)]
        if supplied or copies or len(back) != len(args):
            return pack(plain(blob, what) | {LAYOUT: [supplied, len(args), copies]})
        return blob

    def check(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> None:
        """Only the call itself shows what the wrapper takes."""

    def decode(self, blob: bytes, what: str) -> Arguments:
        variant, count, copies = self._layout(blob, what)
        args, kwargs = _as_made(variant, variant.decode(blob, what), count)
        exact = {at: self._untyped.decode(copy, what) for at, copy in copies}
        return tuple(exact.get(at, value) for at, value in enumerate(args)), kwargs

    def from_plain(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> Arguments:
        supplied, call = self._fit(Signature.from_plain, args, kwargs, what)
        return _as_made(self._variants[supplied], call, len(args))

    def arguments(self, blob: bytes) -> dict[str, Any]:
        return self._layout(blob, "The call")[0].arguments(blob)

    def _fit(
        self, convert: Callable[..., _T], args: Sequence[Any], kwargs: Mapping[str, Any], what: str
    ) -> tuple[int, _T]:
        refusals: list[Exception] = []
        for supplied, variant in self._variants.items():
            # The wrapper does not supply a parameter that the caller names.
            if kwargs.keys().isdisjoint(self._positions[: max(supplied, 0)]):
                try:
                    return supplied, convert(variant, args, kwargs, what)
                except (EncodingError, TypeError) as refusal:
                    refusals.append(refusal)
        # The wrapper is taken to supply only as many as the call leaves without a value.
        given = {*self._positions[: len(args)], *kwargs}
        raise refusals[min(len(self._required - given), len(refusals) - 1)]

    def _copies(self, args: Sequence[Any], back: Sequence[Any], what: str) -> Iterator[list[Any]]:
        """An annotation may be a neighbour's, so it must not turn an int into a float."""
        for at, (given, read) in enumerate(zip(args, back, strict=False)):
            with suppress(EncodingError):  # it fits only an annotation that names its class
                if (copy := self._untyped.encode(given, what)) != self._untyped.encode(read, what):
                    yield [at, copy]

    def _layout(self, blob: bytes, what: str) -> tuple[Signature, int | None, list[Any]]:
        data = plain(blob, what) if LAYOUT.encode() in blob else {}
        supplied, count, copies = data.get(LAYOUT, (0, None, []))
        if supplied not in self._variants:
            raise EncodingError(f"{what} was stored for other parameters than it has today.")
        return self._variants[supplied], count, copies


def _as_made(variant: Signature, call: Arguments, count: int | None) -> Arguments:
    """`call` with only `count` arguments by position."""
    (args, kwargs), names = call, variant._positions
    if count is None or len(args) > len(names):
        return call
    return args[:count], dict(zip(names[count:], args[count:], strict=False)) | kwargs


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
