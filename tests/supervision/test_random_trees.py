"""Random trees under random sends, crashes, kills and stops, on real event loops."""

import asyncio
import itertools
import logging
import os
import re
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial

import pytest
import uvloop
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from regrow import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Backoff,
    Child,
    Conflict,
    Deadlock,
    Mailbox,
    MailboxFull,
    NotFound,
    Pool,
    Runtime,
    Service,
    Supervisor,
)
from regrow.supervision import policy
from tests.actors.support import Boom, No, forever

EXAMPLES = int(os.environ.get("REGROW_TEST_EXAMPLES", "60"))
REFUSALS = (ActorCrashed, ActorStopped, Deadlock, MailboxFull, TimeoutError)

restarts = st.sampled_from(["permanent", "permanent", "transient", "temporary"])
actor_options = st.fixed_dictionaries(
    {
        "restart": restarts,
        "shutdown": st.sampled_from([0.05, 0.05, 0]),
        "mailbox": st.builds(
            Mailbox,
            st.sampled_from([100, 1, 2]),
            st.sampled_from(["raise", "drop_new", "drop_old"]),
        ),
    }
)
supervisor_options = st.fixed_dictionaries(
    {
        "restart": restarts,
        "strategy": st.sampled_from(["one_for_one", "one_for_all", "rest_for_one"]),
        "max_restarts": st.sampled_from([None, 0, 1, 3]),
        "backoff": st.sampled_from([None, Backoff(first=0)]),
        "stop_when": st.sampled_from([None, None, "any", "all"]),
    }
)
leaves = st.tuples(st.sampled_from(["hooks", "hooks", "bare", "pool", "service"]), actor_options)
shapes = st.recursive(
    leaves,
    lambda below: st.tuples(st.lists(below, min_size=1, max_size=3), supervisor_options),
    max_leaves=5,
)
deeds = st.sampled_from(
    [
        *("note", "note", "yield", "hang", "crash", "reject", "quit", "relay", "task", "watch"),
        *("spawn", "join", "replace", "supervise", "defer", "hold", "release", "fetch"),
    ]
)
QUICK = {"restart": "transient", "shutdown": 0.05}
SUPERVISED = [
    ("pool", QUICK),
    ("service", QUICK),
    ([("hooks", QUICK), ("bare", QUICK)], {"restart": "permanent", "strategy": "one_for_all"}),
]
picks = st.integers(0, 11)
passes = st.sampled_from([0, 0, 1, 2, 3, 5, 20])


