"""Later replies, held mail and the results of tasks, as metrics and traces show them."""

import asyncio
from functools import partial

from regrow import Actor, Metrics, Reply, Runtime, Tracing
from tests.monitoring.support import simulated, until
from tests.monitoring.test_metrics import read
from tests.monitoring.test_tracing import Traces


class Uplink(Actor):
    async def on_start(self) -> None:
        self.ctx.hold(Uplink.push)

    async def push(self) -> None:
        pass

    async def connect(self) -> Reply[str]:
        self.waiting = self.ctx.reply()
        self.ctx.task(partial(asyncio.sleep, 30, "up"), then=Uplink.connected)
        return self.waiting

    async def connected(self, status: str) -> None:
        self.waiting.set(status)
        self.ctx.release()


@simulated
async def test_held_mail_is_queued_and_a_later_reply_is_no_handling_time():
    metrics = Metrics()
    async with Runtime(metrics=metrics) as runtime:
        uplink = await runtime.spawn(Uplink)
        uplink.tell(Uplink.push)
        uplink.within(20).tell(Uplink.push)
        await until(lambda: read(metrics, "queued_messages") == {"Uplink": 2})
        assert await uplink.ask(Uplink.connect) == "up"
    handled = {f"Uplink {name} ok": 1 for name in ("connect", "connected", "push")}
    assert read(metrics, "messages_total") == handled
    assert sum(read(metrics, "message_seconds_sum").values()) < 1
    assert sum(read(metrics, "dead_letters_total").values()) == 1


@simulated
async def test_held_mail_and_a_tasks_result_stay_in_the_trace_that_caused_them():
    traces = Traces()
    async with Runtime(tracing=Tracing(traces.provider)) as runtime:
        uplink = await runtime.spawn(Uplink)
        with traces.span("first"):
            uplink.within(60).tell(Uplink.push)
        with traces.span("second"):
            assert await uplink.ask(Uplink.connect) == "up"
    assert sorted(traces.paths()) == [
        "first",
        "first > Uplink.push",
        "second",
        "second > Uplink.connect",
        "second > Uplink.connect > Uplink.connected",
    ]
