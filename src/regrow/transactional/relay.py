"""The actor that empties an outbox into the store, and deletes the receipts of deleted runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, ParamSpec, TypeVar, Unpack

from regrow.actors.actor import Actor
from regrow.actors.durable.address import services_of
from regrow.actors.errors import ActorStopped
from regrow.actors.policies import Budget
from regrow.actors.system import OutboxHooks
from regrow.storage.errors import DefinitionError, StoreError
from regrow.storage.tables.runs import HOLDS
from regrow.transactional.encoding import (
    ThreadCodecs,
    lacks_a_relay,
    rows_for,
    signal_command,
    start_command,
)
from regrow.transactional.steps import Perform, root_of, step_with_receipt, without_a_run
from regrow.transactional.tables import Command, Tables
from regrow.workflows.run import Run
from regrow.workflows.signals import Signal
from regrow.workflows.specs import StepOptions
from regrow.workflows.steps import Step
from regrow.workflows.store.outboxes import store_relayed

log = logging.getLogger("regrow.workflows")

_P = ParamSpec("_P")
_T = TypeVar("_T")

_COMMANDS_AT_ONCE = 100
_RECEIPTS_AT_ONCE = 500
_LOOKUPS_AT_ONCE = 4  # so that a flood of requests for unknown runs leaves the pool to its owner
_SCAN_SECONDS = 5.0
_SCANS_A_SWEEP = 12
_FIRST_RETRY_SECONDS = 0.05
_ANSWER_SECONDS = 10.0
_LAST_ROUNDS_SECONDS = 2.0  # well within the time that a child has to stop in


class Relay:
    """All of an integration but its SQL. `Child(name, relay.actor)` puts it in a runtime.

    Any thread may call its methods, and the runtime need not be open.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._codecs = ThreadCodecs()
        self._actors: set[_RelayActor] = set()
        self._has_warned = False

    def actor(self) -> Actor:
        """A new actor, which creates the tables, hands commands on and deletes old receipts."""
        return _RelayActor(self._tables, self._actors)

    def start(self, run: Run[_P, Any], /, *args: _P.args, **kwargs: _P.kwargs) -> Command:
        """The row that starts `run`, with its options and the caller's carried variables."""
        self._warn_if_forgotten(run)
        return start_command(self._codecs.codecs, run, args, kwargs)

    def signal(self, run: Run[..., Any], signal: Signal[_T], value: _T) -> Command:
        """The row that signals `run`."""
        self._warn_if_forgotten(run)
        return signal_command(self._codecs.codecs, run, signal, value)

    def _warn_if_forgotten(self, run: Run[..., Any]) -> None:
        """It is no error, since another process may pass the row on."""
        if not self._has_warned and lacks_a_relay(run):
            self._has_warned = True
            log.warning(
                "A command for run %r goes into an outbox that its runtime does not read, so it"
                " waits for a process that does. Pass Runtime(database, store=...).",
                run.id,
            )

    def wake(self) -> None:
        """Say that rows have been committed, which would otherwise wait for the next scan."""
        for actor in self._actors.copy():
            actor.wake()

    def step(
        self, function: Callable[..., Any], perform: Perform, /, **options: Unpack[StepOptions]
    ) -> Step[..., Any]:
        """A step of `function`, less its first parameter, that calls `perform(receipt, work)`.

        `perform` opens a transaction, and returns the result that is stored under the
        `StepReceipt`. If there is none, it stores and returns that of `work(session)`. It is async
        if `function` is. Outside a body the receipt is `None`.
        """
        return step_with_receipt(function, perform, options, self._codecs)


