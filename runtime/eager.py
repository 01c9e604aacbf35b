"""`Scheduling(eager=True)`: an ask to an idle actor runs the handler at once, on the asker's stack.

The handler must not run in the asker's Task, or a timeout in it would cancel the asker. So it
borrows the identity of a resting carrier, and if it suspends, that carrier wakes and stays with it.
The depth to which such asks nest is therefore the number of carriers that may rest.

This is the hot path. It is dense where the benchmark shows that it pays.
"""

import asyncio
import types
from collections import deque
from collections.abc import Awaitable
from sys import _getframe, getrecursionlimit, getrefcount
from typing import Any

from regrow.actors.cell import Cell
from regrow.actors.compat import current_tasks, wake_waiter
from regrow.actors.context import Context
from regrow.actors.messages.message import ALONE, Message
from regrow.actors.policies import Scheduling
from regrow.actors.ref import wait_for
from regrow.actors.replies import Reply
from regrow.actors.system import System
from regrow.runtime.carrier import TURN_OVER, Carrier, TurnTaker, need_room_for_a_carrier
from regrow.runtime.scheduler import Scheduler

DEEPEST = 8  # eager asks within each other
_FRAMES_NEEDED = 100  # to end a message in any way, with its log lines and its restart
_CLOSED = float("-inf")
_ANSWERED = object()


