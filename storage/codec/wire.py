"""Plain data to sealed msgpack and back, with no annotation involved.

The codec's own keys and numbers are extensions of msgpack, so that no user's data can spell them.
"""

import base64
import functools
import json
import math
from collections.abc import Callable
from typing import Any, Self

import msgspec
from msgspec.msgpack import Decoder, Encoder, Ext

from regrow.storage.codec.seal import seal, unseal
from regrow.storage.errors import EncodingError

# Extension codes for the two plain values that msgpack has no form for.
_BIG_INT = 1
_LOOSE_TEXT = 2  # a str with a lone surrogate, as an undecodable file name has
# Format 1 has neither of these.
_MARK = 3
_JSON_NUMBER = 4

_LONGEST_DECIMAL_BITS = 2_000  # Python may be set to refuse printing an int of over 640 digits


class Mark:
    """A key of the codec's own. It equals its text, so that a `migrate` can look it up.

    It is no subclass of `str`, since msgspec would write that as a plain key.
    """

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __eq__(self, other: object) -> bool:
        return self.text == (other.text if type(other) is Mark else other)

    def __hash__(self) -> int:
        return hash(self.text)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return repr(self.text)


CLASS = Mark("$class")
"""The class of a value whose annotation does not give it."""
VALUE = Mark("$value")
"""Beside `CLASS`, the data of a value that is no record."""
EXTRA = Mark("$extra")
"""A model's extra fields, where one is named like a field or like a key of the codec's."""
UNCHECKED = Mark("$unchecked")
"""The fields of a record that do not fit their annotations, and are stored as under `Any`."""


def marked(data: Any, mark: Mark) -> bool:
    return (
        type(data) is dict
        and mark.text in data
        and any(type(key) is Mark and key == mark for key in data)
    )


class JsonNumber(float):
    """A float that keeps the digits that were typed, for an annotation that can hold them."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


def json_number(text: str) -> float:
    """The `parse_float` for JSON that is bound for `from_plain`."""
    number = float(text)
    return number if repr(number) == text else JsonNumber(text)


class _Extended:
    """Stands for an `Ext`, which cannot be a dict's key."""

    def __init__(self, code: int, data: bytes) -> None:
        self.ext = Ext(code, data)


def _write_extension(value: object) -> Ext:
    if isinstance(value, _Extended):
        return value.ext
    if type(value) is Mark:
        return Ext(_MARK, value.text.encode())
    if type(value) is JsonNumber:
        return Ext(_JSON_NUMBER, value.text.encode())
    raise TypeError(f"a {type(value).__name__} is not plain data")


def _write_own(value: object) -> object:
    """A name or a number that a user gave may be of a subclass, which a column would take too."""
    if isinstance(value, str):
        return _extend(str.__str__(value))
    if isinstance(value, int):
        return _extend(int.__int__(value))
    if isinstance(value, float) and type(value) is not JsonNumber:
        return float.__float__(value)
    return _write_extension(value)


def _read_extension(code: int, data: memoryview) -> object:
    if code == _BIG_INT:
        return int.from_bytes(data, "big", signed=True)
    if code == _LOOSE_TEXT:
        return bytes(data).decode("utf-8", "surrogatepass")
    if code == _MARK:
        return Mark(str(data, "utf-8"))
    if code == _JSON_NUMBER:
        return JsonNumber(str(data, "ascii"))
    raise ValueError(f"unknown extension {code}")


