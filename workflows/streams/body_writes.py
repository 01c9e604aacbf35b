"""What a body writes and labels, until it comes to rest.

Neither is a recorded call, so a replay does them again. The run's mark tells which of them are
stored, by the last outcome that the body had seen when it did them.
"""

from regrow.workflows.store.records import OutputMark
from regrow.workflows.streams.stream import MOST_UNSTORED, too_much_unstored, weight


class BodyWrites:
    def __init__(self, mark: OutputMark | None, *, discard: bool) -> None:
        self._mark = mark or OutputMark()
        self._discard = discard
        self.items: list[tuple[str, bytes]] = []
        self.labels: dict[str, str] = {}
        self.after: list[int] = []  # the outcomes after which it did those, by position
        self._seen = self._weight = 0

    def write(self, seen: int, stream: str, blob: bytes) -> None:
        # It counts what is dropped too, so that a replay is refused where the first pass was.
        if seen != self._seen:
            self._seen, self._weight = seen, 0
        if self._weight >= MOST_UNSTORED:
            way_out = "Write long output from a step, which waits for room."
            raise too_much_unstored("Between two awaits, a workflow's body", way_out)
        self._weight += weight(blob)
        if self._is_new(seen):
            self.items.append((stream, blob))

    def label(self, seen: int, labels: dict[str, str]) -> None:
        if self._is_new(seen):
            self.labels |= labels

    def _is_new(self, seen: int) -> bool:
        if self._discard or seen <= self._mark.seen or seen in self._mark.recent:
            return False
        if not self.after or self.after[-1] != seen:
            self.after.append(seen)
        return True

    def clear(self) -> None:
        self.items, self.labels, self.after = [], {}, []
