import asyncio
from contextvars import ContextVar
from datetime import UTC, datetime

import pytest

from regrow import (
    Actor,
    ActorCrashed,
    Backoff,
    Budget,
    Conflict,
    DefinitionError,
    DurableActor,
    EncodingError,
    Event,
    Flow,
    Mailbox,
    NotFound,
    Rejected,
    Retry,
    Runtime,
    Signal,
    Subscription,
    Supervisor,
    Topic,
    context,
    workflow,
)
from regrow.testing import Process, simulate, until_idle
from tests.shapes.support import Paid, Placed, Tally, caught_up, count, noting, orders, publish
from tests.waiting import simulated

ticks = Topic[Placed | Paid]("ticks", durable=False)


@pytest.fixture(params=["store", "postgres_url"])
def any_store(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
def test_events_cross_processes_in_order_on_a_real_store(any_store):
    def worker():
        return Runtime(Subscription("count", orders, count), store=any_store, entities=[Tally])

    async def main():
        async with worker() as one, worker(), Runtime(store=any_store) as client:
            await publish(client, *map(Placed, range(50)), Paid(0))
            await publish(one, *map(Placed, range(50, 100)))
            await caught_up(client)
            tally = client.entity(Tally, "all")
            while len(seen := await tally.ask(Tally.seen)) < 100:
                await asyncio.sleep(0.02)
            assert seen == list(range(100))
            assert await one.verify() == []

    asyncio.run(main())


@simulated
async def test_the_log_is_read_in_pages_with_ids_types_and_times():
    async with Runtime(store="a.db") as runtime:
        await publish(runtime, Placed(1), Paid(1), Placed(2))
        first, second = await runtime.topic(orders).read(limit=2)
        (third,) = await runtime.topic(orders).read(after=second.position)
    assert [each.payload for each in (first, second, third)] == [Placed(1), Paid(1), Placed(2)]
    assert (first.type, second.type) == ("Placed", "Paid")
    assert len({first.id, second.id, third.id}) == 3
    assert first.time.year == 2030


class Shop(DurableActor[list[int]]):
    async def place(self, n: int) -> None:
        self.state.append(n)
        await self.ctx.topic(orders).publish(Placed(n))
        await self.ctx.topic(ticks).publish(Placed(n))
        if n < 0:
            raise Rejected("negative")


class Screen(Actor):
    def __init__(self, where=None):
        self.where, self.shown = where, []

    async def on_start(self):
        self.subscription = self.ctx.subscribe(ticks, Screen.show, where=self.where)

    async def show(self, tick: Placed) -> None:
        self.shown.append(tick.n)

    async def seen(self):
        return self.shown

    async def leave(self):
        self.subscription.cancel()

    async def nap(self):
        await asyncio.sleep(10)


@simulated
async def test_a_handler_that_is_rolled_back_publishes_nothing():
    async with Runtime(store="a.db", entities=[Shop]) as runtime:
        screen = await runtime.spawn(Screen)
        with pytest.raises(Rejected):
            await runtime.entity(Shop, "a").ask(Shop.place, -1)
        await runtime.entity(Shop, "a").ask(Shop.place, 1)
        assert [each.payload for each in await runtime.topic(orders).read()] == [Placed(1)]
        assert await screen.ask(Screen.seen) == [1]


paid = Signal[int]("paid")


@workflow
async def fulfil(flow: Flow, n: int) -> int:
    await flow.topic(orders).publish(Paid(n * 10))
    await flow.topic(ticks).publish(Placed(n))
    return await flow.wait(paid)


async def drive(event: Event[Placed | Paid]) -> None:
    match event.payload:
        case Placed(n):
            await context().run(fulfil, f"order-{n}").start(n)
        case Paid(n):
            await context().run(fulfil, f"order-{n // 10}").signal(paid, n)


@simulated
async def test_events_start_and_signal_runs_and_a_replayed_body_publishes_once():
    async with Runtime(store="a.db", workflows=[fulfil]) as runtime:
        screen = await runtime.spawn(Screen)
        await runtime.run(fulfil, "order-1").start(1)
        await asyncio.sleep(1)
        assert await screen.ask(Screen.seen) == [1]
    driver = Subscription("drive", orders, drive)
    async with Runtime(driver, store="a.db", workflows=[fulfil]) as runtime:
        await publish(runtime, Placed(2))
        await caught_up(runtime)
        assert [await runtime.run(fulfil, f"order-{n}").result() for n in (1, 2)] == [10, 20]
        events = await runtime.topic(orders).read()
        assert [each.payload for each in events] == [Paid(10), Placed(2), Paid(20)]


@simulated
async def test_a_subscription_takes_the_types_and_payloads_that_it_asks_for():
    seen = []

    async def large(event: "Event[Paid]") -> None:
        seen.append(event.payload)

    picky = Subscription("large", orders, large, where=lambda paid: paid.n > 5)
    async with Runtime(picky, store="a.db") as runtime:
        await publish(runtime, Placed(9), Paid(1), Paid(9), Placed(8))
        await caught_up(runtime)
    assert seen == [Paid(9)]


@simulated
async def test_its_place_outlives_a_restart_and_a_move_in_the_tree():
    seen = []
    audit = Subscription("audit", orders, noting(seen))
    for n, child in enumerate([audit, Supervisor("readers", audit)]):
        async with Runtime(child, store="a.db") as runtime:
            await publish(runtime, Placed(n))
            await caught_up(runtime)
    assert seen == [0, 1]


@simulated
async def test_it_starts_and_replays_from_any_point():
    async with Runtime(store="a.db") as runtime:
        for n in range(4):
            await publish(runtime, Placed(n))
            await asyncio.sleep(1.2345678)
        events = await runtime.topic(orders).read()
    future = datetime(2040, 1, 1, tzinfo=UTC)
    points = ["beginning", events[1].position, events[2].time, "end", future]
    seen = [[] for _ in points]
    readers = [Subscription(f"r{n}", orders, noting(seen[n]), start=points[n]) for n in range(5)]
    async with Runtime(*readers, store="a.db") as runtime:
        await publish(runtime, Placed(4))
        await caught_up(runtime)
        assert seen == [[0, 1, 2, 3, 4], [1, 2, 3, 4], [2, 3, 4], [4], [4]]
        await runtime.topic(orders).seek("r3", events[2].position)
        await caught_up(runtime)
    async with Runtime(store="a.db") as client:
        await client.topic(orders).seek("r4", events[3].time)
    async with Runtime(*readers, store="a.db") as runtime:
        await asyncio.sleep(1)
    assert seen[3:] == [[4, 2, 3, 4], [4, 3, 4]]


@simulated
async def test_a_poison_event_is_retried_buried_and_can_be_delivered_again():
    tries, broken = [], {1}

    async def fragile(event: Event[Placed]) -> None:
        tries.append((event.payload.n, event.id))
        await count(event)
        if event.payload.n in broken:
            raise ValueError("cannot")

    tree = Supervisor("tree", Subscription("fragile", orders, fragile), max_restarts=0)
    async with Runtime(tree, store="a.db", entities=[Tally]) as runtime:
        await publish(runtime, *map(Placed, range(3)))
        await until_idle(runtime)
        assert [n for n, _ in tries] == [0, 1, 1, 1, 2]
        (letter,) = await runtime.stored_dead_letters()
        assert letter.kwargs["payload"] == {"n": 1} and "cannot" in letter.reason
        broken.clear()
        await runtime.redeliver(letter)
        await asyncio.sleep(1)
        assert await runtime.entity(Tally, "all").ask(Tally.seen) == [0, 2, 1]
        assert len(set(tries)) == 3


@pytest.mark.parametrize(
    ("error", "tries"), [(Rejected("no"), 1), (KeyError(), 1), (OSError(), 4), (None, 4)]
)
@simulated
async def test_what_is_tried_again_follows_the_retry_and_the_budget(error, tries):
    calls = []

    async def failing(event):
        calls.append(event.id)
        if error is not None:
            raise error
        await asyncio.sleep(100)

    retry = Retry(4, on=(Exception,) if error is None else (OSError,))
    reader = Subscription("failing", orders, failing, retry=retry, budget=Budget(time=1))
    async with Runtime(reader, store="a.db") as runtime:
        await publish(runtime, Placed(1))
        await caught_up(runtime)
        assert len(await runtime.stored_dead_letters()) == 1
    assert len(calls) == tries


@simulated
async def test_a_slow_or_failing_subscriber_holds_up_no_other():
    seen = []

    async def failing(event):
        raise OSError

    async with Runtime(
        Subscription("slow", orders, lambda event: asyncio.sleep(200)),
        Subscription("failing", orders, failing, retry=Retry(9, Backoff(600, 600))),
        Subscription("quick", orders, noting(seen)),
        store="a.db",
    ) as runtime:
        await publish(runtime, *map(Placed, range(20)))
        await asyncio.sleep(1)
        topic = runtime.topic(orders)
        assert await topic.subscriptions() == {"failing": 20, "quick": 0, "slow": 20}
        await topic.seek("failing", "end")
        assert (await topic.subscriptions())["failing"] == 0
    assert seen == list(range(20))


@simulated
async def test_an_event_that_keeps_killing_the_process_becomes_a_dead_letter():
    async def deadly(event: Event[Placed]) -> None:
        if event.payload.n == 25:
            await process.crash()
        await count(event)

    async def serve():
        reader = Subscription("deadly", orders, deadly)
        async with Runtime(reader, store="a.db", entities=[Tally]) as runtime:
            await caught_up(runtime)
            letters = await runtime.stored_dead_letters()
            return letters, await runtime.entity(Tally, "all").ask(Tally.seen)

    async with Runtime(store="a.db") as client:
        await publish(client, *map(Placed, range(40)))
    (letter,), seen = await (process := Process(serve))
    assert letter.kwargs["payload"] == {"n": 25} and "died" in letter.reason
    assert seen == [n for n in range(40) if n != 25]


@pytest.mark.parametrize("seed", range(4))
def test_delivery_to_a_durable_actor_is_exactly_once_as_processes_crash(seed):
    async def serve():
        reader = Subscription("count", orders, count)
        async with Runtime(reader, store="a.db", entities=[Shop, Tally]):
            await asyncio.Event().wait()

    async def main():
        processes = [Process(serve), Process(serve)]
        async with Runtime(store="a.db") as client:
            for n in range(30):
                await client.entity(Shop, f"s{n % 3}").send(Shop.place, n)
                await asyncio.sleep(0.001 * seed if n % 2 else 0.3)
                if n % 7 == 6:
                    await processes[n % 2].crash()
            await asyncio.sleep(60)
            logged = [each.payload.n for each in await client.topic(orders).read()]
            assert sorted(logged) == list(range(30))
            assert await client.entity(Tally, "all").ask(Tally.seen) == logged

    simulate(main, seed=seed)


@simulated
async def test_pruning_spares_what_is_unread_unless_told_otherwise():
    lossy = Topic[Placed]("lossy", drop_unread=True)
    lasting = Topic[Placed]("lasting", keep=None)
    topics = [orders, lossy, lasting]

    async def left():
        async with Runtime(store="a.db", entities=[Tally], keep=60) as runtime:
            await asyncio.sleep(1)
            return [len(await runtime.topic(each).read()) for each in topics]

    readers = [Subscription(each.name, each, noting([])) for each in (orders, lossy)]
    async with Runtime(*readers, store="a.db") as runtime:
        await publish(runtime, Placed(0))
        await caught_up(runtime)
        with pytest.raises(Conflict, match="is running"):
            await runtime.topic(orders).unsubscribe("orders")
    async with Runtime(store="a.db") as client:
        for topic in topics:
            await publish(client, Placed(1), Placed(2), topic=topic)
    assert await left() == [3, 2, 2]
    await asyncio.sleep(100)
    assert await left() == [2, 0, 2]
    async with Runtime(store="a.db") as client:
        with pytest.raises(NotFound, match="Did you mean 'orders'"):
            await client.topic(orders).unsubscribe("order")
        await client.topic(orders).unsubscribe("orders")
    assert await left() == [0, 0, 2]


def test_a_backup_holds_the_events_and_each_place(store, tmp_path):
    seen = []
    reader = Subscription("audit", orders, noting(seen))

    async def main():
        async with Runtime(reader, store=store) as runtime:
            await publish(runtime, Placed(0))
            await caught_up(runtime)
            await runtime.backup(tmp_path / "copy.db")
        async with Runtime(reader, store=tmp_path / "copy.db") as runtime:
            await publish(runtime, Placed(1))
            await caught_up(runtime)
            assert len(await runtime.topic(orders).read()) == 2

    asyncio.run(main())
    assert seen == [0, 1]


@simulated
async def test_an_event_of_a_type_that_the_code_has_lost_is_a_dead_letter():
    reader = Subscription("count", Topic[Placed]("orders"), count)
    async with Runtime(reader, store="a.db", entities=[Tally]) as runtime:
        await publish(runtime, Paid(1), Placed(2))
        await caught_up(runtime)
        (letter,) = await runtime.stored_dead_letters()
        assert "is a Paid" in letter.reason
        assert await runtime.entity(Tally, "all").ask(Tally.seen) == [2]


@simulated
async def test_carried_variables_travel_with_an_event():
    request, seen = ContextVar("request", default=None), []

    async def note(event):
        seen.append(request.get())

    reader = Subscription("note", orders, note)
    async with Runtime(reader, store="a.db", carry=[request]) as runtime:
        await publish(runtime, Placed(1))
        request.set("r-1")
        await publish(runtime, Placed(2))
        await caught_up(runtime)
    assert seen == [None, "r-1"]


@simulated
async def test_a_topic_in_memory_reaches_those_who_listen_and_needs_no_store():
    async with Runtime() as runtime:
        everything = await runtime.spawn(Screen)
        odd = await runtime.spawn(lambda: Screen(lambda tick: tick.n % 2))
        await publish(runtime, Placed(1), Paid(7), Placed(2), topic=ticks)
        await odd.ask(Screen.leave)
        await publish(runtime, Placed(3), topic=ticks)
        assert await everything.ask(Screen.seen) == [1, 2, 3]
        assert await odd.ask(Screen.seen) == [1]
        everything.kill()
        await asyncio.sleep(1)
        await publish(runtime, Placed(4), topic=ticks)
        assert await everything.ask(Screen.seen) == [4]


@simulated
async def test_a_subclass_may_be_published_in_memory_and_to_the_store():
    class Rushed(Placed, frozen=True): ...

    async with Runtime(store="a.db") as runtime:
        screen = await runtime.spawn(Screen)
        await publish(runtime, Rushed(1), topic=ticks)
        assert await screen.ask(Screen.seen) == [1]
        await publish(runtime, Rushed(1))
        [event] = await runtime.topic(orders).read()
        assert event.payload == Rushed(1)


@simulated
async def test_a_listener_in_trouble_gets_dead_letters_and_the_publisher_goes_on():
    async with Runtime() as runtime:
        full = await runtime.spawn(Screen, "full", mailbox=Mailbox(1))
        await runtime.spawn(lambda: Screen(lambda tick: 1 / (tick.n - 1)), "faulty")
        full.tell(Screen.nap)
        await asyncio.sleep(1)
        await publish(runtime, Placed(1), Placed(2), topic=ticks)
        dead = [(each.path, each.args) for each in runtime.dead_letters()]
        assert dead == [("/faulty", (Placed(1),)), ("/full", (Placed(2),))]


def test_mistakes_in_a_declaration_are_named():
    async def bare(event: Placed): ...
    async def foreign(event: Event[int]): ...
    def plain(event): ...

    for arguments, options, text in [
        ((orders, bare), {}, r"Annotate it as Event\[Placed\]"),
        ((orders, foreign), {}, "has no such event. It has Placed | Paid"),
        ((orders, plain), {}, "async def"),
        ((ticks, count), {}, "ctx.subscribe"),
        (("orders", count), {}, "Give a Topic"),
        ((orders, count), {"start": "latest"}, "'beginning', 'end'"),
        ((orders, count), {"start": datetime(2030, 1, 1)}, "time zone"),
    ]:
        with pytest.raises(DefinitionError, match=text):
            Subscription("s", *arguments, **options)
    with pytest.raises(DefinitionError, match="Did you mean 'keep'"):
        Topic("t", kep=1)


@simulated
async def test_a_wrong_payload_a_missing_store_and_a_name_used_twice_are_refused():
    async with Runtime(store="a.db") as runtime:
        with pytest.raises(EncodingError, match="not int"):
            await publish(runtime, 3)
        with pytest.raises(EncodingError, match="`n` is a str"):
            await publish(runtime, Placed("one"))
    async with Runtime() as runtime:
        with pytest.raises(DefinitionError, match="no store"):
            await publish(runtime, Placed(1))
    twice = [Supervisor(name, Subscription("count", orders, count)) for name in "ab"]
    with pytest.raises(ActorCrashed, match="already, at /a/count"):
        async with Runtime(*twice, store="a.db"):
            pass