def _extend(data: Any) -> Any:
    kind = type(data)
    if kind is int and not -(2**63) <= data < 2**64:
        return _Extended(_BIG_INT, data.to_bytes(data.bit_length() // 8 + 1, "big", signed=True))
    if kind is str:
        try:
            data.encode()
        except UnicodeEncodeError:
            return _Extended(_LOOSE_TEXT, data.encode("utf-8", "surrogatepass"))
    elif kind is list or kind is tuple:
        return [_extend(item) for item in data]
    elif kind is dict:
        return {_extend(key): _extend(item) for key, item in data.items()}
    elif isinstance(data, msgspec.Struct):
        fields = zip(data.__struct_fields__, msgspec.structs.astuple(data), strict=True)
        return msgspec.structs.replace(data, **{name: _extend(item) for name, item in fields})
    return data


_encode = Encoder(enc_hook=_write_extension).encode
_encode_own = Encoder(enc_hook=_write_own).encode
_decode = Decoder(ext_hook=_read_extension).decode


def unmarked_reader(type: Any) -> Callable[[bytes], Any]:
    """For a payload with no extension, and so no mark. Any other is a `ValueError`."""
    return Decoder(type, ext_hook=lambda code, data: _read_extension(-1, data)).decode


read_unmarked = unmarked_reader(Any)
_CLASS_BYTES = _encode(CLASS)


def _write(data: object) -> bytes:
    try:
        return _encode(data)
    except (OverflowError, UnicodeEncodeError):
        return _encode(_extend(data))


def copy(data: Any) -> Any:
    """Packed data as reading will give it, sharing nothing with the value that it came from."""
    return _decode(_write(data))


def has_marks(data: object) -> bool:
    """False only if no part of `data` names its class. Many times faster than walking it."""
    return _CLASS_BYTES in _write(data)


@functools.lru_cache(maxsize=256)
def _decoder(type: Any) -> Decoder[Any]:
    return Decoder(type, ext_hook=_read_extension)


def pack(data: object) -> bytes:
    """Seal plain data or a Struct without checking it: for regrow's own records."""
    try:
        try:
            return seal(_encode_own(data))
        except (OverflowError, UnicodeEncodeError):
            return seal(_encode_own(_extend(data)))
    except (TypeError, ValueError, RecursionError) as error:
        raise EncodingError(f"A {type(data).__name__} cannot be stored: {error}.") from error


def unpack(blob: bytes, what: str, type: Any = Any) -> Any:
    """What `pack` was given, as msgspec decodes it to `type`."""
    if type is Any:
        return read(blob, what)
    try:
        try:
            return _decoder(type).decode(unseal(blob, what))
        except msgspec.ValidationError:  # msgspec takes no extension for a typed int or str
            return msgspec.convert(read(blob, what), type)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise EncodingError(f"{what} cannot be read: {error}.") from error


def read(blob: bytes, what: str) -> Any:
    """The data of a stored value: lists, dicts, scalars and marks."""
    try:
        return _decode(unseal(blob, what))
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise EncodingError(f"{what} cannot be read: {error}.") from error


def readable(blob: bytes) -> Any:
    """A stored value as strict JSON can show it, or a sentence on why not. Never raises."""
    try:
        return jsonable(read(blob, "The value"))
    except Exception as error:
        return f"<{error}>"


def jsonable(data: Any) -> Any:
    """Plain data with bytes as base64, and with keys, NaN and the infinities as text."""
    if data is None or isinstance(data, bool):
        return data
    if isinstance(data, str):
        return data.encode("utf-8", "backslashreplace").decode()
    if isinstance(data, int):
        return data if data.bit_length() <= _LONGEST_DECIMAL_BITS else hex(data)
    if isinstance(data, float):
        return float(data) if math.isfinite(data) else json.dumps(data)
    if isinstance(data, bytes):
        return base64.b64encode(data).decode()
    if isinstance(data, list | tuple):
        return [jsonable(item) for item in data]
    if marked(data, VALUE):
        return jsonable(data[VALUE])
    if isinstance(data, dict):
        shown = {_key_text(key): jsonable(item) for key, item in data.items()}
        # 1 and "1" are one key in JSON, and neither may hide the other.
        return shown if len(shown) == len(data) else jsonable(list(data.items()))
    return str(data)


def _key_text(key: object) -> str:
    shown = jsonable(key)
    return shown if isinstance(shown, str) else json.dumps(shown)
