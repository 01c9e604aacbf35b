"""Keeps three workers running and supplied with jobs, and collects the ledger from them."""

import asyncio
import itertools
import multiprocessing
import os
import signal
import time
from contextlib import suppress

from tests.chaos import worker
from tests.chaos.jobs import job
from tests.chaos.ledger import Note

WORKERS, JOBS_OF_A_WORKER = 3, 8

# A worker is forked from a process that has only imported it, which makes a restart cheap.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.chaos.preload"])


class Life:
    """One start of a worker."""

    def __init__(self, number, settings):
        self.number = number
        (orders, self.orders), (self.notes, notes) = _processes.Pipe(False), _processes.Pipe(False)
        self.process = _processes.Process(target=worker.main, args=(settings, orders, notes))
        self.process.start()
        orders.close()
        notes.close()
        self.ready = self.doomed = self.paused = False
        self.jobs = {}  # by id: its number, and how many of its actions are confirmed
        self.ended = asyncio.Event()

    def signal(self, number):
        if not self.ended.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)


class Fleet:
    def __init__(self, settings):
        self.settings = settings
        self.ledger, self.jobs, self.lives = [], {}, []
        self.confirmed = 0  # actions
        self._cut_off = {}
        self._numbers = itertools.count()
        self._taking_jobs = self._restarting = True

    def note(self, what, life=None, job="", value=None):
        self.ledger.append(Note(what, job, value, time.time(), life and life.number))

    def start(self):
        while self._restarting and len(self.lives) < WORKERS:
            self.lives.append(life := Life(next(self._numbers), self.settings))
            self.note("started", life)
            asyncio.get_running_loop().add_reader(life.notes.fileno(), self._read, life)

    def _read(self, life):
        try:
            note = Note(*life.notes.recv(), life.number)
        except EOFError:
            return self._bury(life)
        self.ledger.append(note)
        if note.what == "ready":
            life.ready = True
        elif note.what == "failed":
            life.jobs.pop(note.job, None)
        elif note.what == "confirmed":
            self.confirmed += 1
            number, done = life.jobs.pop(note.job)
            if done + 1 < len(self.jobs[note.job].actions):
                life.jobs[note.job] = number, done + 1
        self._hand_out()

    def _bury(self, life):
        loop = asyncio.get_running_loop()
        loop.remove_reader(life.notes.fileno())
        life.ended.set()
        life.process.join()
        self.note("ended", life, value=life.process.exitcode)
        for each in (life.notes, life.orders, life.process):
            each.close()
        self.lives.remove(life)
        self._cut_off |= life.jobs
        self._hand_out()
        loop.call_later(0 if life.doomed else 0.3, self.start)

    def _hand_out(self):
        for life in self.lives:
            while life.ready and not life.doomed and len(life.jobs) < JOBS_OF_A_WORKER:
                if self._cut_off:
                    id, progress = self._cut_off.popitem()
                elif self._taking_jobs:
                    new = job(self.settings.seed, len(self.jobs))
                    id, progress = new.id, (len(self.jobs), 0)
                    self.jobs[id] = new
                else:
                    return
                life.jobs[id] = progress
                with suppress(BrokenPipeError):
                    life.orders.send(progress)

    async def finish(self, patience):
        """Let the jobs that have begun end, and stop the workers."""
        self._taking_jobs, deadline = False, time.monotonic() + patience
        while time.monotonic() < deadline and not self._idle():
            await asyncio.sleep(0.05)
        self.note("finished")
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self.stop(signal.SIGTERM)
        for life in self.lives:
            self.note("failed", life, "a worker", "SIGTERM did not end it")

    def _idle(self):
        lives = self.lives
        return lives and not self._cut_off and all(each.ready and not each.jobs for each in lives)

    async def stop(self, number):
        self._restarting = False
        for life in self.lives:
            if number == signal.SIGKILL or not life.doomed:
                life.doomed = True
                life.signal(number)
        while self.lives:
            await self.lives[0].ended.wait()
