"""The options of one run, checked, and what they make of the command that starts it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec import structs

from regrow.actors.settings import RunOptions
from regrow.actors.units import Duration, check_options, positive_seconds, seconds
from regrow.storage.errors import DefinitionError
from regrow.workflows.store.labels import check_group, check_labels
from regrow.workflows.store.records import StartCommand

HIGHEST_PRIORITY = 1_000_000_000


@dataclass(frozen=True, slots=True)
class StartOptions:
    labels: dict[str, str]
    group: str | None
    priority: int
    delay: float | datetime | None
    deadline: float | None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "StartOptions":
        """An option that is None counts as left out."""
        check_options(given, "A run", RunOptions.__annotations__)
        checks: dict[str, Any] = {
            "labels": check_labels,
            "group": check_group,
            "priority": _priority,
            "delay": _delay,
            "deadline": _deadline,
        }
        found = {name: checks[name](value) for name, value in given.items() if value is not None}
        labels, priority = found.get("labels", {}), found.get("priority", 0)
        return cls(labels, found.get("group"), priority, found.get("delay"), found.get("deadline"))

    def applied_to(self, start: StartCommand, now: float) -> StartCommand:
        """A delay counts from `now`, however long the command then waits for a process."""
        delay = self.delay
        due = delay.timestamp() if isinstance(delay, datetime) else now + delay if delay else None
        return structs.replace(
            start,
            labels=self.labels,
            group=self.group,
            priority=self.priority,
            due=due,
            deadline=self.deadline or start.deadline,
            own_deadline=self.deadline is not None,
        )


def _priority(priority: int) -> int:
    if type(priority) is bool or not isinstance(priority, int) or abs(priority) > HIGHEST_PRIORITY:
        raise DefinitionError(
            f"A run's priority is {priority!r}. Give a whole number from {-HIGHEST_PRIORITY:,} to "
            f"{HIGHEST_PRIORITY:,}."
        )
    return int(priority)


def _delay(delay: Duration | datetime) -> float | datetime:
    if not isinstance(delay, datetime):
        return _finite(seconds(delay, "A run's delay"), "delay")
    if delay.utcoffset() is None:
        raise DefinitionError(f"A run's delay is {delay}, which has no time zone. Give it one.")
    return delay


def _deadline(deadline: Duration) -> float:
    return _finite(positive_seconds(deadline, "A run's deadline"), "deadline")


def _finite(length: float, option: str) -> float:
    if length == math.inf:
        raise DefinitionError(f"A run's {option} is infinite. Give a length of time that ends.")
    return length
