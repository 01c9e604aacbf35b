"""A plain coroutine in the shape of an actor."""

from collections.abc import Awaitable, Callable

from regrow.actors.actor import Actor
from regrow.actors.cell import Cell


class ServiceActor(Actor):
    def __init__(self, main: Callable[[], Awaitable[object]]) -> None:
        self._main = main

    async def on_start(self) -> None:
        self.ctx.task(self._serve)

    async def _serve(self) -> None:
        await self._main()
        self.ctx.stop()


class ServiceCell(Cell):
    __slots__ = ()
    role = "service"
