import heapq
import itertools
import random
import sys
from collections import Counter, deque
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regrow.actors.errors import ResourceExhausted
from regrow.workflows.admission.accounts import Admission, Demand


class Timer:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class World:
    """An admission on a clock that the test moves, and the names of what started, in order."""

    def __init__(self, **capacity):
        self.time, self.timers, self.order = 0.0, [], itertools.count()
        self.admission = Admission(capacity, lambda: self.time, self.call_later)
        self.started, self.running = [], deque()

    def call_later(self, delay, callback):
        timer = Timer(callback)
        heapq.heappush(self.timers, (self.time + delay, next(self.order), timer))
        return timer

    def advance(self, seconds):
        end = self.time + seconds
        while self.timers and self.timers[0][0] <= end:
            self.time, _, timer = heapq.heappop(self.timers)
            if timer.callback:
                timer.callback()
        self.time = end

    def run(self, parent=None, **capacity):
        return self.admission.account(capacity, parent)

    def ask(self, run, name, priority=0, concurrency=None, rate=None, **needs):
        def start():
            self.started.append(name)
            self.running.append(ticket)

        ticket = run.request(Demand("work", needs, concurrency, rate), start, priority)
        if ticket.granted:
            start()
        return ticket

    def finish(self, count=sys.maxsize):
        while self.running and count:
            self.running.popleft().release()
            count -= 1


def test_a_step_that_fits_is_granted_at_once_and_not_called_back():
    world = World(gpu=2)
    run = world.run()
    ticket = run.request(Demand("work", {"gpu": 1.5, "memory": 10}), pytest.fail)
    assert ticket.granted and ticket.waits_for() == "nothing"
    assert run.held() == world.admission.held() == {"gpu": 1.5, "memory": 10}
    ticket.release()
    ticket.release()
    assert run.held() == world.admission.held() == {}


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ({"gpu": 3}, "'train' needs 3 of 'gpu', but the runtime's capacity is 2"),
        ({"db": 2}, "needs 2 of 'db', but the run's capacity is 1"),
        ({"gpus": 1}, "needs 'gpus', which neither .* Did you mean 'gpu'"),
        ({"memroy": 1}, "Did you mean 'memory'"),
    ],
)
def test_a_need_that_can_never_fit_is_refused(needs, message):
    run = World(gpu=2).run(db=1)
    with pytest.raises(ResourceExhausted, match=message):
        run.check(Demand("train", needs))
    with pytest.raises(ResourceExhausted, match=message):
        run.request(Demand("train", needs), pytest.fail)


def test_a_waiting_step_holds_none_of_its_needs():
    world = World(gpu=1, db=1)
    run = world.run(workers=1)
    world.ask(world.run(), "gpu", gpu=1)
    both = world.ask(run, "all", workers=1, db=1, gpu=1)
    assert both.waits_for() == "1 of 'gpu' (0 of the runtime's 1 free)"
    assert world.ask(run, "rest", workers=1, db=1).granted
    world.finish()
    assert world.started == ["gpu", "rest", "all"]


def test_a_child_run_counts_against_its_own_capacity_and_its_parents():
    world = World()
    parent = world.run(db=2)
    first, second = world.run(parent, db=1), world.run(parent)
    granted = [world.ask(run, "", db=1).granted for run in (first, first, second, second)]
    assert granted == [True, False, True, False]
    assert (parent.held(), first.held()) == ({"db": 2}, {"db": 1})


def test_small_steps_fill_gaps_for_as_long_as_that_costs_a_large_one_nothing():
    world = World(memory=4)
    run = world.run()
    slow = world.ask(run, "slow", memory=3)
    large = world.ask(run, "large", memory=4)
    for _ in range(50):
        filler = world.ask(run, "filler", memory=1)
        assert filler.granted
        filler.release()
    filler = world.ask(run, "filler", memory=1)
    slow.release()
    late = world.ask(run, "late", memory=1)
    assert "kept for a step that has waited longer" in late.waits_for()
    filler.release()
    assert large.granted and not late.granted


@pytest.mark.parametrize("limited", ["runtime", "run"])
def test_a_step_with_two_needs_is_not_starved_by_streams_that_take_one_each(limited):
    world = World(a=2, b=2) if limited == "runtime" else World()
    run = world.run(a=2, b=2) if limited == "run" else world.run()
    for need in "abab":
        world.ask(run, need, **{need: 1})
    large = world.ask(run, "large", a=2, b=2)
    for need in "ab" * 8:
        world.ask(run, need, **{need: 1})
        if not large.granted:
            world.finish(1)
    assert large.granted


def test_withdrawing_a_large_step_frees_what_was_kept_for_it():
    world = World(memory=4)
    run = world.run()
    slow, large = world.ask(run, "slow", memory=3), world.ask(run, "large", memory=4)
    world.ask(run, "filler", memory=1)
    slow.release()
    world.ask(run, "late", memory=1)
    large.release()
    assert world.started == ["slow", "filler", "late"]


@pytest.mark.parametrize("limit", [{"db": 1}, {"concurrency": 1}])
@pytest.mark.parametrize("children", [False, True])
def test_one_runs_backlog_does_not_hold_up_another_run(limit, children):
    world = World(db=1)
    busy = world.run()
    for _ in range(1_000):
        world.ask(world.run(busy) if children else busy, "busy", priority=9, **limit)
    world.ask(world.run(), "other", **limit)
    world.finish(2)
    assert world.started == ["busy", "busy", "other"]


