import asyncio
import enum
from collections import Counter

import pytest

from regrow import ActorCrashed, ActorStopped, Mailbox, Pool, Runtime, Supervisor
from tests.actors.support import Probe, Scripted, begun, crash, occupy, paths, refs, rest
from tests.waiting import now, simulated


class Worker(Scripted):
    async def who(self, key=None, *, other=None):
        return self.ctx.key


def pool_of(script, size, **options):
    return Runtime(Pool("pool", lambda: Worker(script), size=size, **options))


async def placed(pool, keys):
    return dict(
        zip(keys, await asyncio.gather(*(pool.ask(Worker.who, k) for k in keys)), strict=True)
    )


async def test_round_robin_takes_the_workers_in_turn(script):
    async with pool_of(script, 3, route="round_robin") as runtime:
        pool = runtime.ref(Worker, "/pool")
        assert "".join([await pool.ask(Worker.who) for _ in range(7)]) == "1231231"


async def test_least_busy_passes_over_a_worker_with_more_to_do(script):
    async with pool_of(script, 3) as runtime:
        workers = refs(runtime, "/pool", "123")
        gates = [await occupy(worker) for worker in workers]
        for _ in range(4):
            workers[1].tell(Probe.ping)
        answers = asyncio.gather(*(runtime.ref(Worker, "/pool").ask(Worker.who) for _ in range(6)))
        await rest()
        assert [each.queued for each in runtime.actors()] == [10, 3, 4, 3]
        for gate in gates:
            gate.set()
        assert Counter(await answers) == {"1": 3, "3": 3}


async def test_hashing_keeps_a_key_with_its_worker_and_a_resize_moves_few(script):
    async with pool_of(script, 4, route="hash") as runtime:
        pool, keys = runtime.ref(Worker, "/pool"), [f"user {n}" for n in range(200)]
        before = await placed(pool, keys)
        assert before == await placed(pool, keys)
        assert min(Counter(before.values())[name] for name in "1234") > 30
        await runtime.supervisor("/pool").resize(5)
        moved = [now for key, now in (await placed(pool, keys)).items() if now != before[key]]
        assert set(moved) == {"5"} and 20 < len(moved) < 60
        await runtime.supervisor("/pool").resize(4)
        assert before == await placed(pool, keys)


async def test_equal_keys_go_to_the_same_worker_in_every_process(script):
    class Colour(enum.StrEnum):
        RED = "red"

    async with pool_of(script, 50, route="hash") as runtime:
        pool = runtime.ref(Worker, "/pool")
        keys = ["red", Colour.RED, 1, 1.0, ("red", 1, None), (Colour.RED, True, None)]
        chosen = [await pool.ask(Worker.who, key) for key in keys]
        assert chosen == ["48", "48", "42", "42", "2", "2"]


async def test_a_key_function_is_given_the_messages_arguments(script):
    async with pool_of(script, 8, route="hash", key=lambda key, other: other) as runtime:
        pool = runtime.ref(Worker, "/pool")
        assert len({await pool.ask(Worker.who, n, other="same") for n in range(20)}) == 1


async def test_hashing_a_message_with_no_key_is_an_error_at_the_sender(script):
    async with pool_of(script, 2, route="hash") as runtime:
        with pytest.raises(TypeError, match="give the Pool a key="):
            runtime.ref(Worker, "/pool").tell(Worker.who)


async def test_a_dead_workers_mail_is_handled_by_its_next_instance(script):
    async with pool_of(script, 1) as runtime:
        pool = runtime.ref(Worker, "/pool")
        await occupy(pool)
        asks = [await begun(pool.ask(Probe.ping)) for _ in range(3)]
        runtime.ref(Worker, "/pool/1").kill()
        assert await asyncio.gather(*asks) == [2, 2, 2]


