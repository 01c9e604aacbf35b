"""State machines with guards, actions and timeouts, against a model. Promises 1 and 3."""

import asyncio
import itertools
import random
from contextlib import suppress
from datetime import timedelta
from functools import partial

import msgspec

from regrow import InvalidTransition, Machine, Rejected, Runtime, Transition, context
from tests.simulation.harness import (
    UNSURE,
    audit,
    chance,
    dawdle,
    insist,
    no_internal_errors,
    serve,
    some_encryption,
    some_scheduling,
)
from tests.simulation.topics import Desk

KEYS = ("vase", "lamp")
TIMEOUTS = {"Bidding": 4, "Frozen": 1}


class Bidding(msgspec.Struct):
    best: int = 0


class Frozen(msgspec.Struct):
    best: int


class Sold(msgspec.Struct):
    best: int


class Bid(msgspec.Struct):
    id: str
    cents: int
    manner: str


class Close(msgspec.Struct):
    id: str


async def announce(text):
    ctx = context()
    ctx.entity(Desk, ctx.me.path.rpartition("/")[2]).tell(Desk.keep, text)
    if chance(0.3):
        await dawdle()


async def accept(state: Bidding, bid: Bid) -> None:
    state.best = bid.cents
    await announce(bid.id)
    if bid.manner != "well":
        raise Rejected(bid.id) if bid.manner == "reject" else ValueError(bid.id)


async def freeze(state: Bidding, bid: Bid) -> Frozen:
    await announce(bid.id)
    return Frozen(state.best)


async def thaw(state: Frozen, waited: timedelta) -> Bidding:
    await announce("timeout")
    return Bidding(state.best)


async def sell(state: Bidding | Frozen, event: Close | timedelta) -> Sold:
    await announce(event.id if isinstance(event, Close) else "timeout")
    return Sold(state.best)


class Auction(Machine[Bidding | Frozen | Sold, Bid | Close], idle=1):
    initial = Bidding()
    final = (Sold,)
    transitions = (
        Transition(Bidding, Bid, Bidding, guard=lambda s, bid: bid.cents > s.best, action=accept),
        Transition(Bidding, Bid, Frozen, guard=lambda _, bid: bid.cents % 2 == 0, action=freeze),
        Transition(Bidding, timedelta(seconds=TIMEOUTS["Bidding"]), Sold, action=sell),
        Transition(Frozen, timedelta(seconds=TIMEOUTS["Frozen"]), Bidding, action=thaw),
        Transition(Frozen, Close, Sold, action=sell),
    )


def following(state, event):
    """The same rules in plain code. No event stands for a timeout, and no state for a refusal."""
    match state, event:
        case Bidding(best), Bid(cents=cents) if cents > best:
            return Bidding(cents) if event.manner == "well" else None
        case Bidding(best), Bid(cents=cents) if cents % 2 == 0:
            return Frozen(best)
        case (Bidding(best), None) | (Frozen(best), Close()):
            return Sold(best)
        case Frozen(best), None:
            return Bidding(best)


class Firing:
    def __init__(self, number):
        self.id, self.key = f"e{number}", random.choice((*KEYS, KEYS[0]))
        manner = random.choice(["well"] * 8 + ["reject", "crash"])
        bid = Bid(self.id, number + random.randint(-3, 3), manner)
        self.event = Close(self.id) if chance(0.15) else bid
        self.reply = self.refusal = None

    async def __call__(self, runtime):
        ref = runtime.entity(Auction, self.key)
        with suppress(Rejected, *UNSURE):
            try:
                if chance(0.2):
                    await ref.send(Auction.fire, self.event)
                elif chance(0.5):
                    self.reply = await ref.ask(Auction.fire, self.event)
                else:
                    ask = partial(ref.once(self.id).ask, Auction.fire, self.event)
                    self.reply = await ask()
                    assert await ask() == self.reply, "a repeat got another reply"
            except InvalidTransition as refusal:
                assert self.reply is None, f"the repeat of {self.id} was refused"
                self.refusal = refusal


def check(firings, history, final, announced):
    events = {each.id: each.event for each in firings}
    moves = [each.payload["id"] if each.payload else "timeout" for each in history]
    assert [each.number for each in history] == list(range(1, len(history) + 1)), history
    assert announced == moves, f"the actions did {announced}, and the moves were {moves}"
    states = [Bidding()]
    for record, move in zip(history, moves, strict=True):
        states.append(following(states[-1], events.get(move)))
        names = tuple(type(state).__name__ for state in states[-2:])
        assert (record.source, record.target) == names, f"{record} is against the rules"
    assert final == states[-1] and isinstance(final, Sold), f"it is {final} after {history}"
    for entered, left in itertools.pairwise(history):
        stayed = (left.time - entered.time).total_seconds()
        assert left.event != "timeout" or stayed > TIMEOUTS[left.source] - 1e-3, f"early: {left}"
    for each in firings:
        assert moves.count(each.id) <= 1, f"{each.id} was taken twice"
        if each.reply is not None:
            assert each.id in moves, f"{each.id} was confirmed, and is lost"
            assert each.reply == states[moves.index(each.id) + 1], f"{each.id}: {each.reply}"
        if each.refusal is not None:
            assert each.id not in moves, f"{each.id} was refused, and took effect"
            there = [state for state in states if type(state).__name__ == each.refusal.state]
            assert not all(following(state, each.event) for state in there), each.refusal


async def machines():
    numbers = itertools.count()
    clients = [
        [Firing(next(numbers)) for _ in range(random.randint(3, 9))]
        for _ in range(random.randint(1, 3))
    ]
    make_runtime = partial(
        Runtime,
        store="auctions.db",
        entities=[Auction, Desk],
        max_entities=random.choice((1, 100)),
        encryption=some_encryption(),
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )
    with no_internal_errors():
        await serve(make_runtime, clients, lambda runtime: dawdle())
        async with audit(make_runtime, Desk) as runtime:
            for key in KEYS:  # in case it has not begun
                await insist(partial(runtime.entity(Auction, key).ask, Auction.current))
            await asyncio.sleep(200)
            for key in KEYS:
                auction = runtime.entity(Auction, key)
                check(
                    [each for each in itertools.chain(*clients) if each.key == key],
                    await insist(partial(auction.ask, Auction.history)),
                    await insist(partial(auction.ask, Auction.current)),
                    await insist(partial(runtime.entity(Desk, key).ask, Desk.read)),
                )
