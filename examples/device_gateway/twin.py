"""What is known of each device, whichever worker has its socket, and while none has."""

from dataclasses import dataclass, field
from datetime import timedelta

from regrow import DurableActor, Rejected, Topic

MOST_SETTINGS = 100


@dataclass
class Device:
    session: int = 0  # counts its connections. Only the latest may stay open
    version: int = 0  # counts the changes to its settings
    applied: int = 0  # the latest version that the device has confirmed
    settings: dict[str, str] = field(default_factory=dict)


# Each event is the whole state, so a connection that has missed some needs only the latest.
changes = Topic[Device]("devices", keep=timedelta(hours=1))


class Twin(DurableActor[Device]):
    async def read(self) -> Device:
        return self.state

    async def connect(self) -> int:
        self.state.session += 1
        await self._publish()
        return self.state.session

    async def configure(self, settings: dict[str, str]) -> Device:
        self.state.settings |= settings
        if len(self.state.settings) > MOST_SETTINGS:
            raise Rejected(f"A device has at most {MOST_SETTINGS} settings. Nothing was changed.")
        self.state.version += 1
        await self._publish()
        return self.state

    async def confirm(self, version: int) -> None:
        if self.state.applied < version <= self.state.version:
            self.state.applied = version

    async def _publish(self) -> None:
        await self.ctx.topic(changes).publish(self.state, key=self.ctx.key)
