"""The checksum on every stored value, since a database does not notice a changed byte in a blob."""

from zlib import crc32

from regrow.storage.errors import EncodingError

_BINARY = (bytes, bytearray, memoryview)


def seal(payload: bytes) -> bytes:
    """`payload` behind its CRC-32, which takes four bytes, big-endian."""
    return crc32(payload).to_bytes(4, "big") + payload


def unseal(blob: bytes, what: str) -> bytes:
    """The payload of a sealed `blob`. `what` names it in the error if it is damaged."""
    if isinstance(blob, _BINARY):  # SQLite lets a column hold any type
        payload = blob[4:]
        if crc32(payload).to_bytes(4, "big") == blob[:4]:
            return payload
    raise EncodingError(
        f"{what} is damaged: its checksum does not match. Restore the store from a backup."
    )
