"""The checksum on every stored value, since a database does not notice a changed byte in a blob."""

from struct import Struct
from zlib import crc32

from regrow.storage.errors import EncodingError

_CHECKSUM, PAYLOAD = slice(4), slice(4, None)  # of a sealed blob
_BINARY = (bytes, bytearray, memoryview)
_four_bytes = Struct(">I").pack


def seal(payload: bytes, earlier: bytes | None = None) -> bytes:
    """`payload` behind its CRC-32, which takes four bytes, big-endian.

    `earlier` is a sealed blob that is likely to have the same payload, which spares the checksum.
    """
    if earlier and len(earlier) == len(payload) + 4 and earlier.endswith(payload):
        return earlier
    return _four_bytes(crc32(payload)) + payload


def unseal(blob: bytes, what: str) -> bytes:
    """The payload of a sealed `blob`. `what` names it in the error if it is damaged."""
    if isinstance(blob, _BINARY):  # SQLite lets a column hold any type
        payload = blob[PAYLOAD]
        if _four_bytes(crc32(payload)) == blob[_CHECKSUM]:
            return payload
    raise EncodingError(
        f"{what} is damaged: its checksum does not match. Restore the store from a backup."
    )
