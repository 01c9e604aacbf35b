"""The codec of one annotation."""

from collections.abc import Mapping
from typing import Any

from regrow.storage.codec import wire
from regrow.storage.codec.compiled.direct import Direct, direct_value
from regrow.storage.codec.flaws import first_flaw
from regrow.storage.codec.seal import unseal
from regrow.storage.codec.shape import (
    MAX_BYTES,
    UNMARKED,
    Room,
    Shape,
    as_misfit,
    locate,
    too_large,
)
from regrow.storage.codec.untyped import PLAIN
from regrow.storage.errors import EncodingError

_UNSTORABLE = "cannot be stored"


def explain(error: BaseException, what: str, verdict: str) -> BaseException:
    if isinstance(error, EncodingError) and str(error).startswith(what):
        return error  # about the blob as a whole
    misfit = as_misfit(error)
    subject = f"`{misfit.path}`" if misfit.steps else "it"
    text = f"{what} {verdict}: {subject} {misfit.problem.rstrip('.')}."
    if verdict == _UNSTORABLE and any(step.startswith("._") for step in misfit.steps):
        text += (
            " If that is a private field of a library's class, keep only the parts that you need,"
            " or annotate the whole class as Annotated[..., regrow.StoredAs(kind, dump, load)]."
        )
    explained = EncodingError(text)
    explained.__cause__, explained.__suppress_context__ = misfit.__cause__, True
    return explained


class _ByKey(Shape):
    name = "dict"

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._shapes = shapes

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        if type(value) is not dict:
            raise self.refuse(value)
        data = {}
        for key, item in value.items():
            try:
                data[key] = self._shapes[key].pack(item, depth, room)
            except BaseException as error:
                locate(error, f"[{key!r}]")
                raise
        return data

    def unpack(self, data: Any, loose: bool) -> Any:
        if type(data) is not dict:
            return self.otherwise(data, loose)
        shapes = self._shapes
        return {key: shapes.get(key, PLAIN).unpack(item, loose) for key, item in data.items()}


class Codec:
    """Stores values of one annotation. `what` names the value in an `EncodingError`."""

    __slots__ = ("_shape", "_direct")

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._direct: Direct | None = None  # made at the first value, when its classes all exist

    def _make_direct(self) -> Direct:
        self._direct = direct_value(self._shape)
        return self._direct

    @classmethod
    def by_key(cls, codecs: "Mapping[str, Codec]") -> "Codec":
        """For a dict with a type for each key. A stored key that has none gives plain data."""
        return cls(_ByKey({key: codec._shape for key, codec in codecs.items()}))

    def objection(self, what: str) -> str | None:
        """Why no useful value of the annotation can ever be stored, if that is so."""
        if (flaw := first_flaw(self._shape)) is None:
            return None
        subject = f"`{'.'.join(flaw.path)}`" if flaw.path else "it"
        return f"{what} can never be stored: {subject} {flaw.problem.rstrip('.')}."

    def encode(self, value: Any, what: str, earlier: bytes | None = None) -> bytes:
        """A sealed blob that decodes to an equal value of the annotated type.

        `earlier` is what it gave the last time, which is quicker to give again.
        """
        try:
            write = (self._direct or self._make_direct()).write
            if write and (blob := write(value, earlier)):
                return blob
            blob = wire.pack(self._shape.pack(value, 0, [MAX_BYTES]))
            if len(blob) > MAX_BYTES:
                raise too_large(len(blob), exact=True)
        except BaseException as error:
            raise explain(error, what, _UNSTORABLE)  # noqa: B904
        return blob

    def encode_directly(self, value: Any, earlier: bytes | None = None) -> bytes | None:
        """As `encode`, or None where that might run the user's code or raise."""
        write = (self._direct or self._make_direct()).write
        return None if write is None else write(value, earlier)

    def encode_with_copy(self, value: Any) -> tuple[bytes, Any] | None:
        """For a value that none of the user's code takes part in: its blob, and that decoded."""
        direct = self._direct or self._make_direct()
        if direct.write is None or (blob := direct.write(value)) is None:
            return None
        if direct.frozen and value == value:  # `in` and `==` of tuples tell a NaN from its copy
            return blob, value
        return blob, direct.reread(blob)  # type: ignore[misc]

    def decode(self, blob: bytes, what: str) -> Any:
        """The stored value. It is an error if the annotation has no place for a part of it."""
        if read := (self._direct or self._make_direct()).read:
            try:
                return read(blob)
            except Exception:
                pass
        try:
            try:
                data, loose = wire.read_unmarked(unseal(blob, what)), UNMARKED
            except Exception:
                data, loose = wire.read(blob, what), False
            return self._shape.unpack(data, loose)
        except BaseException as error:
            raise explain(error, what, "no longer fits as it was stored")  # noqa: B904

    def decode_directly(self, blob: bytes) -> tuple[Any] | None:
        """The value, or None where `decode` might run the user's code, fill in a field or raise."""
        try:
            read = (self._direct or self._make_direct()).read
            return None if read is None else (read(blob),)
        except Exception:
            return None

    def from_plain(self, data: Any, what: str) -> Any:
        """The value that plain or JSON-shaped data describes."""
        try:
            return self._shape.unpack(data, True)
        except BaseException as error:
            raise explain(error, what, "does not fit")  # noqa: B904
