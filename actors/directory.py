"""What a Runtime, a Context and a Flow can all look up."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack, get_origin

from regrow.actors.actor import Actor, DurableActor
from regrow.actors.ambient import current
from regrow.actors.calls import is_redefinition, redefined
from regrow.actors.errors import NotFound
from regrow.actors.node import Node
from regrow.actors.policies import Limit
from regrow.actors.ref import Ref
from regrow.actors.settings import RunOptions
from regrow.actors.topics.ref import TopicRef
from regrow.actors.topics.topic import Topic
from regrow.actors.units import suggestion
from regrow.storage.errors import DefinitionError

if TYPE_CHECKING:
    from regrow.actors.system import DurabilityProvider, System

_A = TypeVar("_A")
_D = TypeVar("_D", bound=DurableActor[Any])
_H = TypeVar("_H")
_H_co = TypeVar("_H_co", covariant=True)


class Runnable(Protocol[_H_co]):
    """A `Workflow`, whose handle is a `Run`. Both belong to a higher layer."""

    def _handle_type(self) -> _H_co: ...


class Directory:
    """The `Runtime` is the real one. Others pass each call on to it."""

    __slots__ = ()

    def _home(self) -> "Directory":
        raise NotImplementedError

    def _open_system(self) -> "System":
        return self._home()._open_system()

    def _acquire(self, limit: Limit, group: str | None) -> AbstractAsyncContextManager[None]:
        return self._home()._acquire(limit, group)

    def _services(self, wanted_by: str) -> "DurabilityProvider":
        services = self._open_system().services
        if services is None:
            raise DefinitionError(
                f'{wanted_by} is durable, and this runtime has no store. Pass store="app.db"'
                ' to Runtime, or store=":memory:" in a test.'
            )
        return services

    # Not `type[_A]`, for which mypy takes no Protocol and no abstract class.
    def ref(self, kind: Callable[..., _A], path: str) -> Ref[_A]:
        """The actor or pool at `path`, such as `/supervisor/child`. Raises `NotFound`."""
        if not isinstance(path, str):
            raise TypeError(f'The path is {path!r}. Give the class first: ref(Till, "/shop/till").')
        wanted = class_named(kind)
        node = find(self._open_system(), path)
        actual = None if wanted is Actor else node.receiver()
        if actual and not getattr(wanted, "_is_protocol", False) and not issubclass(actual, wanted):
            if any(is_redefinition(each, wanted) for each in actual.__mro__):
                raise TypeError(f"{node.path} is of an earlier definition. {redefined(wanted)}")
            names = [each.__name__ for each in (actual, wanted)]
            if names[0] == names[1]:
                names = [f"{each.__module__}.{each.__qualname__}" for each in (actual, wanted)]
            raise TypeError(f"{node.path} is a {names[0]}, not a {names[1]}.")
        return Ref(node)

    def entity(self, kind: type[_D], key: str) -> Ref[_D]:
        """The durable actor of class `kind` under `key`. It loads on its first message."""
        return self._home().entity(kind, key)

    def run(
        self, workflow: Runnable[_H], id: str | None = None, **options: Unpack[RunOptions]
    ) -> _H:
        """A handle on the run `id` of `workflow`, or on a new one. Making it touches nothing."""
        return self._home().run(workflow, id, **options)

    def topic(self, topic: Topic[_H]) -> TopicRef[_H]:
        """A handle by which to publish to `topic`, read it, and manage its subscriptions."""
        return self._home().topic(topic)


def class_named(kind: object) -> type:
    """The class that `ref` was given, without its type arguments."""
    found = get_origin(kind) or kind
    if not isinstance(found, type):
        raise TypeError(f"ref() was given {kind!r}. Give the actor's class, or a Protocol.")
    return found


def walk(root: Node) -> list[Node]:
    """Every node below `root`, parents first."""
    found: list[Node] = []
    waiting = list(root.children())[::-1]
    while waiting:
        found.append(node := waiting.pop())
        waiting += list(node.children())[::-1]
    return found


def _find_near_caller(system: "System", path: str) -> Node | None:
    """Entities and steps are not below the root, yet must find what they have started."""
    sender = current.get()
    above: object = sender._cell if sender is not None else None
    while isinstance(above, Node) and not path.startswith(f"{above.path}/"):
        above = above.parent
    if not isinstance(above, Node) or above.system is not system:
        return None
    node: Node | None = above
    for name in filter(None, path.removeprefix(above.path).split("/")):
        node = node and node.child(name)
    return node


def find(system: "System", path: str) -> Node:
    node = system.find(path) or _find_near_caller(system, path)
    if node is None:
        paths = [each.path for each in walk(system.root)[:1000]]
        # A path that leaves out its supervisors is not close to the right one in spelling.
        longer = next(
            (each for each in paths if each.endswith(f"/{path}".replace("//", "/"))), None
        )
        near = f" Did you mean {longer!r}?" if longer else suggestion(path, paths)
        raise NotFound(f"Nothing lives at {path!r}.{near}")
    return node
