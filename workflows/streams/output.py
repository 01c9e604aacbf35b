"""The streams of a run that is in memory: their positions, rows and totals, and the body's mark."""

import threading
from collections.abc import Iterable, Mapping
from typing import Protocol

from msgspec.structs import replace

from regrow.actors.errors import ResourceExhausted
from regrow.actors.system import System
from regrow.storage.codec import Codecs
from regrow.storage.tables.streams import STREAM_ITEMS, STREAMS, StreamItemRow, StreamRow
from regrow.storage.writer import Writer
from regrow.workflows.store.journal import Call
from regrow.workflows.store.records import OutputMark, RunDetail
from regrow.workflows.streams.body_writes import BodyWrites
from regrow.workflows.streams.news import END, StreamNews
from regrow.workflows.streams.stream import MOST_STREAMS, MOST_WRITTEN, too_much_written, weight

OPENING = threading.RLock()  # a first write, which opens an output, may come from any thread
_RECENT = 200  # twice the branches that `flow.map` has under way when one fails


class OutputHost(Protocol):
    system: System
    writer: Writer
    codecs: Codecs
    stream_news: StreamNews


class MarkedRun(Protocol):
    """The owner of the run's row."""

    id: str
    detail: RunDetail

    def set_mark(self, mark: OutputMark) -> None: ...
    def set_labels(self, labels: Mapping[str, str]) -> None: ...


class RunOutput:
    """Only a run that writes has one. Its row then has a mark, so it gets one when it is loaded."""

    def __init__(
        self, host: OutputHost, run: MarkedRun, rows: Iterable[StreamRow], calls: Iterable[Call]
    ) -> None:
        self.host = host
        self._run = run
        self._positions = {row.name: row.position for row in rows}
        self._lock = threading.Lock()
        # Weights of the steps' items. What a crash leaves uncounted, the next attempt voids.
        self._by_call = {c.number: c.detail.written for c in calls if c.detail and c.detail.written}
        self._by_steps = self._mark.by_earlier_calls + sum(self._by_call.values())

    @property
    def _mark(self) -> OutputMark:
        return self._run.detail.mark or OutputMark()

    def admit(self, stream: str, call: int, size: int) -> None:
        """Count a step's item of this weight, or refuse it. Any thread may call this."""
        with self._lock:
            if self._by_steps + size > MOST_WRITTEN:
                raise too_much_written(f"The steps of run {self._run.id!r}", MOST_WRITTEN)
            if stream not in self._positions:
                self._check_room(1, stream)
                self._positions.setdefault(stream, 0)
            self._by_steps += size
            self._by_call[call] = self._by_call.get(call, 0) + size

    def end_attempt(self, call: Call) -> None:
        call.set_written(self._by_call.get(call.number, 0))

    def _check_room(self, more: int, stream: str) -> None:
        if len(self._positions) + more > MOST_STREAMS:
            raise ResourceExhausted(
                f"Stream {stream!r} is one too many for run {self._run.id!r}, which may have "
                f"{MOST_STREAMS:,}. Use fewer, and tell their items apart by a field."
            )

    def put(self, stream: str, blob: bytes, call: int = 0, attempt: int = 1) -> None:
        """Hand an item of an admitted stream to the writer."""
        host, id, mark = self.host, self._run.id, self._run.detail.mark
        if mark is None:
            self._run.set_mark(mark := OutputMark())
        self._positions[stream] = position = self._positions[stream] + 1
        call, now = call and call + mark.earlier_calls, host.system.clock.wall()
        host.writer.put(STREAM_ITEMS, StreamItemRow(id, call, stream, position, attempt, now, blob))
        host.writer.put(STREAMS, StreamRow(id, stream, position))
        host.stream_news.append(id, stream)

    def store(self, writes: BodyWrites, seen: int) -> None:
        """The body has come to rest. If this raises, for a limit, it has written nothing."""
        new = [name for name in dict(writes.items) if name not in self._positions]
        if new:
            self._check_room(len(new), new[-1])
        by_body = self._mark.by_body + sum(weight(blob) for _, blob in writes.items)
        if by_body > MOST_WRITTEN:
            raise too_much_written(f"The body of run {self._run.id!r}", MOST_WRITTEN)
        if writes.labels:
            self._run.set_labels(writes.labels)
        for stream in new:
            self._positions.setdefault(stream, 0)
        recent = (*self._mark.recent, *writes.after)[-_RECENT:]
        self._run.set_mark(replace(self._mark, seen=seen, recent=recent, by_body=by_body))
        for stream, blob in writes.items:
            self.put(stream, blob)
        writes.clear()

    def void(self, call: Call) -> None:
        """`call` starts, so what its earlier attempts wrote is void."""
        if call.starts > 1:
            number = call.number + self._mark.earlier_calls
            self.host.writer.delete(STREAM_ITEMS, self._run.id, number)
            if call.number in self._by_call:
                with self._lock:
                    self._by_steps -= self._by_call.pop(call.number)
                call.set_written(0)

    def lower_mark(self, position: int) -> None:
        """A retry takes back the outcome at `position`, so what follows it may be new."""
        if self._mark.seen >= position:
            self._run.set_mark(replace(self._mark, seen=position - 1))

    def continue_as_new(self, calls: int) -> None:
        mark, self._by_call = self._mark, {}
        self._run.set_mark(
            OutputMark(
                earlier_calls=mark.earlier_calls + calls,
                by_body=mark.by_body,
                by_earlier_calls=self._by_steps,
            )
        )

    def end(self) -> None:
        if self._positions:
            self.host.stream_news.append(self._run.id, END)
