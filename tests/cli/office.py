"""A service with topics, schedules, limits, labels, streams and questions, and a mail room."""

import asyncio
import os
from contextlib import suppress

from regrow import (
    Backoff,
    Child,
    DurableActor,
    Event,
    Flow,
    Limit,
    Question,
    RegrowError,
    Retry,
    Runtime,
    Schedule,
    Stream,
    Subscription,
    Supervisor,
    Topic,
    step,
    workflow,
)
from tests.cli import shop
from tests.cli.support import Service
from tests.waiting import until

ODD = "<img src=x> \x1b[31m & a=b"
news = Topic[str]("news", durable=True)
desks = Limit("desks", concurrency=1, per_group=True)
notes = Stream[str]("notes")
quote = Question[str, str]("quote")
audit = Question[str, str]("audit")


def _check(switch):
    """The work fails until that file exists, in whichever process it runs."""
    if not os.path.exists(switch):
        raise ConnectionError("the printer is off")


class Printer(DurableActor[shop.Stock]):
    async def print(self, switch: str, text: str) -> None:
        _check(switch)
        self.state.label += text

    async def printed(self) -> str:
        return self.state.label


@step(retry=Retry(attempts=1))
async def stamp(switch: str) -> None:
    _check(switch)


@workflow
async def form(flow: Flow, switch: str) -> None:
    await stamp(switch)


@workflow
async def reviewed_form(flow: Flow, switch: str) -> None:
    await flow.wait(shop.decision)
    await stamp(switch)


@workflow
async def folder(flow: Flow, switch: str) -> None:
    await form(switch)


@workflow(limits=[desks])
async def meeting(flow: Flow) -> None:
    await flow.wait(shop.decision)


@workflow
async def interview(flow: Flow, lines: int) -> str:
    async def echo(text: str) -> str:
        return text

    for number in range(lines):
        flow.write(notes, f"line {number} {ODD}")
    return await flow.answer(quote, echo)


async def read(event: Event[str]) -> None:
    pass


async def balk(event: Event[str]) -> None:
    raise ConnectionError("not now")


def make(store=None, **options):
    patient = Retry(attempts=5, backoff=Backoff(first=3_000, limit=3_000))
    return Runtime(
        Supervisor("pricing", Child("rates", shop.Rates)),
        Subscription("reader", news, read),
        Subscription("laggard", news, balk, retry=patient),
        store=store or ":memory:",
        workflows=[form, reviewed_form, folder, meeting, interview, shop.pay],
        entities=[Printer],
        schedules=[Schedule("nightly", shop.pay, 0, cron="30 2 1 1 *")],
        sync="normal",
        shutdown=0.01,
        **options,
    )


async def fill(runtime):
    """Three events that one subscription has not read, five meetings, and an interview."""
    for text in "abc":
        await runtime.topic(news).publish(text)
    await runtime.schedule(Schedule("report <b>", shop.pay, 0, every=86_400 * 300))
    for id, group in enumerate(["acme", "acme", "acme", ODD, None]):
        labels = {"room": "blue" if id % 2 else "red", "note": ODD}
        await runtime.run(meeting, f"meeting-{id}", group=group, labels=labels).start()
    talk = runtime.run(interview, "talk", group="press", labels={"note": ODD})
    await talk.start(60)
    asking = asyncio.ensure_future(talk.ask(audit, ODD))

    async def settled():
        return (
            await runtime.topic(news).subscriptions() == {"laggard": 3, "reader": 0}
            and len(await runtime.runs(status="waiting")) == 4
            and "audit" in await talk.explain()
        )

    await until(settled)
    asking.cancel()


async def fail_forms(runtime, switch, count, prefix="form", **options):
    for number in range(count):
        with suppress(RegrowError):
            await runtime.run(form, f"{prefix}-{number}", **options).execute(str(switch))


async def jam(runtime, switch, key, texts):
    """Leaves a dead letter for each text."""
    printer = runtime.entity(Printer, key)
    for text in texts:
        await printer.send(Printer.print, str(switch), text)
    await printer.ask(Printer.printed)


class Office(Service):
    def __init__(self, store, **options):
        self.runtime = make(store, **options)

    def status(self, id):
        return self.do(self.runtime.run(form, id).status())

    def printed(self, key):
        return self.do(lambda: self.runtime.entity(Printer, key).ask(Printer.printed))
