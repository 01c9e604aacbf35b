"""One runtime's compiled annotations."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, TypeVar

from regrow.storage.codec.compiler import Compiler
from regrow.storage.codec.custom import Custom
from regrow.storage.codec.scope import Scope
from regrow.storage.codec.signature import Signature
from regrow.storage.codec.values import Codec

# Functions and classes made on the fly would otherwise be kept for as long as the runtime.
_MOST_CACHED = 4096

_Made = TypeVar("_Made")


class Codecs:
    """Makes and caches codecs. `custom` adds classes, and Protocols, to those that it knows."""

    def __init__(self, custom: Mapping[type, Custom] = MappingProxyType({})) -> None:
        self._compiler = Compiler(custom)
        self._values: dict[Any, Codec] = {}
        self._signatures: dict[Any, Signature] = {}

    def value(self, annotation: Any = Any, owner: Any = None) -> Codec:
        """The codec of `annotation`. Quoted names are looked up where `owner` was defined."""
        return self._cached(
            self._values,
            (annotation, owner),
            lambda: Codec(self._compiler.shape(annotation, Scope(owner))),
        )

    def signature(self, function: Callable[..., Any], skip: int = 0) -> Signature:
        """The codec of the calls of `function`, less its first `skip` parameters."""
        try:
            return self._signatures[function, skip]  # twice for each step, so spare it the rest
        except (KeyError, TypeError):
            make = partial(Signature, function, skip, self._compiler)
        return self._cached(self._signatures, (function, skip), make)

    def derived(self, key: object, make: Callable[[], Signature]) -> Signature:
        """Cache a signature built elsewhere. Kept there, it would keep its whole runtime alive."""
        return self._cached(self._signatures, key, make)

    @staticmethod
    def _cached(cache: dict[Any, _Made], key: Any, make: Callable[[], _Made]) -> _Made:
        try:
            return cache[key]
        except TypeError:  # unhashable, as Annotated[int, []] is
            return make()
        except KeyError:
            if len(cache) >= _MOST_CACHED:
                cache.clear()
        made = cache[key] = make()
        return made
