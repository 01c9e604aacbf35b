"""What an integration keeps in the application's database."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol


class Command(NamedTuple):
    """A start or a signal, as a row of an outbox. Its `id` is 32 characters, and never repeats."""

    id: str
    run: str
    data: bytes


class Tables(Protocol):
    """An outbox and the receipts of steps. Each call is a transaction of its own."""

    async def create(self) -> None:
        """Make the tables, unless they exist. Other processes may be doing the same.

        After a `ConnectionError` it is called again later. Any other error fails the start.
        """

    async def commands(self, run: str | None, limit: int) -> Sequence[Command]:
        """The oldest that are committed, in order: for one run, or for all."""

    async def delete_commands(self, ids: Collection[str]) -> None:
        """Those that are gone already are no error."""

    async def receipts(self, after: str, limit: int) -> Mapping[str, str]:
        """A page of them in the order of their ids, as the `key` for each `id`."""

    async def receipts_of(self, roots: Collection[str]) -> Mapping[str, str]:
        """All that have one of these as their `root`, in the same form."""

    async def delete_receipts(self, ids: Collection[str]) -> None:
        """Those that are gone already are no error."""
