import asyncio

import anyio
import pytest

from regrow import ActorCrashed, Deadlock, Mailbox, Pool, Runtime, Supervisor, context
from tests.actors.support import Probe, begun, occupy, rest
from tests.waiting import until


async def attempt(work, *args):
    """What `work` returns, or the text of the Deadlock that it meets."""
    try:
        return await work(*args)
    except* Deadlock as group:
        text = str(group.exceptions[0])
    return text


async def directly(ask):
    return await ask()


async def in_a_task(ask):
    return await asyncio.create_task(ask())


async def gathered(ask):
    return await asyncio.gather(asyncio.sleep(0), ask())


async def with_wait_for(ask):
    return await asyncio.wait_for(ask(), 100)


async def shielded(ask):
    return await asyncio.shield(ask())


async def with_wait(ask):
    done, _ = await asyncio.wait([asyncio.create_task(ask())])
    return done.pop().result()


async def as_they_complete(ask):
    for each in asyncio.as_completed([asyncio.sleep(0), ask()]):
        await each


async def in_a_task_group(ask):
    async with asyncio.TaskGroup() as group:
        group.create_task(ask())


async def in_an_anyio_group(ask):
    async with anyio.create_task_group() as group:
        group.start_soon(ask)


async def awaited_late(ask):
    task = asyncio.create_task(ask())
    await asyncio.sleep(0.01)
    return await task


async def nested(ask):
    return await gathered(lambda: with_wait_for(lambda: awaited_late(ask)))


WAYS = [directly, in_a_task, gathered, with_wait_for, shielded, with_wait, in_a_task_group]
WAYS += [as_they_complete, in_an_anyio_group, awaited_late, nested]


@pytest.fixture
async def abc(runtime):
    return [await runtime.spawn(Probe, name) for name in "abc"]


async def test_asking_oneself_is_a_deadlock_and_the_message_is_taken_back(abc):
    a, notes = abc[0], []
    assert "/a -> /a." in await a.ask(Probe.do, attempt, a.ask, Probe.note, notes, 1)
    assert (await a.ask(Probe.ping), notes) == (1, [])


async def test_the_wait_that_closes_a_cycle_fails_and_names_it(abc):
    a, b, c = abc
    text = await a.ask(Probe.do, b.ask, Probe.do, c.ask, Probe.do, attempt, a.ask, Probe.ping)
    assert "/c -> /a -> /b -> /c." in text


@pytest.mark.parametrize("way", WAYS)
async def test_a_cycle_is_found_however_its_asks_are_awaited(abc, way):
    a, b, _ = abc
    texts = []

    async def ask_back():
        texts.append(await attempt(way, lambda: a.ask(Probe.ping)))

    async with asyncio.timeout(20):
        await a.ask(Probe.do, way, lambda: b.ask(Probe.do, ask_back))
    assert "/b -> /a -> /b." in texts[0]


async def test_of_two_actors_that_ask_each_other_at_once_exactly_one_fails(abc):
    a, b, _ = abc
    outcomes = await asyncio.gather(
        a.ask(Probe.do, attempt, b.ask, Probe.ping), b.ask(Probe.do, attempt, a.ask, Probe.ping)
    )
    assert {type(each) for each in outcomes} == {int, str}


async def test_sends_to_each_others_full_mailboxes_are_a_deadlock(runtime):
    a, b = [await runtime.spawn(Probe, name, mailbox=Mailbox(1)) for name in "ab"]

    async def flood(other):
        for _ in range(3):
            await other.send(Probe.ping)

    outcomes = await asyncio.gather(
        a.ask(Probe.do, attempt, flood, b), b.ask(Probe.do, attempt, flood, a)
    )
    assert any("wait for each other" in str(each) for each in outcomes)


@pytest.mark.parametrize("later", ["/b", "/s/c", "/pool"])
async def test_an_on_start_that_asks_a_later_sibling_is_a_deadlock(script, later):
    script.cues["start a"] = lambda ctx: ctx.ref(Probe, later).ask(Probe.ping)
    rest_of_tree = (
        script.child("b"),
        Supervisor("s", script.child("c")),
        Pool("pool", Probe, size=1),
    )
    with pytest.raises(ActorCrashed, match=rf"/a -> {later}\S* -> \(starts after\) /a"):
        async with Runtime(script.child("a"), *rest_of_tree):
            pass


