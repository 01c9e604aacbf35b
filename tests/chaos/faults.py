"""What is done to the workers, the database server and the disk. Faults may overlap."""

import asyncio
import signal
import time
from contextlib import suppress
from pathlib import Path

LEASE = 2  # seconds, on PostgreSQL. Some pauses are longer.
MOST_ACTIONS, LONGEST_WAIT = 30, 1.5  # between two kills: confirmed actions, and seconds


class Faults:
    def __init__(self, fleet, disk, server, dice):
        self._fleet, self._disk, self._server, self._dice = fleet, disk, server, dice
        self._one_outage = asyncio.Lock()

    async def inflict(self, kills):
        """Each other fault comes once in every few kills, so that a short run has them all."""
        dice, due = self._dice, []
        others = [self._terminate, self._pause] * 2 + [self._fill_the_disk]
        others += [self._restart_the_server] if self._server else []
        spacing = min(5, kills / (len(others) + 1))
        async with asyncio.TaskGroup() as faults:
            done = begun = 0
            while done < kills:
                await self._let_them_work()
                while begun + 1 <= done / spacing:
                    due = due or dice.sample(others, len(others))
                    faults.create_task(due.pop()())
                    begun += 1
                    await asyncio.sleep(dice.uniform(0, 0.3))
                done += self._kill(min(kills - done, dice.choice((*[1] * 18, 2, 3))))

    async def _let_them_work(self):
        """The pace follows the work, so that on a busy machine kills do not meet only start-ups."""
        goal = self._fleet.confirmed + self._dice.randint(0, MOST_ACTIONS)
        deadline = time.monotonic() + LONGEST_WAIT
        while self._fleet.confirmed < goal and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await asyncio.sleep(self._dice.uniform(0.01, 0.1))

    def _some(self, count, fits):
        lives = [life for life in self._fleet.lives if fits(life)]
        return self._dice.sample(lives, min(count, len(lives)))

    def _kill(self, count):
        # Most kills wait for a worker that is at work. The rest may meet one that starts or stops.
        anyone = self._dice.random() < 0.15
        lives = self._some(count, lambda life: anyone or (life.ready and not life.doomed))
        for life in lives:
            life.doomed = True
            self._fleet.note("SIGKILL", life)
            life.signal(signal.SIGKILL)
        return len(lives)

    async def _healthy_worker(self):
        while not (some := self._some(1, lambda e: e.ready and not (e.doomed or e.paused))):
            await asyncio.sleep(0.05)
        return some[0]

    async def _terminate(self):
        life = await self._healthy_worker()
        life.doomed = True
        self._fleet.note("SIGTERM", life)
        life.signal(signal.SIGTERM)

    async def _pause(self):
        life, began = await self._healthy_worker(), time.time()
        life.paused = True
        self._fleet.note("SIGSTOP", life)
        life.signal(signal.SIGSTOP)
        # It is spared meanwhile, since what matters is what it does when it wakes.
        life.doomed = True
        await asyncio.sleep(
            self._dice.choice((0.1, 0.5, 1.6) if self._server else (0.1, 0.5)) * LEASE
        )
        life.paused = life.doomed = False
        life.signal(signal.SIGCONT)
        if self._server:
            self._fleet.note("cut off", life, value=began)

    async def _restart_the_server(self):
        async with self._one_outage:
            began, mode = time.time(), self._dice.choice(("fast", "immediate"))
            self._fleet.note("server restart", value=mode)
            await asyncio.to_thread(self._server.restart, mode)
            self._fleet.note("cut off", value=began)

    async def _fill_the_disk(self):
        async with self._one_outage:
            began, ledger = time.time(), self._fleet.ledger
            self._fleet.note("full disk")
            seen = len(ledger)
            # Files have room inside them, so it may take a while until a write fails.
            for _ in range(40):
                self._disk.fill(self._writers())
                await asyncio.sleep(0.1)
                if any(_tells_of_no_room(note) for note in ledger[seen:]):
                    self._fleet.note("refused write")
                    await asyncio.sleep(self._dice.random())
                    break
            self._disk.free(self._writers())
            if self._server:
                await asyncio.to_thread(self._revive_the_server)
                self._fleet.note("cut off", value=began)

    def _revive_the_server(self):
        """One that could not write its log has ended, or is about to."""
        if "PANIC" in (log := self._server.folder / "log").read_text():
            with suppress(RuntimeError):
                self._server.stop("immediate")
            log.write_text("")
        self._server.start()

    def _writers(self):
        if not self._server:
            return [life.process.pid for life in self._fleet.lives]
        try:
            pid = (self._server.data / "postmaster.pid").read_text().split()[0]
            return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        except (OSError, IndexError):
            return []


def _tells_of_no_room(note):
    signs = ("disk is full", "disk I/O error", "No space left", "File too large", "DiskFull")
    return note.what == "log" and any(sign in note.value[2] for sign in signs)
