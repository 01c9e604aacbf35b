"""Whether a runtime is alive, and fit for work. It is read from memory, and waits for nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from regrow.actors.node import DOWN, ENDED, Node
from regrow.storage.errors import DefinitionError
from regrow.supervision.specs import Pool, Spec, Supervisor

if TYPE_CHECKING:
    from regrow.runtime.assembly import Assembly


@dataclass(frozen=True)
class Health:
    """What `Runtime.health` found.

    `live` is false when only a new process would help: the runtime is not open. `ready` is true
    when it is running, its store works if it has one, and no background task of its own has failed.
    `problems` says in sentences what is wrong. It includes declared children that are down, and
    schedules that wait for a clock which was set back. Those change neither.
    """

    status: Literal["starting", "running", "stopping", "closed"]
    live: bool
    ready: bool
    problems: tuple[str, ...] = ()


def examine(assembly: "Assembly | None") -> Health:
    if assembly is None or assembly.system.closed or assembly.system.loop.is_closed():
        return Health("closed", False, False, ("The runtime is not open.",))
    system = assembly.system
    try:
        system.check_process("This check")
    except DefinitionError as error:
        return Health("closed", False, False, (str(error),))
    if system.closing:
        return Health("stopping", True, False)
    problems = system.lost_tasks.problems()
    if (services := assembly.services) is not None:
        writer = services.writer
        problems += writer.lost_tasks.problems()
        if (failure := writer.failure or writer.retry.refusal) is not None:
            problems.append(str(failure))
        elif writer.halted:
            problems.append("The store's Tasks were cancelled, so nothing can be committed.")
        elif assembly.opened and not services.router.client and not services.router.active():
            problems.append(
                "This process has lost its membership of the store, and is joining again."
            )
    if not assembly.opened:
        return Health("starting", True, False, tuple(problems))
    ready = not problems
    for check in system.health_checks:
        problems += check()
    for node in _declared(assembly.root, assembly.plan.children):
        delayed_by = getattr(node, "restart_error", None)
        if (cause := node.error if node.phase in (DOWN, ENDED) else delayed_by) is not None:
            # The error's own text may hold users' data, and a probe's answer is often public.
            problems.append(f"{node.path} is down: {type(cause).__name__}.")
    return Health("running", True, ready, tuple(problems))


def _declared(parent: Node, specs: Iterable[Spec]) -> Iterator[Node]:
    """Spawned actors and entities are left out: there may be millions."""
    for spec in specs:
        if (node := parent.child(spec.name)) is not None:
            yield node
            if isinstance(spec, Supervisor):
                yield from _declared(node, spec._children)
            elif isinstance(spec, Pool):
                yield from list(node.children())