class Bare(Actor):
    def __init__(self, world):
        self.world = world

    async def act(self, sender, number, deed, pick):
        world = self.world
        world.handled.append((self.ctx.me.path, sender, number))
        match deed:
            case "yield":
                await asyncio.sleep(0)
            case "hang":
                await world.gate.wait()
            case "crash":
                raise Boom
            case "reject":
                raise No
            case "quit":
                self.ctx.stop()
            case "relay":
                await world.post(self.ctx.me.path, "ask", pick, world.echo, pick + 1)
            case "spawn":
                world.receivers.append(await self.ctx.spawn(partial(Hooked, world)))
            case "join" | "replace":
                with suppress(Conflict, Deadlock):
                    await world.claim(world.runtime if pick % 2 else self.ctx, pick // 2, deed)
            case "supervise":
                await self.ctx.supervise(world.declare(SUPERVISED[pick % len(SUPERVISED)]))
            case "task":
                self.ctx.task(world.fail_soon)
            case "watch":
                self.ctx.watch(world.receiver(pick))
            case "defer":
                reply = self.ctx.reply()
                self.ctx.task(partial(world.at_the_gate, reply.set, None))
                return reply
            case "hold":
                self.ctx.hold(Bare.act)
                self.ctx.task(partial(world.at_the_gate, self.ctx.release))
            case "release":
                self.ctx.release(Bare.act)
            case "fetch":
                self.ctx.task(partial(world.at_the_gate, world.result, self), then=Bare.fetched)

    async def fetched(self, result):
        starter, number = result
        self.world.handled.append((f"result {number}", None, number if starter is self else None))


class Hooked(Bare):
    async def on_start(self):
        await asyncio.sleep(0)
        if self.world.bad_starts:
            self.world.bad_starts -= 1
            raise Boom
        self.ctx.task(self._occupy_the_path)

    async def _occupy_the_path(self):
        path, living = self.ctx.me.path, self.world.living
        if path in living:
            self.world.doubles.append(path)
        living.add(path)
        try:
            await forever()
        finally:
            living.discard(path)

    async def on_stop(self, error):
        await asyncio.sleep(0)


class World:
    def __init__(self):
        self.gate = asyncio.Event()
        self.bad_starts = 0
        self.echo = "note"
        self.runtime = None
        self.receivers = []
        self.living, self.doubles = set(), []  # the paths that have an instance, and that had two
        self.numbers = itertools.count()
        self.sent, self.handled, self.refused, self.withdrawn = [], [], [], []
        self.names = (f"n{n}" for n in itertools.count())

    def declare(self, shape):
        kind, options = shape
        name, factory = next(self.names), partial(Bare if kind == "bare" else Hooked, self)
        options = options | {"significant": options["restart"] != "permanent"}
        if isinstance(kind, list):
            return Supervisor(name, *map(self.declare, kind), **options)
        if kind == "service":
            return Service(name, forever, restart=options["restart"])
        if kind == "pool":
            return Pool(f"pool{name}", factory, size=2, **options)
        return Child(name, factory, **options)

    def receiver(self, pick):
        return self.receivers[pick % len(self.receivers)]

    async def claim(self, home, pick, if_exists, kind=Hooked, options=QUICK):
        """Spawn under one of two names, so that callers meet."""
        name = f"shared{pick % 2}"
        ref = await home.spawn(partial(kind, self), name, if_exists=if_exists, **options)
        self.receivers.append(ref)

    async def at_the_gate(self, then, *args):
        await self.gate.wait()
        return then(*args)

    def result(self, starter):
        self.sent.append(number := next(self.numbers))
        return starter, number

    async def fail_soon(self):
        await asyncio.sleep(0)
        raise Boom

    async def post(self, sender, how, pick, deed, other):
        ref, number = self.receiver(pick), next(self.numbers)
        self.sent.append(number)
        if other % 4 == 3:
            ref = ref.within(0 if other == 3 else 60)
        try:
            if (waiting := getattr(ref, how)(Bare.act, sender, number, deed, other)) is not None:
                await waiting
        except No:
            pass
        except REFUSALS as error:
            if not re.search("while it handled|before it answered", str(error)):
                self.refused.append(number)
        except asyncio.CancelledError:
            self.withdrawn.append(number)  # if it still stood in line
            raise


class Trees(RuleBasedStateMachine):
    def __init__(self, make_loop):
        super().__init__()
        self.threads = set(threading.enumerate())
        self.loop = make_loop()
        self.complaints = []
        self.loop.set_exception_handler(lambda loop, context: self.complaints.append(context))
        self.world = World()
        self.calls = []
        self.runtime = None

    def play(self, work, passes):
        """Begin `work` as a caller of its own, and let the loop run for a few passes."""

        async def call():
            with suppress(ActorCrashed, ActorStopped, Conflict, NotFound):
                await work()

        async def run():
            self.calls.append(asyncio.create_task(call()))
            for _ in range(passes):
                await asyncio.sleep(0)

        self.loop.run_until_complete(run())

    def look_around(self):
        for each in self.runtime.actors():
            receives = each.kind == "actor" or each.path.rpartition("/")[2].startswith("pool")
            if receives and each.ref not in self.world.receivers:
                self.world.receivers.append(each.ref)

    def pick(self, pick, *kinds):
        found = [each for each in self.runtime.actors() if not kinds or each.kind in kinds]
        if not found:
            raise NotFound
        return found[pick % len(found)]

    @initialize(shapes=st.lists(shapes, min_size=1, max_size=2))
    def open(self, shapes):
        last = Child("last", partial(Bare, self.world))
        self.runtime = self.world.runtime = Runtime(*map(self.world.declare, shapes), last)
        self.loop.run_until_complete(self.runtime.__aenter__())
        self.look_around()

    @rule(
        how=st.sampled_from(["tell", "send", "ask"]),
        to=picks,
        burst=st.lists(st.tuples(deeds, picks), min_size=1, max_size=4),
        passes=passes,
    )
    def send(self, how, to, burst, passes):
        async def one_sender(name):
            for deed, other in burst:
                await self.world.post(name, how, to, deed, other)

        self.play(partial(one_sender, len(self.calls)), passes)

    @rule(victim=picks, passes=passes)
    def kill(self, victim, passes):
        async def kill():
            self.pick(victim).ref.kill()

        self.play(kill, passes)

    @rule(victim=picks, passes=passes)
    def stop(self, victim, passes):
        self.play(lambda: self.pick(victim).ref.stop(), passes)

    @rule(
        parent=picks,
        order=st.sampled_from(["stop", "start", "remove", "add"]),
        child=picks,
        shape=leaves,
        passes=passes,
    )
    def manage(self, parent, order, child, shape, passes):
        async def manage():
            path = self.pick(parent, "supervisor").path
            supervisor = self.runtime.supervisor(path)
            if path.rpartition("/")[2].startswith("pool"):
                await supervisor.resize(child % 3 + 1)
            elif order == "add":
                await supervisor.add(self.world.declare(shape))
            else:
                below = [r.path for r in self.world.receivers if r.path.startswith(f"{path}/")]
                names = [each.split("/")[path.count("/") + 1] for each in below] or ["nobody"]
                await getattr(supervisor, order)(names[child % len(names)])
            self.look_around()

        self.play(manage, passes)

    @rule(
        callers=st.lists(
            st.tuples(
                st.sampled_from(["join", "replace", "raise"]),
                st.sampled_from([Hooked, Hooked, Bare]),
                actor_options,
                st.sampled_from([None, None, 0, 1, 3]),
            ),
            min_size=1,
            max_size=3,
        ),
        name=picks,
        passes=passes,
    )
    def claim(self, callers, name, passes):
        async def call(if_exists, kind, options, patience):
            claim = self.world.claim(self.runtime, name, if_exists, kind, options)
            task = asyncio.create_task(claim)
            if patience is not None:
                for _ in range(patience):
                    await asyncio.sleep(0)
                task.cancel()
            with suppress(asyncio.CancelledError):
                try:
                    await task
                except Conflict:
                    assert if_exists == "raise" or (if_exists, kind) == ("join", Hooked)

        for caller in callers:
            self.play(partial(call, *caller), passes)

    @rule(bad_starts=st.integers(0, 3), echo=deeds, release=st.booleans())
    def change_the_weather(self, bad_starts, echo, release):
        self.world.bad_starts, self.world.echo = bad_starts, echo
        if release:
            self.world.gate.set()
            self.world.gate.clear()

    @rule(calm=st.booleans())
    def choose_the_ending(self, calm):
        self.calm = calm

    calm = True

    async def close(self):
        world = self.world
        world.gate.set()
        async with asyncio.timeout(20):
            if self.calm:
                world.bad_starts = 0
                await asyncio.gather(*self.calls)
                for pick in range(len(world.receivers)):  # each one answers or refuses
                    await world.post("check", "ask", pick, "note", 0)
            await self.runtime.__aexit__(None, None, None)
            await asyncio.gather(*self.calls)
            await asyncio.gather(*(ref.wait() for ref in world.receivers))
        assert asyncio.all_tasks() == {asyncio.current_task()}

    def teardown(self):
        try:
            if self.runtime is not None:
                self.loop.run_until_complete(self.close())
                self.check()
        finally:
            self.loop.close()

    def check(self):
        world = self.world
        handled = [number for _, _, number in world.handled]
        dead = [
            (letter.args[0] if letter.message == "fetched" else letter.args)[1]
            for letter in self.runtime.dead_letters()
        ]
        fates = Counter(handled + world.refused + dead)
        assert fates == Counter(set(world.sent) - (set(world.withdrawn) - set(fates)))
        streams = defaultdict(list)
        for receiver, sender, number in world.handled:
            if "pool" not in receiver:  # a worker may inherit another's older mail
                streams[receiver, sender].append(number)
        assert all(numbers == sorted(numbers) for numbers in streams.values())
        assert not world.doubles
        assert not self.complaints
        assert set(threading.enumerate()) <= self.threads


@pytest.mark.parametrize(
    "make_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["stock", "uvloop"]
)
def test_no_message_vanishes_no_call_hangs_and_nothing_is_left(make_loop, monkeypatch, caplog):
    monkeypatch.setattr(policy, "_DEFAULT_BACKOFF", Backoff(first=0))
    caplog.set_level(logging.CRITICAL, "regrow")
    run_state_machine_as_test(
        lambda: Trees(make_loop),
        settings=settings(
            max_examples=EXAMPLES,
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
