"""The durable side of one open runtime: its post office, its codecs, and its durable actors."""

from collections.abc import Mapping
from typing import Any

from regrow.actors.actor import DurableActor
from regrow.actors.cell import Cell
from regrow.actors.clock import Cancellable
from regrow.actors.durable.address import DurableRef, StoredTimer
from regrow.actors.durable.entities import Entities
from regrow.actors.durable.named import Named
from regrow.actors.durable.post import Post
from regrow.actors.latch import Latch
from regrow.actors.ref import Ref
from regrow.actors.system import System
from regrow.storage.codec import Codecs, Custom
from regrow.storage.errors import EncodingError, StoreError
from regrow.storage.ownership import Ownership
from regrow.storage.tables.actors import Letter
from regrow.storage.writer import Writer


class Residents:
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
        self.post = Post(system, writer, client=client)
        self.codecs = Codecs(
            {
                Ref: Custom(pack_ref, self._unpack_ref),
                Cancellable: Custom(_pack_timer, self._unpack_timer),
            }
        )
        self.entities = Entities(self, classes, most_entities)
        self.named = Named(self)
        self.last_chance: Latch | None = None  # held by the one suspect letter that may run
        self.redelivering: set[str] = set()
        self._joining: Latch | None = None
        self.post.recipients = {"/": self.named, **dict.fromkeys(classes, self.entities)}

    def adopt(self, cell: Cell) -> None:
        """`cell` is about to start, as a durable actor."""
        if cell.keeper is None:
            self.named.adopt(cell)
        if cell.keeper is not None and cell.keeper.kind == "/":
            self.named.claim(cell.keeper)

    def cell_for(self, letter: Letter) -> Cell | None:
        """The cell whose mailbox `letter` can go straight into."""
        if letter.kind == "/" and (keeper := self.named.keepers.get(letter.key)) is not None:
            return keeper.cell if letter.shard in self.post.local else None
        if letter.shard in self.post.local and letter.kind in self.entities.families:
            return self.entities.cell(letter.kind, letter.key)
        return None

    async def stop_being_a_client(self) -> None:
        """A process that registered nothing has started a durable actor, so it needs shards."""
        if self._joining is None:
            self._joining = Latch()
            self.system.task(self._join(self._joining))
        if (error := await self._joining) is not None:
            raise error

    async def _join(self, joining: Latch) -> None:
        post = self.post
        try:
            await self.writer.committed()
            await post.ownership.stop()
            post.refuse_requests(StoreError("Not confirmed: this process joined the store anew."))
            post.ownership = Ownership(self.writer.store, self.writer, post, client=False)
            await post.ownership.start()
        except StoreError as error:
            self._joining = None
            joining.open(error)
        else:
            post.client = False
            joining.open()

    def _unpack_ref(self, data: Any) -> DurableRef[Any]:
        kind, key = data
        family = self.entities.families.get(kind)
        keeper = self.named.keepers.get(key) if kind == "/" else None
        actor_class = family.actor_class if family else keeper.ref._class if keeper else None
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
