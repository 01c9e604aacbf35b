"""A routing slip: the itinerary travels with the message, and unwinds when a stop refuses.

Each hop commits with the work before it, so the slip is always in exactly one place.
Give it a file name to keep its store there. Killed and run again, it goes on where it was.
"""

import asyncio
import sys

import msgspec

from regrow import DurableActor, Runtime


class Slip(msgspec.Struct):
    trip: str
    ahead: list[str]
    behind: list[str] = []
    stamps: list[str] = []


class Desk(DurableActor[list[str]]):
    """One stop, found by its name. Its state is the trips that it has booked."""

    async def book(self, slip: Slip) -> None:
        if (self.ctx.key, slip.trip) == ("car", "venice"):
            slip.stamps.append("car refused")
            self._unwind(slip)
            return
        self.state.append(slip.trip)
        slip.stamps.append(f"{self.ctx.key} booked")
        slip.behind.append(self.ctx.key)
        if slip.ahead:
            self.ctx.entity(Desk, slip.ahead.pop(0)).tell(Desk.book, slip)
        else:
            self.ctx.entity(Traveller, slip.trip).tell(Traveller.receive, slip)

    async def cancel(self, slip: Slip) -> None:
        self.state.remove(slip.trip)
        slip.stamps.append(f"{self.ctx.key} cancelled")
        self._unwind(slip)

    async def bookings(self) -> list[str]:
        return self.state

    def _unwind(self, slip: Slip) -> None:
        if slip.behind:
            self.ctx.entity(Desk, slip.behind.pop()).tell(Desk.cancel, slip)
        else:
            self.ctx.entity(Traveller, slip.trip).tell(Traveller.receive, slip)


class Traveller(DurableActor[list[str]]):
    async def receive(self, slip: Slip) -> None:
        self.state += slip.stamps

    async def stamps(self) -> list[str]:
        return self.state


async def main(store: str = ":memory:") -> None:
    async with Runtime(store=store, entities=[Desk, Traveller]) as runtime:
        for trip in ("lisbon", "venice"):  # `once` makes a repeat after a restart harmless
            slip = Slip(trip, ahead=["hotel", "car"])
            await runtime.entity(Desk, "flight").once(trip).ask(Desk.book, slip)
            while not (stamps := await runtime.entity(Traveller, trip).ask(Traveller.stamps)):
                await asyncio.sleep(0.01)
            print(f"{trip}:", ", ".join(stamps))
        for desk in ("flight", "hotel", "car"):
            print(f"{desk} holds", await runtime.entity(Desk, desk).ask(Desk.bookings))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
