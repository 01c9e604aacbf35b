"""The durable side of one open runtime: its mail router, its codecs, and its durable actors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from regrow.actors.actor import DurableActor
from regrow.actors.cell import Cell
from regrow.actors.clock import Cancellable
from regrow.actors.durable.address import DurableRef, StoredTimer
from regrow.actors.durable.cell import DurableCell
from regrow.actors.durable.children import DurableChildren
from regrow.actors.durable.entities import Entities
from regrow.actors.durable.event_log import EventLog
from regrow.actors.mail.handover import Handover, Shards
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
        on_request: Callable[[MailRow], object],
        running_steps: Shards,
    ) -> None:
        self.system = system
        self.writer = writer
        self.log = EventLog(system, writer)
        self.router: MailRouter = MailRouter(
            system,
            writer,
            Handover(system.clock, running_steps, self._busy_shards),
            client=client,
            on_request=on_request,
            on_left_unread=self._note_unread,
            on_poll=self.log.look,
            on_mail_found={
                "/": lambda shards: self.children.mail_found(shards),
                **dict.fromkeys(classes, lambda _: self.entities.scanner.start()),
            },
        )
        self.codecs: Codecs = make_codecs(lambda: self)
        self.entities: Entities = Entities(self, classes, most_entities)
        self.children: DurableChildren = DurableChildren(self)
        self.redelivering: set[str] = set()
        self.kinds_with_unread: set[str] = set()  # each of these looks for stored mail as it loads
        self.router.recipients = {"/": self.children, **dict.fromkeys(classes, self.entities)}

    def in_memory(self, kind: str, key: str) -> DurableCell | None:
        if kind == "/":
            return self.children.by_path.get(key)
        cell = self.entities.cells.get((kind, key))
        return None if cell is None else cell.durability

    def _note_unread(self, row: MailRow) -> None:
        """`row` is left for the next start, unless later mail would overtake it."""
        if (durable := self.in_memory(row.kind, row.key)) is not None:
            durable.leave_unread(row.position)
        else:
            self.kinds_with_unread.add(row.kind)

    def _busy_shards(self) -> Iterator[int]:
        entities = (cell.durability for cell in self.entities.cells.values())
        for durable in (*entities, *self.children.by_path.values()):
            if durable.cell.message is not None or durable.cell.phase in (STARTING, STOPPING):
                yield durable.shard

    def adopt(self, cell: Cell) -> None:
        durable = self.children.adopt(cell) if cell.durability is None else DurableCell.of(cell)
        if durable.kind == "/":
            self.children.claim(durable)

    def receiver_of(self, row: MailRow, *, asked: bool = False) -> DurableCell | None:
        """The actor whose mailbox `row` can go straight into."""
        if row.shard not in self.router.local:
            return None
        kind = row.kind
        if kind == "/":
            return self.children.by_path.get(row.key)
        if kind in self.entities.groups and (asked or self.entities.has_room_for(row)):
            return self.entities.cell(kind, row.key).durability
        return None

    def _unpack_ref(self, data: Any) -> DurableRef[Any]:
        kind, key = data
        group, durable = self.entities.groups.get(kind), self.in_memory(kind, key)
        actor_class = group.actor_class if group else durable.ref._class if durable else None
        return DurableRef(self.system.directory, kind, key, actor_class)

    def _unpack_timer(self, data: Any) -> StoredTimer:
        return StoredTimer(self._unpack_ref(data[:2]), data[2])


def make_codecs(services: Callable[[], DurableServices]) -> Codecs:
    """`services` is asked for only when an address is read."""
    return Codecs(
        {
            Ref: Custom(pack_ref, lambda data: services()._unpack_ref(data)),
            Cancellable: Custom(_pack_timer, lambda data: services()._unpack_timer(data)),
        }
    )


def pack_ref(ref: Ref[Any]) -> list[str]:
    if not isinstance(durable := ref._durable(), DurableRef):
        raise EncodingError(
            f"{ref!r} is not a durable actor's, so it would mean nothing after a restart."
            " Store its path, and look it up with ref()."
        )
    return [durable._kind, durable._key]


def _pack_timer(timer: object) -> list[str]:
    if not isinstance(timer, StoredTimer):
        raise EncodingError("only a timer armed by a durable handler, not on_start, is stored.")
    return [*pack_ref(timer.owner), timer.id]
