"""Subscriptions as users declare them."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, get_args, get_origin

from regrow.actors.policies import Budget
from regrow.actors.topics.catalog import annotation_of, written
from regrow.actors.topics.topic import Event, Start, Topic, check_start, check_topic
from regrow.actors.units import Duration, check_type
from regrow.storage.errors import DefinitionError
from regrow.storage.table import check_text
from regrow.supervision.specs import Child
from regrow.workflows.specs import Retry
from regrow.workflows.subscriptions.subscriber import Subscriber, Terms

_T = TypeVar("_T")


class Subscription(Child):
    """A supervised reader of a durable topic, which calls `handler` with each event in order.

    The handler's annotation picks the types, as `event: Event[Paid | Refunded]` does, and `where`
    picks among their payloads. Each call is a transaction, as a durable actor's message is: what it
    tells durable actors, starts, signals or publishes through `context()` commits with the
    subscription's position, and so takes effect exactly once. All else happens at least once.

    A call that fails, or overruns `budget`, is repeated as `retry` says. After that, or at once for
    a `Rejected`, the event becomes a stored dead letter and the next is handled. A
    `CircuitOpen` is no fault of the event's, so it only makes the subscription wait.

    Its position is stored under `name`. `start` counts only the first time: `"beginning"`, `"end"`,
    an event's position or a time. Of several processes, one runs it.
    """

    def __init__(
        self,
        name: str,
        topic: Topic[Any],
        handler: Callable[[Event[_T]], Awaitable[object]],
        *,
        where: Callable[[_T], bool] | None = None,
        start: Start = "beginning",
        retry: Retry = Retry(),  # noqa: B008
        budget: Budget = Budget(),  # noqa: B008
        shutdown: Duration = 5.0,
    ) -> None:
        owner = f"Subscription {name!r}"
        check_text(name, "A subscription's name", 255)
        check_topic(topic, owner, durable=True)
        check_start(start, f"The start of {owner}")
        check_type(retry, f"The retry of {owner}", Retry)
        if where is not None and (not callable(where) or inspect.iscoroutinefunction(where)):
            raise DefinitionError(f"The `where` of {owner} is {where!r}. Give a plain function.")
        types = _types_for(handler, topic, f"The handler of {owner}")
        terms = Terms(name, topic, handler, types, where, start, retry)
        super().__init__(name, partial(Subscriber, terms), budget=budget, shutdown=shutdown)


def _types_for(handler: Any, topic: Topic[Any], owner: str) -> frozenset[str] | None:
    if not callable(handler) or (
        inspect.isfunction(function := written(handler))
        and function.__name__ != "<lambda>"
        and not inspect.iscoroutinefunction(function)
    ):
        raise DefinitionError(f"{owner} is {handler!r}. Give an `async def` that takes the event.")
    annotation = annotation_of(handler, 0, owner)
    if annotation in (Any, object, Event):
        return None
    if get_origin(annotation) is not Event:
        shown = getattr(annotation, "__name__", annotation)
        raise DefinitionError(f"{owner} is given an Event. Annotate it as Event[{shown}].")
    return topic._catalog.select(get_args(annotation)[0], handler, owner)
