"""The limits that users set on actors, each checked as it is made."""

from dataclasses import dataclass
from random import Random
from typing import Literal

from regrow.actors.units import (
    Amount,
    Duration,
    amount,
    check_choice,
    positive_seconds,
    seconds,
    whole,
)
from regrow.storage.errors import DefinitionError


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits on one message, or on one attempt of a step. `None` lifts a limit.

    `time` is by the wall clock, and a step may not lift it. `block` is the longest hold on the
    event loop without yielding. `fuel` counts Python lines or Wasm fuel, so load does not change
    it. `memory` needs process or Wasm isolation, and `files` (open files) process isolation.
    """

    time: Duration | None = 300.0
    block: Duration | None = 10.0
    cpu: Duration | None = None
    fuel: int | None = None
    memory: Amount | None = None
    files: int | None = None

    def __post_init__(self) -> None:
        Limits.of(self)


@dataclass(frozen=True, slots=True)
class Limits:
    """A `Budget` in plain seconds and bytes."""

    time: float | None
    block: float | None
    cpu: float | None
    fuel: int | None
    memory: int | None
    files: int | None

    @classmethod
    def of(cls, budget: Budget) -> "Limits":
        def span(value: Duration | None, name: str) -> float | None:
            return None if value is None else positive_seconds(value, f"Budget.{name}")

        return cls(
            span(budget.time, "time"),
            span(budget.block, "block"),
            span(budget.cpu, "cpu"),
            None if budget.fuel is None else whole(budget.fuel, "Budget.fuel"),
            None if budget.memory is None else int(amount(budget.memory, "Budget.memory")),
            None if budget.files is None else whole(budget.files, "Budget.files", 0),
        )


@dataclass(frozen=True)
class Backoff:
    """Delays that grow from `first` by `factor` up to `limit`, each cut by up to `jitter` of it."""

    first: Duration = 0.1
    limit: Duration = 30.0
    factor: float = 2.0
    jitter: float = 0.2

    def __post_init__(self) -> None:
        seconds(self.first, "Backoff.first")
        seconds(self.limit, "Backoff.limit")
        if not isinstance(self.factor, int | float) or not self.factor >= 1:
            raise DefinitionError(f"Backoff.factor is {self.factor!r}. Give a number from 1 up.")
        if not isinstance(self.jitter, int | float) or not 0 <= self.jitter <= 1:
            raise DefinitionError(f"Backoff.jitter is {self.jitter!r}. Give a share from 0 to 1.")


def longest_delay(backoff: Backoff, failures: int) -> float:
    """The delay after `failures` in a row (from 1), before jitter shortens it."""
    first, limit = seconds(backoff.first, "first"), seconds(backoff.limit, "limit")
    try:
        return min(limit, first * float(backoff.factor) ** (failures - 1))
    except OverflowError:
        return limit if first else 0.0


def next_delay(backoff: Backoff, failures: int, random: Random) -> float:
    return longest_delay(backoff, failures) * (1 - backoff.jitter * random.random())


@dataclass(frozen=True)
class Mailbox:
    """How many messages may wait, and what `tell` does then. A dropped one is a dead letter."""

    capacity: int | None = 65_536
    overflow: Literal["raise", "drop_new", "drop_old"] = "raise"

    def __post_init__(self) -> None:
        if self.capacity is not None:
            whole(self.capacity, "Mailbox.capacity")
        check_choice(self.overflow, "Mailbox.overflow", ("raise", "drop_new", "drop_old"))


@dataclass(frozen=True)
class Scheduling:
    """`fuel` messages make one actor's turn. After `slice`, the host's event loop gets a pass."""

    fuel: int = 64
    slice: Duration = 0.001

    def __post_init__(self) -> None:
        whole(self.fuel, "Scheduling.fuel")
        positive_seconds(self.slice, "Scheduling.slice")
