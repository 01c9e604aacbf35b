"""Annotations to shapes."""

import collections
import enum
import inspect
import pathlib
import re
import sys
import types
import typing
from abc import ABC
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Annotated, Any, ForwardRef, Literal, TypeVar, get_args, get_origin

import msgspec

from regrow.storage.codec.compiled.records import unroll
from regrow.storage.codec.containers import Deque, Dict, Items, Row
from regrow.storage.codec.custom import Custom, CustomShape, Dumped, StoredAs
from regrow.storage.codec.models import Adapted, ModelRecord, is_model
from regrow.storage.codec.record_classes import record_class
from regrow.storage.codec.records import Declared, Record
from regrow.storage.codec.scalars import Choice, as_builtin, scalar_shape
from regrow.storage.codec.scope import Scope, own_annotations
from regrow.storage.codec.shape import SCALARS, Misfit, NoneType, Room, Shape, Unstorable
from regrow.storage.codec.subclasses import NO_FIELDS, Abstract, Classes, StandardClasses
from regrow.storage.codec.unions import Union
from regrow.storage.codec.untyped import Untyped

_QUALIFIERS = ("Final", "Required", "NotRequired", "ReadOnly")
_PATTERN = StoredAs(
    tuple[str | bytes, int], lambda one: (one.pattern, one.flags), lambda parts: re.compile(*parts)
)

# What may stand for an abstract collection. Each comes back as the class that it was.
_COLLECTIONS: dict[Any, tuple[type, ...]] = {
    **{cls: (cls,) for cls in (list, set, frozenset, collections.deque)},
    abc.MutableSequence: (list, collections.deque),
    abc.Sequence: (list, tuple, collections.deque),
    abc.MutableSet: (set,),
    abc.Set: (set, frozenset),
    abc.Collection: (list, tuple, set, frozenset, collections.deque),
    abc.Iterable: (list, tuple, set, frozenset, collections.deque),
}
_MAPPINGS: dict[Any, tuple[type, ...]] = {
    **{cls: (cls,) for cls in (dict, collections.OrderedDict, collections.defaultdict)},
    abc.Mapping: (dict, collections.OrderedDict, collections.Counter, collections.defaultdict),
    abc.MutableMapping: (dict, collections.OrderedDict, collections.defaultdict),
}


class Deferred(Shape):
    """An annotation that names itself, or something that does not exist yet."""

    def __init__(self, name: str, find: Callable[[], Shape]) -> None:
        self.name, self._find = name, find
        self._shape: Shape | None = None

    def settled(self) -> Shape:
        if self._shape is None:
            try:
                self._shape = self._find().settled()
            except Exception as error:
                return Unstorable(
                    self.name,
                    f"which cannot be resolved ({type(error).__name__}: {error}). Define or import"
                    " it at the top level of the module, and not under TYPE_CHECKING",
                    unresolved=True,
                )
        return self._shape

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        return self.settled().pack(value, depth, room)

    def unpack(self, data: Any, loose: bool) -> Any:
        return self.settled().unpack(data, loose)


class Constrained(Shape):
    """`Annotated[..., msgspec.Meta(...)]`, whose limits hold on writing too."""

    def __init__(self, inner: Shape, limits: list[msgspec.Meta]) -> None:
        self.name, self.types, self.kinds = inner.name, inner.types, inner.kinds
        self.natural = inner.natural
        self._inner, self._limits = inner, limits

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        data = self._inner.pack(value, depth, room)
        self._check(data if type(data) in (int, float) else as_builtin(value) or value)
        return data

    def unpack(self, data: Any, loose: bool) -> Any:
        value = self._inner.unpack(data, loose)
        self._check(value)
        return value

    def _check(self, value: Any) -> None:
        if isinstance(value, abc.Collection) and not isinstance(value, str | bytes):
            value = list(value)  # only its length is in question
        try:
            if value is not None:
                msgspec.convert(value, Annotated[type(value), *self._limits])
        except (msgspec.ValidationError, TypeError) as error:
            raise Misfit(f"is outside the limits of its annotation: {error}") from None


