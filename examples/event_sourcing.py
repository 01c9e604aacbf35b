"""An account kept as its events: its state at any point, and a read model fed by its topic.

Give it a file name to keep its store there. Killed and run again, it goes on where it was.
"""

import asyncio
import sys

import msgspec

from regrow import (
    DurableActor,
    Event,
    EventSourcedActor,
    Rejected,
    Runtime,
    Subscription,
    Topic,
    context,
)


class Moved(msgspec.Struct, frozen=True):
    cents: int


class Deposited(Moved, frozen=True): ...


class Withdrawn(Moved, frozen=True): ...


ledger = Topic[Deposited | Withdrawn]("ledger")


class Account(EventSourcedActor[int, Deposited | Withdrawn], topic=ledger, snapshot_every=3):
    @staticmethod
    def apply(state: int, event: Deposited | Withdrawn) -> int:
        return state + event.cents if isinstance(event, Deposited) else state - event.cents

    async def move(self, cents: int) -> int:
        if self.state + cents < 0:
            raise Rejected(f"{self.ctx.key} has {self.state}, and cannot pay {-cents}")
        self.emit(Deposited(cents) if cents > 0 else Withdrawn(-cents))
        return self.state


class Spending(DurableActor[dict[str, int]]):
    async def add(self, account: str, cents: int) -> None:
        self.state[account] = self.state.get(account, 0) + cents

    async def totals(self) -> dict[str, int]:
        return self.state


async def track_spending(event: Event[Withdrawn]) -> None:
    context().entity(Spending, "all").tell(Spending.add, str(event.key), event.payload.cents)


async def main(store: str = ":memory:") -> None:
    read_model = Subscription("spending", ledger, track_spending)
    async with Runtime(read_model, store=store, entities=[Account, Spending]) as runtime:
        account = runtime.entity(Account, "savings")
        for number, cents in enumerate([500, -120, -900, 40, -70]):
            try:  # `once` makes a repeat after a restart harmless
                await account.once(f"transfer-{number}").ask(Account.move, cents)
            except Rejected as refusal:
                print(refusal)
        for event in await account.ask(Account.history):
            balance = await account.ask(Account.state_at, event.position)
            print(f"{event.position}. {event.payload} leaves {balance}")
        await runtime.topic(ledger).drain()
        print("spent:", await runtime.entity(Spending, "all").ask(Spending.totals))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
