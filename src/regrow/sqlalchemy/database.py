"""`Database`: what an application holds."""

import inspect
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeVar,
    Unpack,
    overload,
)

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, async_scoped_session
from sqlalchemy.orm import Session, SessionTransaction, scoped_session

from regrow import Child, DefinitionError, Run, Signal, Step
from regrow.sqlalchemy.tables import METADATA, SqlTables, mapped_outbox_row
from regrow.transactional import Command, Relay, StepReceipt

if TYPE_CHECKING:
    from regrow.workflows.specs import StepOptions

_P = ParamSpec("_P")
_R = TypeVar("_R")
_T = TypeVar("_T")
_Session = TypeVar("_Session", AsyncSession, Session)
_Async = TypeVar("_Async", bound=AsyncSession)
_Sync = TypeVar("_Sync", bound=Session)

# The step's own commits and rollbacks then stay inside the transaction that holds its receipt.
_IN_A_STEP: dict[str, Any] = {
    "join_transaction_mode": "create_savepoint",
    "expire_on_commit": False,
}
_TO_WAKE = "regrow.relays"  # in `Session.info`: those for which its transaction has rows


class _DatabaseStepDecorator(Protocol):
    @overload
    def __call__(
        self, work: Callable[Concatenate[_Async, _P], Coroutine[Any, Any, _R]], /
    ) -> Step[_P, _R]: ...
    @overload
    def __call__(self, work: Callable[Concatenate[_Sync, _P], _R], /) -> Step[_P, _R]: ...


