"""Steps and a subscription that share a circuit breaker, checked against a model of its rules."""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

import msgspec

from regrow import (
    Budget,
    CircuitBreaker,
    CircuitOpen,
    Event,
    Flow,
    Rejected,
    Runtime,
    StepFailed,
    Subscription,
    Topic,
    context,
    step,
    workflow,
)
from regrow.testing.loop import life
from tests.simulation.harness import (
    RETRY,
    UNSURE,
    audit,
    dawdle,
    insist,
    no_internal_errors,
    serve,
    some_scheduling,
)
from tests.simulation.topics import Desk

TIME = 10  # the budget of a call


class Model:
    """The breaker of one process, as the manual describes it."""

    def __init__(self, failures, reset):
        self.failures, self.reset = failures, reset
        self.in_a_row, self.opened, self.counting = 0, None, set()

    def state(self, now):
        if self.opened is None:
            return "closed"
        return "open" if now < self.opened + self.reset else "half_open"

    def admits(self, call, now):
        state = self.state(now)
        if admitted := state == "closed" or (state == "half_open" and not self.counting):
            self.counting.add(call)
        return admitted

    def ended(self, call, outcome, now):
        if call not in self.counting:  # it began before the latest change
            return
        self.counting.remove(call)
        if outcome == "failure":
            self.in_a_row += 1
            if self.opened is not None or self.in_a_row == self.failures:
                self.opened, self.counting = now, set()
        elif outcome == "success":
            self.in_a_row, self.opened = 0, None


class Bank:
    """What is called. It survives every crash, and notes where the breaker and the model differ."""

    def __init__(self):
        options = {"failures": random.randint(1, 3), "reset": random.choice((0.1, 1, 5))}
        self.breaker = CircuitBreaker("bank", on=(OSError,), **options)
        self.models = defaultdict(partial(Model, **options))
        self.reached, self.wrongs = Counter(), []

    async def call(self, name, manner):
        model, now = self.models[life.get()], asyncio.get_running_loop().time
        if self.breaker.state != model.state(now()):
            self.wrongs.append(f"it is {self.breaker.state}, and not {model.state(now())}")
        admitted, outcome, began = model.admits(call := object(), now()), None, now()
        try:
            with self.breaker.guard():
                if not admitted:
                    self.wrongs.append(f"{name} was let through at {began}")
                self.reached[name] += 1
                await (asyncio.Event().wait() if manner == "hang" else dawdle())
                if manner == "break" or (manner == "flaky" and self.reached[name] < RETRY.attempts):
                    outcome = "failure"
                    raise OSError(name)
                if manner == "bug":
                    raise KeyError(name)
                outcome = "success"
                if manner == "reject":
                    raise Rejected(name)
        except CircuitOpen:
            if admitted:
                self.wrongs.append(f"{name} was refused at {began}")
            raise
        finally:
            model.ended(call, "failure" if now() - began > TIME - 1e-3 else outcome, now())


@step(retry=RETRY, budget=Budget(time=TIME))
async def fetch(name: str, manner: str) -> None:
    await context().resource(Bank).call(name, manner)


@workflow
async def quote(flow: Flow, name: str, manner: str) -> str:
    try:
        await fetch(name, manner)
    except (Rejected, StepFailed) as error:
        return type(error).__name__
    return "fetched"


class Payment(msgspec.Struct):
    name: str
    manner: str


payments = Topic[Payment]("payments")


async def pay(event: Event[Payment]) -> None:
    await context().resource(Bank).call(event.payload.name, event.payload.manner)
    context().entity(Desk, "paid").tell(Desk.keep, event.payload.name)


async def start(name, runtime):
    manner = random.choice(("well", "well", "flaky", "break", "break", "reject", "bug", "hang"))
    with suppress(*UNSURE):
        await runtime.run(quote, name, labels={"manner": manner}).start(name, manner)


async def publish(name, runtime):
    """A flaky one needs all of its attempts, so that a refusal must use up none."""
    with suppress(*UNSURE):
        await runtime.topic(payments).publish(Payment(name, random.choice(("well", "flaky"))))


async def breakers():
    bank, numbers = Bank(), itertools.count()
    clients = [
        [partial(random.choice((start, start, publish)), f"c{next(numbers)}") for _ in range(4)]
        for _ in range(random.randint(1, 3))
    ]
    make_runtime = partial(
        Runtime,
        Subscription("pay", payments, pay, retry=RETRY),
        store="bank.db",
        workflows=[quote],
        entities=[Desk],
        resources={Bank: bank},
        scheduling=some_scheduling(),
        shutdown=random.choice((0.01, 20)),
    )
    endings = {"well": "fetched", "flaky": "fetched", "reject": "Rejected"}
    with no_internal_errors():
        await serve(make_runtime, clients, lambda _: asyncio.sleep(random.choice((0, 10))))
        async with audit(make_runtime, Desk) as runtime:
            await asyncio.sleep(500)
            assert not bank.wrongs, bank.wrongs
            for run in await runtime.runs():
                assert run.status == "completed", run
                result = await insist(runtime.run(quote, run.id).result)
                assert result in ("CircuitOpen", endings.get(run.labels["manner"], "StepFailed"))
                assert result == "CircuitOpen" or bank.reached[run.id], run
            published = [each.payload.name for each in await runtime.topic(payments).read()]
            paid = await insist(partial(runtime.entity(Desk, "paid").ask, Desk.read))
            assert paid == published, f"{paid} were paid of {published}"