async def test_a_child_that_asks_the_parent_who_is_spawning_it_is_a_deadlock(abc, script):
    script.cues["start kid"] = lambda ctx: abc[0].ask(Probe.ping)
    with pytest.raises(ActorCrashed, match="/a/kid -> /a -> /a/kid"):
        await abc[0].ask(Probe.do, lambda: context().spawn(script.factory, "kid"))


async def test_an_on_stop_that_asks_the_actor_who_is_stopping_it_is_a_deadlock(
    runtime, abc, script
):
    async def farewell(ctx):
        script.log.append(await attempt(abc[0].ask, Probe.ping))

    script.cues["stop d"] = farewell
    await abc[0].ask(Probe.do, (await runtime.spawn(script.factory, "d")).stop)
    assert "/d -> /a -> /d." in script.log[-1]


@pytest.mark.parametrize("way", [directly, in_a_task])
async def test_waiting_for_ones_own_end_is_a_deadlock(abc, way):
    assert "/a" in await abc[0].ask(Probe.do, attempt, way, abc[0].wait)


# Innocent waits


async def test_an_ask_from_ctx_task_is_never_a_deadlock(abc):
    a, answer = abc[0], asyncio.Future()

    async def ask():
        answer.set_result(await a.ask(Probe.ping))

    async def handle():
        context().task(ask)
        await asyncio.sleep(0.02)

    await a.ask(Probe.do, handle)
    assert await answer == 1


@pytest.mark.parametrize("way", WAYS)
async def test_an_ask_that_the_handler_does_not_await_is_no_deadlock(abc, way):
    a, b, _ = abc

    async def handle():
        task = asyncio.create_task(way(lambda: b.ask(Probe.do, a.ask, Probe.ping)))
        await asyncio.sleep(0.02)
        return task

    await (await a.ask(Probe.do, handle))
    assert await b.ask(Probe.ping) == 1


async def test_a_stray_task_may_wait_for_the_end_of_the_actor_that_started_it(abc):
    async def handle():
        task = asyncio.create_task(abc[0].wait())
        await rest()
        return task

    task = await abc[0].ask(Probe.do, handle)
    await abc[0].stop()
    assert (await task).path == "/a"


async def test_a_race_that_something_else_can_win_is_no_deadlock(abc):
    a, b, _ = abc

    async def race():
        ask = asyncio.create_task(b.ask(Probe.do, a.ask, Probe.ping))
        timer = asyncio.create_task(asyncio.sleep(0.02))
        await asyncio.wait([ask, timer], return_when=asyncio.FIRST_COMPLETED)
        return ask

    assert await (await a.ask(Probe.do, race)) == 1


async def test_a_task_group_whose_block_will_cancel_the_ask_is_no_deadlock(abc):
    a, b, _ = abc

    async def handle():
        async with asyncio.TaskGroup() as group:
            ask = group.create_task(b.ask(Probe.do, a.ask, Probe.ping))
            await asyncio.sleep(0.02)
            ask.cancel()

    await a.ask(Probe.do, handle)
    assert await b.ask(Probe.ping) == 1


async def test_an_ask_that_was_given_up_on_is_part_of_no_cycle(abc):
    a, b, _ = abc
    gate, answers = await occupy(b), []

    async def ask_a():
        answers.append(await a.ask(Probe.ping))

    async def give_up():
        (await begun(b.ask(Probe.do, ask_a))).cancel()
        gate.set()
        await asyncio.sleep(0.02)

    await a.ask(Probe.do, give_up)
    await until(lambda: answers == [1])


async def test_diamonds_and_asking_back_right_after_answering_are_no_deadlock(abc):
    a, b, c = abc

    def answer_then_ask(ctx):
        ctx.me.tell(Probe.do, a.ask, Probe.ping)

    async def fan_out():
        await asyncio.gather(b.ask(Probe.do, c.ask, Probe.ping), c.ask(Probe.ping))
        await b.ask(Probe.within, answer_then_ask)

    for _ in range(20):
        await a.ask(Probe.do, fan_out)
        assert await b.ask(Probe.ping) == 1
