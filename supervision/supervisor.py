"""A live supervisor: it starts its children, hears of their exits, and stops them."""

import asyncio
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from itertools import chain

from regrow.actors.cell import Cell
from regrow.actors.directory import walk
from regrow.actors.errors import ActorCrashed, ActorStopped, Conflict
from regrow.actors.log import safely
from regrow.actors.node import (
    DOWN,
    ENDED,
    RUNNING,
    STARTING,
    STOPPING,
    Latch,
    MaybeError,
    Node,
    Parent,
    SpawnParent,
    failed_start,
    passed,
    when_passed,
)
from regrow.actors.settings import IfExists, Options, check_name
from regrow.actors.system import System
from regrow.actors.units import check_choice
from regrow.actors.waits import fail_hopeless
from regrow.storage.errors import DefinitionError
from regrow.supervision.names import NameLines
from regrow.supervision.policy import Policy, RestartWindow, wants_restart
from regrow.supervision.restart import PendingRestart
from regrow.supervision.specs import check_factory
from regrow.supervision.starting import started


def _cells_of(top: Node) -> list[Cell]:
    return [node for node in (top, *walk(top)) if isinstance(node, Cell)]


class SupervisorNode(SpawnParent):
    """`members` start in order. All that came later stop at once, then the `declared` in reverse.

    A member that has ended, other than a temporary one, stays listed so that it can start again.
    """

    system: System
    role = "supervisor"
    stops_together = False
    forgets_ended = False  # no member stays listed once it has ended
    starting: Latch | None = None
    _starter: asyncio.Task[None] | None = None
    _final = False  # its children are stopping for good

    def __init__(
        self, system: System, parent: Parent | None, name: str, options: Options, policy: Policy
    ) -> None:
        Node.__init__(self, system, parent, name, options)
        self.policy = policy
        self.members: dict[str, Node] = {}
        self.spawned: dict[str, Node] = {}
        self.restarts: dict[Node, PendingRestart] = {}
        self.streaks: dict[Node, tuple[int, float]] = {}  # back-offs in a row, and the last's end
        self._unnamed = 0

    # Made on demand, since each actor that has children has a supervisor.

    @cached_property
    def declared(self) -> dict[Node, None]:
        """What it has after each start."""
        return {}

    @cached_property
    def _in_order(self) -> dict[Node, Collection[Node]]:
        """Who is starting, and who comes after."""
        return {}

    @cached_property
    def window(self) -> RestartWindow:
        return RestartWindow(self.policy, self.system.clock.monotonic)

    @cached_property
    def first_starts(self) -> dict[Node, Latch]:
        """New children whose caller still waits for them, and may yet be cancelled."""
        return {}

    @cached_property
    def _name_lines(self) -> NameLines:
        return NameLines(self)

    def declare(self, children: Iterable[Node]) -> None:
        self.declared = dict.fromkeys(children)
        self.members = {child.name: child for child in self.declared}

    def child(self, name: str) -> Node | None:
        return self.members.get(name) or self.spawned.get(name)

    def children(self) -> Iterable[Node]:
        return chain(self.members.values(), self.spawned.values())

    def has_children(self) -> bool:
        return bool(self.members or self.spawned)

    def holding_up(self, child: Node) -> Node | None:
        if self.phase is DOWN:
            return self.parent.holding_up(self) if isinstance(self.parent, Node) else None
        node = next((each for each, rest in self._in_order.items() if child in rest), None)
        while isinstance(node, SupervisorNode) and node.phase is not STOPPING:
            node = next(iter(node._in_order), None)
        return node

    def keeps_down(self, child: Node) -> bool:
        if self.phase is STOPPING:
            return True
        group_restart = self.restarts.get(self)  # which waits for our own start to end
        return (
            self.phase is STARTING and group_restart is not None and child in group_restart.failed
        )

    def _fail_waits_for(self, child: Node) -> None:
        """Siblings that wait for a child which we keep down would hold us up in turn."""
        for cell in _cells_of(child):
            fail_hopeless(cell)

    def _fail_waits_for_later_ones(self) -> None:
        """Our start is interrupted, and those after us cannot start until we are down."""
        for cell in _cells_of(self):
            for wait in list(cell.waits):
                wait.fail_if_hopeless()

    # Starting

    def start(self) -> Latch | None:
        self.attempt += 1
        self.revive()
        self.window = RestartWindow(self.policy, self.system.clock.monotonic)
        self._enter(STARTING)
        self._final = False
        self.starting = starting = Latch()
        self._starter = self.system.task(self._start_all())
        return starting

    def revive(self) -> None:
        super().revive()
        self.declare(self.declared)
        for child in self.declared:
            if child.phase is ENDED or child.phase is DOWN:
                child.revive()
            if child.held is not self.held:  # it was no member when it would have been released
                child.hold(self.held)

    async def _start_all(self) -> None:
        waiting = dict.fromkeys(self.members.values())
        for child in list(waiting):
            error = await self.start_child(child, waiting) if child.phase is DOWN else None
            del waiting[child]
            if error is not None:
                self._starter = None
                self._go_down(failed_start(child, error), final=False)
                return
        starting, self.starting, self._starter = self.starting, None, None
        self._enter(RUNNING)
        self.emit("restarted" if self.attempt > 1 else "started")
        assert starting is not None
        starting.open()

    async def start_child(self, child: Node, after_it: Collection[Node]) -> MaybeError:
        self._in_order[child] = after_it
        try:
            starting = child.start()
            error = None if starting is None else await starting
        except asyncio.CancelledError:  # nobody else will hear if that start fails
            if starting is not None:
                starting.then(lambda error: self._failed_unawaited(child, error))
            raise
        finally:
            del self._in_order[child]
        return None if child.phase is ENDED else error

    def _failed_unawaited(self, child: Node, error: MaybeError) -> None:
        if error is not None and self.phase is STOPPING and child.phase is DOWN:
            self.exited(child, error)

    def check_open(self, name: str | None = None) -> None:
        if self.phase is not RUNNING and self.phase is not STARTING:
            raise ActorStopped(f"{self.path or 'The runtime'} has stopped, or is stopping.")
        if name is not None and self.child(name) is not None:
            raise Conflict(
                f"The name {self.path}/{name} is taken. Stop or remove that one first, or spawn"
                ' with if_exists="join" or "replace".'
            )

    def spawn(
        self, factory: Callable[[], object], name: str | None, options: Options
    ) -> tuple[Cell, Latch | None]:
        if self.phase is not RUNNING:
            self.check_open()
        if not isinstance(factory, type):
            check_factory(factory, name or "a spawned actor")
        if name is None:
            self._unnamed += 1
            name = f"${self._unnamed}"
        else:
            check_name(name, "A spawned actor")
            self.check_open(name)
        cell = self.spawned[name] = Cell(self.system, self, name, factory, options)
        if (starting := cell.start_new()) is not None:
            starting.then(partial(self._retire_if_failed, cell, False))
        return cell, starting

    def _retire_if_failed(self, child: Node, forget: bool, error: MaybeError) -> None:
        if error is not None:
            self.retire(child, error, forget=forget)

    async def make_way(
        self, factory: Callable[[], object], name: str | None, if_exists: IfExists
    ) -> Node | None:
        check_choice(if_exists, "if_exists", ("raise", "join", "replace"))
        if name is None:
            raise DefinitionError(f'if_exists="{if_exists}" needs a name to look for. Give one.')
        check_name(name, "A spawned actor")
        check_factory(factory, name)  # before anybody is stopped for its sake
        return await self._name_lines.make_way(factory, name, if_exists)

    async def first_start(self, child: Node, starting: Latch) -> MaybeError:
        over = self.first_starts[child] = Latch()
        try:
            return await started(child, starting)
        except BaseException:
            self.dismiss(child, forget=True)
            child.discard(self)
            raise
        finally:
            del self.first_starts[child]
            over.open()

    def start_by_request(self, child: Node, *, forget: bool) -> Latch | None:
        """Start a member. If that fails it ends, and is not tried again."""
        child.hold(None)
        if (starting := child.start()) is not None:
            starting.then(partial(self._retire_if_failed, child, forget))
        return starting

    # Exits

    def exited(self, child: Node, error: BaseException | None) -> None:
        wanted = wants_restart(
            child.options.restart, crashed=error is not None, told_to_stop=child.stop_requested
        )
        if self.phase is STOPPING or self.phase is DOWN:
            if self._final or not wanted or not self._is_declared(child):
                self.retire(child, error)
        elif not wanted:
            self.finished(child, error)
        elif not self._was_about_to_stop(child):
            on_message = not child.take_unprompted() and child.role == "actor"
            self.failed(child, error, on_message=on_message)

    def _was_about_to_stop(self, child: Node) -> bool:
        """Whether a restart would have stopped it anyway, so that its exit is no failure."""
        if child.held is None:
            return False
        restart = self.restarts.get(self._restart_key(child))
        return restart is not None and child in restart.to_start

    def failed(self, child: Node, error: BaseException | None, *, on_message: bool) -> None:
        crashed, told_to_stop = error is not None, child.stop_requested
        if not wants_restart(child.options.restart, crashed=crashed, told_to_stop=told_to_stop):
            self.finished(child, error)
            return
        child.revive()
        key = self._restart_key(child)
        restart = self.restarts.get(key)
        # Failures that the same try will mend count as one.
        if not (restart and restart.failed) and not self.window.allows_another():
            self._give_up(child, error)
            return
        restart = restart or self.restarts.setdefault(key, PendingRestart(self, key))
        restart.add(child, error, on_message=on_message)
        if self.phase is not RUNNING and self.keeps_down(child):
            self._fail_waits_for(child)

    def finished(self, child: Node, error: BaseException | None) -> None:
        """`child` has ended by itself, and is not to be restarted."""
        self.retire(child, error)
        if child.options.significant and self._is_done():
            if self.starting is None:
                self.stop()
            else:  # a stop now would fail the start
                self.starting.then(self._stop_if_started)

    def _stop_if_started(self, error: MaybeError) -> None:
        if error is None:
            self.stop()

    def _restart_key(self, child: Node) -> Node:
        return child if self.policy.strategy == "one_for_one" else self

    def _is_declared(self, child: Node) -> bool:
        return self.members.get(child.name) is child and child in self.declared

    def _is_done(self) -> bool:
        if self.policy.stop_when == "all":
            return all(each.phase is ENDED for each in self.children() if each.options.significant)
        return self.policy.stop_when == "any"

    def retire(self, child: Node, error: BaseException | None, *, forget: bool = False) -> None:
        """End `child`, which is down, for good."""
        name = child.name
        if self.spawned.get(name) is child:
            del self.spawned[name]
        elif self.members.get(name) is child and (
            forget or self.forgets_ended or child.options.restart == "temporary"
        ):
            del self.members[name]
        if self.streaks:
            self.streaks.pop(child, None)
        if self.restarts and (restart := self.restarts.pop(child, None)) is not None:
            restart.task.cancel()
        if child.phase is DOWN:
            child.end(error)

    def dismiss(self, child: Node, *, forget: bool = False) -> Latch | None:
        down = child.stop_by_parent(True)
        when_passed(down, lambda error: self.retire(child, error, forget=forget))
        return down

    def _give_up(self, child: Node, cause: BaseException | None) -> None:
        policy, last = self.policy, "a clean stop" if cause is None else safely(repr, cause)
        error = ActorCrashed(
            f"{self.path} gave up on {child.path}, after {policy.max_restarts} restarts within"
            f" {policy.within:g} s. The last exit: {last}"
        )
        error.__cause__ = cause
        self.emit("gave_up", error=error)
        self._go_down(error, final=False)

    # Stopping

    def hold(self, restart: object) -> None:
        if restart is None and self.phase is STOPPING and not self._final:
            restart = self  # its children that are down will not be back before it is
        self.held = restart
        for child in self.children():
            child.hold(restart)

    def restart_delayed(self, error: BaseException) -> None:
        for child in self.children():
            if child.phase is DOWN:
                child.restart_delayed(error)

    def interrupt(self, error: BaseException) -> None:
        if self.phase is RUNNING or self.phase is STARTING:
            self.emit("crashed", error=error)
            self._go_down(error, final=False)
        if self.phase is STOPPING:
            for child in reversed(list(self.children())):
                child.kill()

    def kill_overdue(self) -> None:
        if self.phase is not DOWN and self.phase is not ENDED:
            self.overdue = True
            self._go_down(None, final=False)
            for child in reversed(list(self.children())):
                child.kill_overdue()

    def _begin_stop(self, drain: bool) -> Latch | None:
        self._go_down(None, final=drain)
        return self.until_down()

    def _go_down(self, error: BaseException | None, *, final: bool) -> None:
        if self.phase is STOPPING:
            self._final |= final
            return
        self._enter(STOPPING)
        self._final = final
        for task in (self._starter, *(restart.task for restart in self.restarts.values())):
            if task is not None:
                task.cancel()
        self._starter = None
        self.restarts.clear()
        self.streaks.clear()
        if self.held is None:
            self.hold(None if final else self)
        if self.starting is not None:
            self._fail_waits_for_later_ones()
        self.system.shutdown_task(self._stop_all(error), self.kill_overdue)
        self.until_down()

    async def _stop_all(self, error: BaseException | None) -> None:
        if self._final:  # nobody must wait for those that will not come back
            for child in list(self.children()):
                if child.phase is DOWN:
                    self.retire(child, child.error)
        together = [
            child for child in self.children() if self.stops_together or child not in self.declared
        ]
        for down in [self._stop_child(child) for child in together]:
            await passed(down)
        for child in reversed(list(self.members.values())):
            await passed(self._stop_child(child))
            self._fail_waits_for(child)
        self._enter(DOWN)
        if self.held is self:
            self.hold(None)
        starting, self.starting = self.starting, None
        self._reach_down(error, starting)

    def _stop_child(self, child: Node) -> Latch | None:
        if not self._is_declared(child):
            return self.dismiss(child, forget=True)
        if self._final and not (self.stop_requested and self.options.restart == "permanent"):
            return self.dismiss(child)
        return child.stop_by_parent(self._final)

    def end(self, error: BaseException | None) -> None:
        for child in reversed(list(self.children())):
            self.retire(child, error)
        super().end(error)
