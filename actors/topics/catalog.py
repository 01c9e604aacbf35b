"""The types of event that a topic or an actor declares, and how each is named and stored."""

import types
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Union, get_args, get_origin

from regrow.actors.interrupt import enter
from regrow.storage.codec import Codecs
from regrow.storage.codec.scope import Scope, signature_of
from regrow.storage.errors import DefinitionError, EncodingError


def members_of(annotation: Any, owner: object = None) -> Iterator[Any]:
    """The members of a union, however it is nested, quoted or aliased."""
    annotation = Scope(owner).evaluate(annotation)
    if type(annotation).__name__ == "TypeAliasType":
        yield from members_of(annotation.__value__, owner)
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from members_of(member, owner)
    else:
        yield annotation


def class_of(member: Any) -> Any:
    if get_origin(member) is Annotated:
        return class_of(get_args(member)[0])
    return get_origin(member) or member


def type_name(member: Any) -> str:
    """A Struct's tag if it has one, so that the class can be renamed."""
    kind = class_of(member)
    tag = getattr(getattr(kind, "__struct_config__", None), "tag", None)
    return str(getattr(kind, "__name__", kind) if tag is None else tag)


def annotation_of(function: Callable[..., object], skip: int, owner: str) -> Any:
    """The annotation of the one parameter that is given the event."""
    signature = signature_of(function)
    try:
        signature.bind(*[None] * (skip + 1))
    except TypeError:
        raise DefinitionError(f"{owner} must take one argument, the event.") from None
    parameters = list(signature.parameters.values())
    annotation = parameters[min(skip, len(parameters) - 1)].annotation
    try:
        return (
            Any if annotation is signature.empty else Scope(written(function)).evaluate(annotation)
        )
    except NameError as error:
        raise DefinitionError(
            f"The annotation of {owner} says which events it takes, and cannot be read: {error}."
        ) from None


def written(function: Any) -> Any:
    """The function behind a partial or a bound method, where quoted names are looked up."""
    inner = getattr(function, "func", None) or getattr(function, "__func__", None)
    return function if inner is None else written(inner)


class Catalog:
    """Each event is stored under its type's name, so types can be added to the union later."""

    def __init__(self, annotation: Any, owner: str) -> None:
        self.annotation = annotation
        self.owner = owner
        self.untyped = annotation in (Any, object)
        self.members: dict[str, Any] = {}
        try:
            members = [] if self.untyped else list(members_of(annotation))
        except NameError as error:
            raise DefinitionError(f"The events of {owner} must not be quoted: {error}.") from None
        for member in members:
            if self.members.setdefault(name := type_name(member), member) != member:
                raise DefinitionError(
                    f"{owner} has two types of event named {name}, and the store knows them by"
                    " name. Rename one, or make it a Struct with a tag of its own."
                )
        self._names = {class_of(member): name for name, member in self.members.items()}

    def name_of(self, payload: object) -> str:
        for kind in type(payload).__mro__:  # the codec refuses a subclass; in memory it will do
            if (name := self._names.get(kind)) is not None:
                return name
        if self.untyped:
            return type(payload).__name__
        if len(self.members) == 1 and not _has_instances(next(iter(self._names))):
            return next(iter(self.members))  # such as a Literal, which its codec checks
        raise EncodingError(
            f"{self.owner} takes {' | '.join(self.members)}, not {type(payload).__name__}."
            " Add that to its type."
        )

    def encode(self, codecs: Codecs, payload: object) -> tuple[str, bytes]:
        name = self.name_of(payload)
        codec = codecs.value(self.members.get(name, Any))
        return name, codec.encode(payload, f"The {name} event of {self.owner}")

    def decode(self, codecs: Codecs, name: str, blob: bytes, position: int) -> Any:
        what = f"Event {position} of {self.owner}"
        if not self.knows(name):
            raise EncodingError(
                f"{what} is a {name}, which is not among its types: {' | '.join(self.members)}."
            )
        return enter(codecs.value(self.members.get(name, Any)).decode, (blob, what), {})

    def knows(self, name: str) -> bool:
        return self.untyped or name in self.members

    def select(self, annotation: Any, function: object, owner: str) -> frozenset[str] | None:
        """The names of the types that `annotation` asks for. None stands for all."""
        asked = list(members_of(annotation, written(function)))
        if Any in asked or object in asked:
            return None
        names: set[str] = set()
        for each in asked:
            found = {name for name, member in self.members.items() if _is_a(member, each)}
            if not found:
                raise DefinitionError(
                    f"{owner} takes {type_name(each)}, and {self.owner} has no such event."
                    f" It has {' | '.join(self.members) or 'no declared type'}."
                )
            names |= found
        return frozenset(names)


def _has_instances(kind: object) -> bool:
    """False where values are of another class, as those of a TypedDict or a Sequence are."""
    return (
        isinstance(kind, type)
        and kind is not float
        and kind.__module__ not in ("typing", "collections.abc", "pathlib")
        and not hasattr(kind, "__required_keys__")
        and not getattr(kind, "_is_protocol", False)
    )


def _is_a(member: Any, asked: Any) -> bool:
    try:
        return member == asked or issubclass(class_of(member), class_of(asked))
    except TypeError:
        return False
