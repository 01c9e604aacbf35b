"""What a Runtime, a Context and a Flow can all look up."""

from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from regrow.actors.actor import Actor, DurableActor
from regrow.actors.errors import NotFound
from regrow.actors.node import Node
from regrow.actors.ref import Ref
from regrow.actors.units import suggestion
from regrow.storage.errors import DefinitionError

if TYPE_CHECKING:
    from regrow.actors.durable.residents import Residents
    from regrow.actors.system import System
    from regrow.actors.topics.ref import TopicRef
    from regrow.actors.topics.topic import Topic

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

    def _residents(self, wanted_by: str) -> "Residents":
        residents = self._open_system().residents
        if residents is None:
            raise DefinitionError(
                f'{wanted_by} is durable, and this runtime has no store. Pass store="app.db"'
                ' to Runtime, or store=":memory:" in a test.'
            )
        return residents

    def ref(self, kind: type[_A], path: str) -> Ref[_A]:
        """The actor or pool at `path`, such as `/supervisor/child`. Raises `NotFound`."""
        if not isinstance(path, str):
            raise TypeError(f'The path is {path!r}. Give the class first: ref(Till, "/shop/till").')
        node = find(self._open_system(), path)
        actual = None if kind is Actor else node.receiver()
        if actual and not getattr(kind, "_is_protocol", False) and not issubclass(actual, kind):
            raise TypeError(f"{node.path} is a {actual.__name__}, not a {kind.__name__}.")
        return Ref(node)

    def entity(self, kind: type[_D], key: str) -> Ref[_D]:
        """The durable actor of class `kind` under `key`. It loads on its first message."""
        return self._home().entity(kind, key)

    def run(self, workflow: Runnable[_H], id: str | None = None) -> _H:
        """A handle on the run `id` of `workflow`, or on a new one. Making it touches nothing."""
        return self._home().run(workflow, id)

    def topic(self, topic: "Topic[_H]") -> "TopicRef[_H]":
        """A handle by which to publish to `topic`, read it, and manage its subscriptions."""
        from regrow.actors.topics.ref import TopicRef  # which needs a Context, and so this class

        return TopicRef(self._home(), topic)


def walk(root: Node) -> list[Node]:
    """Every node below `root`, parents first."""
    found: list[Node] = []
    waiting = list(root.children())[::-1]
    while waiting:
        found.append(node := waiting.pop())
        waiting += list(node.children())[::-1]
    return found


def find(system: "System", path: str) -> Node:
    node = system.find(path)
    if node is None:
        paths = [each.path for each in walk(system.root)[:1000]]
        # A path that leaves out its supervisors is not close to the right one in spelling.
        longer = next(
            (each for each in paths if each.endswith(f"/{path}".replace("//", "/"))), None
        )
        near = f" Did you mean {longer!r}?" if longer else suggestion(path, paths)
        raise NotFound(f"Nothing lives at {path!r}.{near}")
    return node
