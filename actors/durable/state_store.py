"""A durable actor's state: where it is read from, how it is migrated, and when it is written."""

from collections.abc import Callable, Mapping
from functools import partial
from types import FunctionType
from typing import Any, TypeVar, cast, get_args, get_origin

from regrow.actors.actor import DurableActor
from regrow.actors.cell import Cell
from regrow.actors.durable.archive import check_page
from regrow.actors.interrupt import Interrupt, enter
from regrow.actors.mail.router import MailRouter
from regrow.actors.units import whole
from regrow.storage.codec import Codecs, plain
from regrow.storage.codec.attributes import text_of
from regrow.storage.codec.seal import unseal
from regrow.storage.errors import DefinitionError, EncodingError, Rejected
from regrow.storage.retry import THROUGH_OUTAGES
from regrow.storage.table import Condition, Query, Row, Table, new_row, shard_of
from regrow.storage.tables.actors import STATES, StateRow

_T = TypeVar("_T")


def type_argument(kind: type, generic: type, position: int = 0) -> Any:
    """What `kind` gives for a type parameter of its ancestor `generic`, or a TypeVar if nothing."""
    if kind is generic:
        return vars(generic)["__parameters__"][position]
    for base in vars(kind).get("__orig_bases__", kind.__bases__):
        origin = get_origin(base) or base
        if isinstance(origin, type) and issubclass(origin, generic):
            found = type_argument(origin, generic, position)
            given = dict(zip(getattr(origin, "__parameters__", ()), get_args(base), strict=False))
            if isinstance(found, TypeVar):
                return given.get(found, found)
            if get_origin(found) and (open_ones := getattr(found, "__parameters__", ())):
                return found[tuple(given.get(each, each) for each in open_ones)]
            return found
    raise TypeError(f"{kind.__name__} is no {generic.__name__}.")


def specialise(kind: type, base: type, message: str, annotations: Mapping[str, Any]) -> None:
    """Give `kind` its own copy of a generic message, as calls are stored by their annotations."""
    generic: FunctionType = vars(base)[message]
    if generic.__code__ is getattr(getattr(kind, message), "__code__", message):
        copy = FunctionType(generic.__code__, generic.__globals__, message, generic.__defaults__)
        copy.__doc__, copy.__qualname__ = generic.__doc__, f"{kind.__qualname__}.{message}"
        copy.__annotations__ = dict(annotations)
        setattr(kind, message, copy)


def state_type(kind: type[DurableActor[Any]]) -> Any:
    if (found := vars(kind).get("_regrow_state")) is None:
        found = type_argument(kind, DurableActor)
        if isinstance(found, TypeVar) or not (isinstance(found, type) or get_origin(found)):
            raise DefinitionError(
                f"{kind.__name__} does not name the class of its state."
                f" Write `class {kind.__name__}(DurableActor[YourState])`."
            )
        try:
            found()
        except Exception as error:
            raise DefinitionError(
                f"{kind.__name__} has no first state, as {getattr(found, '__name__', found)}()"
                f" raised {text_of(error)}. Give each of its fields a default."
            ) from error
        kind._regrow_state = found  # type: ignore[attr-defined]
    return found


