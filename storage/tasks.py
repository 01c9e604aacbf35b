"""Reports the background tasks that end with an error, since nobody awaits them."""

import asyncio
import logging
from typing import Any

log = logging.getLogger("regrow")


class LostTasks:
    def __init__(self) -> None:
        # One for each coroutine function, so that it cannot grow with the work.
        self._errors: dict[str, str] = {}

    def note(self, task: asyncio.Task[Any]) -> None:
        """Give this to `add_done_callback`."""
        if not task.cancelled() and (error := task.exception()) is not None:
            name = getattr(task.get_coro(), "__qualname__", task.get_name())
            self._errors[name] = type(error).__name__
            log.error("The background task %s failed.", name, exc_info=error)

    def problems(self) -> list[str]:
        return [
            f"The background task {name} failed with {error}, and its work has stopped."
            " Restart the process."
            for name, error in self._errors.copy().items()
        ]
