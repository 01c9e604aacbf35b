"""The codec of a function's arguments, which are stored by parameter name."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from inspect import Parameter
from typing import Any, TypeAlias, get_args, get_origin

from msgspec.structs import astuple

from regrow.storage.codec.compiled.direct import INDIRECT, Direct, direct_call
from regrow.storage.codec.compiler import Compiler
from regrow.storage.codec.containers import Dict, Items
from regrow.storage.codec.fingerprint import Fields, Opaque, fingerprint, made_up
from regrow.storage.codec.scalars import Exact
from regrow.storage.codec.scope import Scope, signature_of
from regrow.storage.codec.shape import MAX_BYTES, Misfit, OverLimit, Room, Shape, brief, locate
from regrow.storage.codec.values import Codec

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]

LAYOUT = "_regrow_call"  # beside the arguments of a decorated function: how the call was made

_MOST_FORMS = 64  # of calls to one function, each of which has its own compiled code
_EMPTY_MAP = 0x80  # msgpack's first byte for a map. One of up to 15 entries adds their number
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _ByParameter(Shape):
    """A dict by parameter name of the arguments that were given. Defaults are not stored."""

    def __init__(self, name: str, parameters: list[Parameter], shapes: dict[str, Shape]) -> None:
        self.name, self._shapes = name, shapes
        self.defaults = {
            one.name: one.default for one in parameters if one.default is not one.empty
        }
        self.required = {
            one.name for one in parameters if one.default is one.empty and one.kind not in _VARIADIC
        }

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        data = {}
        for name, item in value.items():
            try:
                data[name] = self._shapes[name].pack(item, 0, room)
            except Misfit as misfit:
                # A default need not fit, as in `limit: int = None`, since leaving it out says it.
                if isinstance(misfit, OverLimit) or item is not self.defaults.get(name, self):
                    misfit.at(name)
                    raise
            except BaseException as error:
                locate(error, name)
                raise
        return data

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is not dict:
            return self.otherwise(data, loose)
        values = {}
        for name, item in data.items():
            if (shape := self._shapes.get(name)) is None:
                if name == LAYOUT:  # the function has lost its decorator
                    continue
                raise Misfit(f"has an argument {brief(name)} that {self.name} does not take")
            try:
                values[name] = shape.unpack(item, loose)
            except Misfit as misfit:
                if not loose or item is not self.defaults.get(name, self):
                    misfit.at(name)
                    raise
            except BaseException as error:
                locate(error, name)
                raise
        if len(values) < len(self._shapes) and (missing := self.required - values.keys()):
            raise Misfit(f"lacks the argument {min(missing)!r}, which {self.name} requires")
        return values


class Signature:
    """Stores the calls of one function. `result` is the codec of what it returns."""

    result: Codec

    def __init__(self, function: Callable[..., Any], skip: int, compiler: Compiler) -> None:
        whole = signature_of(function)
        listed = list(whole.parameters.values())
        parameters = [
            one for at, one in enumerate(listed) if at >= skip or one.kind not in _POSITIONAL
        ]
        scope = Scope(_written_as(function))
        name = f"{getattr(function, '__name__', type(function).__name__)}()"
        shapes = {one.name: _shape_of(one, compiler, scope) for one in parameters}
        self.result = Codec(compiler.shape(whole.return_annotation, scope))
        self._arguments = _ByParameter(name, parameters, shapes)
        self._codec = Codec(self._arguments)
        self._direct: dict[Any, Direct] = {}
        self._custom_data = compiler.custom_data
        self._signature = whole.replace(parameters=parameters)
        self._parameters = parameters
        self._positions = [one.name for one in parameters if one.kind in _POSITIONAL]
        required = self._arguments.required
        # How many arguments bind by position alone. None do, if a keyword is required.
        self._fewest = len(required) if required <= set(self._positions) else math.inf
        self._keywords = {
            one.name for one in parameters if one.kind not in (*_VARIADIC, one.POSITIONAL_ONLY)
        }

    def encode(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> bytes:
        """A sealed blob of the call. One that does not bind is a `TypeError`."""
        form = (len(args), *kwargs) if kwargs else len(args)
        write = (self._direct.get(form) or self._make_direct(form)).write
        if write and (blob := write(args, kwargs)):
            return blob
        return self._codec.encode(self._bind(args, kwargs, what), what)

    def direct(self, count: int) -> Direct:
        """For a call with `count` arguments and no keywords, which it reads as a Struct."""
        return self._direct.get(count) or self._make_direct(count)

    def check(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> None:
        """Raise `TypeError` if the call does not bind. Its values may be anything."""
        self._bind(args, kwargs, what)

    def decode(self, blob: bytes, what: str) -> Arguments:
        """The `(args, kwargs)` to call the function with."""
        return self.decode_directly(blob) or self._call(self._codec.decode(blob, what))

    def decode_directly(self, blob: bytes) -> Arguments | None:
        """As `decode`, or None where that might run the user's code or raise."""
        try:
            count = blob[4] - _EMPTY_MAP
            if read := (self._direct.get(count) or self._make_direct(count)).read:
                return astuple(read(blob)), {}
        except Exception:
            pass
        return None

    def _make_direct(self, form: Any) -> Direct:
        """`form` is the number of a call's positional arguments, or that and then its keywords."""
        if len(self._direct) >= _MOST_FORMS:
            return INDIRECT
        count, *keywords = form if type(form) is tuple else [form]
        named = {*self._positions[:count], *keywords}
        given = [
            one for one in self._parameters if one.name in named and one.name in self._keywords
        ]
        usual = len(given) == count + len(keywords) and named >= self._arguments.required
        shapes = {one.name: self._arguments._shapes[one.name] for one in given}
        self._direct[form] = direct_call(shapes) if usual else INDIRECT
        return self._direct[form]

    def from_plain(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> Arguments:
        """The `(args, kwargs)` that plain or JSON-shaped arguments describe."""
        return self._call(self._codec.from_plain(self._bind(args, kwargs, what), what))

    def arguments(self, blob: bytes) -> dict[str, Any]:
        """The arguments that were given, by the names of their parameters."""
        values: dict[str, Any] = self._codec.decode(blob, "The call")
        return values

    @property
    def defaults(self) -> Mapping[str, Any]:
        return self._arguments.defaults

    @property
    def required(self) -> Mapping[str, Codec]:
        """The codec of each argument that a call must give."""
        arguments = self._arguments
        return {name: Codec(arguments._shapes[name]) for name in sorted(arguments.required)}

    def data_of(self, name: str, value: object) -> Any:
        """An argument as the plain data that is stored for it."""
        return self._arguments._shapes[name].pack(value, 0, [MAX_BYTES])

    def fingerprint(self, blob: bytes, ignoring: Fields = frozenset()) -> Hashable:
        """Equal for two blobs when their arguments are equal as they decode today."""
        try:
            values = self.arguments(blob)
            marks = {(name, self._mark(name, item, ignoring)) for name, item in values.items()}
            return frozenset(marks - self._default_marks)
        except Exception:
            return "undecodable", bytes(blob)

    def _mark(self, name: str, value: object, ignoring: Fields = frozenset()) -> Any:
        try:
            return fingerprint(value, self._custom_data, ignoring, strict=True)
        except Opaque:  # such as an array, whose `repr` leaves out most of it
            return Opaque, fingerprint(self.data_of(name, value))

    def same(self, earlier: bytes, later: bytes) -> bool:
        """Whether `later` repeats a call that was stored as `earlier`."""
        mark, lacking = self.recorded(earlier)
        return mark == self.fingerprint(later, lacking)

    def recorded(self, blob: bytes) -> tuple[Hashable, Fields]:
        """The fingerprint of a stored call, and the fields that it leaves out.

        Those were added since, and come from a factory, so no later call could repeat them.
        """
        mark, lacking = made_up(self.fingerprint, blob)
        return self.fingerprint(blob, lacking) if lacking else mark, lacking

    @functools.cached_property
    def _default_marks(self) -> set[tuple[str, Hashable]]:
        marks = set()
        for name, default in self._arguments.defaults.items():
            try:
                marks.add((name, self._mark(name, default)))
            except Exception:  # it cannot be stored, so no stored argument is equal to it
                continue
        return marks

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any], what: str) -> dict[str, Any]:
        # inspect's own binding takes longer than all the rest, so it gets only the unusual calls.
        named = dict(zip(self._positions, args))  # noqa: B905  # a keyword doubles its cost
        if not kwargs and len(args) == len(named) and len(args) >= self._fewest:
            return named
        named.update(kwargs)
        if (
            len(named) == len(args) + len(kwargs)
            and kwargs.keys() <= self._keywords
            and named.keys() >= self._arguments.required
        ):
            return {one.name: named[one.name] for one in self._parameters if one.name in named}
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{what}: {self._arguments.name} {error}") from None

    def _call(self, values: dict[str, Any]) -> Arguments:
        if [*values] == self._positions[: len(values)]:
            return (*values.values(),), {}
        if self._keywords.issuperset(values):
            rest = values.copy()
            leading = itertools.takewhile(values.__contains__, self._positions)
            ordered = (*map(rest.pop, leading),)
            return ordered, {
                one.name: rest[one.name] for one in self._parameters if one.name in rest
            }
        # A gap must be filled with its default where an argument after it cannot go by keyword.
        last = max(
            (
                at
                for at, one in enumerate(self._parameters)
                if one.kind in (one.POSITIONAL_ONLY, one.VAR_POSITIONAL) and one.name in values
            ),
            default=-1,
        )
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for at, one in enumerate(self._parameters):
            if one.kind is one.VAR_POSITIONAL:
                args += values.get(one.name, ())
            elif one.kind is one.VAR_KEYWORD:
                kwargs.update(values.get(one.name, {}))
            elif one.kind in _POSITIONAL and (
                at <= last or (at == len(args) and one.name in values)
            ):
                args.append(values.get(one.name, one.default))
            elif one.name in values:
                kwargs[one.name] = values[one.name]
        return tuple(args), kwargs


def _shape_of(parameter: Parameter, compiler: Compiler, scope: Scope) -> Shape:
    annotation = parameter.annotation
    if parameter.kind in _VARIADIC:
        if isinstance(annotation, str) and "Unpack[" in annotation:
            annotation = scope.evaluate(annotation)
        if getattr(get_origin(annotation), "_name", None) == "Unpack":
            return compiler.shape(get_args(annotation)[0], scope)
    shape = compiler.shape(annotation, scope)
    if parameter.kind is parameter.VAR_POSITIONAL:
        return Items(tuple, shape)
    return Dict(dict, Exact(str), shape) if parameter.kind is parameter.VAR_KEYWORD else shape


def _written_as(function: Any) -> Any:
    """The function whose source holds the annotations."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _written_as(function.func)
    if inspect.ismethod(function):
        return _written_as(function.__func__)
    if isinstance(function, type):
        return function
    return function if inspect.isroutine(function) else _written_as(type(function).__call__)
