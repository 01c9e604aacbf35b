"""An actor's mail while it cannot be one plain queue, as some of it is held or has a deadline.

Each name has a lane, and each message a number in the order of arrival. The next message is the
oldest at the front of a lane that is not held. So a hold or a release moves nothing, and released
mail takes its old place among the rest.
"""

import asyncio
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from heapq import merge
from typing import Any, Protocol

from regrow.actors.messages.message import Message


class Expiring(Protocol):
    def may_begin(self) -> bool:
        """Its message has left the mailbox. If that is too late, the message is disposed of."""

    def cancel(self) -> None: ...


class Lanes:
    """Held mail and passing mail each have room for `capacity` messages."""

    def __init__(self, capacity: int) -> None:
        self.held: set[str] = set()
        self.deadlines: dict[int, Expiring] = {}  # by the `id` of the message
        self._capacity = capacity
        self._lapsed: set[str] = set()  # an earlier instance's holds, until the next one runs
        self._numbers = itertools.count()
        self._mail: defaultdict[str, deque[tuple[int, Message]]] = defaultdict(deque)
        self._senders: defaultdict[str, OrderedDict[asyncio.Future[Any], int]]
        self._senders = defaultdict(OrderedDict)  # who wait for room

    def is_held(self, name: str) -> bool:
        return name in self.held or name in self._lapsed

    def count(self, *, held: bool) -> int:
        return sum(len(lane) for name, lane in self._mail.items() if self.is_held(name) is held)

    def has_room(self, name: str) -> bool:
        return self.count(held=self.is_held(name)) < self._capacity

    def messages(self) -> Iterable[Message]:
        """Held or not, oldest first."""
        return (message for _, message in merge(*self._mail.values()))

    def add(self, message: Message) -> None:
        self._mail[message[0]].append((next(self._numbers), message))

    def take(self) -> Message | None:
        """The message whose turn it is."""
        while lanes := [
            lane for name, lane in self._mail.items() if lane and name not in self.held
        ]:
            _, message = min(lanes, key=lambda lane: lane[0][0]).popleft()
            deadline = self.deadlines.pop(id(message), None)
            if deadline is None or deadline.may_begin():
                return message
        return None

    def remove(self, message: Message) -> bool:
        lane = self._mail[message[0]]
        for position, (_, each) in enumerate(lane):
            if each is message:
                del lane[position]
                return True
        return False

    def remove_all(self, messages: Iterable[Message]) -> None:
        gone = set(map(id, messages))
        for name, lane in self._mail.items():
            self._mail[name] = deque(entry for entry in lane if id(entry[1]) not in gone)

    def oldest_beside(self, name: str, spared: Callable[[Message], bool]) -> Message | None:
        """The oldest message that shares its room with those called `name`."""
        held = self.is_held(name)
        lanes = [lane for each, lane in self._mail.items() if self.is_held(each) is held]
        return next((message for _, message in merge(*lanes) if not spared(message)), None)

    def lapse(self) -> None:
        """The holds end with their instance. Their mail keeps its own room during the restart."""
        self._lapsed |= self.held
        self.held.clear()

    def resume(self) -> None:
        """The next instance runs, so only its own holds count."""
        self._lapsed.clear()

    # The senders who wait for room

    def add_sender(self, future: asyncio.Future[Any], name: str) -> None:
        self._senders[name][future] = next(self._numbers)

    def remove_sender(self, future: asyncio.Future[Any]) -> None:
        for senders in self._senders.values():
            senders.pop(future, None)

    def take_sender(self, *, regardless: bool) -> asyncio.Future[Any] | None:
        """The one that has waited longest, of those whose message has room."""
        lines = [
            senders
            for name, senders in self._senders.items()
            if senders and (regardless or self.has_room(name))
        ]
        if not lines:
            return None
        return min(lines, key=lambda senders: next(iter(senders.values()))).popitem(last=False)[0]
