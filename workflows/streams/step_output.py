"""What one attempt of a step writes, from the event loop or from any thread."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import suppress
from functools import partial
from typing import Any

from regrow.actors.compat import running_loop
from regrow.actors.errors import ActorStopped, ResourceExhausted
from regrow.workflows.store.journal import Call
from regrow.workflows.streams.output import RunOutput
from regrow.workflows.streams.stream import MOST_UNSTORED, check_stream, too_much_unstored, weight

# By `weight`. Enough for a full commit, and little enough that filling it holds up nobody.
ROOM = 2 << 20
_THREAD_PAUSE = 0.002  # a thread looks for room, since an interrupt must not land in a wait


class Written(Coroutine[Any, Any, None]):
    """What `ctx.write` returns. Unlike a real coroutine, it need not be awaited."""

    __slots__ = ("_wait", "_waiting")

    def __init__(self, wait: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        self._wait = wait
        self._waiting: Coroutine[Any, Any, None] | None = None

    def _begun(self) -> Coroutine[Any, Any, None]:
        if self._waiting is None:
            self._waiting = (self._wait or _nothing)()
        return self._waiting

    def __await__(self) -> Generator[Any, None, None]:
        return self._begun().__await__()

    def send(self, value: Any, /) -> Any:
        return self._begun().send(value)

    def throw(self, *error: Any) -> Any:
        return self._begun().throw(*error)

    def close(self) -> None:
        self._begun().close()


async def _nothing() -> None:
    pass


class StepOutput:
    def __init__(self, output: RunOutput, call: Call, quota: float | None) -> None:
        """`quota` is what is left of the run's for storage."""
        self._output, self._quota = output, quota
        self.size = 0  # the bytes that it has written
        self._writer, self._system = output.host.writer, output.host.system
        self._step, self._call, self._attempt = call.name, call.number, call.starts
        self._closed = False
        self._unstored = 0  # by weight: handed to the writer, and not confirmed
        self._batches: dict[int, int] = {}  # the same, for each batch
        self._lock = threading.Lock()
        self._queue: list[tuple[str, bytes]] = []  # from threads, on their way to the loop
        self._queued = 0

    @property
    def full(self) -> bool:
        return self._unstored + self._queued >= ROOM or self._writer.crowded

    def write(self, stream: object, value: object) -> Awaitable[None]:
        checked = check_stream(stream, "ctx.write")
        self.add(checked.name, checked._encode(self._output.host.codecs, value))
        return Written(self.room if self.full and running_loop() is self._system.loop else None)

    def add(self, stream: str, blob: bytes) -> None:
        """Away from the event loop this blocks until there is room."""
        if self._closed:
            raise attempt_over(self._step)
        if running_loop() is not self._system.loop:
            self._add_from_thread(stream, blob)
            return
        if self._unstored >= MOST_UNSTORED:
            way_out = "On the event loop, await each ctx.write, so that it can wait for room."
            raise too_much_unstored(f"Step {self._step}", way_out)
        with self._lock:
            self._admit(stream, blob)
        if self._queue:
            self._drain()
        self._put(stream, blob)

    def _admit(self, stream: str, blob: bytes) -> None:
        # The item that passes the quota is taken, so that the run fails for that and no retry runs.
        if self._quota is not None and self.size > self._quota:
            raise ResourceExhausted(
                f"Step {self._step} has written past its run's quota of 'storage'. Write less, or "
                "raise the workflow's quota."
            )
        self._output.admit(stream, self._call, weight(blob))
        self.size += len(blob)

    def _put(self, stream: str, blob: bytes) -> None:
        self._output.put(stream, blob, self._call, self._attempt)
        batch, size = self._writer.handed, weight(blob)
        self._unstored += size
        if batch in self._batches:
            self._batches[batch] += size
        else:
            self._batches[batch] = size
            self._writer.after(partial(self._stored, batch))

    def _stored(self, batch: int) -> None:
        self._unstored -= self._batches.pop(batch)

    def when_room(self, callback: Callable[[], object]) -> None:
        """Call back once all that it has written so far is stored."""
        self._drain()
        self._writer.after(callback)

    async def room(self) -> None:
        room = asyncio.Event()
        self.when_room(room.set)
        await room.wait()

    def _add_from_thread(self, stream: str, blob: bytes) -> None:
        while self.full and not self._closed:
            time.sleep(_THREAD_PAUSE)
        with self._lock:
            if self._closed:
                raise attempt_over(self._step)
            self._admit(stream, blob)
            first = not self._queue
            self._queue.append((stream, blob))
            self._queued += weight(blob)
        if first:
            with suppress(RuntimeError):  # the loop has closed
                system = self._system
                system.loop.call_soon_threadsafe(self._drain, context=system.clock.context)

    def _drain(self) -> None:
        with self._lock:
            queue, self._queue = self._queue, []
        for stream, blob in queue:
            self._put(stream, blob)
        with self._lock:
            self._queued -= sum(weight(blob) for _, blob in queue)

    def finish(self) -> None:
        """The attempt has ended. Hand over the rest, ahead of its outcome."""
        with self._lock:
            self._closed = True
        self._drain()

    def abort(self) -> None:
        with self._lock:
            self._closed, self._queue = True, []


def attempt_over(step: str) -> ActorStopped:
    return ActorStopped(
        f"This attempt of step {step} has ended, and can write nothing more. "
        "Wait for the tasks and threads that write before the step returns."
    )
