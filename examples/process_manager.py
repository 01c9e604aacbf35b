"""A process manager: events come in, a machine remembers where each trip stands, commands go out.

Give it a file name to keep its store there. Killed and run again, it goes on where it was.
"""

import asyncio
import sys
from enum import Enum
from functools import partial

import msgspec

from regrow import DurableActor, Event, Machine, Runtime, Subscription, Topic, Transition, context

Stage = Enum("Stage", "NEW NEEDS_FLIGHT NEEDS_HOTEL BOOKED CALLED_OFF")
News = Enum("News", "REQUESTED CONFIRMED REFUSED")


class Update(msgspec.Struct, frozen=True):
    trip: str
    news: News


updates = Topic[Update]("updates")


class Agency(DurableActor[list[str]]):
    async def request(self, trip: str) -> None:
        await self.ctx.topic(updates).publish(Update(trip, News.REQUESTED))

    async def obey(self, command: str, trip: str) -> None:
        self.state.append(f"{command} for {trip}")
        if command.startswith("book"):
            full = command == "book hotel" and trip == "oslo"
            news = News.REFUSED if full else News.CONFIRMED
            await self.ctx.topic(updates).publish(Update(trip, news))

    async def commands(self) -> list[str]:
        return self.state


async def send(command: str, stage: Stage, news: News) -> None:
    context().entity(Agency, "desk").tell(Agency.obey, command, context().key)


book_flight, book_hotel = partial(send, "book flight"), partial(send, "book hotel")
cancel_flight = partial(send, "cancel flight")


class Trip(Machine[Stage, News]):
    initial = Stage.NEW
    final = (Stage.BOOKED, Stage.CALLED_OFF)
    transitions = (
        Transition(Stage.NEW, News.REQUESTED, Stage.NEEDS_FLIGHT, action=book_flight),
        Transition(Stage.NEEDS_FLIGHT, News.CONFIRMED, Stage.NEEDS_HOTEL, action=book_hotel),
        Transition(Stage.NEEDS_FLIGHT, News.REFUSED, Stage.CALLED_OFF),
        Transition(Stage.NEEDS_HOTEL, News.CONFIRMED, Stage.BOOKED),
        Transition(Stage.NEEDS_HOTEL, News.REFUSED, Stage.CALLED_OFF, action=cancel_flight),
    )


async def route(event: Event[Update]) -> None:
    context().entity(Trip, event.payload.trip).tell(Trip.fire, event.payload.news)


async def main(store: str = ":memory:") -> None:
    router = Subscription("trips", updates, route)
    async with Runtime(router, store=store, entities=[Trip, Agency]) as runtime:
        agency = runtime.entity(Agency, "desk")
        for trip in ("rome", "oslo"):  # `once` makes a repeat after a restart harmless
            await agency.once(trip).ask(Agency.request, trip)
            while (stage := await runtime.entity(Trip, trip).ask(Trip.current)) not in Trip.final:
                await asyncio.sleep(0.01)
            print(f"{trip}: {stage.name}")
        print(*await agency.ask(Agency.commands), sep="\n")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
