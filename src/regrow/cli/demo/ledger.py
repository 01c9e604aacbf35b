"""The fake bank's own books: a file of lines that regrow knows nothing about."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple


class Entry(NamedTuple):
    kind: Literal["charge", "refund", "outage", "hang"]
    order: int
    cents: int = 0
    key: str = ""


def read(path: Path) -> list[Entry]:
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [Entry(*json.loads(line)) for line in lines]


def balances(entries: list[Entry]) -> Counter[int]:
    """What each order's customer has paid, less refunds."""
    paid: Counter[int] = Counter()
    for entry in entries:
        paid[entry.order] += -entry.cents if entry.kind == "refund" else entry.cents
    return paid


class Ledger:
    """Each entry is one `write`, so a kill cannot leave half of one."""

    def __init__(self, path: Path) -> None:
        entries = read(path)
        self.paid = balances(entries)
        self.keys = {entry.key for entry in entries if entry.key}
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def add(self, entry: Entry) -> None:
        os.write(self._file, json.dumps(entry).encode() + b"\n")
        self.paid.update(balances([entry]))
        self.keys.add(entry.key)
