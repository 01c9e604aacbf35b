"""One restart under way: of a single child, or of the group that its failure takes with it."""

import asyncio
from typing import TYPE_CHECKING

from regrow.actors.node import DOWN, ENDED, Node, passed
from regrow.actors.policies import Backoff, next_delay
from regrow.supervision.policy import backoff_for, to_restart

if TYPE_CHECKING:
    from regrow.supervision.supervisor import SupervisorNode


class PendingRestart:
    """It runs in its own Task, so its supervisor answers requests and can be stopped meanwhile.

    `key` is the child if that restarts alone, and the supervisor if its children restart in groups.
    """

    def __init__(self, supervisor: "SupervisorNode", key: Node) -> None:
        self.supervisor = supervisor
        self.key = key
        self.to_start: dict[Node, None] = {}  # stopping or down, and to be started by this restart
        self.failed: dict[Node, BaseException | None] = {}  # since the last try was planned
        self._on_message = True
        self.task = supervisor.system.task(self._run())

    def add(self, child: Node, error: BaseException | None, *, on_message: bool) -> None:
        self.failed[child] = error
        self._on_message &= on_message
        if self.key is self.supervisor and self.supervisor.starting is not None:
            _keep_waiting(child, error)

    async def _run(self) -> None:
        supervisor = self.supervisor
        if self.key is supervisor:
            await passed(supervisor.starting)
        while self.failed:
            failed, group = self.failed, self._plan()
            if len(group) != 1 or group[0].phase is not DOWN:
                await self._stop(group)
            backoff = backoff_for(supervisor.policy, on_message=self._on_message)
            self._on_message = True
            if backoff is not None:
                cause = next((each for each in failed.values() if each is not None), None)
                await self._back_off(group, backoff, cause)
            await self._start(group)
            await asyncio.sleep(0)  # a try need not have waited, and may have ended this restart
        if supervisor.restarts.get(self.key) is self:  # else a failed start made it give up
            del supervisor.restarts[self.key]

    def _plan(self) -> list[Node]:
        supervisor, failed = self.supervisor, self.failed
        self.failed = {}
        if self.key is not supervisor and self.key.phase is not ENDED:
            self.to_start = {self.key: None}
            return [self.key]
        children = list(supervisor.members.values()) if self.key is supervisor else []
        due = [n for n, each in enumerate(children) if each in failed or each in self.to_start]
        group = to_restart(supervisor.policy.strategy, children, due[0]) if due else []
        self.to_start = {child: None for child in group if child.phase is not ENDED}
        return list(self.to_start)

    async def _stop(self, group: list[Node]) -> None:
        outer = self.supervisor.held
        for child in group:
            child.hold(outer or self)
        for child in group:
            if child not in self.supervisor.declared:
                child.stop_by_parent(False)  # those that were added stop side by side
        for child in reversed(group):
            await passed(child.stop_by_parent(False))
            if (
                child.stop_requested
                and child.phase is DOWN
                and child.options.restart != "permanent"
            ):
                self.supervisor.finished(child, child.error)
                await asyncio.sleep(0)  # that may have ended this restart
            elif child.options.restart == "temporary":
                self.supervisor.retire(child, None)
        for child in group:
            child.hold(self.supervisor.held)

    async def _back_off(
        self, group: list[Node], backoff: Backoff, cause: BaseException | None
    ) -> None:
        supervisor, system = self.supervisor, self.supervisor.system
        failures, since = supervisor.streaks.get(self.key, (0, 0.0))
        if system.clock.monotonic() - since > supervisor.policy.within:
            failures = 0  # it has been up for long enough to be forgiven
        for child in group:
            _keep_waiting(child, cause)
        with supervisor.window.paused():
            await system.clock.sleep(next_delay(backoff, failures + 1, system.random))
        if self.key.phase is not ENDED:
            supervisor.streaks[self.key] = failures + 1, system.clock.monotonic()

    async def _start(self, group: list[Node]) -> None:
        supervisor = self.supervisor
        for child in group:
            if self.failed:
                return  # one that was started has failed already: plan again
            error = None
            if child.phase is DOWN:
                error = await supervisor.start_child(child, self.to_start)
            del self.to_start[child]
            if error is not None:
                child.restart_delayed(error)
                supervisor.failed(child, error, on_message=False)
                if supervisor.restarts.get(self.key) is not self:
                    return


def _keep_waiting(child: Node, cause: BaseException | None) -> None:
    if cause is None:
        cause = RuntimeError(f"{child.path} is waiting to be restarted.")
    child.restart_delayed(cause)
