"""A message's arguments arrive as they were sent, however it waited."""

import pytest

from regrow import Actor, Budget, Mailbox, Runtime

CALLS = [((), {}), ((1,), {}), (((1, 2),), {}), (((),), {}), ((None,), {}), ((1, 2), {})]
CALLS += [((1,), {"b": 2}), ((), {"a": 1})]


class Noter(Actor):
    def __init__(self):
        self.calls = []

    async def note(self, *args, **kwargs):
        self.calls.append((args, kwargs))

    async def noted(self):
        return self.calls


@pytest.mark.parametrize("budget", [Budget(), Budget(cpu=60)], ids=["plain", "metered"])
async def test_queued_messages_keep_their_arguments(budget):
    async with Runtime() as runtime:
        noter = await runtime.spawn(Noter, budget=budget)
        for args, kwargs in CALLS * 2:
            noter.tell(Noter.note, *args, **kwargs)
        assert await noter.ask(Noter.noted) == CALLS * 2


async def test_dead_letters_keep_their_arguments():
    async with Runtime() as runtime:
        noter = await runtime.spawn(Noter, mailbox=Mailbox(len(CALLS) * 2, "drop_old"))
        for args, kwargs in CALLS * 4:
            noter.tell(Noter.note, *args, **kwargs)
        assert [(each.args, each.kwargs) for each in runtime.dead_letters()] == CALLS * 2
