"""The context variables that travel with messages. All others stay with their sender."""

from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

from regrow.actors.log import LET_THROUGH, logger, safely
from regrow.storage.codec import Codecs, pack, unpack
from regrow.storage.errors import DefinitionError, EncodingError

MOST_BYTES = 8_192  # of one stored value, since each message and run keeps its own copy
ABSENT = object()
_DEADLINE = "regrow.deadline"  # the entry of a stored message that was sent by `Ref.within`

Carry: TypeAlias = Iterable[ContextVar[Any]] | Mapping[ContextVar[Any], Any]


class Passenger(Protocol):
    """Something ambient that can be read at the sender and set at the receiver."""

    name: str  # in the store

    def get(self) -> object:
        """Its value here, or `ABSENT`."""

    def set(self, value: Any) -> object:
        """Returns a token for `reset`."""

    def reset(self, token: Any) -> None: ...
    def encode(self, value: Any) -> bytes: ...
    def decode(self, blob: bytes) -> object: ...


Values: TypeAlias = Sequence[tuple[Passenger, object]]


class Variable:
    def __init__(self, variable: ContextVar[Any], annotation: Any, codecs: Codecs) -> None:
        self.variable = variable
        self.name = variable.name
        self._codec = codecs.value(annotation)
        self._what = f"The carried variable {self.name!r}"
        self._untyped = annotation is Any

    def get(self) -> object:
        return self.variable.get(ABSENT)

    def set(self, value: Any) -> object:
        return self.variable.set(value)

    def reset(self, token: Any) -> None:
        self.variable.reset(token)

    def encode(self, value: Any) -> bytes:
        try:
            blob = self._codec.encode(value, self._what)
        except EncodingError as error:
            if not self._untyped:
                raise
            advice = f"Runtime(carry={{{self.name}: {type(value).__name__}}})"
            raise EncodingError(f"{error} Give its type: {advice}.") from None
        if len(blob) > MOST_BYTES:
            raise EncodingError(
                f"{self._what} takes {len(blob):,} bytes, and the limit is {MOST_BYTES:,}."
                " Carry an id, and pass the rest as an argument."
            )
        return blob

    def decode(self, blob: bytes) -> object:
        return self._codec.decode(blob, self._what)


def variables_of(carry: Carry) -> list[Variable]:
    if isinstance(carry, str) or not isinstance(carry, Iterable):
        raise DefinitionError(
            f"carry is {carry!r}. Give a list of ContextVars: carry=[request_id]."
        )
    found: dict[str, Variable] = {}
    codecs = None
    for variable in carry:
        if not isinstance(variable, ContextVar):
            raise DefinitionError(f"carry holds {variable!r}. Give the ContextVar itself.")
        codecs = codecs or Codecs()
        annotation = carry[variable] if isinstance(carry, Mapping) else Any
        first = found.setdefault(variable.name, Variable(variable, annotation, codecs))
        if first.variable is not variable:
            raise DefinitionError(
                f"Two carried variables are named {variable.name!r}, and the store knows them by"
                " name. Rename one."
            )
    return list(found.values())


class Laden(tuple[Any, ...]):
    """A message's arguments with its baggage, which so needs no place in other messages."""

    values: Values


class Baggage:
    def __init__(self, passengers: Iterable[Passenger]) -> None:
        self._passengers = tuple(passengers)
        self._unreadable: set[str] = set()

    def take(self) -> Values:
        """What the caller would send along."""
        return [(each, value) for each in self._passengers if (value := each.get()) is not ABSENT]

    def load(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (values := self.take()):
            return args
        laden = Laden(args)
        laden.values = values
        return laden

    def laden(self, args: tuple[Any, ...], blob: bytes | None) -> Laden:
        """`args` with baggage from the store."""
        laden = Laden(args)
        laden.values = self.decode(blob)
        return laden

    def encode(self) -> bytes | None:
        """What the caller would send along, for the store."""
        values = self.take()
        return pack({each.name: each.encode(value) for each, value in values}) if values else None

    def decode(self, blob: bytes | None) -> Values:
        """What cannot be read is left behind: it must not hold up the work that it came with."""
        stored = self._entries(blob)
        values = []
        for each in self._passengers:
            if each.name in stored:
                try:
                    values.append((each, each.decode(stored[each.name])))
                except LET_THROUGH:
                    raise
                except BaseException as error:  # its class's own code has run
                    self._warn_once(each.name, error)
        return values

    def amend(self, blob: bytes | None, passenger: Passenger, value: object) -> bytes:
        return pack({**self._entries(blob), passenger.name: passenger.encode(value)})

    def _entries(self, blob: bytes | None) -> dict[str, bytes]:
        try:
            return {} if blob is None else unpack(blob, "A message's baggage", dict[str, bytes])
        except EncodingError as error:
            self._warn_once("", error)
            return {}

    def _warn_once(self, name: str, error: BaseException) -> None:
        if name not in self._unreadable:
            self._unreadable.add(name)
            reason = safely(str if isinstance(error, EncodingError) else repr, error)
            logger("regrow.actors").warning("a carried variable is left unset", reason=reason)


def with_deadline(blob: bytes | None, due: float, limit: float) -> bytes:
    """Stored baggage that also says by which wall time its message must begin."""
    entries = {} if blob is None else unpack(blob, "A message's baggage", dict[str, bytes])
    return pack({**entries, _DEADLINE: pack([due, limit])})


def split_deadline(blob: bytes | None) -> tuple[bytes | None, tuple[float, float] | None]:
    """The baggage without its deadline, and what `with_deadline` was given."""
    if blob is None or _DEADLINE.encode() not in blob:
        return blob, None
    try:
        entries = unpack(blob, "A message's baggage", dict[str, bytes])
        deadline = unpack(entries.pop(_DEADLINE), "A deadline", tuple[float, float])
    except (EncodingError, KeyError):  # as with a variable, the work must not be held up
        return blob, None
    return (pack(entries) if entries else None), deadline