def test_higher_priority_goes_first_within_a_run_whatever_the_sizes():
    world = World(memory=100)
    run = world.run()
    world.ask(run, "first", memory=100)
    for priority, memory in [(1, 60), (5, 90), (3, 60), (4, 75), (2, 100)]:
        world.ask(run, priority, priority=priority, memory=memory)
    world.finish()
    assert world.started == ["first", 5, 4, 3, 2, 1]


@pytest.mark.parametrize(
    ("need", "capacity", "count"), [(0.1, 0.3, 3), (2 / 3, 2, 3), (0.7, 7, 10)]
)
def test_fractions_add_up_exactly(need, capacity, count):
    world = World(gpu=capacity)
    run = world.run()
    for _ in range(100):
        world.ask(run, "", gpu=need)
    assert len(world.started) == count and run.held() == {"gpu": capacity}
    world.finish()
    assert len(world.started) == 100 and run.held() == {}


def test_a_rate_counts_starts_in_any_window_however_soon_they_end():
    world = World()
    tickets = [world.ask(world.run(), n, rate=(2, 10)) for n in range(6)]
    world.finish()
    assert tickets[2].waits_for() == "the rate of 'work': 2 in 10 s"
    world.advance(9.9)
    assert world.started == [0, 1]
    world.advance(0.2)
    assert world.started == [0, 1, 2, 3]
    for ticket in tickets:
        ticket.release()
    assert not any(timer.callback for *_, timer in world.timers)


def test_a_timer_that_fires_early_starts_nothing_early():
    world = World()
    for n in range(2):
        world.ask(world.run(), n, rate=(1, 10))
    world.time = 9.999
    world.timers.pop()[2].callback()
    assert world.started == [0]
    world.advance(0.002)
    assert world.started == [0, 1]


def test_starts_that_release_at_once_do_not_recurse():
    run = World(db=1).run()
    demand = Demand("work", {"db": 1})
    tickets = []
    for n in range(3_000):
        tickets.append(run.request(demand, lambda n=n: tickets[n].release()))
    tickets[0].release()
    assert all(ticket.granted for ticket in tickets) and run.held() == {}


def test_a_start_that_raises_does_not_strand_the_others():
    world = World(db=2)
    run = world.run()
    first = world.ask(run, "first", db=2)
    run.request(Demand("broken", {"db": 1}), lambda: 1 / 0)
    world.ask(run, "next", db=1)
    with pytest.raises(ZeroDivisionError):
        first.release()
    assert world.started == ["first", "next"]


def test_more_runs_with_capacities_of_their_own_than_are_scanned_all_start_in_order():
    world = World(db=2)
    for n in range(400):
        world.ask(world.run(db=1), n, db=1)
    world.finish()
    assert world.started == list(range(400))


def exact(amount):
    return Fraction(str(amount))


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.integers(0, 2**32))
def test_limits_hold_and_every_step_starts_although_more_keep_coming(seed):
    rng = random.Random(seed)
    world = World(a=4, b=1)
    limits = {None: {"a": 4, "b": 1}}
    scopes = {}
    for _ in range(rng.randint(1, 5)):
        capacity = rng.choice([{}, {}, {"a": 4}, {"b": 1}])
        parent = rng.choice([None, None, *scopes])
        run = world.run(parent, **capacity)
        limits[run], scopes[run] = capacity, [run, *scopes.get(parent, [None])]
    waiting, running, rated = {}, {}, []

    def started(ticket):
        run, demand = running[ticket] = waiting.pop(ticket)
        if demand.rate:
            rated.append(world.time)
            assert len(rated) < 4 or rated[-1] - rated[-4] >= 2 - 1e-6
        held = Counter()
        for run, demand in running.values():
            held["slots"] += demand.concurrency is not None
            for scope, name in itertools.product(scopes[run], demand.needs):
                held[scope, name] += exact(demand.needs[name])
                assert held[scope, name] <= limits[scope].get(name, 99)
        assert held["slots"] <= 2

    def request(priority):
        sizes = {"a": rng.choice([0.1, 1, 1, 1.05, 2, 4]), "b": rng.choice([0.1, 0.5, 1])}
        needs = {name: size for name, size in sizes.items() if rng.random() < 0.6}
        demand = Demand("work", needs, rng.choice([None, None, 2]), rng.choice([None, (3, 2)]))
        run = rng.choice(list(scopes))
        ticket = run.request(demand, lambda: started(ticket), priority)
        waiting[ticket] = run, demand
        if ticket.granted:
            started(ticket)

    def release(tickets, ticket):
        del tickets[ticket]
        ticket.release()

    for _ in range(100):
        action = rng.random()
        if action < 0.55:
            request(rng.randint(0, 2))
        elif tickets := waiting if action < 0.65 else running:
            release(tickets, rng.choice(list(tickets)))
        world.advance(rng.random() / 4)

    early = set(waiting)
    for _ in range(2_000):
        if early.isdisjoint(waiting):
            break
        while len(waiting) < 40:
            request(0)
        if running:
            release(running, next(iter(running)))
        world.advance(0.5)
    assert early.isdisjoint(waiting)

    while waiting or running:
        assert running or any(timer.callback for *_, timer in world.timers)
        if running:
            release(running, rng.choice(list(running)))
        world.advance(0.5)
    assert world.admission.held() == {}
