import asyncio
from functools import partial

import pytest

from regrow import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Budget,
    Child,
    DefinitionError,
    DurableActor,
    Flow,
    Pool,
    Reply,
    Runtime,
    Supervisor,
    context,
    step,
    workflow,
)
from regrow.testing import Probe as Stand
from regrow.testing import simulate, until_idle
from tests.actors.support import Boom, No, Probe, begun, rest


class Desk(Probe):
    def __init__(self, replies):
        self.replies = replies

    async def later(self) -> Reply[int]:
        self.replies.append(self.ctx.reply())
        return self.replies[-1]

    async def same(self):
        return self.replies[0]


async def desk_of(runtime, kind=Desk, **options):
    replies = []
    return await runtime.spawn(partial(kind, replies), **options), replies


async def asking(ref, message=Desk.later):
    task = await begun(ref.ask(message))
    await rest()
    return task


async def test_a_reply_frees_the_mailbox_and_its_first_outcome_counts(runtime):
    desk, replies = await desk_of(runtime)
    first, second = await asking(desk), await asking(desk)
    assert await desk.ask(Desk.ping) == 1
    replies[1].fail(No())
    with pytest.raises(TypeError, match="takes a Rejected"):
        replies[0].fail(Boom())
    assert [reply.wanted for reply in replies] == [True, False]
    replies[0].set(1)
    replies[0].set(2)
    assert await first == 1
    with pytest.raises(No):
        await second


async def test_all_whose_handlers_return_one_reply_get_its_answer(runtime):
    desk, replies = await desk_of(runtime)
    other = await runtime.spawn(partial(Desk, replies))
    askers = [await asking(desk), await asking(desk, Desk.same), await asking(other, Desk.same)]
    replies[0].set(7)
    assert await asyncio.gather(*askers, desk.ask(Desk.same)) == [7] * 4


async def test_a_reply_is_not_wanted_by_a_tell_a_tick_or_a_cancelled_asker(runtime):
    desk, replies = await desk_of(runtime)
    desk.tell(Desk.later)
    (await asking(desk)).cancel()
    ticks = await desk.ask(Desk.within, lambda ctx: ctx.every(0.001, Desk.later))
    while len(replies) < 4:
        await asyncio.sleep(0.001)
    ticks.cancel()
    assert not any(reply.wanted for reply in replies)
    replies[1].set(1)
    assert await desk.ask(Desk.ping) == 1


async def test_a_handler_that_made_a_reply_may_answer_in_any_other_way(runtime):
    probe = await runtime.spawn(Probe)
    assert await probe.ask(Probe.within, lambda ctx: ctx.reply().wanted) is True
    assert await probe.ask(Probe.within, lambda ctx: ctx.reply().set(3)) is None
    assert await probe.ask(Probe.within, lambda ctx: [each := ctx.reply(), each.set(3)][0]) == 3


@pytest.mark.parametrize("early", [True, False])
async def test_an_asker_hears_only_of_the_reply_that_its_handler_returns(runtime, early):
    class Rolling(Desk):
        async def roll(self):
            self.replies.append(self.ctx.reply())
            if early:
                self.replies[1].set("next")
            return self.replies[0]

    desk, replies = await desk_of(runtime, Rolling)
    askers = [await asking(desk), await asking(desk, Rolling.roll)]
    assert [reply.wanted for reply in replies] == [True, False]
    replies[1].set("next")
    replies[0].set("first")
    assert await asyncio.gather(*askers) == ["first", "first"]


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (lambda ref: ref.kill(), ActorCrashed),
        (lambda ref: ref.tell(Desk.fail), ActorCrashed),
        (lambda ref: ref.tell(Desk.quit), ActorStopped),
    ],
)
async def test_open_replies_fail_when_the_instance_ends(runtime, end, error):
    desk, replies = await desk_of(runtime, restart="permanent")
    asker = await asking(desk)
    end(desk)
    with pytest.raises(error, match="before it answered later"):
        await asker
    replies[0].set(1)


