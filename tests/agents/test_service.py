"""The example service, under uvicorn on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples/agent_service"
REFUNDED = "Order 17 is refunded. Is there anything else that I can do for you?"


class Service:
    """Its socket outlasts each process, so a request waits for the next one."""

    def __init__(self, folder):
        self.folder, self.process = folder, None
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = "http://{}:{}".format(*self.listener.getsockname())

    def start(self, pause):
        """Kills the one before. With a long `pause`, the model stops after its first word."""
        self.kill()
        env = os.environ | {"AGENT_MODEL": "", "REGROW_STORE": "a.db", "MOCK_PAUSE": str(pause)}
        fd = self.listener.fileno()
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", EXAMPLE, "--fd", str(fd)],
                cwd=self.folder,
                env=env,
                pass_fds=[fd],
                stdout=log,
                stderr=log,
            )

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()

    def close(self):
        self.kill()
        self.listener.close()

    def call(self, method, path, **body):
        return httpx.request(method, self.url + path, json=body, timeout=60).status_code

    @contextmanager
    def events(self, after=0):
        def parsed(lines):
            position = None
            for line in lines:
                if line.startswith("id: "):
                    position = line[4:]
                elif line.startswith("data: "):
                    yield {"id": position, **json.loads(line[6:])}

        url, headers = f"{self.url}/questions/q/events", {"last-event-id": str(after)}
        with httpx.stream("GET", url, headers=headers, timeout=60) as response:
            yield parsed(response.iter_lines())

    def refunds(self):
        return (self.folder / "log").read_text().count("refunded ")


@pytest.fixture
def service(tmp_path):
    with closing(Service(tmp_path)) as service:
        yield service


def text_of(events):
    return "".join(event.get("text", "") for event in events)


def test_the_stream_goes_on_after_a_kill_in_mid_answer(service):
    service.start(pause=600)
    assert service.call("GET", "/questions/q/events") == 404
    assert service.call("PUT", "/questions/q", text="Please refund order 17") == 202
    with service.events() as events:
        first = next(events)
        service.start(pause=0)
    assert (first["text"], first["attempt"]) == ("I", 1)

    with service.events(after=first["id"]) as events:
        again = [next(events) for _ in range(5)]
        assert text_of(again) == "I will ask a colleague."
        assert {(event["call"], event["attempt"]) for event in again} == {(first["call"], 2)}
        asked = next(events)
        assert service.refunds() == 0
        assert service.call("POST", f"/questions/q/approvals/{asked['asks']}", approved=True) == 204
        decided, *rest, last = events
    assert (decided["decided"], text_of(rest)) == (asked["asks"], REFUNDED)
    assert (last["ended"], service.refunds()) == ("completed", 1)
    with service.events() as events:
        assert text_of(events) == f"I will ask a colleague.{REFUNDED}"


def test_the_page_drops_an_answer_that_was_cut_off_and_takes_a_decision(service):
    sync_api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on the path")
    service.start(pause=600)
    with sync_api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.set_default_timeout(60_000)
        page.goto(service.url)
        page.get_by_role("button", name="Ask").click()
        page.get_by_text("I", exact=True).wait_for()
        service.start(pause=0)
        page.get_by_role("button", name="Approve").click()
        page.get_by_text("completed").wait_for()
        assert page.locator("#answer p").all_inner_texts() == ["I will ask a colleague.", REFUNDED]
