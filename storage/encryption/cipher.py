"""How one value is encrypted. All of it is part of the store's format.

A blob is: CRC-32 (4) | 0xC1 | fingerprint (4) | salt (12) | nonce (12) | ciphertext | tag (16).

AES-GCM is safe for about 2**32 random nonces under one key, which a busy store would pass. So the
user's key encrypts nothing. A process draws a salt, derives a subkey from it, and draws another
long before that limit. Nonces count up from a number drawn for each commit, so that no fork or
restored snapshot of a machine repeats them.
"""

import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TypeAlias
from zlib import crc32

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV

from regrow.storage.codec.seal import seal
from regrow.storage.encryption.keys import Secret, short

MOST_BLOBS = 1 << 24  # for a subkey: two of its nonces are then equal once in 2**48 subkeys
MOST_BYTES = 1 << 36

_MARK = b"\xc1"  # begins no msgpack value
_SALT, _NONCE, _TEXT = 9, 21, 33  # where each begins
_KEPT_SUBKEYS = 4096
_UNREADABLE = "!"  # not in base64

Encrypt: TypeAlias = Callable[[bytes, bytes], bytes]
"""Takes a value and its place. It can be read only at that place."""


class UnknownKey(Exception):
    """A sound blob names a key that was not given. The argument is its short fingerprint."""


class Cipher:
    def __init__(self, secrets: Mapping[str, Secret], writing: str, first: str) -> None:
        """`writing` encrypts. `first` is the store's first key, which every process has."""
        self._secrets = {short(fingerprint): secret for fingerprint, secret in secrets.items()}
        self._writing = bytes.fromhex(short(writing))
        self._subkey = lru_cache(_KEPT_SUBKEYS)(self._derive)
        self._lookup = AESSIV(secrets[first].derive(b"lookup", 64))
        self._head = b""
        self._blobs_left = self._bytes_left = 0

    def _derive(self, head: bytes) -> AESGCM:
        if (secret := self._secrets.get(fingerprint := head[1:5].hex())) is None:
            raise UnknownKey(fingerprint)
        return AESGCM(secret.derive(b"values " + head, 32))

    def encrypter(self, blobs: int, size: int) -> Encrypt:
        """For one commit, of at most so many blobs and about so many bytes."""
        if blobs >= self._blobs_left or size >= self._bytes_left:
            self._head = _MARK + self._writing + os.urandom(_NONCE - _SALT)
            self._blobs_left, self._bytes_left = MOST_BLOBS, MOST_BYTES
        self._blobs_left -= blobs
        self._bytes_left -= size
        head, number = self._head, int.from_bytes(os.urandom(12)) >> 1  # so it cannot overflow
        aead = self._subkey(head).encrypt

        def encrypt(value: bytes, place: bytes) -> bytes:
            nonlocal number
            number += 1
            nonce = number.to_bytes(12)
            body = head + nonce + aead(nonce, value, place)
            return crc32(body).to_bytes(4) + body

        return encrypt

    def decrypt(self, blob: bytes, place: bytes) -> bytes | None:
        """None if it was changed, or belongs elsewhere."""
        if type(blob) is not bytes or blob[4:5] != _MARK or len(blob) < _TEXT:
            return None
        view = memoryview(blob)
        if crc32(view[4:]) != int.from_bytes(blob[:4]):
            return None
        try:
            return self._subkey(blob[4:_NONCE]).decrypt(blob[_NONCE:_TEXT], view[_TEXT:], place)
        except InvalidTag:
            return None

    def hide_key(self, text: str, place: bytes) -> str:
        """For text by which a row is found: equal text gives an equal result, by AES-SIV."""
        if text.startswith(_UNREADABLE):
            return text[1:]
        return b64encode(self._lookup.encrypt(b"=" + text.encode(), [place])).decode()

    def show_key(self, stored: str, place: bytes) -> str:
        """One that is damaged still leads back to its row, so that the row can be deleted."""
        try:
            return self._lookup.decrypt(b64decode(stored, validate=True), [place])[1:].decode()
        except (InvalidTag, TypeError, ValueError):
            return f"{_UNREADABLE}{stored}"


def damaged(blob: bytes) -> bytes:
    """What to hand on for a blob that cannot be decrypted: its bytes, under a wrong checksum.

    Its reader then fails as for any damage, and the rows that were read with it do not.
    """
    sealed = seal(blob[4:] if type(blob) is bytes else b"")
    return bytes([sealed[0] ^ 0xFF]) + sealed[1:]
