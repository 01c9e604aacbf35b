"""The fair scheduler.

Actors with mail wait in one queue. A Task for each would cost more than most messages do, so one
carrier Task takes turns from the queue and steps each handler itself, in the actor's own context
variables. If a handler suspends, that carrier stays with it to the end of the message, and another
takes over the queue. A carrier that has nothing to do rests, and is woken in place of a new one.

This is the hot path. It is dense where the benchmark shows that it pays.
"""

import asyncio
import sys
import time
import types
from collections import deque
from collections.abc import Callable
from sys import getrefcount
from typing import Any, cast

from regrow.actors.ambient import current
from regrow.actors.cell import Cell
from regrow.actors.compat import wake_waiter
from regrow.actors.messages.message import ALONE
from regrow.actors.policies import Scheduling
from regrow.actors.replies import Reply
from regrow.actors.suspension import SuspendedHandler
from regrow.actors.system import System
from regrow.actors.units import seconds
from regrow.runtime.carrier import TURN_OVER, Carrier, TurnTaker, need_room_for_a_carrier
from regrow.runtime.inspection.cpu_profile import CpuProfile


class Scheduler:
    __slots__ = (
        *("ready", "asleep", "eager", "fuel", "deadline", "began", "carrier", "staying"),
        *("serving", "resumed", "asked", "store_call", "profile", "_system", "_slice", "_ticks"),
        *("_carriers", "_resting", "_most_resting", "_fewest_holders", "_fewest_serving", "_line"),
    )

    # Only an `EagerScheduler` has these.
    ask_now: Callable[..., Any]
    result: Any

    def __init__(self, system: System, scheduling: Scheduling, ready: deque[Any]) -> None:
        self.ready = ready
        self.asleep = True
        self.eager = False
        self.fuel = scheduling.fuel
        self.deadline = 0.0
        self.began = 0.0  # when the running message did, in `Clock.ticks`
        self.carrier: Carrier | None = None  # the one that serves the queue
        self.staying: dict[Carrier, Cell] = {}  # those that stay with a suspended handler
        # For the watchdog: whose turn `carrier` is taking, which suspended handler runs now, and
        # whose handler the innermost eager ask is running.
        self.serving: Callable[[], Cell | None] = lambda: None
        self.resumed: SuspendedHandler | None = None
        self.asked: Cell | None = None
        self.store_call: Callable[[], object] = lambda: None  # the latest that is under way
        self.profile: CpuProfile | None = None  # while somebody watches who uses the CPU
        self._system = system
        self._slice = seconds(scheduling.slice, "slice")
        self._ticks = system.clock.ticks
        self._carriers: dict[Carrier, None] = {}
        self._resting: deque[Carrier] = deque()  # a list would be reallocated as it empties
        self._most_resting = 2  # enough where one handler ends as the next suspends
        # The references to a carrier that nobody has kept, between its jobs and while it serves.
        # Each is the least ever seen, as a host may be holding any one carrier from `all_tasks()`.
        self._fewest_holders = self._fewest_serving = sys.maxsize
        self._line: deque[asyncio.Future[None]] = deque()

    # Carriers

    def wake(self) -> None:
        """Near the end of the stack it raises `RecursionError`, and has then changed nothing."""
        carrier = self._resting.pop() if self._resting else None
        self.asleep = False  # at once, since a finalizer may send a message in the middle of this
        try:
            if carrier is None:
                need_room_for_a_carrier()
                carrier = self._start_carrier()
            else:
                wake_waiter(carrier.wakeup)  # type: ignore[arg-type]
        except RecursionError:
            self.asleep = True
            if carrier is not None:
                self._resting.append(carrier)
            raise
        self.carrier = carrier

    def _start_carrier(self) -> Carrier | None:
        system = self._system
        if system.closed or system.loop.is_closed():
            return None
        carrier = Carrier(self._carry(), system.loop, system.clock.context, self._cancelled)
        self._carriers[carrier] = None
        asyncio.Task.add_done_callback(carrier, self._ended, context=system.clock.context)
        return carrier

    def _cancelled(self, carrier: Carrier) -> None:
        if self.carrier is carrier:
            self.deadline = 0.0  # the cancel must not reach the next actor in the queue
        elif carrier in self._resting:
            self._resting.remove(carrier)

    def _ended(self, carrier: Any) -> None:
        del self._carriers[carrier]
        self._relieve(carrier)

    def _relieve(self, carrier: Carrier) -> None:
        """`carrier` serves the queue no longer."""
        if self.carrier is carrier:
            self.carrier = None
            self.asleep = True
            if self.ready and self._resting:
                self.wake()
            elif self.ready:  # as `wake` would, but this stack is known to be short
                self.asleep = False
                self.carrier = self._start_carrier()

    async def _carry(self) -> None:
        carrier = cast(Carrier, asyncio.current_task())
        holders = getrefcount(carrier) - (self.carrier is carrier)
        self._fewest_holders = min(self._fewest_holders, holders)
        next(turns := self._turns())
        while True:
            if self.carrier is carrier:
                await self._serve(carrier, turns)
            if (
                getrefcount(carrier) > self._fewest_holders  # a handler has kept it, and may cancel
                or len(self._resting) >= self._most_resting
                or self.carrier is carrier
                or not carrier.is_as_new()
            ):
                return
            carrier.wakeup = self._system.loop.create_future()
            self._resting.append(carrier)
            try:
                await carrier.wakeup
            except asyncio.CancelledError as cancel:
                if carrier.handed is None:
                    raise
                return await self._take_over(carrier, cancel)
            if carrier.handed is not None:
                await self._take_over(carrier, None)

    # Turns

    @types.coroutine
    def _serve(self, carrier: Carrier, turns: TurnTaker) -> TurnTaker:
        """Until the queue is empty, or a handler that has suspended has ended."""
        ready, ticks, send, span = self.ready, self._ticks, turns.send, self._slice
        if (holders := getrefcount(carrier)) > self._fewest_serving:
            holders = self._fewest_serving
        self._fewest_serving = holders
        cell: Any = None
        self.serving = lambda: cell  # a closure's variable costs no more to set than a local one
        while ready:
            step = send if self.profile is None else self.profile.turns(send)
            self.began = now = ticks()
            self.deadline = now + span
            while True:  # Python 3.11 does not specialise the code for a loop with a condition
                cell = ready.popleft()
                waiting = cell.context.run(step, cell)
                if waiting is not TURN_OVER:
                    began = self.began
                    self._relieve(carrier)
                    self.staying[carrier] = cell
                    cell.suspended(carrier, ticks() - began)
                    return (yield from self._stay(carrier, cell, turns, waiting, began))
                if getrefcount(carrier) > holders:
                    return  # a handler kept `current_task()`, and may yet cancel it
                if not ready or self.began > self.deadline:
                    break
            cell = None
            if self.began > self.deadline:
                call = self._let_the_store_in(None)
                yield  # the host's pass
                self._let_the_store_in(call)
            else:
                yield  # lingering for that pass spares a reply-and-ask loop a second one
        self.carrier, self.asleep = None, True

    @types.coroutine
    def _turns(self) -> TurnTaker:
        """Runs one turn for each cell that is sent in, and yields whatever its handler awaits.

        One long-lived generator that delegates to handlers spares each message a StopIteration.
        """
        ready, ticks, alone, method = self.ready, self._ticks, ALONE, getattr  # locals are quicker
        while True:
            cell = yield TURN_OVER
            fuel = cell.fuel
            while True:
                if cell.attention:
                    message = cell.next()
                    if message is None:
                        args = kwargs = receipt = result = None
                        self.began = ticks()
                        break
                elif (message := cell.first) is not None:
                    cell.first = None
                else:
                    message = cell.queue.popleft()
                cell.message = message
                name, args, kwargs, receipt = message
                try:
                    if cell.special:
                        result = yield from cell.call(message)
                    elif kwargs is alone:  # a call with no star stays in the interpreter's loop
                        result = yield from method(cell.actor, name)(args)
                    elif kwargs is not None:
                        result = yield from method(cell.actor, name)(*args, **kwargs)
                    elif not args:
                        result = yield from method(cell.actor, name)()
                    else:
                        result = yield from method(cell.actor, name)(*args)
                except BaseException as error:
                    last = cell.settle(message, result := None, error)
                    if isinstance(error, KeyboardInterrupt):  # that one is the host's
                        if not last:
                            ready.append(cell)
                        raise
                    if last:
                        return
                else:
                    if cell.attention or cell.message is not message:
                        if cell.settle(message, result, None):
                            break
                    else:
                        cell.message = None
                        if receipt is not None:
                            if type(result) is Reply:
                                if not receipt.done():
                                    result._join(message)
                            else:
                                try:  # which costs nothing, unlike a call of `done`
                                    receipt.set_result(result)
                                except asyncio.InvalidStateError:
                                    if not receipt.done():  # else the asker has given up
                                        raise
                self.began = ticks()
                if not cell.queue and cell.first is None and not cell.attention:
                    cell.queue = None
                    cell.idle = True
                    break
                fuel -= 1
                if fuel == 0 or self.began > self.deadline:
                    ready.append(cell)
                    break
            del message, args, kwargs, receipt, result, cell  # or they would outlast the turn

    # Handlers that have suspended

    @types.coroutine
    def _take_over(self, carrier: Carrier, cancel: asyncio.CancelledError | None) -> TurnTaker:
        """Stay with the handler that an eager ask began, and pass on a cancel that came between."""
        assert carrier.handed is not None
        (cell, turns, waiting), carrier.handed = carrier.handed, None
        if asyncio.isfuture(waiting):
            waiting._asyncio_future_blocking = True  # a Task takes no Future without it
        if cancel is not None:
            carrier.cancel(*cancel.args)  # which reaches `waiting` once that is yielded
            carrier.uncancel()
        yield from self._stay(carrier, cell, turns, waiting, self._ticks())

    def _stay(
        self, carrier: Carrier, cell: Cell, turns: TurnTaker, waiting: object, resumed: float
    ) -> TurnTaker:
        """Be the Task of one suspended handler, until its message ends."""
        ticks, deadlocks, context = self._ticks, self._system.deadlocks, cell.context
        # Enough for a resumed handler to send a few messages without joining the line.
        allowance = self._slice / 8
        suspension = cell.suspension
        try:
            while waiting is not TURN_OVER:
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
                if resumed + allowance > self.deadline:
                    self.deadline = resumed + allowance
                if self.profile is not None:
                    resume: Any = turns.send if thrown is None else turns.throw
                    waiting = context.run(self.profile.charge, cell, resume, thrown)
                elif thrown is None:
                    waiting = context.run(turns.send, None)
                else:
                    waiting = context.run(turns.throw, thrown)
                self.resumed = None
        except StopIteration:
            carrier.marked = True  # its `turns` has ended
        finally:
            self.resumed = None
            del self.staying[carrier]

    # Yielding

    async def pause(self) -> None:
        call = self._let_the_store_in(None)
        if current.get() is None:
            await asyncio.sleep(0)
        else:
            await self._join_line()
        self._let_the_store_in(call)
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

    def _let_the_store_in(self, unless: object) -> object:
        """Hand the GIL to the store's threads, since each poll of the loop restarts their wait.

        It returns the call that they are at. Pass that back as `unless` before the next slice,
        or one that has begun in between would have to wait for all of it.
        """
        if (call := self.store_call()) is not None and call is not unless:
            time.sleep(0)
        return call

    def close(self) -> list[Carrier]:
        """Cancel the carriers, and return them to be awaited. Only abandoned handlers are left."""
        self._system.time_limits.close()
        carriers = list(self._carriers)
        for carrier in carriers:
            carrier.aborted = True
            carrier.cancel()
        return carriers
