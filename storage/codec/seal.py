"""The checksum on every stored value, since a database does not notice a changed byte in a blob."""

from struct import Struct
from zlib import crc32

from regrow.storage.errors import EncodingError

_BINARY = (bytes, bytearray, memoryview)
_four_bytes = Struct(">I").pack


def seal(payload: bytes) -> bytes:
    """`payload` behind its CRC-32, which takes four bytes, big-endian."""
    return _four_bytes(crc32(payload)) + payload


def unseal(blob: bytes, what: str) -> bytes:
    """The payload of a sealed `blob`. `what` names it in the error if it is damaged."""
    if isinstance(blob, _BINARY):  # SQLite lets a column hold any type
        payload = blob[4:]
        if _four_bytes(crc32(payload)) == blob[:4]:
            return payload
    raise EncodingError(
        f"{what} is damaged: its checksum does not match. Restore the store from a backup."
    )
