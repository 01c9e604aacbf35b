"""The durable topics, and how far each subscription lags, from the store alone."""

from datetime import datetime

from msgspec import Struct

from regrow.storage.store import Store
from regrow.storage.table import Condition, Query
from regrow.storage.tables.topics import EVENTS, SUBSCRIPTIONS, TOPICS, SubscriptionRow
from regrow.workflows.store.reading import Reader
from regrow.workflows.store.wording import as_datetime

MOST_SUBSCRIPTIONS = 200  # that are listed for one topic
_BLOBS = ("payload", "baggage")


class SubscriptionLag(Struct):
    name: str
    position: int  # of the last event that it has dealt with
    lag: int  # the topic's events beyond that
    oldest_unread: datetime | None


class TopicListing(Struct):
    name: str
    events: int  # that have not been pruned
    last_event: datetime | None
    total_subscriptions: int
    subscriptions: list[SubscriptionLag]


async def lag_of(reader: Reader, subscription: SubscriptionRow) -> SubscriptionLag:
    topic, name, position, _ = subscription
    unread: list[Condition] = [("topic", "=", topic), ("position", ">", position)]
    oldest = await reader.select(Query(EVENTS, unread, ("position",), limit=1, without=_BLOBS))
    if not oldest:
        return SubscriptionLag(name, position, 0, None)
    lag = (await reader.count(Query(EVENTS, unread)))[()]
    return SubscriptionLag(name, position, lag, as_datetime(oldest[0].time))


async def topic_page(store: Store, after: str | None, limit: int) -> list[TopicListing]:
    """By name. A topic is known to the store while it has an event or a subscription."""
    after = after or ""
    with_events = await store.select(Query(TOPICS, [("name", ">", after)], ("name",), limit=limit))
    subscribed = await store.count(Query(SUBSCRIPTIONS, [("topic", ">", after)]), ["topic"])
    names = {topic.name for topic in with_events} | {name for (name,) in subscribed}
    return [
        await _listing(store, name, subscribed.get((name,), 0)) for name in sorted(names)[:limit]
    ]


async def _listing(store: Store, name: str, subscribed: int) -> TopicListing:
    its: list[Condition] = [("topic", "=", name)]
    last = await store.select(Query(EVENTS, its, ("position",), True, limit=1, without=_BLOBS))
    rows = await store.select(Query(SUBSCRIPTIONS, its, ("name",), limit=MOST_SUBSCRIPTIONS))
    return TopicListing(
        name,
        events=(await store.count(Query(EVENTS, its)))[()],
        last_event=as_datetime(last[0].time) if last else None,
        total_subscriptions=subscribed,
        subscriptions=[await lag_of(store, row) for row in rows],
    )
