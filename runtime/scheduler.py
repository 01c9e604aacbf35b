"""The fair scheduler.

Actors with mail wait in one queue. A Task for each would cost more than most messages do, so one
carrier Task takes turns from the queue and steps each handler itself, in the actor's own context
variables. If a handler suspends, that carrier stays with it to the end of the message, and another
takes over the queue.

This is the hot path. It is dense where the benchmark shows that it pays.
"""

import asyncio
import time
import types
from collections import deque
from collections.abc import Callable, Generator
from sys import getrefcount
from typing import Any

from regrow.actors.ambient import current
from regrow.actors.cell import Cell
from regrow.actors.messages.message import ALONE
from regrow.actors.policies import Scheduling
from regrow.actors.replies import Reply
from regrow.actors.suspension import SuspendedHandler
from regrow.actors.system import System
from regrow.actors.units import seconds
from regrow.runtime.inspection.cpu_profile import CpuProfile

_TURN_OVER = object()
_Turns = Generator[Any, Any, None]


class _Carrier(asyncio.Task[None]):
    scheduler: "Scheduler"
    aborted = False  # the runtime has closed over its abandoned handler

    def cancel(self, msg: Any = None) -> bool:
        if self.scheduler.carrier is self:
            self.scheduler.deadline = 0.0  # the cancel must not reach the next actor in the queue
        return super().cancel(msg)


