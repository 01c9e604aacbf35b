"""A running pipeline: one actor, whose tasks move items between queues and its workers."""

import asyncio
import inspect
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from regrow.actors.actor import Actor
from regrow.actors.context import cooperate
from regrow.actors.errors import ActorCrashed, ActorStopped, BudgetExceeded
from regrow.actors.interrupt import enter
from regrow.actors.node import Killed
from regrow.actors.policies import Budget, next_delay
from regrow.actors.ref import Ref
from regrow.storage.codec.attributes import text_of
from regrow.storage.errors import Rejected
from regrow.workflows.errors import RetryAfter, StepFailed
from regrow.workflows.specs import Retry

_END, _NOTHING = object(), object()


@dataclass
class StageStats:
    """What one stage of a pipeline has done. Times are in seconds.

    An item that it has `received` is `passed` on, `dropped` by a filter, `failed`, or under way.
    A batch stage counts each list that it passes as one. `busy` adds up the time of all attempts,
    `slowest` is that of the longest, and `blocked` is the time spent waiting for the next stage.
    """

    received: int = 0
    passed: int = 0
    dropped: int = 0
    failed: int = 0
    retries: int = 0
    busy: float = 0.0
    slowest: float = 0.0
    blocked: float = 0.0
    last_error: str | None = None


@dataclass(frozen=True)
class Stage:
    kind: Literal["map", "filter", "batch"]
    name: str
    work: Callable[[Any], Any] = bool
    workers: int = 1
    retry: Retry = Retry()  # noqa: RUF009 (it is frozen)
    budget: Budget = Budget()  # noqa: RUF009
    size: int = 1
    within: float | None = None


@dataclass(frozen=True)
class PipelineLayout:
    name: str
    source: Iterable[Any] | AsyncIterable[Any]
    ordered: bool
    queue: int
    raises: bool
    stages: tuple[Stage, ...]


class _Placeholder:
    """Keeps an item's place in a queue while it is worked on."""

    __slots__ = ("item", "filled")

    def __init__(self) -> None:
        self.item: object = _NOTHING
        self.filled = asyncio.Event()


class _StageQueue:
    """A bounded queue with one reader at a time, who may be cancelled without losing an item."""

    def __init__(self, size: int) -> None:
        self.queue: asyncio.Queue[object] = asyncio.Queue(size)
        self._head: object = _NOTHING

    async def take(self) -> object:
        while True:
            if (item := self._head) is _NOTHING:
                item = self._head = await self.queue.get()
            if item is _END:
                return item
            if type(item) is _Placeholder:
                await item.filled.wait()
                item = item.item
            self._head = _NOTHING
            if item is not _NOTHING:
                return item


class Worker(Actor):
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    async def process(self, item: object) -> object:
        result = enter(self._stage.work, (item,), {})
        result = await result if inspect.isawaitable(result) else result
        # Here, where an answer that has no truth value fails its own item and no other.
        return enter(bool, (result,), {}) if self._stage.kind == "filter" else result


