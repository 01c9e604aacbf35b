"""The example service, under uvicorn on loopback."""

import http.client
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/order_service"
SMALL = {"sku": "tea", "quantity": 1, "cents": 500}
LARGE = {**SMALL, "cents": 250_000}
STOCK = 100_000
PROGRESS = ["reserved", "charging", "charged", "awaiting approval", "shipped", "completed"]
ENDS = ("completed", "failed", "cancelled", "stuck")


class Server:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        self.log_path = folder / "log"

    def start(self):
        """The socket listens from the first, so a request waits for the server to be up."""
        env = {**os.environ, "REGROW_STORE": str(self.folder / "orders.db")}
        with socket.create_server(("127.0.0.1", 0)) as listener, self.log_path.open("a") as log:
            self.address, fd = listener.getsockname(), listener.fileno()
            options = ["--app-dir", EXAMPLE, "--fd", str(fd), "--no-access-log"]
            self.process = subprocess.Popen(
                [sys.executable, "-m", "uvicorn", "app:app", *options],
                cwd=self.folder,
                env=env,
                pass_fds=[fd],
                stderr=log,
            )
        assert self.call("GET", "/ready")[0] == 200

    def stop(self, number):
        self.process.send_signal(number)
        self.process.wait(60)

    def send(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection(*self.address, timeout=60)
        headers = {"content-type": "application/json", **(headers or {})}
        try:
            connection.request(method, path, body and json.dumps(body), headers)
        except OSError:
            connection.close()
            raise
        return connection

    def call(self, *request):
        connection = self.send(*request)
        try:
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        is_json = text and response.getheader("content-type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def place(self, id, order=SMALL, tenant="public"):
        headers = {"x-request-id": f"for-{id}", "x-tenant": tenant}
        return self.call("PUT", f"/orders/{id}", order, headers)[0]

    def decide(self, id, approved, headers=None, **more):
        return self.call("POST", f"/orders/{id}/approval", {"approved": approved, **more}, headers)

    def events(self, id, last=None):
        """Each server-sent event as it comes, as its fields."""
        headers = {} if last is None else {"last-event-id": last["id"]}
        with closing(self.send("GET", f"/orders/{id}/events", None, headers)) as connection:
            response, event = connection.getresponse(), {}
            assert response.getheader("content-type").startswith("text/event-stream")
            for line in response:
                if line.strip():
                    event.update([line.decode().strip().split(": ", 1)])
                else:
                    yield event
                    event = {}

    def ending(self, id):
        while (order := self.call("GET", f"/orders/{id}?wait=10")[1])["status"] not in ENDS:
            pass
        return order

    def logged(self, event):
        """The request id, order and idempotency key of each such line."""
        lines = re.findall(rf"^\[(\S+)\] {event} (.*)", self.log_path.read_text(), re.MULTILINE)
        return [(id, *re.search(r"\brun=(\S+).* key=(\S+)", rest).groups()) for id, rest in lines]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One store serves all the tests, each with a product of its own."""
    server = Server(tmp_path_factory.mktemp("orders"))
    try:
        server.start()
        yield server
    finally:
        server.stop(signal.SIGKILL)
    assert "Traceback (most" not in server.log_path.read_text()


def stocked(server, sku, quantity=STOCK):
    assert server.call("POST", f"/stock/{sku}", {"quantity": quantity}) == (200, quantity)
    return {**SMALL, "sku": sku}, {**LARGE, "sku": sku}


def test_a_large_order_waits_for_its_approval_and_a_refused_one_is_undone(server):
    _, large = stocked(server, "tea")
    for id, approved in (("yes", True), ("no", False)):
        assert server.place(id, large) == 202
        until(lambda id=id: "approval" in server.call("GET", f"/orders/{id}")[1]["detail"])
        receipt = {"payment": "payment-yes", "parcel": "parcel-yes"} if approved else None
        assert server.decide(id, approved) == (200, {"receipt": receipt})
    assert server.ending("yes")["receipt"] == {"payment": "payment-yes", "parcel": "parcel-yes"}
    assert "not approved" in server.ending("no")["detail"]
    assert server.call("GET", "/stock/tea") == (200, STOCK - 1)
    assert ("for-no", "no") in [line[:2] for line in server.logged("refunded")]


def test_an_approval_is_answered_once_and_one_that_is_too_low_leaves_the_order_waiting(server):
    _, large = stocked(server, "nuts")
    assert server.place("asked", large) == 202
    too_low = server.decide("asked", True, up_to_cents=1_000)
    assert too_low == (422, {"detail": "the order is for 250,000 cents"})
    first = server.decide("asked", True, {"idempotency-key": "click-1"})
    assert first[1]["receipt"] == server.ending("asked")["receipt"] is not None
    assert server.decide("asked", True, {"idempotency-key": "click-1"}) == first
    assert server.decide("asked", False)[0] == 409


def test_progress_comes_as_events_that_resume_after_the_last_id(server):
    _, large = stocked(server, "dates")
    assert server.place("followed", large) == 202
    with closing(server.events("followed")) as events:
        seen = list(itertools.islice(events, 3))
    events = server.events("followed", seen[-1])
    seen.append(next(events))
    server.decide("followed", True)
    seen += events
    assert [event["data"] for event in seen] == PROGRESS and seen[-1]["event"] == "end"
    assert list(server.events("followed")) == seen
    assert server.call("GET", "/orders/none/events")[0] == 404
    assert server.call("GET", "/orders/followed/events", None, {"last-event-id": "x"})[0] == 422


@pytest.fixture
def two_servers(tmp_path):
    """They share a store, and a log."""
    servers = [Server(tmp_path), Server(tmp_path)]
    try:
        for server in servers:
            server.start()
        yield servers
    finally:
        for server in servers:
            if server.process is not None:
                server.stop(signal.SIGKILL)


@pytest.mark.slow
def test_two_workers_share_each_tenants_limit_and_events_resume_on_the_one_that_lives(two_servers):
    one, other = two_servers
    small, large = stocked(one, "tea")
    ids = [f"{tenant}-{number}" for tenant in ("big", "other") for number in range(40)]

    def place(id):
        tenant, number = id.split("-")
        return two_servers[int(number) % 2].place(id, small, tenant)

    with ThreadPoolExecutor(40) as clients:
        assert set(clients.map(place, ids)) == {202}
    assert {one.ending(id)["status"] for id in ids} == {"completed"}
    charging, most = Counter(), Counter()
    for ending, tenant in re.findall(r"\] charg(ing|ed) .*run=(\w+)-", one.log_path.read_text()):
        for counted in (tenant, "all"):
            charging[counted] += 1 if ending == "ing" else -1
            most[counted] = max(most[counted], charging[counted])
    assert max(most["big"], most["other"]) == 5 < most["all"]

    assert one.place("followed", large) == 202
    with closing(one.events("followed")) as events:
        seen = list(itertools.islice(events, 4))
        one.stop(signal.SIGKILL)
    assert other.decide("followed", True)[0] == 200
    seen += other.events("followed", seen[-1])
    assert [event["data"] for event in seen] == PROGRESS


def test_repeats_join_and_mistakes_get_their_status_codes(server):
    small, large = stocked(server, "rye")
    assert [server.place("twice", order) for order in (small, small, large)] == [202, 202, 409]
    assert server.place("none", {**small, "quantity": 0}) == 422
    assert server.call("GET", "/orders/none?wait=1")[0] == 404
    assert server.call("POST", "/orders/none/approval", {"approved": True})[0] == 404
    assert server.ending("twice")["status"] == "completed"
    restock = ("POST", "/stock/rye", {"quantity": 1}, {"idempotency-key": "delivery-1"})
    assert [server.call(*restock) for _ in range(2)] == [(200, STOCK)] * 2


def test_under_load_nothing_is_oversold(server):
    small, _ = stocked(server, "oats", 40)
    ids = [f"load-{number}" for number in range(60)]
    with ThreadPoolExecutor(20) as clients:
        assert set(clients.map(lambda id: server.place(id, small), ids)) == {202}
        endings = Counter(order["status"] for order in clients.map(server.ending, ids))
    assert endings == {"completed": 40, "failed": 20}
    assert server.call("GET", "/stock/oats") == (200, 0)


def test_a_client_that_hangs_up_neither_stops_its_order_nor_doubles_it(server):
    _, large = stocked(server, "figs")
    server.send("PUT", "/orders/half", large, {"content-length": "1000"}).close()
    server.send("PUT", "/orders/gone", large).close()
    assert server.place("gone", large) == 202
    waiting = server.send("GET", "/orders/gone?wait=1")
    assert server.call("GET", "/orders/half")[0] == 404
    waiting.close()
    server.call("POST", "/orders/gone/approval", {"approved": True})
    assert server.ending("gone")["status"] == "completed"
    assert server.call("GET", "/stock/figs") == (200, STOCK - 1)
    assert [line[1] for line in server.logged("charged")].count("gone") == 1


def test_it_serves_health_metrics_and_the_dashboard(server):
    small, _ = stocked(server, "salt")
    server.place("shown", small)
    server.ending("shown")
    assert server.call("GET", "/live")[1]["status"] == "running"
    ended = 'regrow_runs_ended_total{runtime="default",status="completed",workflow="checkout"}'
    assert ended in server.call("GET", "/metrics")[1]
    code, page = server.call("GET", "/dashboard/")
    assert code == 200 and "regrow" in page
    assert "shown" in json.dumps(server.call("GET", "/dashboard/api/runs")[1])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
@pytest.mark.slow
def test_every_accepted_order_is_carried_out_once_after_a_signal_under_load(server, number):
    sku = number.name
    small, large = stocked(server, sku)
    assert server.place(f"{sku}-large", large) == 202
    accepted, unanswered = [], []

    def shop(client):
        for turn in itertools.count():
            id = f"{sku}-{client}-{turn}"
            try:
                assert server.place(id, small) == 202
            except (OSError, http.client.HTTPException):
                unanswered.append(id)
                return
            accepted.append(id)

    def lines(event):
        return [line for line in server.logged(event) if line[1].startswith(sku)]

    with ThreadPoolExecutor(4) as clients:
        shopping = [clients.submit(shop, client) for client in range(4)]
        try:
            until(lambda: len(accepted) >= 30 and len(lines("charged")) > 1)
        finally:
            server.stop(number)
        for each in shopping:
            each.result()

    server.start()
    assert [server.place(id, small) for id in unanswered] == [202] * 4
    server.call("POST", f"/orders/{sku}-large/approval", {"approved": True})
    ids = [*accepted, *unanswered, f"{sku}-large"]
    assert {server.ending(id)["status"] for id in ids} == {"completed"}
    assert server.call("GET", f"/stock/{sku}") == (200, STOCK - len(ids))
    for event in ("charged", "shipped"):
        # A kill may repeat a step, but under the same key. A clean stop repeats none.
        effects = lines(event) if number == signal.SIGTERM else set(lines(event))
        assert sorted(line[:2] for line in effects) == sorted((f"for-{id}", id) for id in ids)
