"""The promises of docs/guarantees.md. Each check yields the ways in which one is broken."""

import itertools
import signal
from collections import Counter, defaultdict

from tests.chaos import shop
from tests.chaos.jobs import Digest, Invoice, Order

# A process that has lost its lease goes on until it finds out, for which it gets this many seconds.
FINDING_OUT = 1.0
# What regrow logs as an error on account of the shop's code, or of a fault.
EXPECTED_ERRORS = ("a run failed", "crashed", "abandoned", "a run is stuck run=shot-")


def _first_times(evidence):
    first = {}
    for note in sorted(evidence.ledger, key=lambda note: note.time):
        what = note.value[0] if note.what == "confirmed" else note.what
        first.setdefault((note.job, what), note.time)
    return first


def _confirmed(evidence, action):
    return {n.job: n.value[1] for n in evidence.notes("confirmed") if n.value[0] == action}


def _cut_off(evidence):
    """Says whether a life may have been without its lease between two times."""
    spans = evidence.notes("cut off")
    return lambda life, start, end: any(
        span.life in (None, life) and span.value <= end and start <= span.time + FINDING_OUT
        for span in spans
    )


def _crowds(spans, most):
    """The times at which more than `most` of the (start, end, name) overlap, with their names."""
    inside = []
    for span in sorted(spans):
        inside = [*(each for each in inside if each[1] > span[0]), span]
        if len(inside) > most:
            yield f"{span[0]:.3f}: {[name for *_, name in inside]}"


def clients_get_the_right_answers(evidence):
    for note in evidence.notes("failed"):
        yield f"{note.job}: {note.value}"


def every_job_and_run_ends(evidence):
    done = Counter(note.job for note in evidence.notes("confirmed"))
    failed = {note.job for note in evidence.notes("failed")}
    for id, job in evidence.jobs.items():
        if done[id] < len(job.actions) and id not in failed:
            yield f"{id} never got past {job.actions[done[id]]!r}"
    for id in evidence.live_runs:
        yield f"the run {id} is still live"


def messages_take_effect_exactly_once(evidence):
    wanted = Counter(f"{id} {each}" for id, job in evidence.jobs.items() for each in job.entries)
    found = Counter({entry: n for entry, n in evidence.entries.items() if " tick " not in entry})
    for entry in (wanted - found) + (found - wanted):
        yield f"{entry!r} was entered {found[entry]} times, and not {wanted[entry]}"


def each_tick_starts_one_run(evidence):
    ticks = defaultdict(list)
    for entry in sorted(evidence.entries.elements()):
        name, _, due = entry.partition(" tick ")
        if due:
            ticks[name].append(due)
    listed = _confirmed(evidence, "list_ticks")
    for id, job in evidence.jobs.items():
        if isinstance(job, Digest) and [f"tick {due}" for due in ticks[id]] != listed.get(id):
            yield f"{id} recorded {listed.get(id)}, and ran for {ticks[id]}"
    seconds = [float(due) for due in ticks["clock"]]
    for earlier, later in itertools.pairwise(seconds):
        if later - earlier != 1:
            yield f"the clock's tick at {earlier} was followed by one at {later}"
    [finished] = evidence.notes("finished")
    if not seconds or seconds[-1] < finished.time - 10:
        yield "the clock stopped ticking"


def database_steps_write_exactly_once(evidence):
    wanted = Counter(id for id, job in evidence.jobs.items() if isinstance(job, Invoice))
    for id in (wanted - evidence.booked) + (evidence.booked - wanted):
        yield f"{id} was booked {evidence.booked[id]} times"


def steps_and_undo_run_in_order_and_not_after_their_result(evidence):
    first, cut_off = _first_times(evidence), _cut_off(evidence)
    following = {}
    for id, job in evidence.jobs.items():
        yield from (f"{id} never ran {step!r}" for step in job.steps if (id, step) not in first)
        following |= {(id, one): (id, next) for one, next in itertools.pairwise(job.steps)}
        if isinstance(job, Order) and job.fate == "completed" and (id, "refund") in first:
            yield f"{id} completed, and was undone"
    for note in evidence.ledger:
        next = following.get((note.job, note.what))
        if next in first and note.time > first[next] and not cut_off(note.life, *[note.time] * 2):
            yield f"{note.job} ran {note.what!r} after {next[1]!r}"