class PipelineRunner(Actor):
    """`outcome` is given the error that `run` raises, or None."""

    def __init__(
        self, layout: PipelineLayout, stats: dict[str, StageStats], outcome: asyncio.Future[Any]
    ) -> None:
        self._layout = layout
        self._stats = stats
        self._outcome = outcome
        self._source_error: Exception | None = None

    @staticmethod
    async def wait_for_end(ref: "Ref[PipelineRunner]", outcome: asyncio.Future[Any]) -> None:
        """Wait until it has ended and all of it is gone, even if the caller is cancelled."""
        ended = ref._ended()
        try:
            crash = await ended
        except asyncio.CancelledError:
            outcome.cancel()
            ref._node.stop()
            await ended
            raise
        if not outcome.done():
            cell = ref._node
            overdue = isinstance(crash, Killed) and (cell.stop_requested or cell.system.closing)
            stopped = crash is None or overdue
            kind, how = (ActorStopped, "was stopped") if stopped else (ActorCrashed, "crashed")
            raise kind(f"The pipeline {ref.path} {how} before its source had ended.") from crash
        if (error := outcome.result()) is not None:
            raise error

    async def on_start(self) -> None:
        layout, ctx = self._layout, self.ctx
        self._clock = ctx._cell.system.clock
        inlet = _StageQueue(layout.queue)
        jobs = [partial(self._read_source, inlet)]
        for stage in layout.stages:
            # In order, each item being worked on holds a place in the queue after its stage.
            outlet = _StageQueue(layout.queue + (stage.workers if layout.ordered else 0))
            if stage.kind == "batch":
                jobs.append(partial(self._batch, stage, inlet, outlet))
            else:
                turn, working = asyncio.Lock(), set(range(stage.workers))
                for n in range(stage.workers):
                    make, name = partial(Worker, stage), f"{stage.name[:240]}-{n}"
                    worker = await ctx.spawn(make, name, budget=stage.budget, restart="permanent")
                    jobs.append(partial(self._feed, stage, worker, inlet, outlet, turn, working))
            inlet = outlet
        for job in (*jobs, partial(self._drain, inlet)):
            ctx.task(job)

    def _end(self, error: BaseException | None) -> None:
        if not self._outcome.done():
            self._outcome.set_result(error)
        self.ctx.stop()

    async def _read_source(self, outlet: _StageQueue) -> None:
        source, items = self._layout.source, None
        try:
            if isinstance(source, AsyncIterable):
                async for item in (items := aiter(source)):
                    await outlet.queue.put(item)
                    await cooperate()
            else:
                rest = enter(iter, (source,), {})
                while (item := enter(next, (rest, _END), {})) is not _END:
                    await outlet.queue.put(item)
                    await cooperate()
        except Exception as error:
            self._source_error = error
        finally:
            if inspect.isasyncgen(items):  # else its `finally` would wait for the collector
                await items.aclose()
        await outlet.queue.put(_END)

    async def _drain(self, inlet: _StageQueue) -> None:
        while await inlet.take() is not _END:
            pass
        self._end(self._source_error)

    async def _put(self, outlet: _StageQueue, item: object, stats: StageStats) -> None:
        if not outlet.queue.full():
            return outlet.queue.put_nowait(item)
        began = self._clock.monotonic()
        await outlet.queue.put(item)
        stats.blocked += self._clock.monotonic() - began

    async def _batch(self, stage: Stage, inlet: _StageQueue, outlet: _StageQueue) -> None:
        stats = self._stats[stage.name]
        while (item := await inlet.take()) is not _END:
            items = [item]
            stats.received += 1
            with suppress(TimeoutError):
                async with asyncio.timeout(stage.within):
                    while len(items) < stage.size and (item := await inlet.take()) is not _END:
                        items.append(item)
                        stats.received += 1
            stats.passed += 1
            await self._put(outlet, items, stats)
        await outlet.queue.put(_END)

    async def _feed(
        self,
        stage: Stage,
        worker: Ref[Worker],
        inlet: _StageQueue,
        outlet: _StageQueue,
        turn: asyncio.Lock,
        working: set[int],
    ) -> None:
        stats = self._stats[stage.name]
        in_order = self._layout.ordered and stage.workers > 1
        while True:
            async with turn:
                if (item := await inlet.take()) is _END:
                    break
                stats.received += 1
                if (placeholder := _Placeholder() if in_order else None) is not None:
                    await self._put(outlet, placeholder, stats)
            try:
                result = await self._process(stage, worker, item, stats)
            except ActorStopped:  # the pipeline is going
                return self.ctx.stop()
            if placeholder is not None:
                placeholder.item = result
                placeholder.filled.set()
            elif result is not _NOTHING:
                await self._put(outlet, result, stats)
        working.pop()
        if not working:
            await outlet.queue.put(_END)

    async def _process(
        self, stage: Stage, worker: Ref[Worker], item: object, stats: StageStats
    ) -> object:
        retry, attempts = stage.retry, 0
        while True:
            if self._outcome.done():
                raise ActorStopped
            began, error = self._clock.monotonic(), None
            try:
                result = await worker.ask(Worker.process, item)
            except ActorCrashed as crash:
                error = crash.__cause__ or crash
            except (Rejected, BudgetExceeded) as refusal:
                error = refusal
            took = self._clock.monotonic() - began
            stats.busy, stats.slowest = stats.busy + took, max(stats.slowest, took)
            if error is None:
                break
            if isinstance(error, RetryAfter) and retry._spares(error):
                await self._clock.sleep(error.delay)
            elif not isinstance(error, Killed):  # which is no fault of the item's
                attempts += 1
                stats.last_error = text_of(error)
                if not retry._covers(error) or attempts >= retry.attempts:
                    self._give_up(stage, item, error, attempts)
                    return _NOTHING
                random = self.ctx._cell.system.random
                await self._clock.sleep(next_delay(retry.backoff, attempts, random))
            stats.retries += 1
        if stage.kind == "filter" and not result:
            stats.dropped += 1
            return _NOTHING
        stats.passed += 1
        return item if stage.kind == "filter" else result

    def _give_up(self, stage: Stage, item: object, error: BaseException, attempts: int) -> None:
        cell = self.ctx._cell
        self._stats[stage.name].failed += 1
        reason = f"Stage {stage.name} gave up at attempt {attempts}: {text_of(error)}"
        cell.system.events.dead_letter(cell.path, stage.name, (item,), None, reason)
        if self._layout.raises:
            failure = StepFailed(reason, stage.name, attempts, type(error).__name__)
            failure.__cause__ = error
            self._end(error if isinstance(error, Rejected) else failure)