class Scheduler:
    def __init__(self, system: System, scheduling: Scheduling, ready: deque[Any]) -> None:
        self.ready = ready
        self.asleep = True
        self.fuel = scheduling.fuel
        self.deadline = 0.0
        self.began = 0.0  # when the running message did, in `Clock.ticks`
        self.carrier: _Carrier | None = None  # the one that serves the queue
        self.staying: dict[_Carrier, Cell] = {}  # those that stay with a suspended handler
        # For the watchdog: whose turn `carrier` is taking, and which suspended handler runs now.
        self.serving: Callable[[], Cell | None] = lambda: None
        self.resumed: SuspendedHandler | None = None
        self.store_at_work: Callable[[], bool] = bool
        self.profile: CpuProfile | None = None  # while somebody watches who uses the CPU
        self._system = system
        self._slice = seconds(scheduling.slice, "slice")
        self._ticks = system.clock.ticks
        self._sleeping: asyncio.Future[None] | None = None
        self._line: deque[asyncio.Future[None]] = deque()

    def wake(self) -> None:
        self.asleep = False
        sleeping, self._sleeping = self._sleeping, None
        if sleeping is not None and not sleeping.done():
            sleeping.set_result(None)
        elif not self._system.closed and not self._system.loop.is_closed():
            system = self._system
            carrier = _Carrier(self._carry(), loop=system.loop, context=system.clock.context)
            carrier.scheduler = self
            self.carrier = carrier
            carrier.add_done_callback(self._relieve, context=system.clock.context)

    def _relieve(self, carrier: object) -> None:
        """`carrier` serves the queue no longer."""
        if self.carrier is carrier:
            self.carrier = self._sleeping = None
            self.asleep = True
            if self.ready:
                self.wake()

    async def _carry(self) -> None:
        await self._serve()

    @types.coroutine
    def _serve(self) -> _Turns:
        carrier, ready, ticks = self.carrier, self.ready, self._ticks
        assert carrier is not None
        turns = self._turns()
        send = turns.send
        send(None)
        cell: Any = None
        self.serving = lambda: cell  # a closure's variable costs no more to set than a local one
        while True:
            step = send if self.profile is None else self.profile.turns(send)
            holders = getrefcount(carrier)
            self.began = now = ticks()
            self.deadline = now + self._slice
            while ready:
                cell = ready.popleft()
                waiting = cell.context.run(step, cell)
                if waiting is not _TURN_OVER:
                    return (yield from self._stay(carrier, cell, turns, waiting))
                if getrefcount(carrier) > holders:
                    return  # a handler kept `current_task()`, and may yet cancel it
                if self.began > self.deadline:
                    self._let_the_store_in()
                    break
            cell = None
            yield  # the host's pass; lingering for it spares a reply-and-ask loop a second one
            if not ready:
                self.asleep = True
                self._sleeping = self._system.loop.create_future()
                yield from self._sleeping

    @types.coroutine
    def _turns(self) -> _Turns:
        """Runs one turn for each cell that is sent in, and yields whatever its handler awaits.

        One long-lived generator that delegates to handlers spares each message a StopIteration.
        """
        ready, ticks = self.ready, self._ticks
        while True:
            message = args = kwargs = receipt = result = cell = None
            cell = yield _TURN_OVER
            fuel = cell.fuel
            while True:
                if cell.attention:
                    message = cell.next()
                    if message is None:
                        self.began = ticks()
                        break
                elif (message := cell.first) is None:
                    message = cell.queue.popleft()
                else:
                    cell.first = None
                cell.message = message
                name, args, kwargs, receipt = message
                try:
                    if cell.special:
                        result = yield from cell.call(message)
                    elif kwargs is None:
                        if len(args) == 1:  # a call with no star stays in the interpreter's loop
                            result = yield from getattr(cell.actor, name)(args[0])
                        else:
                            result = yield from getattr(cell.actor, name)(*args)
                    elif kwargs is ALONE:
                        result = yield from getattr(cell.actor, name)(args)
                    else:
                        result = yield from getattr(cell.actor, name)(*args, **kwargs)
                except BaseException as error:
                    last = cell.settle(message, None, error)
                    if isinstance(error, KeyboardInterrupt):  # that one is the host's
                        if not last:
                            ready.append(cell)
                        raise
                    if last:
                        return
                else:
                    if cell.attention or cell.message is not message:
                        if cell.settle(message, result, None):
                            return
                    else:
                        cell.message = None
                        if receipt is None:
                            pass
                        elif type(result) is not Reply:
                            try:  # which costs nothing, unlike a call of `done`
                                receipt.set_result(result)
                            except asyncio.InvalidStateError:
                                if not receipt.done():  # else the asker has given up
                                    raise
                        elif not receipt.done():
                            result._join(message)
                self.began = now = ticks()
                if not cell.queue and cell.first is None and not cell.attention:
                    cell.queue = None
                    cell.idle = True
                    break
                fuel -= 1
                if not fuel or now > self.deadline:
                    ready.append(cell)
                    break

    def _stay(self, carrier: _Carrier, cell: Cell, turns: _Turns, waiting: object) -> _Turns:
        """Be the Task of one suspended handler, until its message ends."""
        ticks, deadlocks, context = self._ticks, self._system.deadlocks, cell.context
        # Enough for a resumed handler to send a few messages without joining the line.
        allowance = self._slice / 8
        resumed = self.began
        self._relieve(carrier)
        self.staying[carrier] = cell
        cell.suspended(carrier, ticks() - resumed)
        suspension = cell.suspension
        try:
            while True:
                if waiting is None and ticks() - resumed > allowance:  # a busy `sleep(0)`
                    waiting = self._join_line()
                    waiting._asyncio_future_blocking = True
                if deadlocks.candidates and cell.waits:
                    deadlocks.look_soon()
                thrown: BaseException | None = None
                try:
                    yield waiting
                except BaseException as error:
                    thrown = error
                if carrier.aborted or isinstance(thrown, GeneratorExit):
                    return
                self.began = resumed = ticks()
                self.resumed = suspension
                self.deadline = max(self.deadline, resumed + allowance)
                if self.profile is not None:
                    resume: Any = turns.send if thrown is None else turns.throw
                    waiting = context.run(self.profile.charge, cell, resume, thrown)
                elif thrown is None:
                    waiting = context.run(turns.send, None)
                else:
                    waiting = context.run(turns.throw, thrown)
                self.resumed = None
        except StopIteration:
            return
        finally:
            self.resumed = None
            del self.staying[carrier]

    async def pause(self) -> None:
        self._let_the_store_in()
        if current.get() is None:
            await asyncio.sleep(0)
        else:
            await self._join_line()
        self.deadline = self._ticks() + self._slice

    def _join_line(self) -> asyncio.Future[None]:
        """Handlers that yield resume one to a loop pass, or each would add a slice to it."""
        turn = self._system.loop.create_future()
        if not self._line:
            self._system.clock.call_soon(self._advance_line)
        self._line.append(turn)
        return turn

    def _advance_line(self) -> None:
        line = self._line
        while line:
            if not (turn := line.popleft()).done():
                turn.set_result(None)
                break
        if line:
            self._system.clock.call_soon(self._advance_line)

    def _let_the_store_in(self) -> None:
        if self.store_at_work():
            # Each poll of the loop restarts its threads' wait for the GIL, so hand it over.
            time.sleep(0)

    def close(self) -> list[asyncio.Task[None]]:
        """Cancel the carriers, and return them to be awaited. Only abandoned handlers are left."""
        carriers: list[asyncio.Task[None]] = []
        for carrier in (*self.staying, *filter(None, [self.carrier])):
            carrier.aborted = True
            carrier.cancel()
            carriers.append(carrier)
        return carriers