def a_call_keeps_its_key(evidence):
    keys = defaultdict(set)
    for note in evidence.notes(*{step for job in evidence.jobs.values() for step in job.steps}):
        keys[note.job, note.what].add(note.value)
    yield from (f"{call} had the keys {its}" for call, its in keys.items() if len(its) > 1)
    shared = Counter(key for its in keys.values() for key in its)
    yield from (f"{count} calls had the key {key}" for key, count in shared.items() if count > 1)


def an_at_most_once_step_runs_at_most_once(evidence):
    fired = Counter(note.job for note in evidence.notes("fire"))
    yield from (f"{id} fired {count} times" for id, count in fired.items() if count > 1)
    for id, outcome in _confirmed(evidence, "end").items():
        if outcome == "completed" and not fired[id]:
            yield f"{id} completed, and never fired"


def delays_and_timers_are_never_early(evidence):
    first = _first_times(evidence)
    for id, job in evidence.jobs.items():
        if isinstance(job, Order):
            waits = ("intend", "charge", job.delay), ("lie down", "get up", 2 * shop.NAP)
            for before, after, least in waits:
                took = first.get((id, after), float("inf")) - first.get((id, before), 0)
                if took < least:
                    yield f"{id} went from {before!r} to {after!r} in {took:.3f} s, not {least}"


def a_limit_of_steps_holds_over_all_workers(evidence):
    left = {note.value: note.time for note in evidence.notes("gateway left")}
    killed = {note.life: note.time for note in reversed(evidence.notes("SIGKILL"))}
    cut_off, visits = _cut_off(evidence), []
    for note in evidence.notes("gateway entered"):
        end = left.get(note.value) or killed.get(note.life, note.time)
        if not cut_off(note.life, note.time, end):
            visits.append((note.time, end, note.job))
    yield from (f"at the gateway at {each}" for each in _crowds(visits, shop.AT_THE_GATEWAY))


def a_limit_of_runs_holds_for_each_group(evidence):
    first, groups = _first_times(evidence), defaultdict(list)
    for id, job in evidence.jobs.items():
        if isinstance(job, Order) and (id, "charge") in first and (id, "get up") in first:
            groups[job.group].append((first[id, "charge"], first[id, "get up"], id))
    for group, spans in groups.items():
        yield from (f"{group} had at {each}" for each in _crowds(spans, shop.ORDERS_OF_A_TENANT))


def nothing_is_damaged_or_a_dead_letter(evidence):
    yield from map(str, (*evidence.damage, *evidence.dead_letters))


def values_are_readable_only_without_encryption(evidence):
    if evidence.readable == evidence.encrypted:
        yield f"encrypted: {evidence.encrypted}, and readable: {evidence.readable}"


def pruning_leaves_nothing_behind(evidence):
    yield from (f"{table} still has {count} rows" for table, count in evidence.unpruned.items())


def workers_meet_no_error_of_regrows_own(evidence):
    for note in evidence.notes("log"):
        logger, level, text = note.value
        ours = logger.startswith(("regrow", "asyncio"))
        if ours and level in ("ERROR", "CRITICAL") and not text.startswith(EXPECTED_ERRORS):
            yield text
    killed = {note.life for note in evidence.notes("SIGKILL")}
    for note in evidence.notes("ended"):
        if note.value != 0 and not (note.value == -signal.SIGKILL and note.life in killed):
            yield f"a worker ended with the status {note.value}"


CHECKS = (
    clients_get_the_right_answers,
    every_job_and_run_ends,
    messages_take_effect_exactly_once,
    each_tick_starts_one_run,
    database_steps_write_exactly_once,
    steps_and_undo_run_in_order_and_not_after_their_result,
    a_call_keeps_its_key,
    an_at_most_once_step_runs_at_most_once,
    delays_and_timers_are_never_early,
    a_limit_of_steps_holds_over_all_workers,
    a_limit_of_runs_holds_for_each_group,
    nothing_is_damaged_or_a_dead_letter,
    values_are_readable_only_without_encryption,
    pruning_leaves_nothing_behind,
    workers_meet_no_error_of_regrows_own,
)


def broken(evidence):
    """By the name of each check that fails: what it found."""
    return {check.__name__: found for check in CHECKS if (found := list(check(evidence)))}