class StateStore:
    """Holds the last state that was handed to the writer, which is what a restart begins from.

    A class whose state is kept in another way names a subclass in `_regrow_state_store`.
    """

    __slots__ = (
        *("cell", "router", "codecs", "actor_class", "kind", "key", "shard"),
        *("what", "state_type", "codec", "blob", "_stale"),
    )

    def __init__(self, cell: Cell, router: MailRouter, codecs: Codecs, kind: str, key: str) -> None:
        actor_class = cast(type[DurableActor[Any]], cell.settings.kind)
        self.cell = cell
        self.router = router
        self.codecs = codecs
        self.actor_class = actor_class
        self.kind = kind
        self.key = key
        self.shard = shard_of(kind, key)
        self.what = f"The state of {actor_class.__name__} {key!r}"
        self.state_type = state_type(actor_class)
        self.codec = codecs.value(self.state_type, actor_class)
        self.blob: bytes | None = None
        self._stale = False  # the next load would not give this state again

    def run_hooks(
        self, what: str, fails: str, hook: Callable[..., _T], *args: Any, only: Any = BaseException
    ) -> _T:
        """Call users' code, such as a `__post_init__`. It fails or overruns as `EncodingError`."""
        system = self.cell.system  # whose `building` tells the watchdog whose budget applies
        outer, system.building = system.building, self.cell
        try:
            return enter(hook, args, None)
        except (EncodingError, KeyboardInterrupt):
            raise
        except only as error:
            if isinstance(error, Interrupt) and self.cell.message is not None:
                raise  # it ends the handler
            cause = text_of(error, str if isinstance(error, Interrupt) else repr)
            raise EncodingError(f"{what} {fails}: {cause.removesuffix('.')}.") from error
        finally:
            system.building = outer

    def _encode(self, state: object) -> bytes:
        return self.codec.encode_directly(state, self.blob) or self.run_hooks(
            self.what, "cannot be stored", self.codec.encode, state, self.what
        )

    def _decode(self, blob: bytes) -> Any:
        return self.run_hooks(self.what, "cannot be read", self.codec.decode, blob, self.what)

    async def load(self, actor: DurableActor[Any]) -> None:
        """Give `actor` its state, or raise `EncodingError` and leave the row as it is."""
        if self.blob is None:
            row = await self.router.writer.fetch(STATES, self.kind, self.key)
            make = self.first_state if row is None else partial(self._read, row)
            blob = self._encode(make())
            if row is not None and row.version != self.actor_class._regrow_stored.version:
                self._stale = True
            else:  # a default such as uuid4() would be another at the next load
                self._stale = (row is None or blob != row.state) and blob != self._encode(make())
            self.blob = blob
        self.roll_back(actor)

    def first_state(self) -> Any:
        make = self.state_type  # its error may pass, and so fails only this start
        return self.run_hooks(self.what, "cannot be made", make, only=Interrupt)

    def _read(self, row: StateRow) -> Any:
        kind, version = self.actor_class, self.actor_class._regrow_stored.version
        if row.version > version:
            raise EncodingError(
                f"{self.what} was stored at version {row.version}, and this code is at {version}."
                " Deploy the newer code; the stored state is untouched."
            )
        unseal(row.state, self.what)  # a bad checksum is not for a migration to mend
        try:
            if row.version == version:
                return self._decode(row.state)
            old, fails = (
                plain(row.state, self.what),
                f"failed to migrate from version {row.version}",
            )
            for each in range(row.version, version):
                old = self.run_hooks(self.what, fails, kind.migrate, each, old)
            return self.run_hooks(self.what, fails, self.codec.from_plain, old, self.what)
        except EncodingError as error:
            cure = "Raise the class's version and add a" if row.version == version else "Mend its"
            text = f"{error} {cure} migrate(); the stored state is untouched."
            raise EncodingError(text) from error.__cause__ or error

    def write(self, actor: DurableActor[Any]) -> None:
        """Hand the state to the writer if it has changed. An `EncodingError` writes nothing."""
        blob = self._encode(getattr(actor, "state", None))
        if blob != self.blob or self._stale:
            self._put(blob)

    def _put(self, blob: bytes) -> None:
        self.blob, self._stale = blob, False
        version, now = self.actor_class._regrow_stored.version, self.router.system.clock.wall()
        row = new_row(StateRow, (self.kind, self.key, self.shard, version, blob, now))
        self.router.writer.put(STATES, row)

    def roll_back(self, actor: DurableActor[Any]) -> None:
        assert self.blob is not None
        actor.state = self._decode(self.blob)

    async def history(self, table: Table[Row], after: int, limit: int) -> list[Row]:
        """A page of the actor's own history. A caller's mistake is refused, and crashes nothing."""
        try:
            after, limit = min(whole(after, "`after`", 0), 2**63 - 1), check_page(limit)
        except DefinitionError as error:
            raise Rejected(*error.args) from None
        query = self.history_query(table, after, limit)
        return await self.router.writer.select(query, retry=THROUGH_OUTAGES)

    def history_query(self, table: Table[Row], after: int, limit: int) -> Query[Row]:
        where: list[Condition] = [("kind", "=", self.kind), ("key", "=", self.key)]
        return Query(table, [*where, ("number", ">", after)], ("number",), limit=limit)

    def forget(self) -> None:
        """Another process may change the row from now on."""
        self.blob = None

    def delete(self) -> None:
        self.router.writer.delete(STATES, self.kind, self.key)
        self.forget()
