"""Signals as users declare them."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_args

from regrow.storage.codec import Codec, Codecs, Signature
from regrow.workflows.store.names import check_name

_T = TypeVar("_T")


@functools.lru_cache(maxsize=256)
def sending(kind: Any) -> Callable[..., None]:
    def signal(value: Any, key: str | None) -> None: ...

    signal.__annotations__ = {"value": kind, "key": str | None, "return": None}
    return signal


class Signal(Generic[_T]):
    """A named, typed message to a run, declared as `Signal[Approve | Deny]("decision")`."""

    def __init__(self, name: str) -> None:
        self._name = check_name(name, "signal", self.__class__)

    @property
    def name(self) -> str:
        """What the store and the command line call it."""
        return self._name

    def _type(self) -> Any:
        declared = get_args(getattr(self, "__orig_class__", None))
        return declared[0] if declared else Any

    def _codec(self, codecs: Codecs) -> Codec:
        return codecs.value(self._type())

    def _signature(self, codecs: Codecs) -> Signature:
        """By which a body's sending of it is matched to the journal."""
        return codecs.signature(sending(self._type()))

    def __repr__(self) -> str:
        return f"<signal {self._name}>"
