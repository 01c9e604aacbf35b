"""Running a function in virtual time, and clearing up after it."""

import asyncio
import inspect
import logging
import random
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

from regrow.actors.interrupt import stack_of
from regrow.actors.units import check_choice, whole
from regrow.storage.errors import DefinitionError
from regrow.testing.faults import FAULTS, Fault, Faults, checked
from regrow.testing.loop import Life, Stalled, life
from regrow.testing.standstill import explain
from regrow.testing.world import World

_T = TypeVar("_T")

_WIND_DOWN_SECONDS = 600.0
_MOST_LAST_WORDS = 100  # awaits in the `finally` blocks of one dead task
NO_PROCESS = (
    "There was nothing to crash. Open the runtime, with a store, in a function of its own, and run"
    " that with `await Process(function)`."
)


def simulate(
    main: Callable[[], Awaitable[_T]],
    *,
    seed: int = 0,
    faults: Faults = (),
    crash_at: int | None = None,
) -> _T:
    """Run `main` in virtual time. The seed fixes the order of turns and every random choice.

    A runtime opened within it keeps its store on a virtual disk, which lasts until `main` ends.
    `faults` strike at random: `"all"`, some names, or a chance for each name. `crash_at` repeats
    one trial of `explore_crashes`. An error from `main` gains a note with the timeline. If
    everything waits and no timer is set, it raises `Standstill`.

    The `random` module is seeded meanwhile, and put back afterwards.
    """
    return Simulation(main, seed, faults, crash_at).run()


def inject(fault: Fault, target: str | None = None, *, times: int = 1) -> None:
    """Cause a fault in the running simulation.

    `"kill"` acts now, on an actor whose path matches `target`. `"crash_after_step"` waits for the
    step named `target`, or for any. The others strike at the next commits. Crashes need a
    `Process`. A fault that has never struck when the simulation ends is an error.
    """
    check_choice(fault, "A fault", FAULTS)
    world = World.current("inject()")
    if target is not None and (
        fault not in ("kill", "crash_after_step") or not isinstance(target, str)
    ):
        raise DefinitionError(
            f"{fault} cannot aim at {target!r}. Only kill takes a target, an actor's path, and"
            " crash_after_step, a step's name."
        )
    for _ in range(whole(times, "times")):
        world.faults.order(fault, target)


class Simulation(Generic[_T]):
    def __init__(
        self, main: Callable[[], Awaitable[_T]], seed: int, faults: Faults, crash_at: int | None
    ) -> None:
        check_function(main, "A simulation")
        if not isinstance(seed, int):
            raise DefinitionError(f"The seed is {seed!r}. Give a whole number.")
        if asyncio._get_running_loop() is not None:
            raise DefinitionError(
                "A simulation brings its own event loop, so it cannot start within one. Call it"
                " from a plain `def` test."
            )
        self._main = main
        self._seed = seed
        self._crash_at = crash_at
        self._faults = checked(faults)
        self.world = World(seed, self._faults, crash_at)

    def run(self) -> _T:
        async def main() -> _T:
            result = await self._main()
            self._raise_unheard_errors()
            self._check_that_faults_could_strike()
            return result

        # Else the first log line would import it, which draws from `random`, in one history alone.
        import structlog  # noqa: F401

        state = random.getstate()
        random.seed(f"scenario {self._seed}")
        try:
            try:
                return self.world.loop.run_until_complete(main())
            except Stalled:
                pass
            self._raise_unheard_errors()
            raise explain(self.world)
        except BaseException as error:
            error.add_note(self._report())
            raise
        finally:
            try:
                _clear_up(self.world)
            finally:
                random.setstate(state)

    def _raise_unheard_errors(self) -> None:
        for outcome in self.world.processes:
            if outcome._log_traceback:
                outcome.result()

    def _check_that_faults_could_strike(self) -> None:
        """Else the test would pass without having tried what it says."""
        world = self.world
        asked = [*self._faults, *(fault for fault, _ in world.faults.unmet)]
        if not world.processes and (self._crash_at or any("crash" in each for each in asked)):
            raise DefinitionError(NO_PROCESS)
        for fault, target in world.faults.unmet:
            chance = "commit followed it"
            if fault == "crash_after_step":
                chance = f"step{f' named {target!r}' if target else ''} completed after it"
            raise DefinitionError(f"The injected {fault} never struck, since no {chance}.")

    def _report(self) -> str:
        arguments = [getattr(self._main, "__name__", "main"), f"seed={self._seed}"]
        if self._faults:
            arguments.append(f"faults={self._faults!r}")
        if self._crash_at is not None:
            arguments.append(f"crash_at={self._crash_at}")
        return (
            f"\nTimeline of seed {self._seed}:\n{self.world.timeline}\n"
            f"Repeat it with: simulate({', '.join(arguments)})"
        )


def check_function(main: object, what: str) -> None:
    if inspect.iscoroutine(main):
        main.close()
        raise DefinitionError(f"{what} takes the function, not a call of it: {main.__name__}.")
    if not callable(main):
        raise DefinitionError(f"{what} takes an async function, not {main!r}.")


def _clear_up(world: World) -> None:
    """Cancel what is left, as `asyncio.run` does, and then let go of the dead."""
    loop = world.loop
    world.faults.stop()
    try:
        living = loop.living_tasks()
        for task in living:
            task.cancel()
        with suppress(Stalled):
            if living:
                loop.run_until_complete(asyncio.wait(living, timeout=_WIND_DOWN_SECONDS))
            loop.run_until_complete(loop.shutdown_asyncgens())
    finally:
        _bury(world)


def _bury(world: World) -> None:
    """Python runs a coroutine's `finally` when it goes, so do that now, where nothing hears it.

    Left to the collector, it would run at some instant of a later simulation.
    """
    loop, nobody = world.loop, Life("nobody")
    nobody.over = True
    token, hook = life.set(nobody), sys.unraisablehook
    sys.unraisablehook = lambda _: None
    loop.set_exception_handler(lambda *_: None)
    loop.ended = True
    disabled = logging.root.manager.disable
    logging.disable()
    asyncio._set_running_loop(loop)
    try:
        tasks = asyncio.all_tasks(loop)
        for assembly in (*world.crashed, *world.assemblies):
            assembly.system.closed = True
            assembly.log_filters.close()
            if assembly.engine is not None:
                assembly.engine.abort()
        for _ in range(_MOST_LAST_WORDS):
            tasks |= asyncio.all_tasks(loop)
            stacks = [stack for task in tasks if (stack := list(stack_of(task.get_coro())))]
            if not stacks:
                break
            # From the inside out: a `finally` that awaits again would else outlive its caller.
            for stack in stacks:
                for work, _ in reversed(stack):
                    if inspect.isasyncgen(work):  # it cannot be closed without being awaited
                        continue
                    with suppress(Exception, asyncio.CancelledError, BaseExceptionGroup):
                        work.close()
                    if any(stack_of(work)):
                        break
        # anyio keeps a Task that never left its scopes for good, and with it this whole world.
        scopes = getattr(sys.modules.get("anyio._backends._asyncio"), "_task_states", {})
        for task in tasks:
            scopes.pop(task, None)
            task._log_destroy_pending = False  # type: ignore[attr-defined]
    finally:
        asyncio._set_running_loop(None)
        world.close()
        logging.disable(disabled)
        sys.unraisablehook = hook
        life.reset(token)