class Database(Child, Generic[_Session]):
    """The application's own database. Give it to the runtime as a child.

    It keeps two tables there, and creates them as it starts. Runtimes with different stores that
    share a database must each give it a `name` of their own.
    """

    metadata: ClassVar[sa.MetaData] = METADATA
    """Its tables, for Alembic's `target_metadata`."""

    @overload
    def __init__(
        self: "Database[AsyncSession]", engine: AsyncEngine, name: str = "database"
    ) -> None: ...
    @overload
    def __init__(self: "Database[Session]", engine: sa.Engine, name: str = "database") -> None: ...
    def __init__(self, engine: AsyncEngine | sa.Engine, name: str = "database") -> None:
        if not isinstance(engine, AsyncEngine | sa.Engine):
            raise DefinitionError(
                f"Database() was given a {type(engine).__name__}."
                " Give what create_engine() or create_async_engine() returns."
            )
        if isinstance(engine.pool, sa.StaticPool | sa.SingletonThreadPool):
            raise DefinitionError(
                f"This engine has a {type(engine.pool).__name__}, as SQLite in memory does, so the"
                " relay could have no transaction of its own. Use a file and the usual pool."
            )
        self._engine = engine
        self._tables = SqlTables(engine, name)
        self._row = mapped_outbox_row()
        self._relay = Relay(self._tables)
        super().__init__(name, self._relay.actor)

    def start(
        self, session: _Session, run: Run[_P, Any], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Start `run` if, and when, the session's transaction commits."""
        self._add(session, self._relay.start(run, *args, **kwargs))

    def signal(self, session: _Session, run: Run[..., Any], signal: Signal[_T], value: _T) -> None:
        """Signal `run` if, and when, the session's transaction commits."""
        self._add(session, self._relay.signal(run, signal, value))

    def _add(self, given: object, command: Command) -> None:
        given = given() if isinstance(given, scoped_session | async_scoped_session) else given
        session = given.sync_session if isinstance(given, AsyncSession) else given
        if not isinstance(session, Session):
            raise TypeError(f"Give a Session or an AsyncSession, not a {type(given).__name__}.")
        session.bind_mapper(self._row, self._bind_in(session))
        session.add(self._row(self.name, command))
        if _TO_WAKE not in session.info:
            sa.event.listen(session, "after_transaction_end", _wake_relays)
        session.info.setdefault(_TO_WAKE, set()).add(self._relay)

    def _bind_in(self, session: Session) -> sa.Engine | sa.Connection:
        """Which of a session's databases is ours. Its `binds` cannot know of the outbox."""
        ours = self._engine.sync_engine if isinstance(self._engine, AsyncEngine) else self._engine
        binds = [session.bind, *getattr(session, "binds", {}).values()]  # private before 2.1
        # An engine from `execution_options` is another object with the same pool.
        same = (bind for bind in binds if bind is not None and bind.engine.pool is ours.pool)
        return next(same, session.bind or ours)

    @overload
    def step(
        self: "Database[AsyncSession]",
        work: Callable[Concatenate[_Async, _P], Coroutine[Any, Any, _R]],
        /,
        **options: Unpack["StepOptions"],
    ) -> Step[_P, _R]: ...
    @overload
    def step(
        self: "Database[Session]",
        work: Callable[Concatenate[_Sync, _P], _R],
        /,
        **options: Unpack["StepOptions"],
    ) -> Step[_P, _R]: ...
    @overload
    def step(self, /, **options: Unpack["StepOptions"]) -> _DatabaseStepDecorator: ...
    def step(self, work: Any = None, /, **options: Unpack["StepOptions"]) -> object:
        """Make a step whose writes happen exactly once. It takes the options of `regrow.step`.

        `work` is given a session first, of the class that it is annotated with. Its writes commit
        when it returns, together with its result, which a later attempt returns instead of running.
        It is an `async def` for an async engine, and a `def` for a sync one.
        """
        if work is None:
            return lambda work: self.step(work, **options)
        engine = self._engine
        perform: Callable[..., Any]
        if is_async := isinstance(engine, AsyncEngine):
            perform = partial(self._perform_async, engine, _session_class(work, AsyncSession))
        else:
            perform = partial(self._perform, engine, _session_class(work, Session))
        made = self._relay.step(work, perform, **options)
        inner = inspect.unwrap(work, stop=inspect.iscoroutinefunction)
        if is_async != inspect.iscoroutinefunction(inner):
            kind, wanted = ("an async", "an `async def`") if is_async else ("a sync", "a `def`")
            raise DefinitionError(f"Step {made.name!r} is for {kind} engine. Make it {wanted}.")
        return made

    def _perform(
        self,
        engine: sa.Engine,
        kind: type[Session],
        receipt: StepReceipt | None,
        work: Callable[[Session], Any],
    ) -> Any:
        with engine.connect() as connection:
            if (earlier := self._begin(connection, receipt)) is not None:
                return earlier[0]
            with kind(connection, **_IN_A_STEP) as session:
                result = work(session)
                self._commit(session, connection, receipt, result)
        return result

    async def _perform_async(
        self,
        engine: AsyncEngine,
        kind: type[AsyncSession],
        receipt: StepReceipt | None,
        work: Callable[[AsyncSession], Any],
    ) -> Any:
        async with engine.connect() as connection:
            if (earlier := await connection.run_sync(self._begin, receipt)) is not None:
                return earlier[0]
            async with kind(connection, **_IN_A_STEP) as session:
                result = await work(session)
                assert connection.sync_connection is not None
                await session.run_sync(self._commit, connection.sync_connection, receipt, result)
        return result

    def _begin(self, connection: sa.Connection, receipt: StepReceipt | None) -> tuple[Any] | None:
        """The result of an earlier attempt, if one has committed."""
        if receipt is None:
            self._tables.begin(connection)
            return None
        stored = self._tables.claim(connection, receipt)
        return None if stored is None else (receipt.decode(stored),)

    def _commit(
        self, session: Session, connection: sa.Connection, receipt: StepReceipt | None, result: Any
    ) -> None:
        session.commit()  # before the result is read, so that new rows have their ids
        if receipt is not None:
            stored = receipt.encode(result)
            session.close()  # reading it may have begun a savepoint, which this rolls back
            self._tables.complete(connection, receipt, stored)
        connection.commit()
        _wake(session)


def _wake_relays(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is not None:
        return
    bind = session.bind
    if not isinstance(bind, sa.Connection) or not bind.in_transaction():
        _wake(session)


def _wake(session: Session) -> None:
    relays = session.info.get(_TO_WAKE, ())
    while relays:
        relays.pop().wake()


def _session_class(work: Any, base: type[_T]) -> type[_T]:
    """That of its first parameter, such as SQLModel's."""
    with suppress(Exception):  # it has none, or one that only a type checker can read
        kind = next(iter(inspect.signature(work).parameters.values())).annotation
        if isinstance(kind, str):
            kind = eval(kind, inspect.unwrap(work).__globals__)
        if issubclass(kind, base):
            return kind  # type: ignore[no-any-return]
    return base
