"""Results as tables."""

from rich.table import Table

from benchmarks.catalog import RELEASE, WORKLOADS
from benchmarks.runner import AT, SCALE

_NOT_SHOWN = ("size", "seconds", "rate", "peak_mb")


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _verdict(text, met):
    return f"[green]{text}[/]" if met else f"[red]{text}, missed[/]"


def _beside_peers(workload, subjects):
    for peer in workload.peers:
        if peer in subjects:
            ratio = subjects["regrow"]["rate"] / subjects[peer]["rate"]
            text = f"{number(ratio)}x {peer} ({number(subjects[peer]['rate'])}/s)"
            floor = workload.floors.get(peer)
            yield text if floor is None else _verdict(f"{text}, floor {floor:g}x", ratio >= floor)


def _gain(workload, subject, ratio, theirs):
    text = f"{number(ratio)}x {subject.removeprefix(AT)} ({theirs})"
    if not subject.startswith(AT + RELEASE):
        return text
    return _verdict(f"{text}, floor {workload.gain:g}x", round(ratio, 2) >= workload.gain)


def _beside_commit(workload, subjects):
    for subject, theirs in subjects.items():
        if not subject.startswith(AT):
            continue
        if "rate" in theirs:
            ratio = subjects["regrow"]["rate"] / theirs["rate"]
            yield _gain(workload, subject, ratio, f"{number(theirs['rate'])}/s")
        if others := [f"{key} {number(theirs[key])}" for key in theirs if key not in _NOT_SHOWN]:
            yield f"{subject.removeprefix(AT)}: {', '.join(others)}"


def _other_measures(workload, ours):
    for measure, value in ours.items():
        if (ceiling := workload.ceilings.get(measure)) is not None:
            yield _verdict(f"{measure} {number(value)}, limit {ceiling:,g}", value <= ceiling)
        elif measure not in _NOT_SHOWN:
            yield f"{measure} {number(value)}"


def _growth(workload, small, large):
    """Work is counted in the workload's own units, which need not grow exactly tenfold."""
    if "rate" in small:
        yield f"time for each unit {small['rate'] / large['rate']:.2f}x"
    else:
        yield f"time {large['seconds'] / small['seconds']:.1f}x"
    yield f"memory {number(small['peak_mb'])} to {number(large['peak_mb'])} MB"
    yield from _other_measures(workload, large)


def results_table(results):
    scaled = f"regrow x{SCALE}"
    with_growth = any(scaled in subjects for subjects in results.values())
    table = Table("workload", "regrow", "", *[f"at {SCALE} times the size"] * with_growth)
    for name, subjects in results.items():
        workload, ours = WORKLOADS[name], subjects["regrow"]
        rate = f"{number(ours['rate'])} {workload.unit}/s" if "rate" in ours else ""
        notes = [*_beside_peers(workload, subjects), *_other_measures(workload, ours)]
        notes += _beside_commit(workload, subjects)
        growth = _growth(workload, ours, subjects[scaled]) if scaled in subjects else ()
        table.add_row(name, rate, "\n".join(notes), *["\n".join(growth)] * with_growth)
    return table


def instructions_table(results):
    table = Table("workload", "size", "instructions for each", "")
    for name, subjects in results.items():
        ours = subjects["regrow"]["instructions"]
        gains = [
            _gain(WORKLOADS[name], subject, theirs / ours, number(theirs))
            for subject in subjects
            if subject.startswith(AT) and (theirs := subjects[subject]["instructions"])
        ]
        table.add_row(name, f"{subjects['regrow']['size']:,.0f}", number(ours), *gains)
    return table


def comparison_table(before, after):
    """Machines are noisy, so a rate is also compared as a ratio to a peer in its own run."""
    table = Table("workload", "measure", "before", "after", "change")
    for name in [name for name in before if name in after]:
        old, new = before[name], after[name]
        pairs = {
            measure: (value, new["regrow"][measure])
            for measure, value in old["regrow"].items()
            if measure in new["regrow"] and measure not in ("size", "seconds")
        }
        for peer in [peer for peer in old if peer in new and not peer.startswith("regrow")]:
            pairs[f"x {peer}"] = [run["regrow"]["rate"] / run[peer]["rate"] for run in (old, new)]
        for measure, (was, now) in pairs.items():
            change = f"{now / was - 1:+.0%}" if was else ""
            table.add_row(name, measure, number(was), number(now), change)
    return table
