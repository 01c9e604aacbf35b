"""A program that can be killed, within a simulation."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from contextvars import copy_context
from typing import Any, Generic, TypeVar

from regrow.actors.units import Duration, seconds
from regrow.storage.errors import DefinitionError
from regrow.testing.loop import Life, life
from regrow.testing.simulation import check_function
from regrow.testing.world import World

_T = TypeVar("_T")


class Process(Generic[_T]):
    """Starts `main` as a simulated process. Await it for what `main` returns or raises.

    A crash is like `kill -9`: `main`, its tasks and its runtimes stop where they are, no `finally`
    or hook runs, and what was not committed is lost. After `downtime`, `main` starts again from
    the top. What stands for the outside world belongs outside `main`, where it survives.
    An error that nobody awaits fails the simulation.
    """

    crashes: int
    """How often it has crashed so far."""

    def __init__(self, main: Callable[[], Awaitable[_T]], *, downtime: Duration = 1.0) -> None:
        check_function(main, "A Process")
        self._world = World.current("A Process")
        if life.get() is not None:
            raise DefinitionError("A Process cannot start another. Start both from the scenario.")
        self.crashes = 0
        self._main = main
        self._downtime = 0.0 if downtime == 0 else seconds(downtime, "downtime")
        self._context = copy_context()
        self._outcome: asyncio.Future[_T] = self._world.loop.create_future()
        self._world.processes.append(self._outcome)
        number = len(self._world.processes)
        self._name = "the process" if number == 1 else f"process {number}"
        self._start()

    def __await__(self) -> Generator[Any, None, _T]:
        return asyncio.shield(self._outcome).__await__()

    async def crash(self) -> None:
        """Kill it now, unless it is down or has ended. Called from within, it never returns."""
        if not self._outcome.done():
            self._world.crash(self._life, "")
        if life.get() is self._life:
            await asyncio.sleep(0)

    def _start(self) -> None:
        if self.crashes:
            self._world.timeline.note(f"{self._name} starts again")
        self._life = Life(self._name)
        self._life.on_crash.append(self._crashed)
        context = self._context.copy()
        context.run(life.set, self._life)
        self._task = self._world.loop.create_task(self._run(), context=context)
        self._task.add_done_callback(self._ended, context=context)

    async def _run(self) -> _T:
        return await self._main()

    def _crashed(self) -> None:
        if not self._outcome.done():
            self.crashes += 1
            self._world.loop.call_later(self._downtime, self._start, context=self._context)

    def _ended(self, task: asyncio.Task[_T]) -> None:
        if task.cancelled():
            self._outcome.cancel()
        elif (error := task.exception()) is not None:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(task.result())
