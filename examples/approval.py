"""An approval loop: a draft goes back and forth until it is approved, with reminders in between.

The run waits in the store and not in memory, so the service may restart at any point.
"""

import asyncio
import tempfile
from datetime import timedelta
from pathlib import Path

import msgspec

from regrow import Flow, Rejected, Runtime, Signal, context, step, workflow

REMINDERS = 3


class Approve(msgspec.Struct, tag=True):
    by: str


class Revise(msgspec.Struct, tag=True):
    change: str


decision = Signal[Approve | Revise]("decision")


class Inbox(asyncio.Queue[str]):
    """Stands for the reviewer's mail."""


@step
async def mail(text: str) -> None:
    context().resource(Inbox).put_nowait(text)


@step
async def revise(draft: str, change: str) -> str:
    return f"{draft}, {change}"


async def decide(flow: Flow, draft: str, patience: timedelta) -> Approve | Revise:
    """A body may call plain functions, as long as they too only decide."""
    for subject in ("Please review", *["Reminder"] * REMINDERS):
        await mail(f"{subject}: {draft}")
        try:
            return await flow.wait(decision, timeout=patience)
        except TimeoutError:
            patience = timedelta(days=1)  # only the first wait is as the caller asks
    raise Rejected("nobody answered")


@workflow(deadline=timedelta(days=14))
async def review(flow: Flow, draft: str, patience: timedelta = timedelta(days=1)) -> str:
    answer = await decide(flow, draft, patience)
    if isinstance(answer, Revise):
        # Each round begins with an empty journal, so there can be any number of them.
        flow.continue_as_new(await revise(draft, answer.change))
    return f"{draft!r} was approved by {answer.by}"


async def main(store: Path) -> None:
    inbox = Inbox()

    def service() -> Runtime:
        return Runtime(store=store, workflows=[review], resources={Inbox: inbox})

    async with service() as runtime:
        run = await runtime.run(review, "budget").start("the budget", timedelta(seconds=0.1))
        print(await inbox.get())
        print(await inbox.get())  # the reviewer lets the first one lie
        await run.signal(decision, Revise("with travel"), key="reply-1")
        await run.signal(decision, Revise("with travel"), key="reply-1")  # a second click
        print(await inbox.get())

    print("The service restarts.")
    async with service() as runtime:
        run = runtime.run(review, "budget")
        print(await run.explain())
        await run.signal(decision, Approve(by="finance"), key="reply-2")
        print(await run.result())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "reviews.db")))
