"""A short round on each store, and proof that each check can fail. `make chaos` runs more."""

import copy
from functools import partial

import pytest

from regrow import serve
from tests.chaos import checks, shop, steady
from tests.chaos.__main__ import counts
from tests.chaos.ledger import Note
from tests.chaos.rounds import play
from tests.postgres import binaries, require

FIRST_ORDER = "order-0"


def add(evidence, what, job="", value=None, time=None):
    """By a process that no fault has touched, long after the end unless `time` says otherwise."""
    evidence.ledger.append(Note(what, job, value, time or evidence.ledger[0].time + 10_000, -1))


def forget(evidence, what, job):
    evidence.ledger[:] = [note for note in evidence.ledger if (note.what, note.job) != (what, job)]


def a_tick(evidence):
    return sorted(entry for entry in evidence.entries if entry.startswith("clock tick"))[1]


def crowd_the_gateway(evidence):
    for visit in range(shop.AT_THE_GATEWAY + 1):
        add(evidence, "gateway entered", value=visit)
        add(evidence, "gateway left", value=visit, time=evidence.ledger[-1].time + 1)


def crowd_a_tenant(evidence):
    for number in range(shop.ORDERS_OF_A_TENANT + 1):
        evidence.jobs[id := f"twin-{number}"] = evidence.jobs[FIRST_ORDER]
        add(evidence, "charge", id)
        add(evidence, "get up", id, time=evidence.ledger[-1].time + 1)


# For each check: changes to the evidence of a sound round, each of which it must notice.
FORGERIES = {
    checks.clients_get_the_right_answers: [lambda e: add(e, "failed", FIRST_ORDER)],
    checks.every_job_and_run_ends: [
        lambda e: forget(e, "confirmed", FIRST_ORDER),
        lambda e: e.live_runs.append(FIRST_ORDER),
    ],
    checks.messages_take_effect_exactly_once: [
        lambda e: e.entries.update([f"{FIRST_ORDER} paid"]),
        lambda e: e.entries.pop(f"{FIRST_ORDER} paid"),
        lambda e: e.entries.update(["transfer-1 refused"]),
    ],
    checks.each_tick_starts_one_run: [
        lambda e: e.entries.update([a_tick(e)]),
        lambda e: e.entries.pop(a_tick(e)),
        lambda e: e.entries.update(["digest-7 tick 0.5"]),
    ],
    checks.database_steps_write_exactly_once: [
        lambda e: e.booked.update(["invoice-5"]),
        lambda e: e.booked.pop("invoice-5"),
    ],
    checks.steps_and_undo_run_in_order_and_not_after_their_result: [
        lambda e: add(e, "charge", FIRST_ORDER),
        lambda e: forget(e, "get up", FIRST_ORDER),
    ],
    checks.a_call_keeps_its_key: [lambda e: add(e, "charge", FIRST_ORDER, "another key")],
    checks.an_at_most_once_step_runs_at_most_once: [
        lambda e: [add(e, "fire", "shot-9") for _ in range(2)]
    ],
    checks.delays_and_timers_are_never_early: [lambda e: add(e, "get up", FIRST_ORDER, time=1)],
    checks.a_limit_of_steps_holds_over_all_workers: [crowd_the_gateway],
    checks.a_limit_of_runs_holds_for_each_group: [crowd_a_tenant],
    checks.nothing_is_damaged_or_a_dead_letter: [
        lambda e: e.damage.append("a checksum"),
        lambda e: e.dead_letters.append("a letter"),
    ],
    checks.values_are_readable_only_without_encryption: [
        lambda e: setattr(e, "readable", not e.readable)
    ],
    checks.pruning_leaves_nothing_behind: [lambda e: e.unpruned.update(runs=1)],
    checks.workers_meet_no_error_of_regrows_own: [
        lambda e: add(e, "log", value=("regrow.store", "ERROR", "a bug")),
        lambda e: add(e, "ended", value=1),
    ],
}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_a_short_round_passes_every_check_and_each_check_notices_a_forgery(store):
    if encrypted := store == "postgres":
        require(binaries(), "no PostgreSQL server programs are installed")
    evidence, _ = serve(partial(play, store, 8, "test", encrypted=encrypted, may_mount=False))

    assert checks.broken(evidence) == {}
    counted = counts(evidence)
    assert counted["SIGKILL"] == 8 and counted["SIGTERM"] and counted["SIGSTOP"], counted
    assert counted["full disk"] and bool(counted["server restart"]) == (store == "postgres")
    for check in checks.CHECKS:
        for number, forge in enumerate(FORGERIES[check]):
            forge(forged := copy.deepcopy(evidence))
            assert check.__name__ in checks.broken(forged), f"it missed forgery {number}"


def test_the_steady_load_tells_a_slow_leak_from_a_swing():
    swing = [1_000 + 100 * (n % 5) for n in range(steady.SAMPLES)]
    leak = [200_000 + 100 * n for n in range(steady.SAMPLES)]
    assert steady.rising({"runs": swing, "objects": leak}) == ["objects"]


@pytest.mark.slow
def test_the_steady_load_fails_if_nothing_is_pruned(capsys):
    assert steady.main(["--minutes", "0.3", "--rate", "10", "--keep", "1000"]) == 1
    rising = capsys.readouterr().out.partition("FAILED, not level: ")[2].strip().split("; ")
    assert set(rising) - set(steady.ALLOWED), "no table was named"