class EagerScheduler(Scheduler):
    """In each pass of the loop, eager asks have one slice between them."""

    __slots__ = ("_loop", "_until", "_opened", "_recruited", "result", "_put_off")

    def __init__(self, system: System, scheduling: Scheduling, ready: deque[Any]) -> None:
        super().__init__(system, scheduling, ready)
        self.eager = True
        self._most_resting = DEEPEST
        self._loop = system.loop
        self._until = _CLOSED  # the end of this pass's slice
        self._opened = False  # this pass has had its slice, or is having it
        self._recruited = False  # a carrier has been started in this pass, to rest
        self.result: Any = None
        self._put_off: list[tuple[Carrier, Cell, TurnTaker, object, float]] = []  # to hand over

    def ask_now(
        self,
        cell: Cell,
        name: str,
        args: Any,
        kwargs: Any,
        sender: Context[Any] | None,
    ) -> Awaitable[object] | None:
        """Give the idle `cell` a message, whose `args` and `kwargs` are as in a `Message`.

        Returns what the asker must await, or `None` if the answer is in `result` already.
        """
        now, loop = self._ticks(), self._loop
        if (
            now > self._until
            or cell.attention
            or (
                sender is not None
                and (sender._cell.special or sender._cell.system is not cell.system)
            )
        ) and not self._allows(now, cell, sender):
            return self._queue(now, cell, name, args, kwargs)
        try:
            asker = current_tasks[loop]
            carrier = self._resting.pop()
        except LookupError:
            self._recruit()
            return self._queue(now, cell, name, args, kwargs)
        step, reply, turns = carrier.eager or self._equip(carrier)
        # As a rule the result comes back by `result`, and the same Future serves the next ask.
        cell.message = message = (name, args, kwargs, reply)
        cell.idle = False
        current_tasks[loop] = carrier
        outer, began, holders = self.asked, self.began, getrefcount(carrier)
        self.asked = cell
        self.began = now
        try:
            waiting = cell.context.run(step, cell)
            if waiting is _ANSWERED:
                if getrefcount(carrier) > holders or carrier.marked:
                    _retire(carrier)  # the handler has kept `current_task()`
                else:
                    self._resting.append(carrier)
                return None
            carrier.eager = None
            if waiting is not TURN_OVER:
                if getattr(waiting, "_asyncio_future_blocking", False):
                    waiting._asyncio_future_blocking = False  # as a Task would, for other awaiters
                try:
                    _need_stack()
                except RecursionError:
                    self._put_off.append((carrier, cell, turns, waiting, self._ticks() - now))
                else:
                    self._hand_over(carrier, cell, turns, waiting, self._ticks() - now)
            elif getrefcount(carrier) > holders or carrier.marked:
                _retire(carrier)
            else:
                self._resting.append(carrier)
        except RecursionError:  # the asker's stack had no room for the handler to begin
            if cell.message is message and carrier.handed is None:
                cell.message, cell.idle, carrier.eager = None, True, None
                self._resting.append(carrier)
            raise
        except BaseException:  # a KeyboardInterrupt, which the handler's cell has dealt with
            carrier.cancel()
            raise
        finally:
            current_tasks[loop] = asker
            self.asked = outer
            self.began = began
        return self._answer(cell, reply, message)

    def _equip(self, carrier: Carrier) -> tuple[Any, asyncio.Future[Any], TurnTaker]:
        next(turns := self._single_turns())
        equipment = carrier.eager = turns.send, self._loop.create_future(), turns
        return equipment

    @types.coroutine
    def _single_turns(self) -> TurnTaker:
        """Runs the `message` of each cell that is sent in, and yields what its handler awaits."""
        error: BaseException | None = None
        while True:
            cell = yield _ANSWERED
            name, args, kwargs, _ = message = cell.message
            try:
                if cell.special:
                    result = yield from cell.call(message)
                elif kwargs is ALONE:  # a call with no star stays in the interpreter's loop
                    result = yield from getattr(cell.actor, name)(args)
                elif kwargs is None:
                    result = yield from getattr(cell.actor, name)(*args)
                else:
                    result = yield from getattr(cell.actor, name)(*args, **kwargs)
            except BaseException as raised:
                result, error = None, raised
                break
            if cell.attention or cell.message is not message or type(result) is Reply:
                break
            if cell.first is None and cell.queue is None:
                cell.idle = True
            else:
                try:
                    self._give_turn(cell)
                except RecursionError:
                    break
            cell.message = None
            self.result = result
            del message, args, kwargs, result, cell  # or they would outlast the ask
        try:
            _need_stack()
        except RecursionError:
            try:  # `suppress` would need a frame
                yield  # as if the handler had suspended, so that its carrier goes on from here
            except asyncio.CancelledError:
                pass
        if not (last := cell.settle(message, result, error)):
            self._give_turn(cell)
        if isinstance(error, KeyboardInterrupt):  # that one is the host's
            raise error
        ends_carrier = last and error is not None
        message = args = kwargs = result = cell = error = None
        if not ends_carrier:
            yield TURN_OVER  # the outcome is in the message's Future

    def _give_turn(self, cell: Cell) -> None:
        if self.asleep:
            self.wake()
        self.ready.append(cell)

    def _hand_over(
        self, carrier: Carrier, cell: Cell, turns: TurnTaker, waiting: object, spent: float
    ) -> None:
        """Call it while `carrier` is the current Task, so that a cancel spares any clean-up."""
        carrier.handed = cell, turns, waiting
        self.staying[carrier] = cell
        _wake(carrier)
        cell.suspended(carrier, spent)

    async def _answer(self, cell: Cell, reply: asyncio.Future[Any], message: Message) -> object:
        if reply.done():
            reply.exception()  # or asyncio would log it, if the asker is cancelled now
            await asyncio.sleep(0)  # the actor's turn comes first, to finish a stop or a crash
        return await wait_for(cell, reply, message)

    # The asks that wait their turn after all

    def _allows(self, now: float, cell: Cell, sender: Context[Any] | None) -> bool:
        if not self._opened and self.profile is None and not self._system.closed:
            self._system.clock.call_soon(self._end_pass)
            self._opened, self._until = True, now + self._slice
        if now > self._until or cell.attention:
            return False
        if sender is None:
            return True
        # These would be charged for the handler's work, as would an actor of another runtime.
        asker = sender._cell
        return asker.system is cell.system and not asker.settings.metered and asker.role != "step"

    def _end_pass(self) -> None:
        self._opened, self._until, self._recruited = False, _CLOSED, False
        while self._put_off:
            self._hand_over(*self._put_off.pop())

    def _recruit(self) -> None:
        if not self._recruited:
            need_room_for_a_carrier()
            self._recruited = True
            self._start_carrier()

    def _queue(
        self, now: float, cell: Cell, name: str, args: Any, kwargs: Any
    ) -> Awaitable[object]:
        reply = self._loop.create_future()
        cell.accept(message := (name, args, kwargs, reply))
        if now > self._until > _CLOSED:
            self._until = _CLOSED
            return self._answer_last(cell, reply, message)
        return wait_for(cell, reply, message)

    async def _answer_last(
        self, cell: Cell, reply: asyncio.Future[Any], message: Message
    ) -> object:
        """For the asker who used up the slice, and would otherwise be first to the next one too."""
        result = await wait_for(cell, reply, message)
        await self._join_line()
        return result


def _need_stack() -> None:
    """Raise `RecursionError` now, if it might come halfway through a change to a cell."""
    try:
        _getframe(max(getrecursionlimit() - _FRAMES_NEEDED, _FRAMES_NEEDED))
    except ValueError:  # there is no frame that far down
        return
    raise RecursionError


def _wake(carrier: Carrier) -> None:
    if carrier.wakeup is not None and not carrier.wakeup.done():
        wake_waiter(carrier.wakeup)


def _retire(carrier: Carrier) -> None:
    """Have it end. A cancel would reach whoever awaits it."""
    carrier.marked = True
    _wake(carrier)


def calls_handlers(frame: types.FrameType) -> bool:
    """Whether the frames above `frame` are those of the handler of its `cell`."""
    return frame.f_code in (Scheduler._turns.__code__, EagerScheduler._single_turns.__code__)
