"""Runs each measurement in a fresh process, with regrow and its peers taking turns."""

import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from benchmarks import callgrind
from benchmarks.catalog import PEER_MODULES

ROOT = Path(__file__).parent.parent
PEERS = ROOT / "benchmarks" / "peers"
RESULTS = ROOT / "benchmarks" / "results"
SCALE = 10
EXTRAS = "postgres,encryption,sqlalchemy,pydantic-ai"
AT = "regrow at "  # and a commit: the subject that runs the same workloads on that commit's source


class Failed(Exception):
    """A measurement ended with an error, or its result was wrong."""


def peers_python(console):
    """An environment of their own for the peers, with regrow beside them."""
    home, wanted = ROOT / ".venv-peers", PEERS / "requirements.txt"
    python, stamp = home / "bin" / "python", home / "installed.txt"
    if not stamp.exists() or stamp.read_text() != wanted.read_text():
        console.print(f"Installing the peers into {home.name}")
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
        install = ["-m", "pip", "install", "--quiet", "-e", f"{ROOT}[{EXTRAS}]", "-r", wanted]
        subprocess.run([python, *install], check=True)
        shutil.copy(wanted, stamp)
    return str(python)


def other_commit(name):
    """Copy out that commit's source, and return the subject that runs it."""
    found = subprocess.run(
        ["git", "rev-parse", "--verify", "--short=7", "--end-of-options", f"{name}^{{commit}}"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if found.returncode:
        raise SystemExit(f"{name!r} is not a commit of this repository. `git log` lists them.")
    commit = found.stdout.strip()
    if not (home := RESULTS / commit).exists():
        RESULTS.mkdir(exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        with tempfile.TemporaryDirectory(dir=RESULTS) as partial:
            subprocess.run(["tar", "-x"], input=archive, cwd=partial, check=True)
            if not home.exists():  # another benchmark may have been quicker
                Path(partial).rename(home)
    return AT + commit


def describe(python):
    """The interpreter, the machine, and the version of each peer that is there."""
    script = (
        "import importlib.metadata as m, json, platform;"
        "found = {d.name.lower(): d.version for d in m.distributions()};"
        "print(json.dumps({'python': platform.python_version(), **found}))"
    )
    found = json.loads(subprocess.check_output([python, "-c", script]))
    versions = {name: found[name] for name in ("python", "regrow", *PEER_MODULES) if name in found}
    if shutil.which("escript"):
        release = "io:put_chars(erlang:system_info(otp_release)), halt()."
        versions["erlang"] = subprocess.check_output(["erl", "-noshell", "-eval", release]).decode()
    return {"versions": versions, "machine": f"{platform.machine()}, {os.cpu_count()} cores"}


def _measure(python, workload, subject, size, counted):
    if subject == "erlang":
        command = ["escript", PEERS / "erlang.escript", workload.name, str(size)]
    else:
        module = PEER_MODULES.get(subject, workload.module)
        command = [python, "-m", "benchmarks.worker", module, workload.name, str(size)]
    if counted:
        folder = RESULTS / "callgrind" / workload.name / subject.removeprefix(AT)
        command = [*callgrind.prefix(folder), *command]
    if subject.startswith(AT):
        command = ["env", f"PYTHONPATH={RESULTS / subject.removeprefix(AT) / 'src'}", *command]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr[-4000:].strip())
    return json.loads(done.stdout.splitlines()[-1])


def run(python, workloads, peers, repeats, scale, console, counted=False):
    """{workload: {subject: {measure: median}}}, and the workloads and subjects that failed.

    With `scale`, "regrow x10" is a subject too. Another commit may fail, as it may lack a feature.
    """
    jobs = []
    for workload in workloads:
        sizes = {"regrow": workload.size}
        sizes |= {peer: workload.size for peer in peers if peer.startswith(AT)}
        sizes |= {peer: size for peer, size in workload.peers.items() if peer in peers}
        jobs += [(workload, *each) for _ in range(repeats) for each in sizes.items()]
        if scale and workload.scales:
            jobs.append((workload, "regrow", workload.size * SCALE))
    samples, failed = {}, set()
    columns = "{task.description:<36}", *Progress.get_default_columns()[1:2]
    with Progress(
        *columns, MofNCompleteColumn(), TimeElapsedColumn(), console=console, transient=True
    ) as progress:
        task = progress.add_task("", total=len(jobs))
        for number, (workload, subject, size) in enumerate(jobs, 1):
            scaled = subject == "regrow" and size != workload.size
            label = f"regrow x{SCALE}" if scaled else subject
            progress.update(task, description=f"{workload.name}: {label}")
            if not console.is_terminal:
                console.print(f"[{number}/{len(jobs)}] {workload.name}: {label}", markup=False)
            try:
                if (workload.name, label) not in failed:
                    sample = {"size": size, **_measure(python, workload, subject, size, counted)}
                    samples.setdefault(workload.name, {}).setdefault(label, []).append(sample)
            except Failed as error:
                failed.add((workload.name, label))
                samples.get(workload.name, {}).pop(label, None)
                reason = str(error).rpartition("\n")[2] if label.startswith(AT) else f"\n{error}"
                console.print(f"{workload.name} failed on {label}: {reason}", markup=False)
            progress.advance(task)
    results = {
        name: {subject: _medians(found) for subject, found in subjects.items()}
        for name, subjects in samples.items()
        if "regrow" in subjects
    }
    return results, sorted(each for each in failed if not each[1].startswith(AT))


def _medians(samples):
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}
