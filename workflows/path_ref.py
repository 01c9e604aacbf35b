"""A reference that a workflow's body holds, which names an actor by its path alone."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self, TypeVar

from regrow.actors.actor import Exit
from regrow.actors.directory import Directory, class_named
from regrow.actors.durable.address import DurableRef, check_once_key
from regrow.actors.node import SERIALS
from regrow.actors.ref import Ref
from regrow.storage.errors import RegrowError

_A_co = TypeVar("_A_co", covariant=True)


class PathRef(Ref[_A_co]):
    """What `flow.ref` gives. A replay must not depend on who lives at the path today."""

    __slots__ = ("_home", "_class", "_path", "_once", "_made", "_limit")

    def __init__(self, home: Directory, kind: type, path: str, once: str | None = None) -> None:
        self._home = home
        self._class = class_named(kind)
        self._path = "/" + "/".join(filter(None, path.split("/")))
        self._once = once
        self._made = next(SERIALS)
        self._limit = None

    def found(self) -> Ref[Any]:
        ref: Ref[Any] = self._home.ref(self._class, self._path)
        return self._limited(ref if self._once is None else ref.once(self._once))

    @property
    def _node(self) -> Any:
        return _NOWHERE

    @_node.setter
    def _node(self, node: Any) -> None:
        raise AttributeError

    @property
    def path(self) -> str:
        return self._path

    def _address(self) -> tuple[object, str]:
        return self._home, self._path

    def once(self, key: str) -> Self:
        return self._with(check_once_key(key), self._limit)

    def _with_limit(self, limit: float) -> Self:
        return self._with(self._once, limit)

    def _with(self, once: str | None, limit: float | None) -> Self:
        other = type(self)(self._home, self._class, self._path, once)
        other._made, other._limit = self._made, limit
        return other

    def _is_alive(self) -> bool:
        with suppress(RegrowError):
            return self.found().alive
        return False

    def _exit(self, error: BaseException | None) -> Exit:
        return Exit(self._path, error)._numbered(next(SERIALS))

    def _was(self, serial: int) -> bool:
        """One that was made after the body saw the exit can only reach a later actor.

        A replay repeats that order, though not the numbers.
        """
        return self._made < serial or hasattr(self._class, "_regrow_stored")

    def _durable(self) -> DurableRef[Any] | None:
        if getattr(self._class, "_regrow_stored", None) is not None:
            return DurableRef(self._home, "/", self._path, self._class, self._once)
        with suppress(RegrowError):
            if isinstance(found := self.found()._durable(), DurableRef):
                return found
        return None


class _Nowhere:
    """Sends each operation of a `PathRef` down the path that asks the recorder."""

    names: Mapping[object, str] = {}


_NOWHERE = _Nowhere()