class Compiler:
    def __init__(self, custom: Mapping[type, Custom]) -> None:
        self._custom = {cls: CustomShape(cls, how) for cls, how in custom.items()}
        self._named: dict[tuple[Any, ...], Shape] = {}
        self._classes = Classes(self._by_class)
        self._any = Untyped(StandardClasses(self._classes))
        # Whoever stores a library's class cannot annotate its fields, so there Any takes more.
        self._any_field = Untyped(self._classes)

    def _by_class(self, cls: type) -> Shape | None:
        known = issubclass(cls, enum.Enum) or is_model(cls) or record_class(cls)
        shape = self.shape(cls, Scope()) if known else None
        return None if isinstance(shape, CustomShape) else shape

    def _untyped(self, scope: Scope) -> Shape:
        return self._any_field if scope.in_record else self._any

    def custom_data(self, value: Any) -> Any:
        """The data of an instance of a custom class, or None for any other value."""
        for shape in self._custom.values():
            if shape.holds(value):
                return shape.pack(value, 0, [2**62])
        return None

    def shape(self, annotation: Any, scope: Scope) -> Shape:
        if annotation is Any or annotation is object or annotation is inspect.Parameter.empty:
            return self._untyped(scope)
        if isinstance(annotation, str | ForwardRef):
            return self._quoted(annotation, scope)
        if isinstance(annotation, TypeVar):
            return scope.variables.get(annotation) or self._unbound(annotation, scope)
        if isinstance(annotation, typing.NewType):
            return self.shape(annotation.__supertype__, Scope(annotation))
        if annotation is typing.LiteralString:
            annotation = str
        origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated:
            if stored := self._stored_as(arguments[0], arguments[1:], scope):
                return stored
            inner = self.shape(arguments[0], scope)
            limits = [note for note in arguments[1:] if isinstance(note, msgspec.Meta)]
            return Constrained(inner.settled(), limits) if limits else inner
        if getattr(origin, "_name", None) in _QUALIFIERS and not isinstance(origin, type):
            return self.shape(arguments[0], scope) if arguments else self._untyped(scope)
        if isinstance(origin, type) and "_regrow_stands_for_argument" in vars(origin):
            return self.shape(arguments[0], scope) if arguments else self._untyped(scope)
        if arguments and _is_mapped(origin):
            return self.shape(arguments[0], scope)
        if origin is typing.Union or origin is types.UnionType:
            return Union([self.shape(member, scope) for member in arguments])
        if origin is Literal:
            return self._literal(arguments)
        if type(origin).__name__ == "TypeAliasType":
            return self._alias(origin, [self.shape(each, scope) for each in arguments], scope)
        if origin is None or isinstance(origin, type):
            if shape := self._class(origin or NoneType, annotation, scope):
                return shape
        return self._unknown(annotation, scope)

    def _stored_as(self, annotation: Any, notes: Iterable[Any], scope: Scope) -> Shape | None:
        if found := [note for note in notes if isinstance(note, StoredAs)]:
            with suppress(NameError):  # a name that is only for type checkers will do
                annotation = scope.evaluate(annotation)
            return Dumped(annotation, found[-1], self.shape(found[-1].kind, scope))
        return None

    def _class(self, cls: type, annotation: Any, scope: Scope) -> Shape | None:
        for base in cls.__mro__:
            if base in self._custom:
                return self._custom[base]
        arguments = get_args(annotation)
        if cls is tuple:
            if arguments[-1:] == (...,) or not hasattr(annotation, "__args__"):
                return Items(
                    tuple, self.shape(arguments[0], scope) if arguments else self._untyped(scope)
                )
            return Row([self.shape(place, scope) for place in arguments])
        given = [self.shape(argument, scope) for argument in arguments]
        first, second, *_ = [*given, *[self._untyped(scope)] * 2]
        if cls in _COLLECTIONS:
            return _one_of(cls, [_collection(each, first) for each in _COLLECTIONS[cls]], given)
        if cls in _MAPPINGS:
            return _one_of(cls, [Dict(each, first, second) for each in _MAPPINGS[cls]], given)
        if cls is collections.Counter:
            return Dict(cls, first, self.shape(int | float, scope))
        if cls is pathlib.Path or cls is pathlib.PurePath:
            paths = dict.fromkeys([type(pathlib.Path()), type(cls())])
            shapes = [shape for path in paths if (shape := scalar_shape(path))]
            shapes[0].name, shapes[0].natural = "Path", cls is pathlib.PurePath
            return _one_of(cls, shapes, [])
        if issubclass(cls, enum.Enum) and (scope.model_config or {}).get("use_enum_values"):
            return self._literal((*(member.value for member in cls), *cls))
        if kind := ModelRecord if is_model(cls) else record_class(cls):
            return self._record(kind, cls, given)
        return scalar_shape(cls)

    def _quoted(self, annotation: str | ForwardRef, scope: Scope) -> Shape:
        text = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        if text not in scope.texts:
            deferred = Deferred(text, lambda: self.shape(scope.evaluate(annotation), scope))
            scope.texts[text] = deferred  # met again only if the annotation names itself
            if not isinstance(shape := deferred.settled(), Unstorable):
                scope.texts[text] = shape
        return scope.texts[text]

    def _alias(self, alias: Any, given: list[Shape], outer: Scope) -> Shape:
        key = (alias, outer.in_record, *given)
        if key not in self._named:
            variables = dict(zip(alias.__type_params__, given, strict=False))
            scope = Scope(alias, variables, outer.in_record)
            name = _subscripted(alias.__name__, given)
            self._named[key] = Deferred(name, lambda: self.shape(alias.__value__, scope))
        return self._named[key]

    def _unbound(self, variable: TypeVar, scope: Scope) -> Shape:
        options = variable.__constraints__ or (variable.__bound__ or Any,)
        shapes = [
            self.shape(option, Scope(variable, in_record=scope.in_record)) for option in options
        ]
        return shapes[0] if len(shapes) == 1 else Union(shapes)

    def _literal(self, values: tuple[Any, ...]) -> Shape:
        name = f"Literal[{', '.join(map(repr, values))}]"
        groups: dict[type | None, list[tuple[Any, Any]]] = {}
        for value in values:
            if type(value) in SCALARS:
                groups.setdefault(None, []).append((value, value))
            elif isinstance(value, enum.Enum):
                data = self.shape(type(value), Scope()).pack(value, 0, [2**62])
                groups.setdefault(type(value), []).append((value, data))
        shapes = [Choice(cls.__name__ if cls else name, pairs) for cls, pairs in groups.items()]
        return shapes[0] if len(shapes) == 1 else Union(shapes, name)

    def _record(self, kind: type[Record], cls: type, given: list[Shape]) -> Shape:
        key = (cls, *given)
        if key not in self._named:
            declare = self._model_fields if kind is ModelRecord else self._fields
            name = _subscripted(cls.__name__, given)
            record = kind(cls, name, lambda: declare(cls, given), self._classes)
            unroll(record)
            self._named[key] = record
        return self._named[key]

    def _fields(self, cls: type, given: list[Shape]) -> dict[str, Declared]:
        """Each annotation of a class and its bases, read where it was written."""
        scopes: dict[type, Scope] = {}
        self._bind(cls, given, scopes)
        declared: dict[str, Declared] = collections.defaultdict(
            lambda: Declared(Any, self._any_field)
        )
        for base in reversed(cls.__mro__):
            scope = scopes.get(base) or Scope(base, in_record=True)
            for name, annotation in own_annotations(base).items():
                shape = self.shape(annotation, scope)
                if issubclass(cls, dict) and not isinstance(shape, Deferred):
                    annotation = scope.evaluate(annotation)
                declared[name] = Declared(annotation, shape)
        return declared

    def _bind(self, cls: type, given: list[Shape], scopes: dict[type, Scope]) -> None:
        variables = dict(zip(getattr(cls, "__parameters__", ()), given, strict=False))
        scope = scopes[cls] = Scope(cls, variables, in_record=True)
        for base in vars(cls).get("__orig_bases__", cls.__bases__):
            origin = get_origin(base) or base
            if isinstance(origin, type) and origin not in (*scopes, object, typing.Generic):
                self._bind(origin, [self.shape(each, scope) for each in get_args(base)], scopes)
                if issubclass(cls, dict):  # a TypedDict copies the annotations of its bases
                    scope.variables = {**scopes[origin].variables, **scope.variables}

    def _model_fields(self, cls: Any, given: list[Shape]) -> dict[str, Declared]:
        if not getattr(cls, "__pydantic_fields__", None):
            return {}
        cls.model_rebuild(raise_errors=False)
        scope = Scope(cls, in_record=True)
        scope.model_config = cls.model_config
        fields = cls.model_fields
        return {
            name: Declared(
                field.annotation,
                self._stored_as(field.annotation, field.metadata, scope)
                or self.shape(field.annotation, scope),
            )
            for name, field in fields.items()
        }

    def _unknown(self, annotation: Any, scope: Scope) -> Shape:
        name = annotation.__name__ if isinstance(annotation, type) else str(annotation)
        module = getattr(annotation, "__module__", None) or ""
        if module == "pydantic.types" and name.endswith(("Datetime", "Date")):
            import datetime

            return self.shape(datetime.date if name.endswith("Date") else datetime.datetime, scope)
        if scope.model_config is not None or module.startswith("pydantic"):
            try:
                return Adapted(annotation, name)
            except Exception:  # pydantic does not know it either
                pass
        cls = get_origin(annotation) or annotation
        if cls is re.Pattern:  # not in a model, where format 1 has it as pydantic writes it
            return Dumped(cls, _PATTERN, self.shape(_PATTERN.kind, scope))
        if isinstance(cls, type) and _is_base_of_records(cls):
            return Abstract(cls, self._classes)
        return Unstorable(name, NO_FIELDS)


def _is_mapped(origin: Any) -> bool:
    """SQLAlchemy's `Mapped[int]` is an int on a row."""
    return origin is getattr(sys.modules.get("sqlalchemy.orm"), "Mapped", None)


def _is_base_of_records(cls: type) -> bool:
    if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return False
    subclasses: list[type] = type.__subclasses__(cls)
    return ABC in cls.__mro__ or any(
        is_model(each) or record_class(each) or _is_base_of_records(each) for each in subclasses
    )


def _collection(cls: type, item: Shape) -> Shape:
    return Deque(item) if cls is collections.deque else Items(cls, item)


def _one_of(cls: type, shapes: list[Shape], given: list[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else Union(shapes, _subscripted(cls.__name__, given))


def _subscripted(name: str, given: list[Shape]) -> str:
    return f"{name}[{', '.join(shape.name for shape in given)}]" if given else name
