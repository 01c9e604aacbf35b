"""The world outside the store, which a test and its workers share: a file of notes, and gates."""

import asyncio
import json
import os
from pathlib import Path


class Ledger:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._file = self._folder / "ledger"
        self._file.touch()
        self._notes = []
        self._read = 0

    def note(self, kind, *details):
        with self._file.open("ab", buffering=0) as file:
            file.write(json.dumps([kind, os.getpid(), *details]).encode() + b"\n")

    def notes(self, *kinds):
        """The notes of these kinds, oldest first, each as `(pid, *details)`."""
        with self._file.open("rb") as file:
            file.seek(self._read)
            *lines, _unfinished = file.read().split(b"\n")
        self._read += sum(len(line) + 1 for line in lines)
        self._notes += map(json.loads, lines)
        return [tuple(note[1:]) for note in self._notes if note[0] in kinds]

    def open(self, gate):
        (self._folder / f"gate {gate}").touch()

    def is_open(self, gate):
        return (self._folder / f"gate {gate}").exists()

    async def stand_at(self, gate, who):
        """Wait until `gate` is opened, for everyone or for this process."""
        self.note(f"at {gate}", who)
        while not (self.is_open(gate) or self.is_open(f"{gate} {os.getpid()}")):
            await asyncio.sleep(0.02)
        self.note(f"past {gate}", who)
