"""What governs one actor: its class's declarations, and the options it was started with."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

from regrow.actors.policies import Budget, Limits, Mailbox
from regrow.actors.units import Duration, check_choice, check_options, check_type, seconds, whole
from regrow.storage.errors import DefinitionError, EncodingError
from regrow.storage.table import check_text

Restart: TypeAlias = Literal["permanent", "transient", "temporary"]
IfExists: TypeAlias = Literal["raise", "join", "replace"]
# The name of each message, by the shape of a call that fits it: the count of positional arguments,
# or that count and the keywords.
Names: TypeAlias = dict[object, dict[object, str]]
NO_NAMES: Names = {}  # never filled: it sends every message down the slow path


class ChildOptions(TypedDict, total=False):
    restart: Restart  # spawn: transient; else permanent
    shutdown: Duration  # time to drain and stop before a kill; 5 s by default
    significant: bool  # counts for its supervisor's `stop_when`


class ActorOptions(ChildOptions, total=False):
    mailbox: Mailbox
    budget: Budget
    weight: int


class SpawnOptions(ActorOptions, total=False):
    if_exists: IfExists  # when the name is taken; "raise" by default


class RunOptions(TypedDict, total=False):
    labels: Mapping[str, str]  # by which `Runtime.runs` finds it
    group: str  # groups take turns, so one tenant's backlog holds up no other
    priority: int  # within a group, higher goes first; 0 by default
    delay: Duration | datetime  # it is `pending` until then
    deadline: Duration  # in place of the workflow's; it counts from the end of `delay`


@dataclass(frozen=True, slots=True)
class Settings:
    """Shared by all actors of one class that were started with the same options."""

    kind: type | None = None  # unknown until a factory that is no class has been called
    capacity: int = Mailbox.capacity or sys.maxsize
    overflow: str = Mailbox.overflow
    limits: Limits = field(default_factory=lambda: Limits.of(Budget()))
    weight: int = 1
    starts: bool = False  # it overrides on_start
    stops: bool = False  # it overrides on_stop
    durable: bool = False
    names: Names = field(default_factory=dict)  # calls already checked for `kind`
    # Worked out once, and not for each actor.
    fast_names: Names = field(init=False)  # the calls that may take a Ref's fast path
    metered: bool = field(init=False)  # it has a budget for `cpu` or `fuel`

    def __post_init__(self) -> None:
        slow, limits = self.kind is None or self.durable, self.limits
        object.__setattr__(self, "fast_names", NO_NAMES if slow else self.names)
        object.__setattr__(self, "metered", limits.cpu is not None or limits.fuel is not None)


def overrides(owner: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Settings` that the options `mailbox`, `budget` and `weight` stand for."""
    found: dict[str, Any] = {}
    if (mailbox := given.get("mailbox")) is not None:
        check_type(mailbox, f"The mailbox of {owner}", Mailbox)
        found.update(capacity=mailbox.capacity or sys.maxsize, overflow=mailbox.overflow)
    if (budget := given.get("budget")) is not None:
        check_type(budget, f"The budget of {owner}", Budget)
        if budget.memory is not None or budget.files is not None:
            raise DefinitionError(
                f"{owner} has a budget for memory or files, which cannot be enforced on the event"
                ' loop. Do that work in a step with isolation="process".'
            )
        found["limits"] = Limits.of(budget)
    if (weight := given.get("weight")) is not None:
        found["weight"] = whole(weight, f"The weight of {owner}")
    return found


@dataclass(slots=True, eq=False)
class Options:
    """A child's terms with its parent, and the `Settings` fields that it overrides."""

    restart: Restart = "transient"
    shutdown: float | None = 5.0
    significant: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    _last: tuple[Settings, Settings] | None = None

    @classmethod
    def parse(
        cls,
        owner: str,
        given: Mapping[str, Any],
        known: type,
        restart: Restart,
        shutdown: float | None = 5.0,
    ) -> "Options":
        check_options(given, owner, known.__annotations__)
        restart = given.get("restart", restart)
        check_choice(restart, f"The restart of {owner}", ("permanent", "transient", "temporary"))
        if "shutdown" in given:
            shutdown = seconds(given["shutdown"], f"The shutdown of {owner}")
        return cls(restart, shutdown, bool(given.get("significant")), overrides(owner, given))

    def over(self, declared: Settings) -> Settings:
        if not self.overrides:
            return declared
        if self._last is None or self._last[0] is not declared:
            self._last = declared, replace(declared, **self.overrides)
        return self._last[1]


class ChildSpec(Protocol):
    """A `Supervisor`, a `Pool` or a `Service`, which belong to a higher layer."""

    name: str
    _options: Options


UNKNOWN = Settings()
SPAWNED = Options()


def check_key(key: str, what: str) -> str:
    """A key to de-duplicate by. An empty one is nearly always an id that went missing."""
    if not check_text(key, what, 512):
        raise EncodingError(
            f"{what} is empty, so it cannot tell a repeat from a new message. Give an id of this"
            " one request, or leave the key out."
        )
    return key


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 255 or "/" in name or name[0] == "$":
        raise DefinitionError(
            f"{what} is named {name!r}. A name is text of 1 to 255 characters, has no '/', and"
            " does not begin with '$'."
        )
