"""The faults of a simulation, and when each one strikes."""

import asyncio
from collections.abc import Iterable, Mapping
from random import Random
from typing import TYPE_CHECKING, Literal, TypeAlias, cast, get_args

from regrow.actors.errors import NotFound
from regrow.actors.units import check_choice, whole
from regrow.storage.batch import Batch
from regrow.storage.errors import DefinitionError, StoreUnavailable
from regrow.testing.loop import Life, life
from regrow.testing.victims import kill, victims
from regrow.workflows.execution.observing import RunEvent

if TYPE_CHECKING:
    from regrow.runtime.runtime import ActorInfo, Runtime
    from regrow.testing.world import World

Fault: TypeAlias = Literal[
    "kill", "crash", "crash_after_step", "slow_commit", "failed_commit", "unconfirmed_commit"
]
Faults: TypeAlias = Literal["all"] | Fault | Iterable[Fault] | Mapping[Fault, float]

FAULTS: tuple[Fault, ...] = get_args(Fault)
USUAL_CHANCES: dict[str, float] = {
    "kill": 0.05,
    "crash": 0.04,
    "crash_after_step": 0.1,
    "slow_commit": 0.1,
    "failed_commit": 0.05,
    "unconfirmed_commit": 0.05,
}
# Each seed scales each usual chance by one of these. At one rate, every history would have the same
# mix of faults, and a long one would have spent them all in its first moments.
TEMPERS = (0.1, 0.3, 1.0, 1.0, 3.0)
# Random faults run out, so that a scenario can end. A step that is cut off five times is stuck by
# design, which would be a false alarm, so both kinds of crash together stay below that.
MOST_CRASHES = 4
MOST_OF_A_KIND = 20
SLOWEST_COMMIT_SECONDS = 5.0
KILL_CHANCES_A_RUNTIME = 30


def checked(faults: Faults) -> Faults:
    """`faults` in a form that can be used again, and whose `repr` is code."""
    if faults == "all":
        return "all"
    if not isinstance(faults, Iterable):
        raise DefinitionError(f'faults is {faults!r}. Give "all", or some of {", ".join(FAULTS)}.')
    names = cast("list[Fault]", [faults] if isinstance(faults, str) else list(faults))
    for name in names:
        check_choice(name, "A fault", FAULTS)
    if not isinstance(faults, Mapping):
        return [name for name in FAULTS if name in names]
    for name, chance in faults.items():
        if not isinstance(chance, int | float) or not 0 <= chance <= 1:
            raise DefinitionError(f"The chance of {name} is {chance!r}. Give one from 0 to 1.")
    return dict(faults)


def _chances(faults: Faults, random: Random) -> dict[str, float]:
    if isinstance(faults, Mapping):
        return dict(faults)
    names = FAULTS if faults == "all" else faults
    return {name: USUAL_CHANCES[name] * random.choice(TEMPERS) for name in names}


class Injector:
    def __init__(
        self, world: "World", random: Random, faults: Faults, crash_at: int | None
    ) -> None:
        self.crash_points = 0  # passed so far: one before and one after each commit of a Process
        self._world = world
        self._random = random
        self._chances = _chances(faults, random)
        self._crash_at = None if crash_at is None else whole(crash_at, "crash_at")
        self._struck: dict[str, int] = {}
        self._ordered: list[tuple[Fault, str | None]] = []
        self.unmet: dict[tuple[Fault, str | None], None] = {}  # orders that have not struck once

    def order(self, fault: Fault, target: str | None) -> None:
        if fault != "kill":
            self._ordered.append((fault, target))
            self.unmet[fault, target] = None
        elif not self._kill(target or "*"):
            raise NotFound(f"No live actor matches {target or '*'!r}. See runtime.actors().")

    def stop(self) -> None:
        self._chances, self._crash_at = {}, None
        self._ordered.clear()

    def _strikes(self, fault: Fault, target: str | None = None) -> bool:
        for order in ((fault, target), (fault, None)):
            if order in self._ordered:
                self._ordered.remove(order)
                self.unmet.pop(order, None)
                return True
        return self._draws(fault) and self._is_left(fault)

    def _draws(self, fault: Fault) -> bool:
        return fault in self._chances and self._random.random() < self._chances[fault]

    def _is_left(self, fault: Fault) -> bool:
        kind, most = ("crash", MOST_CRASHES) if "crash" in fault else (fault, MOST_OF_A_KIND)
        self._struck[kind] = self._struck.get(kind, 0) + 1
        return self._struck[kind] <= most

    async def before_commit(self) -> None:
        note = self._world.timeline.note
        self._maybe_kill()
        if self._strikes("slow_commit"):
            delay = SLOWEST_COMMIT_SECONDS * 0.001 ** self._random.random()
            note(f"FAULT: a commit takes {delay:.3f} s")
            await asyncio.sleep(delay)
        await self._crash_point("before")
        if self._strikes("failed_commit"):
            note("FAULT: a commit fails")
            raise StoreUnavailable("The simulated store failed to commit.")

    async def after_commit(self, batch: Batch) -> None:
        self._world.timeline.note_commit(batch)
        await self._crash_point("after")
        if self._strikes("unconfirmed_commit"):
            self._world.timeline.note("FAULT: the commit landed, but its confirmation is lost")
            raise StoreUnavailable("The simulated store did not confirm a commit.")

    async def _crash_point(self, side: str) -> None:
        if (owner := life.get()) is not None:
            self.crash_points += 1
            chosen = self.crash_points == self._crash_at
            if chosen or self._strikes("crash"):
                # Let it do all that it will on the strength of a commit that is not confirmed.
                if chosen or self._random.random() < 0.5:
                    await self._world.loop.at_rest()
                self._world.crash(owner, f" just {side} a commit")
                await asyncio.sleep(0)  # from which the dead do not wake

    def after_run_event(self, event: RunEvent, owner: Life | None) -> None:
        if event.kind == "step_started":
            self._maybe_kill()
        elif event.kind == "step_ended" and event.status == "completed" and owner is not None:
            if self._strikes("crash_after_step", event.step):
                self._world.crash(owner, f" before the result of {event.step} is saved")

    def after_opening(self) -> None:
        """Plain actors make no commits, so kills also come at times from 1 ms to 100 s."""
        for _ in range(KILL_CHANCES_A_RUNTIME):
            if self._draws("kill"):
                delay = 100 * 1e-5 ** self._random.random()
                self._world.loop.call_later(delay, self._kill_after, 0)

    def _maybe_kill(self) -> None:
        if self._draws("kill"):
            self._world.loop.call_soon(self._kill_after, self._random.randrange(8))

    def _kill_after(self, passes: int) -> None:
        if passes:
            self._world.loop.call_soon(self._kill_after, passes - 1)
        elif "kill" in self._chances and self._is_left("kill"):
            self._kill("*")

    def _kill(self, pattern: str) -> bool:
        found: list[tuple[Runtime, ActorInfo]] = []
        for assembly in self._world.assemblies:
            if assembly.opened:  # a failure in the first start is the opener's, by design
                runtime = cast("Runtime", assembly.system.directory)
                found += [(runtime, each) for each in victims(runtime, [pattern])]
        if found:
            runtime, victim = self._random.choice(found)
            self._world.timeline.note(f"FAULT: {victim.path} is killed")
            kill(runtime, victim)
        return bool(found)
