"""Runs every feature on three workers under faults, and checks a ledger that is kept outside."""

import argparse
import logging
import shutil
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from regrow import serve
from tests.chaos.checks import CHECKS, broken
from tests.chaos.rounds import play

STORES = ("sqlite", "postgres")
KILLS_OF_A_ROUND = 125
FAULTS = ("SIGKILL", "SIGTERM", "SIGSTOP", "server restart", "full disk", "refused write")
SHOWN = 5


def counts(evidence):
    steps = {step for job in evidence.jobs.values() for step in job.steps}
    return {
        **{fault: len(evidence.notes(fault)) for fault in FAULTS},
        "jobs": len(evidence.jobs),
        "confirmed actions": len(evidence.notes("confirmed")),
        "step attempts": len(evidence.notes(*steps)),
        "exactly-once effects": evidence.entries.total() + evidence.booked.total(),
        "batch runs pruned under faults": evidence.pruned,
    }


def in_words(counted):
    return ", ".join(f"{name} {count:,}" for name, count in counted.items())


def report(evidence, folder):
    """Whether every check passed."""
    failures = broken(evidence)
    for check, found in failures.items():
        print(f"  FAILED {check}, {len(found)} times")
        for each in found[:SHOWN]:
            print(f"    {each}")
    if failures:
        notes = sorted(evidence.ledger, key=lambda note: note.time)
        lines = (f"{n.time:.3f} life {n.life} {n.job} {n.what} {n.value}\n" for n in notes)
        (folder / "ledger.txt").write_text("".join(lines))
        print(f"  The ledger and the store are kept in {folder}")
    return not failures


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="how many SIGKILLs in all")
    parser.add_argument("--store", choices=STORES, help="by default, each gets half of the kills")
    parser.add_argument("--seed", type=int, default=0, help="picks jobs and faults, not timing")
    parser.add_argument("--no-mount", action="store_true", help="limit files, and mount no tmpfs")
    options = parser.parse_args(arguments)
    stores = [options.store] if options.store else STORES
    rounds = len(stores) * -(-options.kills // (KILLS_OF_A_ROUND * len(stores)))
    if options.kills < 5 * rounds:
        parser.error("give each store at least 5 kills")
    logging.getLogger("regrow").addHandler(logging.NullHandler())  # steps fail on purpose
    total, failed, began = Counter(), 0, time.monotonic()
    for number in range(rounds):
        turn, index = divmod(number, len(stores))
        store, encrypted = stores[index], (options.seed + turn + index) % 2 == 1
        kills = len(range(number, options.kills, rounds))
        folder, passed = Path(tempfile.mkdtemp(prefix="regrow-chaos-failure-")), True
        try:
            how = {"encrypted": encrypted, "may_mount": not options.no_mount, "keep_in": folder}
            evidence, disk = serve(partial(play, store, kills, f"{options.seed}.{number}", **how))
            print(f"Round {number + 1} of {rounds}: {store}{', encrypted' * encrypted}, {disk}")
            print(f"  After {time.monotonic() - began:.0f} s: {in_words(counts(evidence))}")
            total.update(counts(evidence))
            passed = report(evidence, folder)
        except SystemExit:
            sys.exit("It was stopped before the end.")
        finally:
            if passed:
                shutil.rmtree(folder)
        failed += not passed
        sys.stdout.flush()
    print(f"In all, in {time.monotonic() - began:.0f} s: {in_words(total)}")
    print(f"FAILED in {failed} rounds." if failed else f"All {len(CHECKS)} checks passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
