import asyncio
from datetime import timedelta
from enum import Enum, IntEnum

import msgspec
import pytest

from regrow import (
    ActorCrashed,
    Child,
    DefinitionError,
    InvalidTransition,
    Machine,
    Rejected,
    Runtime,
    Transition,
    context,
)
from regrow.storage.maintenance import copy
from tests.shapes.support import Tally
from tests.storage.helpers import opened
from tests.waiting import simulated

Door = Enum("Door", "SHUT OPEN GONE")
Push = Enum("Push", "OPEN SHUT REMOVE")
MINUTE = timedelta(minutes=1)


class Gate(Machine[Door, Push]):
    initial = Door.SHUT
    final = (Door.GONE,)
    transitions = (
        Transition(Door.SHUT, Push.OPEN, Door.OPEN),
        Transition(Door.SHUT, Push.REMOVE, Door.GONE),
        Transition(Door.OPEN, Push.OPEN, Door.OPEN),
        Transition(Door.OPEN, Push.SHUT, Door.SHUT),
        Transition(Door.OPEN, MINUTE, Door.SHUT),
    )


class Bidding(msgspec.Struct):
    best: int = 0


class Sold(msgspec.Struct):
    price: int


class Bid(msgspec.Struct):
    amount: int


async def raise_price(state: Bidding, bid: Bid) -> None:
    state.best = bid.amount
    context().entity(Tally, "bids").tell(Tally.add, bid.amount)
    if bid.amount == 13:
        raise ValueError("unlucky")


async def sell(state: Bidding, event: Bid | timedelta) -> Sold:
    return Sold(event.amount if isinstance(event, Bid) else state.best)


class Auction(Machine[Bidding | Sold, Bid]):
    initial = Bidding()
    final = (Sold,)
    transitions = (
        Transition(Bidding, Bid, Sold, guard=lambda _, bid: bid.amount >= 100, action=sell),
        Transition(Bidding, Bid, Bidding, guard=lambda s, b: b.amount > s.best, action=raise_price),
        Transition(Bidding, MINUTE, Sold, action=sell),
    )


def runtime(**options):
    return Runtime(store="a.db", entities=[Gate, Auction, Tally], **options)


async def story(machine):
    return [(each.event, each.target) for each in await machine.ask(Gate.history)]


@simulated
async def test_an_event_that_does_not_apply_names_the_state_and_those_that_do():
    async with runtime() as rt:
        gate = rt.entity(Gate, "a")
        with pytest.raises(Rejected, match=r"is SHUT, where SHUT does not .* OPEN, REMOVE") as no:
            await gate.ask(Gate.fire, Push.SHUT)
        assert (no.value.state, no.value.allowed) == ("SHUT", ["OPEN", "REMOVE"])
        assert await gate.ask(Gate.fire, Push.REMOVE) is Door.GONE
        with pytest.raises(InvalidTransition, match="takes no events"):
            await gate.ask(Gate.fire, Push.OPEN)
        assert await story(gate) == [("REMOVE", "GONE")]


@simulated
async def test_the_first_guard_that_passes_picks_the_row_and_states_carry_data():
    async with runtime() as rt:
        auction = rt.entity(Auction, "a")
        assert await auction.ask(Auction.fire, Bid(5)) == Bidding(5)
        with pytest.raises(InvalidTransition, match="no guard lets this Bid through"):
            await auction.ask(Auction.fire, Bid(4))
        assert await rt.entity(Auction, "b").ask(Auction.current) == Bidding(0)
    async with runtime() as rt:
        auction = rt.entity(Auction, "a")
        assert await auction.ask(Auction.fire, Bid(100)) == Sold(100)
        (last,) = await auction.ask(Auction.history, after=1)
        assert (last.number, last.source, last.payload) == (2, "Bidding", {"amount": 100})
        with pytest.raises(Rejected, match="limit"):
            await auction.ask(Auction.history, limit=0)


@simulated
async def test_an_action_that_fails_leaves_no_trace():
    async with runtime() as rt:
        auction = rt.entity(Auction, "a")
        with pytest.raises(ActorCrashed):
            await auction.ask(Auction.fire, Bid(13))
        await auction.ask(Auction.fire, Bid(7))
        assert await story(auction) == [("Bid", "Bidding")]
        assert await rt.entity(Tally, "bids").ask(Tally.seen) == [7]


@simulated
async def test_a_timeout_outlives_a_restart_and_begins_anew_with_each_entry():
    async with runtime() as rt:
        for _ in range(2):
            await rt.entity(Gate, "a").ask(Gate.fire, Push.OPEN)
            await asyncio.sleep(40)
    async with runtime() as rt:
        gate = rt.entity(Gate, "a")
        assert await gate.ask(Gate.current) is Door.OPEN
        await asyncio.sleep(21)
        assert await story(gate) == [("OPEN", "OPEN"), ("OPEN", "OPEN"), ("timeout", "SHUT")]
        await gate.ask(Gate.fire, Push.OPEN)
        await gate.ask(Gate.fire, Push.SHUT)
        await asyncio.sleep(600)
        assert len(await story(gate)) == 5