@pytest.mark.parametrize("route", ["least_busy", "round_robin"])
@simulated
async def test_a_worker_that_cannot_restart_passes_its_mail_on_and_gets_no_more(script, route):
    async with pool_of(script, 2, route=route) as runtime:
        first = runtime.ref(Worker, "/pool/1")
        await occupy(first)
        asks = [await begun(first.ask(Worker.who)) for _ in range(3)]
        script.bad_starts["1"] = 1_000
        first.kill()
        assert await asyncio.gather(*asks) == ["2"] * 3
        assert set((await placed(runtime.ref(Worker, "/pool"), range(4))).values()) == {"2"}
        assert now() == 0


async def test_shrinking_loses_no_mail_and_refuses_no_waiting_sender(script):
    async with pool_of(script, 2, route="round_robin", mailbox=Mailbox(1)) as runtime:
        pool = runtime.ref(Worker, "/pool")
        gates = [await occupy(pool), await occupy(pool)]
        asks = [await begun(pool.ask(Worker.who)) for _ in range(6)]
        shrinking = await begun(runtime.supervisor("/pool").resize(1))
        asks.append(await begun(pool.ask(Worker.who)))
        for gate in gates:
            gate.set()
        assert "".join(await asyncio.gather(*asks)) == "1212121"
        await shrinking
        assert paths(runtime) == ["/pool", "/pool/1"]


async def test_mail_of_a_leaving_worker_that_crashes_goes_to_those_that_stay(script):
    async with pool_of(script, 2) as runtime:
        second = runtime.ref(Worker, "/pool/2")
        await occupy(second)
        asking = await begun(second.ask(Worker.who))
        shrinking = await begun(runtime.supervisor("/pool").resize(1))
        second.kill()
        await shrinking
        assert await asking == "1"


@simulated
async def test_a_worker_can_shrink_its_own_pool_away_from_under_itself(script):
    async with pool_of(script, 2) as runtime:
        second = runtime.ref(Worker, "/pool/2")
        await second.ask(Probe.do, runtime.supervisor("/pool").resize, 1)
        assert ((await second.wait()).error, now()) == (None, 0)


async def test_a_failed_start_while_growing_is_raised_and_keeps_the_rest(script):
    async with pool_of(script, 1) as runtime:
        script.bad_starts["3"] = 1
        with pytest.raises(ActorCrashed, match="/pool/3 failed to start"):
            await runtime.supervisor("/pool").resize(4)
        assert paths(runtime) == ["/pool", "/pool/1", "/pool/2"]


@simulated
async def test_a_pool_keeps_its_new_size_across_a_restart(script):
    async with pool_of(script, 1, route="round_robin") as runtime:
        pool = runtime.ref(Worker, "/pool")
        await runtime.supervisor("/pool").resize(3)
        pool.kill()
        assert sorted((await placed(pool, range(3))).values()) == ["1", "2", "3"]


async def test_stopping_a_pool_drains_every_worker(script):
    async with pool_of(script, 3, restart="transient") as runtime:
        pool, notes = runtime.ref(Worker, "/pool"), []
        for n in range(30):
            pool.tell(Probe.note, notes, n)
        await pool.stop()
        assert sorted(notes) == list(range(30))
        with pytest.raises(ActorStopped):
            pool.tell(Probe.ping)


@simulated
async def test_an_ask_that_is_passed_on_to_the_worker_who_made_it_is_a_deadlock(script):
    async with pool_of(script, 2) as runtime:
        first, second = refs(runtime, "/pool", "12")
        await occupy(first)
        asking = await begun(second.ask(Probe.do, first.ask, Probe.ping))
        await rest()
        script.bad_starts["1"] = 1
        first.kill()
        with pytest.raises(ActorCrashed, match="/pool/2 -> /pool/2"):
            await asking


@simulated
async def test_a_pool_that_is_draining_does_not_hold_up_a_group_restart(script):
    children = Pool("pool", Probe, size=1), script.child("a")
    async with Runtime(Supervisor("s", *children, strategy="one_for_all")) as runtime:
        pool, a = refs(runtime, "/s", ["pool", "a"])
        gate = await occupy(pool)
        asking = await begun(pool.ask(Probe.ping))
        stopping = await begun(pool.stop())
        await rest()
        await crash(a)
        gate.set()
        await stopping
        assert (await asking, now()) == (2, 0)
