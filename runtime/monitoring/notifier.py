"""Knows which alerts are firing, and calls the user's handler when that changes."""

import asyncio
import inspect
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from regrow.actors.log import logger
from regrow.actors.node import Node
from regrow.actors.system import System
from regrow.runtime.monitoring.options import Alert, Rule

MOST_FIRING = 100  # for each rule; one bad deploy can leave every run stuck
MOST_WAITING = 1_000
HANDLER_TIMEOUT = 30.0


class Notifier:
    """It is a `Part`, so that a shutdown waits for the alerts that are on their way."""

    def __init__(self, system: System, handler: Callable[[Alert], object]) -> None:
        self.firing: defaultdict[Rule, dict[str, Alert]] = defaultdict(dict)
        self._system = system
        self._handler = handler
        self._waiting: deque[Alert] = deque()
        self._calling: asyncio.Task[None] | None = None
        self._quiet = asyncio.Event()
        self._quiet.set()
        self._overdue = False

    def fire(self, rule: Rule, subject: str, detail: str) -> None:
        """Past a limit nothing is noted, so the rule fires later if it still holds."""
        firing = self.firing[rule]
        if subject in firing or len(firing) >= MOST_FIRING or len(self._waiting) >= MOST_WAITING:
            return
        firing[subject] = alert = Alert(rule, subject, True, detail, self._system.events.now())
        self._send(alert)

    def clear(self, rule: Rule, subject: str, detail: str) -> None:
        if (alert := self.firing[rule].pop(subject, None)) is not None:
            self._send(replace(alert, firing=False, detail=detail))

    def _send(self, alert: Alert) -> None:
        self._waiting.append(alert)
        self._call_next()

    def _call_next(self, done: "asyncio.Task[None] | None" = None) -> None:
        if done is not None:
            self._calling = None
        if self._calling is not None:
            return
        if not self._waiting or self._overdue or self._system.closed:
            self._quiet.set()
            return
        self._quiet.clear()
        # A Task for each call, so that a handler which is cancelled stops no other.
        self._calling = self._system.task(self._call(self._waiting.popleft()))
        self._calling.add_done_callback(self._call_next, context=self._system.clock.context)

    async def _call(self, alert: Alert) -> None:
        try:
            if inspect.isawaitable(result := self._handler(alert)):
                async with asyncio.timeout(HANDLER_TIMEOUT):
                    await result
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:
            if self._calling is not None and self._calling.cancelling():
                raise  # from outside, unlike a CancelledError of the handler's own
            logger("regrow").exception("the alert handler failed", alert=str(alert))

    def nodes(self) -> list[Node]:
        return []

    async def stop(self) -> None:
        await self._quiet.wait()

    def kill_overdue(self) -> None:
        self._overdue = True
        self._quiet.set()
        if self._calling is not None:
            self._calling.cancel()
