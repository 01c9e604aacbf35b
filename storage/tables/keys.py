"""Which keys an encrypted store needs. A plain store has no row here."""

from typing import NamedTuple

from regrow.storage.table import Table


class KeyRow(NamedTuple):
    number: int
    fingerprint: str  # tells keys apart, and gives away nothing of them


KEYS = Table("encryption_keys", KeyRow, serial=True)

TABLES = (KEYS,)
