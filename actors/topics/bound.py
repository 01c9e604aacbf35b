"""The `TopicRef` of a runtime."""

from functools import partial
from typing import Any, TypeVar

from regrow.actors.ambient import current_transaction, recorder
from regrow.actors.compat import running_loop
from regrow.actors.context import cooperate
from regrow.actors.directory import Directory
from regrow.actors.durable.address import services_of
from regrow.actors.durable.archive import check_page
from regrow.actors.durable.services import DurableServices
from regrow.actors.errors import Conflict, NotFound
from regrow.actors.system import System
from regrow.actors.topics.audience import Audience
from regrow.actors.topics.feed import Feed
from regrow.actors.topics.ref import TopicRef
from regrow.actors.topics.topic import (
    Event,
    Start,
    Topic,
    check_event_key,
    check_start,
    check_topic,
)
from regrow.actors.units import suggestion, whole
from regrow.storage.codec import pack
from regrow.storage.errors import DefinitionError
from regrow.storage.table import Condition, Query
from regrow.storage.tables.topics import EVENTS, SUBSCRIPTIONS, SubscriptionRow

_T = TypeVar("_T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


def address_of(topic: str, subscription: str) -> str:
    """Where a subscription takes its mail. Its place in the tree may change without harm."""
    return f"/@{topic}/{subscription}"


def broadcast(system: System, topic: str, type: str, payload: object, key: str | None) -> None:
    """Publish to a topic in memory."""
    if (audience := system.audiences.get((topic, False))) is not None:
        audience.broadcast(type, payload, key)


class BoundTopic(TopicRef[_T]):
    __slots__ = ("_home", "_topic")

    def __init__(self, home: Directory, topic: Topic[_T]) -> None:
        check_topic(topic, "topic()")
        self._home = home
        self._topic = topic

    def __repr__(self) -> str:
        return f"TopicRef({self._topic.name!r})"

    async def publish(self, payload: _T, *, key: str | None = None) -> None:
        check_event_key(key, "publish()")
        if (body := recorder.get()) is not None:
            return await body.publish(self._topic, payload, key)
        topic, transaction = self._topic, current_transaction()
        system = self._home._open_system()
        if running_loop() is not system.loop:
            system.check_loop(repr(self))
        if not topic._durable:
            type = topic._catalog.name_of(payload)
            tell = partial(broadcast, system, topic.name, type, payload, key)
            if transaction is not None:
                return transaction.after_commit(partial(system.carrying().run, tell))
            tell()
            return await cooperate()
        services = services_of(self._home, f"Topic {topic.name!r}")
        log, writer = services.log, services.writer
        event = log.event(topic.name, *topic._catalog.encode(services.codecs, payload), key)
        if transaction is not None:
            return transaction.write(partial(log.append, topic._row, event))
        while writer.crowded:
            await writer.committed()
        log.append(topic._row, event)
        await writer.committed()

    def _audience(self) -> Audience:
        name, durable = self._topic.name, self._topic._durable
        audiences = self._home._open_system().audiences
        if (name, durable) not in audiences:
            audiences[name, durable] = (
                Feed(self._stored("ctx.subscribe()"), name) if durable else Audience()
            )
        return audiences[name, durable]

    async def read(self, *, after: int = 0, limit: int = 1_000) -> list[Event[_T]]:
        services, topic = self._stored("read()"), self._topic
        after = min(whole(after, "`after`", 0), 2**63 - 1)
        rows = await services.log.read(topic.name, after, check_page(limit))
        return [topic._event(services.codecs, row) for row in rows]

    async def subscriptions(self) -> dict[str, int]:
        writer, unread = self._stored("subscriptions()").writer, {}
        for topic, name, position, _ in await self._positions():
            later: list[Condition] = [("topic", "=", topic), ("position", ">", position)]
            unread[name] = (await writer.count(Query(EVENTS, later)))[()]
        return unread

    async def drain(self) -> None:
        services = self._stored("drain()")
        end, pause = await services.log.position_of(self._topic.name, "end"), _FIRST_PAUSE
        while any(each.position < end for each in await self._positions()):
            await services.system.clock.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    async def seek(self, subscription: str, start: Start) -> None:
        check_start(start, "The start of seek()")
        services, topic = self._stored("seek()"), self._topic.name
        await self._check_known(subscription)
        router, address = services.router, address_of(topic, subscription)
        position = await services.log.position_of(topic, start)
        row = router.compose("/", address, "seek", pack({"position": position}))
        if (transaction := current_transaction()) is not None:
            transaction.send(row)
        elif address in services.children.by_path:
            await router.request(row)
        else:
            router.send(row)
            await router.writer.committed()

    async def unsubscribe(self, subscription: str) -> None:
        services, topic = self._stored("unsubscribe()"), self._topic.name
        await self._check_known(subscription)
        if address_of(topic, subscription) in services.children.by_path:
            raise Conflict(
                f"The subscription {subscription!r} is running. Remove it from the tree first."
            )
        services.writer.delete(SUBSCRIPTIONS, topic, subscription)
        await services.writer.committed()

    async def _positions(self) -> list[SubscriptionRow]:
        its_own = Query(SUBSCRIPTIONS, [("topic", "=", self._topic.name)], ("name",))
        return await self._stored("This call").writer.select(its_own)

    async def _check_known(self, subscription: str) -> None:
        if subscription not in (names := [each.name for each in await self._positions()]):
            raise NotFound(
                f"Topic {self._topic.name!r} has no subscription {subscription!r}."
                f"{suggestion(subscription, names)}"
            )

    def _stored(self, call: str) -> DurableServices:
        topic: Topic[Any] = self._topic
        check_topic(topic, call, durable=True)
        if recorder.get() is not None:
            raise DefinitionError(f"A workflow's body can only publish. Call {call} in a step.")
        services = services_of(self._home, f"Topic {topic.name!r}")
        services.system.check_loop(repr(self))
        return services
