"""A step's `match`: what the journal keeps of a call in place of its arguments."""

from collections.abc import Callable, Hashable
from inspect import Parameter
from typing import Any

from regrow.actors.interrupt import enter
from regrow.storage.codec import Codec, Signature, pack, signature_of
from regrow.storage.codec.fingerprint import fingerprint
from regrow.storage.codec.signature import _POSITIONAL, _VARIADIC, Arguments
from regrow.storage.codec.untyped import PLAIN
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.workflows.decorated import is_async, is_decorated

# The one key of such a call's stored arguments, and its mark, since no parameter has this name.
MATCH = "(match)"

_CODEC = Codec(PLAIN)
_SEAL = 4  # bytes, at the start of each blob
_START = pack({MATCH: None})[_SEAL:-1]


def is_marked(arguments: bytes | None) -> bool:
    return arguments is not None and arguments.startswith(_START, _SEAL)


def kept_value(arguments: bytes) -> Any:
    """What `match` returned for a call that is marked."""
    return _CODEC.decode(arguments, "A call")[MATCH]


def kept_fingerprint(arguments: bytes) -> Hashable:
    try:
        mark: Hashable = fingerprint(kept_value(arguments))
    except EncodingError:
        return "undecodable", arguments
    return mark


class Unstored:
    """The arguments of one call under `match`. Only the body has them, and each replay anew."""

    __slots__ = ("_call", "_signature", "_what", "_copy")

    def __init__(self, call: Arguments, signature: Signature, what: str, *, shared: bool) -> None:
        self._call, self._signature, self._what = call, signature, what
        self._copy = None if shared else signature.encode(*call, what)

    def keep(self, match: Callable[..., object]) -> bytes:
        """What is stored in their place."""
        self._signature.check(*self._call, self._what)
        value = enter(match, *self._call)
        try:
            return _CODEC.encode({MATCH: value}, self._what)
        except EncodingError as error:
            problem = str(error).partition(", but with no annotation")[0].rstrip(".")
            raise EncodingError(
                f"{problem}. Have `match` return a little plain data, such as a count or a digest."
            ) from None

    def encoded(self) -> bytes | None:
        """As a call without `match` would be stored, if it could be."""
        try:
            return self._copy or self._signature.encode(*self._call, self._what)
        except (EncodingError, TypeError):
            return None

    def for_attempt(self) -> Arguments:
        if self._copy is None:
            return self._call
        return enter(self._signature.decode, (self._copy, self._what), {})


def check_match(match: object, function: Callable[..., Any], skip: int, owner: str) -> None:
    """Refuse a `match` that does not take the calls of `function`, less `skip` parameters."""
    if not callable(match) or is_async(match):
        raise DefinitionError(
            f"{owner}: match is {match!r}. Give a plain function of the step's arguments."
        )
    try:
        taken = signature_of(match)
    except (TypeError, ValueError):  # a built-in function
        return
    parameters = list(signature_of(function).parameters.values())[skip:]

    def takes(given: list[Parameter]) -> bool:
        args = [None for one in given if one.kind in _POSITIONAL]
        kwargs = {one.name: None for one in given if one.kind is one.KEYWORD_ONLY}
        open_ended = any(one.kind in _VARIADIC for one in parameters)
        try:
            (taken.bind_partial if open_ended else taken.bind)(*args, **kwargs)
        except TypeError:
            return False
        return True

    # A decorator may supply some of the first.
    for supplied in range(len(parameters) + 1 if is_decorated(function) else 1):
        given = parameters[supplied:]
        if takes(given) and takes([one for one in given if one.default is one.empty]):
            return
    wanted = signature_of(function).replace(
        parameters=[one.replace(annotation=one.empty) for one in parameters],
        return_annotation=Parameter.empty,
    )
    raise DefinitionError(
        f"{owner}: match takes {taken}, and the step takes {wanted}. It is called as the step is, "
        "so give it the same parameters and defaults, or end them with *args and **kwargs."
    )
