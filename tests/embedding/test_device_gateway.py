"""The example gateway, under uvicorn with two workers on loopback."""

import asyncio
import http.client
import inspect
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import pytest
import uvicorn
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from tests.waiting import until

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples/device_gateway"
TRACEBACK = "Traceback (most recent call last)"
BAD_FRAME, RESTARTING, TRY_LATER, REPLACED, SILENT = 1007, 1012, 1013, 4000, 4001


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Backend:
    """It keeps its port while it is down, and refuses handshakes."""

    def __init__(self):
        self.batches, self.up = [], True

    def admit(self, link, request):
        return None if self.up else link.respond(503, "down")

    async def store(self, link):
        with suppress(ConnectionClosed):
            async for batch in link:
                self.batches.append([(row["device"], row["number"]) for row in json.loads(batch)])
                await link.send("stored")

    @property
    def rows(self):
        return [row for batch in self.batches for row in batch]

    async def go_down(self):
        self.up = False
        await asyncio.gather(*(link.close() for link in self.server.connections))


class Gateway:
    def __init__(self, folder, store, backend, silence):
        self.folder, self.backend, self.process = folder, backend, None
        self.env = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(EXAMPLE), os.environ.get("PYTHONPATH", "")]),
            "REGROW_STORE": str(store),
            "BACKEND_URL": f"ws://127.0.0.1:{backend.server.sockets[0].getsockname()[1]}",
            "SILENCE": str(silence),
        }

    @property
    def log(self):
        return (self.folder / "log").read_text()

    async def start(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address, fd = listener.getsockname(), listener.fileno()
            options = ["--app-dir", HERE, "--fd", str(fd), "--workers", "2", "--no-access-log"]
            options += ["--timeout-keep-alive", "60"]
            if "timeout_worker_healthcheck" in inspect.signature(uvicorn.Config).parameters:
                options += ["--timeout-worker-healthcheck", "60"]  # the oldest uvicorn lacks it
            with (self.folder / "log").open("w") as log:
                self.process = subprocess.Popen(
                    [sys.executable, "-m", "uvicorn", "gateway_app:app", *options],
                    cwd=self.folder,
                    env=self.env,
                    pass_fds=[fd],
                    stderr=log,
                    start_new_session=True,
                )
        await until(lambda: self.log.count("startup complete") == 2 or TRACEBACK in self.log)
        assert TRACEBACK not in self.log
        self.workers = []
        while len(self.workers) < 2:
            if (pid := (await self.call("GET", "/worker"))[1]) not in self.workers:
                self.workers.append(pid)

    def kill(self):
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _reach(self, worker):
        """A connection that has been accepted by worker 0 or 1, or with `None` by either."""
        while True:
            client = http.client.HTTPConnection(*self.address, timeout=60)
            if worker is None or request(client, "GET", "/worker")[1] == self.workers[worker]:
                return client
            client.close()

    async def call(self, method, path, body=None, worker=None):
        def call():
            with closing(self._reach(worker)) as client:
                return request(client, method, path, body)

        return await asyncio.to_thread(call)

    async def open(self, path, worker=None):
        sock = None if worker is None else (await asyncio.to_thread(self._reach, worker)).sock
        url = "ws://{}:{}{}".format(*self.address, path)
        return await connect(url, sock=sock, proxy=None, open_timeout=60, max_queue=None)

    async def device(self, name, worker=None):
        """The socket of a device that has had its settings."""
        device = await self.open(f"/devices/{name}/socket", worker)
        await hear(device, "settings")
        return device

    async def configure(self, name, settings, worker=None):
        return await self.call("PATCH", f"/devices/{name}/settings", settings, worker)

    async def twin(self, name):
        return (await self.call("GET", f"/devices/{name}"))[1]

    async def of_both(self, path):
        return [(await self.call("GET", path, worker=worker))[1] for worker in (0, 1)]

    async def until_both(self, path, value):
        async def reached():
            return await self.of_both(path) == [value, value]

        await until(reached, every=0.05)


def request(client, method, path, body=None):
    client.request(method, path, body and json.dumps(body), {"content-type": "application/json"})
    response = client.getresponse()
    return response.status, json.loads(response.read())


@asynccontextmanager
async def running(folder, store, silence=60):
    backend = Backend()
    async with serve(backend.store, "127.0.0.1", 0, process_request=backend.admit) as server:
        backend.server = server
        gateway = Gateway(folder, store, backend, silence)
        try:
            await gateway.start()
            yield gateway
        finally:
            gateway.kill()


async def hear(device, *types):
    while (frame := json.loads(await device.recv()))["type"] not in types:
        pass
    return frame


async def say(device, type, **fields):
    await device.send(json.dumps({"type": type, **fields}))


async def report(device, number):
    await say(device, "reading", number=number, value=0.5)
    return (await hear(device, "stored", "again"))["type"]


async def close_code(device):
    await device.wait_closed()
    return device.close_code


@pytest.mark.slow
async def test_settings_and_readings_pass_between_two_workers(tmp_path, store):
    async with running(tmp_path, store) as gateway:
        old = await gateway.device("pump", worker=0)
        for version in (1, 2):
            await gateway.configure("pump", {"speed": f"{version}"}, worker=version % 2)
            assert (await hear(old, "settings"))["settings"] == {"speed": f"{version}"}
        assert (await report(old, 1), gateway.backend.rows) == ("stored", [("pump", 1)])
        async with await gateway.device("pump", worker=1) as new:
            assert await close_code(old) == REPLACED
            await say(new, "applied", version=2)
            await report(new, 2)
            assert (await gateway.twin("pump"))["applied"] == 2
        await gateway.until_both("/connections", [])
        assert TRACEBACK not in gateway.log


@pytest.mark.slow
async def test_of_racing_reconnects_one_stays_and_it_gets_the_changes(tmp_path, location):
    async def race(name):
        path = f"/devices/{name}/socket"
        sockets = await asyncio.gather(*(gateway.open(path, n % 2) for n in range(6)))
        await until(lambda: sum(each.close_code is None for each in sockets) <= 1)
        [winner] = [each for each in sockets if each.close_code is None]
        assert {each.close_code for each in sockets} == {None, REPLACED}
        await gateway.configure(name, {"for": name})
        while (await hear(winner, "settings"))["settings"] != {"for": name}:
            pass
        assert await report(winner, 1) == "stored"
        return winner

    async with running(tmp_path, location) as gateway:
        names = [f"d{n}" for n in range(8)]
        winners = await asyncio.gather(*map(race, names))

        async def one_actor_each():
            actors = itertools.chain(*await gateway.of_both("/connections"))
            return sorted(actors) == [f"/device:{name}" for name in names]

        await until(one_actor_each, every=0.05)
        await asyncio.gather(*(each.close() for each in winners))
        assert TRACEBACK not in gateway.log


@pytest.mark.slow
async def test_readings_wait_for_the_backend_and_go_up_in_batches(tmp_path, store):
    async with running(tmp_path, store) as gateway:
        backend = gateway.backend
        devices = [await gateway.device(f"d{n}", worker=0) for n in range(20)]
        await backend.go_down()
        await gateway.until_both("/uplink", False)
        assert await report(devices[0], 0) == "again"
        answers = asyncio.gather(*(report(device, 1) for device in devices))
        await gateway.configure("d0", {"still": "served"})
        assert (await gateway.of_both("/uplink"), answers.done()) == ([False, False], False)
        backend.up = True
        assert set(await answers) == {"stored"}
        assert sorted(row for row in backend.rows if row[1]) == sorted(
            (f"d{n}", 1) for n in range(20)
        )
        assert len(backend.batches) < 10
        await asyncio.gather(*(each.close() for each in devices))
        assert TRACEBACK not in gateway.log


@pytest.mark.slow
async def test_a_silent_device_and_bad_input_are_turned_away(tmp_path, store):
    async with running(tmp_path, store, silence=2) as gateway:
        silent = await gateway.device("silent")
        async with await gateway.device("busy") as busy:
            while silent.close_code is None:
                await report(busy, 1)
            assert (silent.close_code, await report(busy, 2)) == (SILENT, "stored")
        huge = json.dumps({"type": "applied", "version": 2**80})
        for frame in ("", "{", b"\xff", b'{"type": "\xff"}', '{"type": "reading"}', huge):
            device = await gateway.device("rude")
            await device.send(frame)
            assert await close_code(device) == BAD_FRAME
        assert (await gateway.configure("rude", {f"{n}": "" for n in range(101)}))[0] == 422
        assert (await gateway.twin("rude"))["settings"] == {}
        assert TRACEBACK not in gateway.log


class Device:
    """Reports readings one by one, each until it is stored, and applies its settings."""

    def __init__(self, gateway, name):
        self.gateway, self.name = gateway, name
        self.stored, self.version, self.settings = 0, -1, None

    async def run_once(self):
        """Until its connection closes. Gives the close code."""
        async with await self.gateway.open(f"/devices/{self.name}/socket") as link:
            with suppress(ConnectionClosed):
                while True:
                    await say(link, "reading", number=self.stored, value=0.5)
                    with suppress(TimeoutError):  # a kill has taken the reading, or its answer
                        async with asyncio.timeout(0.5):
                            await self._until_answered(link)
        return link.close_code

    async def _until_answered(self, link):
        while (frame := json.loads(await link.recv()))["type"] == "settings":
            assert frame["version"] >= self.version
            self.version, self.settings = frame["version"], frame["settings"]
        if frame == {"type": "stored", "number": self.stored}:
            self.stored += 1

    async def run(self):
        while True:
            assert await self.run_once() == TRY_LATER

    @property
    def confirmed(self):
        return {(self.name, number) for number in range(self.stored)}


@pytest.mark.slow
async def test_under_chaos_no_confirmed_reading_is_lost_and_all_settings_arrive(tmp_path, store):
    async with running(tmp_path, store) as gateway, asyncio.TaskGroup() as group:
        devices = [Device(gateway, f"d{n}") for n in range(6)]
        strikes = [await gateway.open(f"/chaos?seed={n}", n) for n in (0, 1)]
        tasks = [group.create_task(device.run()) for device in devices]
        for round in range(8):
            for device in devices:
                while (await gateway.configure(device.name, {"round": f"{round}"}))[0] == 503:
                    pass
            await until(lambda round=round: all(each.stored > round for each in devices))
        victims = set()
        for strike in strikes:
            await strike.send("enough")
            victims |= {
                path.split("/")[1].split(":")[0] for path in json.loads(await strike.recv())
            }
            await strike.close()
        assert victims == {"uplink", "batcher", "device", "Twin"}
        await until(lambda: all(each.settings == {"round": "7"} for each in devices))
        goal = max(each.stored for each in devices) + 3
        await until(lambda: all(each.stored > goal for each in devices))
        for task, device in zip(tasks, devices, strict=True):
            task.cancel()
            assert device.confirmed <= set(gateway.backend.rows)
        await gateway.until_both("/connections", [])
        assert "Exception in ASGI application" not in gateway.log


@pytest.mark.slow
async def test_sigterm_closes_every_socket_and_the_twins_outlast_it(tmp_path, store):
    async with running(tmp_path, store) as gateway:
        devices = [Device(gateway, f"d{n}") for n in range(50)]
        for device in devices:
            await gateway.configure(device.name, {"for": device.name})
        closes = asyncio.gather(*(device.run_once() for device in devices))
        await until(lambda: all(each.stored > 2 for each in devices))
        gateway.process.terminate()
        assert set(await closes) == {RESTARTING}
        await until(lambda: gateway.process.poll() is not None)
        assert gateway.log.count("Application shutdown complete") == 2
        assert TRACEBACK not in gateway.log
        assert all(each.confirmed <= set(gateway.backend.rows) for each in devices)

        await gateway.start()
        async with await gateway.open("/devices/d7/socket") as again:
            assert (await hear(again, "settings"))["settings"] == {"for": "d7"}
        assert (await gateway.twin("d7"))["session"] == 2