class _RelayActor(Actor, budget=Budget(time=None)):
    """Its work is done in messages, so that a stop lets a query end instead of cancelling it."""

    def __init__(self, tables: Tables, running: "set[_RelayActor]") -> None:
        self._tables = tables
        self._running = running
        self._lookups = asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._queued: set[str] = set()  # of its own messages, one of each is enough
        self._has_tables = False
        self._failure: str | None = None
        self._retry_seconds = 0.0  # until the next round, while it waits out a failure

    async def on_start(self) -> None:
        self._router = services_of(self.ctx, self.ctx.me.path).router
        self._system = system = self._router.system
        with suppress(ConnectionError, TimeoutError):  # an outage, which the first round reports
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._create_tables()
        # Each process begins elsewhere, so that frequent restarts leave no receipt out for ever.
        self._swept = f"{system.random.getrandbits(128):032x}"
        stack = await self.ctx.enter(AsyncExitStack())
        system.outboxes.append(hooks := OutboxHooks(self._look_for, self._runs_deleted))
        stack.callback(system.outboxes.remove, hooks)
        system.health_checks.append(self._problems)
        stack.callback(system.health_checks.remove, self._problems)
        self._running.add(self)
        stack.callback(self._running.discard, self)
        self._queue(_RelayActor.relay)
        self.ctx.task(self._scan_for_ever)

    async def _create_tables(self) -> None:
        await self._tables.create()
        self._has_tables = True

    async def on_stop(self, error: BaseException | None) -> None:
        self._running.discard(self)
        # A program may commit and leave at once, with no other relay to come.
        until = self._system.clock.monotonic() + _LAST_ROUNDS_SECONDS
        with suppress(StoreError):
            while error is None and await self._round() and self._system.clock.monotonic() < until:
                pass

    def wake(self) -> None:
        system = self._system
        with suppress(RuntimeError):  # its event loop has been closed
            system.loop.call_soon_threadsafe(
                self._queue, _RelayActor.relay, context=system.clock.context
            )

    def _queue(self, message: Callable[["_RelayActor"], Awaitable[None]]) -> None:
        if message.__name__ not in self._queued and self in self._running:
            self._queued.add(message.__name__)
            with suppress(ActorStopped):
                self.ctx.me.tell(message)

    async def _scan_for_ever(self) -> None:
        while True:
            self._queue(_RelayActor.sweep)
            for _ in range(_SCANS_A_SWEEP):
                await self._system.clock.sleep_idle(_SCAN_SECONDS)
                self._queue(_RelayActor.relay)

    # Commands

    async def relay(self) -> None:
        self._queued.discard("relay")
        try:
            more = await self._round()
        except StoreError as error:
            self._failed(error)
            return
        if self._failure is not None:
            self._failure = None
            self.ctx.log.info("the outbox is being relayed again")
        if more:
            self._queue(_RelayActor.relay)

    def _failed(self, error: StoreError) -> None:
        if self._failure is None:
            self._retry_seconds = _FIRST_RETRY_SECONDS
            self.ctx.log.warning("the outbox cannot be relayed for now", reason=str(error))
        self._failure = str(error)
        if self._retry_seconds < _SCAN_SECONDS:
            self._system.clock.call_later(self._retry_seconds, self.wake)
            self._retry_seconds *= 2

    def _problems(self) -> list[str]:
        return [] if (failure := self._failure) is None else [failure]

    async def _round(self) -> bool:
        """Whether more may be waiting."""
        if not self._has_tables:
            await self._query(self._create_tables)
        commands = await self._query(self._tables.commands, None, _COMMANDS_AT_ONCE)
        if commands:
            await self._store(commands, {command.run for command in commands})
            await self._query(self._tables.delete_commands, [command.id for command in commands])
        return len(commands) == _COMMANDS_AT_ONCE

    async def _store(self, commands: Sequence[Command], runs: Collection[str]) -> None:
        rows = [rows_for(self._router, command) for command in commands]
        for _, hold in rows:
            if hold is not None:
                self._router.writer.put(HOLDS, hold)
        await store_relayed(self._router, runs, [row for row, _ in rows])

    async def _look_for(self, run: str) -> None:
        """It only reads, since its caller may hold the lock that a write would need."""

        async def read() -> Sequence[Command]:
            async with self._lookups:
                return await self._tables.commands(run, _COMMANDS_AT_ONCE)

        await self._store(await self._query(read), [run])

    async def _query(
        self, call: Callable[_P, Awaitable[_T]], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await call(*args, **kwargs)
        except Exception as error:
            # A driver's text may quote values, and this is shown by `health()`.
            ours = isinstance(error, DefinitionError | ConnectionError)
            cause = (ours and str(error).removesuffix(".")) or type(error).__name__
            raise StoreError(
                f"{self.ctx.me.path} cannot use the application's database:"
                f" {cause}. Commands wait in its outbox until it can."
            ) from error

    # Receipts

    async def _runs_deleted(self, runs: Collection[str]) -> None:
        if self._failure is None:
            try:
                roots = {root_of(run) for run in runs}
                await self._delete_unneeded(await self._query(self._tables.receipts_of, roots))
            except StoreError as error:
                self.ctx.log.warning("some receipts are left for later", reason=str(error))

    async def sweep(self) -> None:
        """Look through a page, for the runs that a process without a relay has deleted."""
        self._queued.discard("sweep")
        with suppress(StoreError):  # `relay` reports it
            after = self._swept
            page = await self._query(self._tables.receipts, after, _RECEIPTS_AT_ONCE)
            deleted = await self._delete_unneeded(page)
            self._swept = [*page][-1] if len(page) == _RECEIPTS_AT_ONCE else ""
            if (after and not self._swept) or deleted > _RECEIPTS_AT_ONCE // 10:
                self._queue(_RelayActor.sweep)

    async def _delete_unneeded(self, keys: Mapping[str, str]) -> int:
        ids = await without_a_run(self._router.writer, keys)
        for start in range(0, len(ids), _RECEIPTS_AT_ONCE):
            await self._query(self._tables.delete_receipts, ids[start : start + _RECEIPTS_AT_ONCE])
        return len(ids)
