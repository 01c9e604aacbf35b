"""The live subscriptions of one runtime to one topic, filed by key."""

from typing import Any, Protocol

from regrow.actors.topics.topic import Topic


class Hearer(Protocol):
    """What a topic needs of a `ctx.subscribe`. No call raises for a subscriber's trouble."""

    topic: Topic[Any]
    key: str | None  # None for every event

    def wants(self, type: str) -> bool: ...
    def hear(self, payload: object) -> None: ...
    def miss(self, payload: object, reason: str) -> None:
        """Make the event a dead letter."""


class Audience:
    """As it stands, that of a topic in memory. `Feed` extends it for a durable one."""

    def __init__(self) -> None:
        self._by_key: dict[str | None, dict[Hearer, None]] = {}

    def __contains__(self, hearer: Hearer) -> bool:
        return hearer in self._by_key.get(hearer.key, ())

    def add(self, hearer: Hearer, instead_of: Hearer | None) -> None:
        """Have `hearer` hear from now on, or from where `instead_of` has got to."""
        self._by_key.setdefault(hearer.key, {})[hearer] = None
        if instead_of is not None:
            self.remove(instead_of)

    def remove(self, hearer: Hearer) -> None:
        if hearer in self:
            del (peers := self._by_key[hearer.key])[hearer]
            if not peers:
                del self._by_key[hearer.key]

    def retire(self, hearer: Hearer) -> None:
        """Remove `hearer`, once it has been given what is published by now."""
        self.remove(hearer)

    def broadcast(self, type: str, payload: object, key: str | None) -> None:
        for hearer in self._of(key):
            if hearer.wants(type):
                hearer.hear(payload)

    def _of(self, key: str | None) -> list[Hearer]:
        keyed = () if key is None else self._by_key.get(key, ())
        return [*keyed, *self._by_key.get(None, ())]
