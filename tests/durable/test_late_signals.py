import asyncio
from dataclasses import dataclass

import pytest

from regrow import Conflict, DurableActor, Flow, NotFound, Runtime, Signal, workflow
from tests.waiting import simulated

go = Signal[str]("go")


@workflow
async def brief(flow: Flow) -> None:
    pass


@dataclass
class Sent:
    count: int = 0


class Sender(DurableActor[Sent]):
    async def signal(self, id: str) -> int:
        await self.ctx.run(brief, id).signal(go, "late")
        self.state.count += 1
        return self.state.count


@pytest.mark.parametrize(("id", "error"), [("ended", Conflict), ("unknown", NotFound)])
@simulated
async def test_a_durable_handlers_signal_that_no_run_takes_is_a_dead_letter(id, error):
    async with Runtime(store=":memory:", workflows=[brief], entities=[Sender]) as runtime:
        await runtime.run(brief, "ended").execute()
        with pytest.raises(error) as refusal:
            await runtime.run(brief, id).signal(go, "late")
        assert await runtime.entity(Sender, "a").ask(Sender.signal, id) == 1
        await asyncio.sleep(1)
        [letter] = await runtime.stored_dead_letters()
        assert (letter.message, letter.reason) == ("signal", str(refusal.value))
