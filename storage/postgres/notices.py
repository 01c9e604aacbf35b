"""Telling a member that there may be news: by LISTEN, or behind a pooler by a timer."""

import asyncio
from collections.abc import Callable
from typing import Any

from regrow.storage.store import StoreNotice

# Mail is usually answered soon. The pause doubles until a member's own polling is as quick.
FIRST_PAUSE_SECONDS = 0.004
LAST_PAUSE_SECONDS = 0.15


class Notices:
    def __init__(self) -> None:
        self.callback: Callable[[StoreNotice], None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._pause = FIRST_PAUSE_SECONDS

    def tell(self, notice: StoreNotice) -> None:
        if self.callback is not None:
            self.callback(notice)

    def heard(self, connection: Any, pid: int, channel: str, payload: object) -> None:
        self.tell("mail" if payload == "mail" else "streams" if payload == "streams" else "members")

    def expect_mail(self) -> None:
        """Prompt several times, at growing intervals."""
        if self._timer is None or self._pause > FIRST_PAUSE_SECONDS:
            self.stop()
            self._prompt_in(FIRST_PAUSE_SECONDS)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _prompt_in(self, pause: float) -> None:
        self._pause = pause
        self._timer = asyncio.get_running_loop().call_later(pause, self._prompt)

    def _prompt(self) -> None:
        self._timer = None
        if self._pause * 2 <= LAST_PAUSE_SECONDS:
            self._prompt_in(self._pause * 2)
        self.tell("mail")
