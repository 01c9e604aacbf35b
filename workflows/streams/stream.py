"""Streams as users declare and read them, and their limits."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_args

from regrow.actors.errors import ResourceExhausted
from regrow.storage.codec import Codec, Codecs
from regrow.storage.errors import EncodingError
from regrow.storage.tables.streams import StreamItemRow
from regrow.workflows.store.names import check_name

LARGEST_ITEM = 1 << 20
MOST_STREAMS = 1_000  # of one run
MOST_WRITTEN = 1 << 30  # by `weight`, by the steps of one run, and again by its body
MOST_UNSTORED = 128 << 20  # by `weight`, of one writer that cannot wait for room
_LEAST_WEIGHT = 1 << 10

_T = TypeVar("_T")


@dataclass(frozen=True)
class StreamItem(Generic[_T]):
    """One value of a stream. Give `position` back as `after` to go on from it.

    `call` numbers the step call that wrote it, and is `None` for the body. `attempt` rises at each
    start of that call, after a crash too, and voids the call's earlier items.
    """

    position: int
    value: _T
    call: int | None
    attempt: int


class Stream(Generic[_T]):
    """A named, typed output of a run, declared as `Stream[str]("tokens")`."""

    def __init__(self, name: str) -> None:
        self._name = check_name(name, "stream", self.__class__)
        self._what = f"An item of stream {name!r}"

    @property
    def name(self) -> str:
        """What the store and the command line call it."""
        return self._name

    def _codec(self, codecs: Codecs) -> Codec:
        declared = get_args(getattr(self, "__orig_class__", None))
        return codecs.value(declared[0] if declared else Any)

    def _encode(self, codecs: Codecs, value: _T) -> bytes:
        blob = self._codec(codecs).encode(value, self._what)
        if len(blob) > LARGEST_ITEM:
            raise EncodingError(
                f"{self._what} takes {len(blob):,} bytes, and the limit is {LARGEST_ITEM:,}. "
                "Write it in parts, or keep the data elsewhere and write its name."
            )
        return blob

    def _item(self, codec: Codec, row: StreamItemRow) -> StreamItem[_T]:
        value = codec.decode(row.value, f"Item {row.position} of stream {self._name!r}")
        return StreamItem(row.position, value, row.call or None, row.attempt)

    def __repr__(self) -> str:
        return f"<stream {self._name}>"


def check_stream(stream: object, taker: str) -> Stream[Any]:
    if not isinstance(stream, Stream):
        raise TypeError(f"{taker} was given {stream!r}. Give a Stream[...]('name').")
    return stream


def check_after(after: int) -> int:
    if not isinstance(after, int) or isinstance(after, bool):
        raise TypeError(f"after is {after!r}. Give the position of the last item read, as an int.")
    if not 0 <= after < 1 << 63:
        raise ValueError(f"after is {after}, which is no item's position. Give 0 for the start.")
    return after


def weight(blob: bytes) -> int:
    """What an item counts for against a limit, so that one figure bounds both bytes and rows."""
    return max(len(blob), _LEAST_WEIGHT)


def too_much_written(who: str, most: int) -> ResourceExhausted:
    return ResourceExhausted(
        f"{who} may write {most // _LEAST_WEIGHT:,} items, or {most >> 20:,} MiB, to its streams, "
        "and this would be more. Write fewer items, or go on in a child run or a new one."
    )


def too_much_unstored(who: str, way_out: str) -> ResourceExhausted:
    return ResourceExhausted(
        f"{who} has written {MOST_UNSTORED // _LEAST_WEIGHT:,} items, or {MOST_UNSTORED >> 20} "
        f"MiB, that could not be stored yet. {way_out}"
    )