@simulated
async def test_the_first_state_times_out_from_when_the_machine_begins():
    async with runtime() as rt:
        await rt.entity(Auction, "a").ask(Auction.current)
    async with Runtime(Child("lot", Auction), store="a.db", entities=[Auction]) as rt:
        await asyncio.sleep(61)
        assert await rt.entity(Auction, "a").ask(Auction.current) == Sold(0)
        assert await rt.ref(Auction, "/lot").ask(Auction.current) == Sold(0)


@simulated
async def test_keep_prunes_the_history_of_ended_machines_and_delete_removes_all():
    async with runtime() as rt:
        await rt.entity(Gate, "ended").ask(Gate.fire, Push.REMOVE)
        await rt.entity(Gate, "live").ask(Gate.fire, Push.OPEN)
    await asyncio.sleep(100)
    async with runtime(keep=60) as rt:
        await asyncio.sleep(1)
        ended, live = rt.entity(Gate, "ended"), rt.entity(Gate, "live")
        assert (await ended.ask(Gate.current), await story(ended)) == (Door.GONE, [])
        assert len(await story(live)) == 2
        await rt.delete(Gate, "live")
        assert (await story(live), await rt.keys(Gate)) == ([], ["ended"])


def test_a_machine_is_copied_to_postgresql_with_its_history(store, postgres_url):
    async def fire(location, event):
        async with Runtime(store=location, entities=[Gate]) as rt:
            await rt.entity(Gate, "a").ask(Gate.fire, event)
            assert await rt.verify() == []
            return await story(rt.entity(Gate, "a"))

    async def main():
        await fire(store, Push.OPEN)
        async with opened(store) as source, opened(postgres_url) as target:
            await copy(source, target)
        assert await fire(postgres_url, Push.SHUT) == [("OPEN", "OPEN"), ("SHUT", "SHUT")]

    asyncio.run(main())


def define(*rows, states=Door, events=Push, **changes):
    body = {"initial": Door.SHUT, "final": [Door.GONE], "transitions": rows, **changes}

    class Defined(Machine[states, events]):
        initial, final, transitions = body.values()

    return Defined


OPENS = Transition(Door.SHUT, Push.OPEN, Door.OPEN)
GOES = Transition(Door.OPEN, Push.REMOVE, Door.GONE)


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ([OPENS, GOES, Transition(Door.SHUT, Push.OPEN, Door.GONE)], "ambiguous"),
        ([OPENS, GOES, Transition(Door.SHUT, Push.OPEN, Door.GONE, guard=max)], "ambiguous"),
        ([OPENS, GOES, *[Transition(Door.OPEN, MINUTE, Door.SHUT)] * 2], "ambiguous"),
        ([Transition(Door.SHUT, Push.REMOVE, Door.GONE)], "no transitions lead from SHUT to OPEN"),
        ([OPENS, Transition(Door.SHUT, Push.REMOVE, Door.GONE)], "can be reached from OPEN"),
        ([OPENS, GOES, Transition(Door.GONE, Push.OPEN, Door.OPEN)], "leaves a final state"),
        ([OPENS, GOES, Transition(Door.OPEN, Bid, Door.SHUT)], "no event Bid. Its events are OPEN"),
        ([OPENS, GOES, Transition(Door.OPEN, 60, Door.SHUT)], "give a timedelta"),
        ([OPENS, GOES, (Door.OPEN, Push.SHUT, Door.SHUT)], "Give a Transition"),
    ],
)
def test_a_faulty_table_is_refused_as_it_is_defined(rows, text):
    with pytest.raises(DefinitionError, match=text):
        define(*rows)


def test_a_state_with_fields_needs_an_action_that_makes_it():
    with pytest.raises(DefinitionError, match="an action that returns the new state"):
        define(
            Transition(Bidding, Push.SHUT, Sold),
            states=Bidding | Sold,
            initial=Bidding(),
            final=[Sold],
        )


def test_equal_members_of_two_enums_are_different_events():
    one, two = IntEnum("One", "A"), IntEnum("Two", "B")
    rows = Transition(Door.SHUT, one.A, Door.OPEN), Transition(Door.SHUT, two.B, Door.GONE)
    assert "s0 --> s2: B" in define(*rows, GOES, events=one | two | Push).mermaid()


def test_it_draws_itself_in_mermaid():
    assert [line.strip() for line in Auction.mermaid().splitlines()] == [
        "stateDiagram-v2",
        'state "Bidding" as s0',
        'state "Sold" as s1',
        "[*] --> s0",
        "s0 --> s1: Bid if guarded / sell",
        "s0 --> s0: Bid if guarded / raise_price",
        "s0 --> s1: after 1 min / sell",
        "s1 --> [*]",
    ]
