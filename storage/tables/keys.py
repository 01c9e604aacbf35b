"""Which keys an encrypted store needs. The first row settles whether it is encrypted at all."""

from typing import NamedTuple

from regrow.storage.table import Table

PLAIN = ""  # in place of a fingerprint, for a store that a runtime with no key opened first


class KeyRow(NamedTuple):
    number: int
    fingerprint: str  # tells keys apart, and gives away nothing of them


KEYS = Table("encryption_keys", KeyRow, serial=True)

TABLES = (KEYS,)
