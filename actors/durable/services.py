"""The durable side of one open runtime: its router office, its codecs, and its durable actors."""

from collections.abc import Iterator, Mapping
from typing import Any

from regrow.actors.actor import DurableActor
from regrow.actors.cell import Cell
from regrow.actors.clock import Cancellable
from regrow.actors.durable.address import DurableRef, StoredTimer
from regrow.actors.durable.children import DurableChildren
from regrow.actors.durable.entities import Entities
from regrow.actors.durable.event_log import EventLog
from regrow.actors.mail.router import MailRouter
from regrow.actors.node import STARTING, STOPPING
from regrow.actors.ref import Ref
from regrow.actors.system import System
from regrow.storage.codec import Codecs, Custom
from regrow.storage.errors import EncodingError
from regrow.storage.tables.actors import MailRow
from regrow.storage.writer import Writer


class DurableServices:
    def __init__(
        self,
        system: System,
        writer: Writer,
        classes: Mapping[str, type[DurableActor[Any]]],
        *,
        most_entities: int,
        client: bool,
    ) -> None:
        self.system = system
        self.writer = writer
        self.router = MailRouter(system, writer, client=client)
        self.codecs = Codecs(
            {
                Ref: Custom(pack_ref, self._unpack_ref),
                Cancellable: Custom(_pack_timer, self._unpack_timer),
            }
        )
        self.entities = Entities(self, classes, most_entities)
        self.children = DurableChildren(self)
        self.log = EventLog(self.router)
        self.redelivering: set[str] = set()
        self.kinds_with_unread: set[str] = set()  # each of these looks for stored mail as it loads
        self.router.recipients = {"/": self.children, **dict.fromkeys(classes, self.entities)}
        self.router.on_mail_found = {
            "/": self.children.mail_found,
            **dict.fromkeys(classes, lambda _: self.entities.scanner.start()),
        }
        self.router.on_left_unread = self._note_unread
        self.router.handover.handlers = self._busy_shards

    def _note_unread(self, letter: MailRow) -> None:
        """`letter` is left for the next start, unless later mail would overtake it."""
        cell = self.entities.cells.get((letter.kind, letter.key))
        if cell is not None:
            cell.durability.leave_unread(letter.position)
        elif letter.kind == "/" and letter.key in self.children.keepers:
            self.children.keepers[letter.key].leave_unread(letter.position)
        else:
            self.kinds_with_unread.add(letter.kind)

    def _busy_shards(self) -> Iterator[int]:
        entities = (cell.durability for cell in self.entities.cells.values())
        for keeper in (*entities, *self.children.keepers.values()):
            if keeper.cell.message is not None or keeper.cell.phase in (STARTING, STOPPING):
                yield keeper.shard

    def adopt(self, cell: Cell) -> None:
        """`cell` is about to start, as a durable actor."""
        if cell.durability is None:
            self.children.adopt(cell)
        if cell.durability is not None and cell.durability.kind == "/":
            self.children.claim(cell.durability)

    def cell_for(self, letter: MailRow, *, asked: bool = False) -> Cell | None:
        """The cell whose mailbox `letter` can go straight into."""
        if letter.kind == "/" and (keeper := self.children.keepers.get(letter.key)) is not None:
            return keeper.cell if letter.shard in self.router.local else None
        if letter.shard in self.router.local and letter.kind in self.entities.groups:
            if asked or self.entities.has_room_for(letter):
                return self.entities.cell(letter.kind, letter.key)
        return None

    def _unpack_ref(self, data: Any) -> DurableRef[Any]:
        kind, key = data
        group = self.entities.groups.get(kind)
        keeper = self.children.keepers.get(key) if kind == "/" else None
        actor_class = group.actor_class if group else keeper.ref._class if keeper else None
        return DurableRef(self.system.directory, kind, key, actor_class)

    def _unpack_timer(self, data: Any) -> StoredTimer:
        return StoredTimer(self._unpack_ref(data[:2]), data[2])


def pack_ref(ref: Ref[Any]) -> list[str]:
    if (durable := ref._durable()) is None:
        raise EncodingError(
            f"{ref!r} is not a durable actor's, so it would mean nothing after a restart."
            " Store its path, and look it up with ref()."
        )
    return [durable._kind, durable._key]


def _pack_timer(timer: object) -> list[str]:
    if not isinstance(timer, StoredTimer):
        raise EncodingError("only a timer armed by a durable handler, not on_start, is stored.")
    return [*pack_ref(timer.owner), timer.id]
