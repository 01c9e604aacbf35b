"""The limits that users set on actors and their work, each checked as it is made."""

import itertools
from dataclasses import KW_ONLY, dataclass, field
from random import Random
from typing import Literal

from regrow.actors.units import (
    Amount,
    Duration,
    amount,
    check_choice,
    check_type,
    positive_seconds,
    seconds,
    whole,
)
from regrow.storage.errors import DefinitionError

# The names of all of a call's limits stand in one indexed column.
MOST_LIMITS = 8
_LIMIT_NAME_BYTES = 128
_LARGEST_COUNT = 10**12
_LONGEST_PERIOD = 3650 * 86_400.0

_DECLARED = itertools.count()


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
    """`fuel` messages make one actor's turn. After `slice`, the host's event loop gets a pass.

    With `eager`, an ask to an idle actor may run its handler at once, without yielding.
    """

    fuel: int = 64
    slice: Duration = 0.001
    eager: bool = False

    def __post_init__(self) -> None:
        whole(self.fuel, "Scheduling.fuel")
        positive_seconds(self.slice, "Scheduling.slice")
        if type(self.eager) is not bool:
            raise DefinitionError(f"Scheduling.eager is {self.eager!r}. Give True or False.")


def starts_and_period(rate: object, what: str) -> tuple[int, float] | None:
    if isinstance(rate, tuple | list) and len(rate) == 2:
        return whole(rate[0], what), positive_seconds(rate[1], what)
    if rate is not None:
        raise DefinitionError(f"{what} is {rate!r}. Give (starts, period), as (10, 1).")
    return None


@dataclass(frozen=True)
class Limit:
    """A bound on work that holds over all the processes of a store, which know it by `name`.

    `concurrency` is how many may hold it at once, and `rate` is `(starts, period)`. With
    `per_group`, each group of runs is counted on its own. With neither number, it holds work back
    only after a `RetryAfter` that names it.
    """

    name: str
    _: KW_ONLY
    concurrency: int | None = None
    rate: tuple[int, Duration] | None = None
    per_group: bool = False
    _serial: int = field(  # the later of two declarations has the higher
        default_factory=_DECLARED.__next__, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        name: object = self.name
        printable = isinstance(name, str) and name.isprintable()
        if not printable or not 0 < len(self.name.encode()) <= _LIMIT_NAME_BYTES:
            raise DefinitionError(
                f"A limit's name is {name!r}. Give 1 to {_LIMIT_NAME_BYTES} bytes of plain text."
            )
        owner = f"Limit {name!r}"
        if self.concurrency is not None:
            whole(self.concurrency, f"{owner}: concurrency")
        rate = starts_and_period(self.rate, f"{owner}: rate")
        if max(self.concurrency or 0, rate[0] if rate else 0) > _LARGEST_COUNT:
            raise DefinitionError(f"{owner} counts past {_LARGEST_COUNT:,}. Give None instead.")
        if rate is not None and rate[1] > _LONGEST_PERIOD:
            raise DefinitionError(f"{owner}: rate is {self.rate!r}. Give a period under ten years.")
        check_type(self.per_group, f"{owner}: per_group", bool)
        object.__setattr__(self, "rate", rate)


def check_limits(given: object, owner: str) -> tuple[Limit, ...]:
    """The option `limits`, in the order of their names."""
    if not isinstance(given, list | tuple) or not all(isinstance(one, Limit) for one in given):
        raise DefinitionError(
            f"{owner}: limits is {given!r}. Give a list, as in limits=[Limit('api', ...)]."
        )
    found: dict[str, Limit] = {}
    for limit in given:
        if found.setdefault(limit.name, limit) != limit:
            raise DefinitionError(f"{owner} has two limits named {limit.name!r}. Rename one.")
    if len(found) > MOST_LIMITS:
        raise DefinitionError(f"{owner} has {len(found)} limits, and the most is {MOST_LIMITS}.")
    return tuple(found[name] for name in sorted(found))
