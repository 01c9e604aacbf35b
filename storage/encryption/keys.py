"""The keys that a user gives."""

import os
from base64 import b64decode
from importlib.util import find_spec

from regrow.storage.errors import DefinitionError

KEY_BYTES = 32
_HOW = "Give 32 random bytes or their base64, such as `openssl rand -base64 32` prints."


class Secret:
    """One key. Only what is derived from it leaves this object."""

    __slots__ = ("_key", "fingerprint")

    def __init__(self, key: bytes) -> None:
        self._key = key
        self.fingerprint = self.derive(b"fingerprint", 16).hex()

    def derive(self, purpose: bytes, length: int) -> bytes:
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

        return HKDFExpand(SHA256(), length, b"regrow " + purpose).derive(self._key)


class Encryption:
    """Encrypts the values in a runtime's store. It needs the `encryption` extra.

    A key is 32 random bytes, or their base64. `key` encrypts what is written, and `old_keys` only
    read. Ids, names, labels and times stay readable.
    """

    __slots__ = ("_secrets",)

    def __init__(self, key: str | bytes, *old_keys: str | bytes) -> None:
        self._secrets: dict[str, Secret] = {}
        found = _read_all(key, *old_keys)
        del key, old_keys  # an error tracker shows the variables of each frame
        if isinstance(found, str):
            raise DefinitionError(found)
        self._secrets = found

    def __repr__(self) -> str:
        return f"<Encryption with the fingerprints {', '.join(map(short, self._secrets))}>"


def short(fingerprint: str) -> str:
    """As much of it as a blob holds, and a message shows."""
    return fingerprint[:8]


def _read_all(*keys: object) -> dict[str, Secret] | str:
    """The keys by fingerprint, in order, or what is wrong."""
    if find_spec("cryptography") is None:
        return "Encryption needs the package cryptography: pip install cryptography"
    secrets = []
    for number, key in enumerate(keys):
        if isinstance(found := _read(key), str):
            return f"{f'Old key {number}' if number else 'The key'} {found}. {_HOW}"
        secrets.append(found)
    return {secret.fingerprint: secret for secret in secrets}


def _read(key: object) -> Secret | str:
    if not isinstance(key, str | bytes):
        return "is None" if key is None else f"is a {type(key).__name__}"
    if isinstance(key, bytes) and len(key) == KEY_BYTES:
        return Secret(key)
    text = (key.encode(errors="replace") if isinstance(key, str) else key).strip().rstrip(b"=")
    if not text:
        return "is empty"
    try:
        raw = b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        return "is neither 32 bytes nor base64"
    return Secret(raw) if len(raw) == KEY_BYTES else f"is the base64 of {len(raw)} bytes"


def from_environment(name: str = "REGROW_KEY") -> Encryption | None:
    """The keys in that variable, which has commas between them."""
    if not os.environ.get(name):
        return None
    try:
        return Encryption(*os.environ[name].split(","))
    except DefinitionError as error:
        raise DefinitionError(f"{name} cannot be used. {error}") from None