async def test_on_stop_may_answer_and_closing_the_runtime_fails_the_rest():
    class Closing(Desk):
        async def on_stop(self, error):
            self.replies[0].set(1)

    async with Runtime() as runtime:
        desk, _ = await desk_of(runtime, Closing)
        first, second = await asking(desk), await asking(desk)
    assert await first == 1
    with pytest.raises(ActorStopped):
        await second


def test_a_reply_ends_the_time_budget_and_the_deadlock_edge():
    async def main():
        async with Runtime() as runtime:
            desk, replies = await desk_of(runtime, budget=Budget(time=10))
            client = await runtime.spawn(Probe)
            asker = await begun(client.ask(Probe.do, desk.ask, Desk.later))
            await asyncio.sleep(15)
            back = await begun(desk.ask(Desk.do, client.ask, Probe.ping))
            await asyncio.sleep(5)
            replies[0].set(4)
            assert await asyncio.gather(asker, back) == [4, 1]

    simulate(main)


@pytest.mark.parametrize("below", [True, False])
def test_one_that_must_stop_first_does_not_wait_for_the_reply(below):
    async def main():
        group = Supervisor(
            "s",
            Child("desk", partial(Desk, [])),
            Child("b", Probe),
            Child("c", Probe),
            strategy="one_for_all",
        )
        async with Runtime(group) as runtime:
            desk, client = runtime.ref(Desk, "/s/desk"), runtime.ref(Probe, "/s/b")
            if below:
                client = await desk.ask(Desk.do, lambda: context().spawn(Probe))
            asker = await begun(client.within(1).ask(Probe.do, desk.ask, Desk.later))
            await rest()
            (desk if below else runtime.ref(Probe, "/s/c")).kill()
            with pytest.raises(ActorCrashed, match=r"is stopping|being restarted"):
                await asker

    simulate(main)


async def test_a_reply_is_refused_in_a_hook_a_task_and_a_durable_actor():
    class Early(Actor):
        async def on_start(self):
            self.ctx.reply()

    class Stored(DurableActor[int]):
        async def later(self) -> Reply[int]:
            return self.ctx.reply()

    async def beside():
        with pytest.raises(DefinitionError, match="Call it in the handler"):
            context().reply()

    with pytest.raises(DefinitionError, match=r"ctx\.reply"):
        Reply()
    async with Runtime(store=":memory:", entities=[Stored]) as runtime:
        with pytest.raises(DefinitionError, match="a hook or a task"):
            await runtime.spawn(Early)
        probe = await runtime.spawn(Probe)
        await probe.ask(Probe.do, lambda: asyncio.create_task(beside()))
        with pytest.raises(ActorCrashed, match=r"DefinitionError.*plain actors"):
            await runtime.entity(Stored, "a").ask(Stored.later)


class Clerk(Actor):
    async def pair(self) -> Reply[tuple[int, int]]:
        reply = self.ctx.reply()
        asyncio.get_running_loop().call_soon(reply.set, (1, 2))
        return reply

    async def either(self, now: bool) -> "Reply[tuple[int, int]] | tuple[int, int]":
        return (3, 4) if now else await self.pair()


@step
async def replying() -> str:
    with pytest.raises(DefinitionError, match="is a step"):
        context().reply()
    return "refused"


@workflow
async def errand(flow: Flow) -> str:
    clerk = flow.ref(Clerk, "/clerks")
    answers = [await clerk.ask(Clerk.pair), await clerk.ask(Clerk.either, True)]
    return repr([*answers, await clerk.ask(Clerk.either, False), await replying()])


async def test_a_body_a_portal_a_pool_and_a_probe_all_give_the_value():
    async with Runtime(
        Pool("clerks", Clerk, size=2), store=":memory:", workflows=[errand]
    ) as runtime:
        run = runtime.run(errand)
        await run.start()
        assert await run.result() == "[(1, 2), (3, 4), (1, 2), 'refused']"
        clerks = runtime.ref(Clerk, "/clerks")
        assert await asyncio.to_thread(runtime.portal().ask, clerks, Clerk.pair) == (1, 2)
        stand = Stand(Clerk)
        stand.answer(Clerk.pair, (5, 6))
        assert await (await runtime.spawn(stand)).ask(Clerk.pair) == (5, 6)
        await until_idle(runtime)
