"""Keeps the steps that were running when the process died from sharing the blame."""

from collections import deque
from collections.abc import Callable


class Suspects:
    """A step on its last chance runs beside no other step that has been cut off before."""

    def __init__(self) -> None:
        self._running: dict[object, bool] = {}
        self._line: deque[tuple[object, bool, Callable[[], object]]] = deque()

    def enter(self, who: object, last_chance: bool, go: Callable[[], object]) -> bool:
        """True if it may run now. Otherwise `go` is called when it may."""
        if not self._line and self._fits(last_chance):
            self._running[who] = last_chance
            return True
        self._line.append((who, last_chance, go))
        return False

    def leave(self, who: object) -> None:
        if self._running.pop(who, None) is None:
            self._line = deque(entry for entry in self._line if entry[0] is not who)
        while self._line and self._fits(self._line[0][1]):
            who, last_chance, go = self._line.popleft()
            self._running[who] = last_chance
            go()

    def _fits(self, last_chance: bool) -> bool:
        return not self._running or not (last_chance or next(iter(self._running.values())))
