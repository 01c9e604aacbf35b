"""The declarations that a supervision tree is built from. They are checked as they are made."""

import inspect
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Literal, TypeAlias, Unpack

from regrow.actors.actor import Actor
from regrow.actors.policies import Backoff
from regrow.actors.settings import ActorOptions, ChildOptions, Options, check_name
from regrow.actors.units import Duration, check_choice, check_type, positive_seconds, whole
from regrow.storage.errors import DefinitionError
from regrow.supervision.policy import Policy, Strategy

LARGEST_POOL = 10_000


def check_factory(factory: object, owner: str) -> None:
    if not callable(factory) or inspect.iscoroutinefunction(factory):
        raise DefinitionError(
            f"The factory of {owner} is {factory!r}. Give an Actor class, or a plain function that"
            " returns a new instance, such as `lambda: Worker(url)`."
        )


class Child:
    """An actor under a supervisor. `factory` makes a new instance for each start."""

    def __init__(
        self, name: str, factory: Callable[[], Actor], **options: Unpack[ActorOptions]
    ) -> None:
        check_name(name, "A Child")
        check_factory(factory, f"Child {name!r}")
        self.name = name
        self._factory = factory
        self._options = Options.parse(f"Child {name!r}", options, ActorOptions, "permanent")


class Service:
    """A long-running coroutine, supervised like an actor. Stopping it cancels `main`."""

    def __init__(
        self, name: str, main: Callable[[], Awaitable[object]], **options: Unpack[ChildOptions]
    ) -> None:
        check_name(name, "A Service")
        if not callable(main):
            if inspect.iscoroutine(main):
                main.close()
            raise DefinitionError(
                f"Service {name!r} was given {main!r}. Give the function itself, so that it can be"
                " called again for each restart."
            )
        if inspect.isasyncgenfunction(main):
            raise DefinitionError(
                f"Service {name!r} was given a function with a `yield`. Give an `async def` that"
                " loops over it."
            )
        self.name = name
        self._main = main
        self._options = Options.parse(f"Service {name!r}", options, ChildOptions, "permanent")


class Pool:
    """`size` supervised workers behind one address. A worker's mail outlives its crash.

    `route` picks the worker for each message. With `"hash"`, equal keys go to the same worker, and
    few of them move on a resize. The key is the message's first argument, or what `key` returns
    when given the message's arguments. The options apply to each worker.
    """

    def __init__(
        self,
        name: str,
        factory: Callable[[], Actor],
        *,
        size: int,
        route: Literal["least_busy", "round_robin", "hash"] = "least_busy",
        key: Callable[..., Hashable] | None = None,
        **options: Unpack[ActorOptions],
    ) -> None:
        owner = f"Pool {name!r}"
        check_name(name, "A Pool")
        check_factory(factory, owner)
        check_choice(route, f"The route of {owner}", ("least_busy", "round_robin", "hash"))
        if key is not None and route != "hash":
            raise DefinitionError(f'{owner} has a key, which only route="hash" uses.')
        self.name = name
        self._factory = factory
        self._size = check_size(size, owner)
        self._route = route
        self._key = key
        given = Options.parse(owner, options, ActorOptions, "permanent")
        self._options = Options(given.restart, None, given.significant)
        self._worker = Options("permanent", given.shutdown, False, given.overrides)


def check_size(size: int, owner: str) -> int:
    if whole(size, f"The size of {owner}") > LARGEST_POOL:
        raise DefinitionError(f"The size of {owner} is {size}. The most is {LARGEST_POOL:,}.")
    return size


class Supervisor:
    """Starts its children in order, restarts them by `strategy`, and stops them in reverse.

    After `max_restarts` restarts `within` a sliding window it gives up, which is a crash to its own
    parent. With `stop_when` it stops once any, or all, of its `significant` children have ended by
    themselves. Its own `shutdown` is unlimited by default.
    """

    def __init__(
        self,
        name: str,
        *children: "Child | Service | Supervisor | Pool",
        strategy: Strategy = "one_for_one",
        max_restarts: int | None = 3,
        within: Duration = 5.0,
        backoff: Backoff | None = None,
        stop_when: Literal["any", "all"] | None = None,
        **options: Unpack[ChildOptions],
    ) -> None:
        owner = f"Supervisor {name!r}"
        check_name(name, "A Supervisor")
        check_choice(
            strategy, f"The strategy of {owner}", ("one_for_one", "one_for_all", "rest_for_one")
        )
        if max_restarts is not None:
            whole(max_restarts, f"The max_restarts of {owner}", 0)
        if backoff is not None:
            check_type(backoff, f"The backoff of {owner}", Backoff)
        if stop_when is not None:
            check_choice(stop_when, f"The stop_when of {owner}", ("any", "all"))
        window = positive_seconds(within, f"The `within` of {owner}")
        self.name = name
        self._policy = Policy(strategy, max_restarts, window, backoff, stop_when)
        self._children = check_children(children, owner)
        self._options = Options.parse(owner, options, ChildOptions, "permanent", None)


Spec: TypeAlias = Child | Service | Supervisor | Pool


def check_children(children: Sequence[Spec], owner: str) -> Sequence[Spec]:
    names: set[str] = set()
    for child in children:
        if not isinstance(child, Spec):
            raise DefinitionError(
                f"{owner} was given {child!r}. A child is a Child(name, factory), a Service, a Pool"
                " or a Supervisor. Anything else goes by keyword, as in Runtime(store=...)."
            )
        if child.name in names:
            raise DefinitionError(f"{owner} has two children named {child.name!r}.")
        if child._options.significant and child._options.restart == "permanent":
            raise DefinitionError(
                f"{child.name!r} is significant, but a permanent child never ends by itself."
                ' Give it restart="transient" or "temporary".'
            )
        names.add(child.name)
    return children
