"""Killing parts of a live runtime, in real time."""

import asyncio
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from random import Random
from typing import Self, get_args

from regrow.actors.node import Role
from regrow.actors.units import Duration, check_choice, check_type, positive_seconds
from regrow.runtime.runtime import Runtime
from regrow.storage.errors import DefinitionError
from regrow.testing.victims import kill, matches, victims

KEPT_KILLS = 10_000
KILLS_IN_A_NOTE = 20
_KINDS: tuple[Role, ...] = get_args(Role)


@dataclass(frozen=True)
class Kill:
    """One entry in the log of a `Chaos`."""

    time: datetime
    kind: Role
    path: str

    def __str__(self) -> str:
        return f"{self.time.time().isoformat('milliseconds')} killed {self.kind} {self.path!r}"


class Chaos:
    """While open, kills a random live actor, step, run or supervisor at random times.

    `every` is the mean time between kills. A victim's path matches one of `paths` and none of
    `spare`, which are patterns such as `"/pricing/*"`, and its `ActorInfo.kind` is one of `kinds`.
    An error that leaves the block gains a note with the latest kills.
    """

    kills: int
    """How many it has killed so far."""

    def __init__(
        self,
        runtime: Runtime,
        *,
        seed: int = 0,
        every: Duration = 0.05,
        paths: str | Iterable[str] = "*",
        spare: str | Iterable[str] = (),
        kinds: Role | Iterable[Role] = _KINDS,
    ) -> None:
        check_type(runtime, "The runtime of a Chaos", Runtime)
        self.kills = 0
        self._runtime = runtime
        self._seed = seed
        self._random = Random(seed)
        self._every = positive_seconds(every, "every")
        self._paths = _patterns(paths, "paths")
        self._spare = _patterns(spare, "spare")
        self._kinds = [kinds] if isinstance(kinds, str) else list(kinds)
        for kind in self._kinds:
            check_choice(kind, "A kind of victim", _KINDS)
        self._log: deque[Kill] = deque(maxlen=KEPT_KILLS)
        self._timer: asyncio.TimerHandle | None = None

    @property
    def log(self) -> list[Kill]:
        """Its latest 10,000 kills, oldest first."""
        return list(self._log)

    async def __aenter__(self) -> Self:
        self._runtime._open_system().check_loop("Chaos")
        if self._timer is not None:
            raise DefinitionError("This Chaos is open already. For more kills, lower `every`.")
        self._arm()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if exc_info and isinstance(error := exc_info[1], Exception):
            head = f"Chaos of seed {self._seed} had made {self.kills} kills:"
            error.add_note("\n  ".join([head, *map(str, self.log[-KILLS_IN_A_NOTE:])]))

    def _arm(self) -> None:
        # With a longest gap, a step that needs longer than that would be killed for ever.
        delay = self._random.expovariate(1 / self._every)
        self._timer = asyncio.get_running_loop().call_later(delay, self._strike)

    def _strike(self) -> None:
        self._arm()
        found = [
            actor
            for actor in victims(self._runtime, self._paths)
            if actor.kind in self._kinds and not matches(actor.path, self._spare)
        ]
        if found:
            victim = self._random.choice(found)
            self.kills += 1
            self._log.append(Kill(self._runtime._events.now(), victim.kind, victim.path))
            kill(self._runtime, victim)


def _patterns(given: str | Iterable[str], what: str) -> list[str]:
    patterns = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern.startswith(("/", "*")):
            raise DefinitionError(
                f'{what} holds {pattern!r}, which no path can match. Give one such as "/pricing/*".'
            )
    return patterns
