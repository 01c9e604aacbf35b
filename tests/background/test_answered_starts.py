"""A crash loop that passes through other actors backs off, and their own mail does not."""

import asyncio

import pytest

from regrow import Actor, Child, Runtime
from regrow.testing import simulate


class Registry(Actor):
    async def register(self, who, hops):
        if hops > 1:
            self.ctx.ref(Registry, f"/r{hops - 1}").tell(Registry.register, who, hops - 1)
        else:
            who.tell(Link.connect)

    async def nag(self, who):
        self.ctx.every(0.125, Registry.register, who, 1)

    async def note(self): ...


class Link(Actor):
    def __init__(self, starts, begin):
        self.starts, self.begin = starts, begin

    async def on_start(self):
        self.starts.append(asyncio.get_running_loop().time())
        if len(self.starts) < 200:
            self.begin(self.ctx)

    async def connect(self):
        raise OSError


def starts_of(begin, traffic=None):
    starts = []

    async def main():
        registries = [Child(f"r{n}", Registry) for n in (1, 2, 3)]
        async with Runtime(*registries, Child("link", lambda: Link(starts, begin))) as runtime:
            if traffic is not None:
                await traffic(runtime.ref(Registry, "/r1"), runtime.ref(Link, "/link"))
            await asyncio.sleep(10.01)

    simulate(main)
    return starts


@pytest.mark.parametrize("hops", [1, 3])
@pytest.mark.parametrize("verb", ["tell", "send", "ask"])
def test_a_start_whose_answer_crashes_the_actor_backs_off(verb, hops):
    def begin(ctx):
        call = getattr(ctx.ref(Registry, f"/r{hops}"), verb)
        if verb == "tell":
            call(Registry.register, ctx.me, hops)
        else:
            ctx.task(lambda: call(Registry.register, ctx.me, hops))

    assert 5 < len(starts_of(begin)) < 20


def greet(ctx):
    ctx.ref(Registry, "/r1").tell(Registry.note)


def test_bad_requests_that_a_sibling_passes_on_are_restarted_at_once():
    async def traffic(registry, link):
        for _ in range(50):
            await registry.ask(Registry.register, link, 1)
            await asyncio.sleep(0.001)

    starts = starts_of(greet, traffic)
    assert len(starts) == 51 and starts[-1] - starts[0] < 0.09


def test_crashes_that_a_siblings_own_timer_causes_are_restarted_at_once():
    assert len(starts_of(greet, lambda registry, link: registry.ask(Registry.nag, link))) == 81
