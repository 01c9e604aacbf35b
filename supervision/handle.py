"""Changing a supervisor's children while it runs."""

from regrow.actors.ambient import is_within
from regrow.actors.errors import Conflict, NotFound
from regrow.actors.node import ENDED, Node, failed_start
from regrow.actors.ref import wait_until
from regrow.actors.units import suggestion
from regrow.storage.errors import DefinitionError
from regrow.supervision.pool import PoolNode
from regrow.supervision.specs import Child, Pool, Service, Supervisor, check_size
from regrow.supervision.starting import started
from regrow.supervision.supervisor import SupervisorNode
from regrow.supervision.tree import add


class SupervisorRef:
    """A handle on a live supervisor or pool, from `runtime.supervisor(path)`.

    Children added here last until the supervisor itself is restarted.
    """

    def __init__(self, node: SupervisorNode) -> None:
        self._node = node

    def __repr__(self) -> str:
        return f"SupervisorRef({self._node.path or '/'!r})"

    async def add(self, child: Child | Service | Supervisor | Pool) -> None:
        """Start `child`, last in order. A start that fails or is cancelled leaves nothing."""
        await add(self._supervisor(), child)

    async def stop(self, name: str) -> None:
        """Drain and stop a child. It is not restarted until `start`."""
        await self._stop(name, forget=False)

    async def start(self, name: str) -> None:
        """Start a child that was stopped, or that finished. A running one is left alone."""
        child = self._child(name)
        self._node.check_open()
        if child.phase is ENDED:
            child.revive()
            starting = self._node.start_by_request(child, forget=False)
            if starting is not None and (error := await started(child, starting)) is not None:
                raise failed_start(child, error)
        elif child.ordered and child.held is None:
            raise Conflict(f"{child.path} is still stopping. Wait for stop() to return.")

    async def remove(self, name: str) -> None:
        """Stop a child if it is running, and free its name."""
        await self._stop(name, forget=True)

    async def resize(self, size: int) -> None:
        """Give a pool `size` workers. Those that go finish their mail first."""
        node = self._node
        node.system.check_loop(repr(self))
        if not isinstance(node, PoolNode):
            raise DefinitionError(f"resize() needs a Pool, and {node.path or '/'} is not one.")
        await node.resize(check_size(size, node.path))

    def _supervisor(self) -> SupervisorNode:
        node = self._node
        node.system.check_loop(repr(self))
        if isinstance(node, PoolNode):
            raise DefinitionError(f"{node.path} is a Pool. Change its workers with resize().")
        return node

    def _child(self, name: str) -> Node:
        node = self._supervisor()
        if (child := node.child(name)) is None:
            near = suggestion(name, node.members)
            raise NotFound(f"{node.path or 'The runtime'} has no child {name!r}.{near}")
        return child

    async def _stop(self, name: str, *, forget: bool) -> None:
        child = self._child(name)
        down = self._node.dismiss(child, forget=forget)
        if down is not None and not is_within(child):
            await wait_until(child, down)
