import os
import pty
import signal

import pytest

from regrow.runtime.inspection import inspector, processes, tree_summary
from tests.cli import shop
from tests.cli.support import Service, listed, process, regrow
from tests.waiting import block_until


def lines_of(store):
    [found] = listed("tree", "--store", store)
    return {line["path"]: line for line in found["snapshot"]["tree"]}


@pytest.mark.slow
def test_tree_and_top_show_restarts_queues_and_who_uses_the_cpu(location):
    with Service(location) as service:
        service.crash("the feed closed")

        async def load():
            for _ in range(4):
                service.runtime.ref(shop.Rates, "/pricing/rates").tell(shop.Rates.hang)
            service.runtime.ref(shop.Rates, "/pricing/spare").tell(shop.Rates.spin, 0.002)

        service.do(load)
        lines = block_until(
            lambda: (found := lines_of(location))["/pricing/spare"]["cpu"] and found
        )
        rates = lines["/pricing/rates"]
        assert (rates["restarts"], rates["queued"], rates["message"]) == (1, 3, "hang")
        assert rates["error"] == "ConnectionError: the feed closed"
        assert rates["cpu"] < lines["/pricing/spare"]["cpu"] <= lines["/pricing"]["cpu"]
        assert "├─ rates" in regrow("tree", "--store", location).stdout
        assert "/pricing/spare" in regrow("top", "--store", location).stdout
    assert regrow("tree", "--store", location).stdout == "No process has this store open.\n"


def test_each_of_several_processes_answers(store):
    with Service(store), Service(store):
        found = listed("tree", "--store", store)
    assert [each["snapshot"]["tree"][0]["path"] for each in found] == ["/pricing"] * 2


def test_of_a_large_family_the_busiest_are_shown_and_the_rest_are_counted(store):
    with Service(store) as service:

        async def spawn():
            refs = [await service.runtime.spawn(shop.Rates, f"r{n}") for n in range(100)]
            for _ in range(3):
                refs[-1].tell(shop.Rates.hang)

        service.do(spawn)
        lines = lines_of(store)
    assert lines["/r99"]["queued"] == 2
    assert lines["/..."]["count"] == 101 - tree_summary.MOST_SIBLINGS


def test_a_process_measures_nothing_unless_it_is_being_watched(store, monkeypatch):
    monkeypatch.setattr(inspector, "WATCH_SECONDS", 0.5)
    with Service(store) as service:
        scheduler = service.runtime._assembly.scheduler
        assert scheduler.profile is None
        assert lines_of(store)
        block_until(lambda: scheduler.profile is None)


@pytest.mark.slow
def test_serve_can_be_watched_frozen_killed_and_stopped(location, monkeypatch):
    store = "--store", location
    with process("serve", "tests.cli.shop:make", *store, "--create") as server:
        assert f"as process {server.pid}" in server.stderr.readline()
        assert [each["pid"] for each in listed("tree", *store)] == [server.pid]
        server.send_signal(signal.SIGSTOP)
        os.waitpid(server.pid, os.WUNTRACED)
        with monkeypatch.context() as patch:
            patch.setattr(processes, "ANSWER_SECONDS", 0.1)
            assert "did not answer" in regrow("tree", *store).stdout
            assert "frozen" in regrow("prune", "--older-than", "1d", *store, code=1).stderr
        server.kill()
        server.wait()
        block_until(lambda: listed("tree", *store) == [])
    if "://" not in location:
        with process("serve", "tests/cli/shop.py:make", *store) as server:
            server.stderr.readline()
            server.terminate()
            assert server.wait() == 0
        assert not os.path.exists(f"{location}-members")


@pytest.mark.slow
def test_top_fills_a_terminal_until_q_and_then_gives_it_back(store):
    ours, theirs = pty.openpty()
    terminal = {"stdin": theirs, "stdout": theirs, "env": os.environ | {"TERM": "xterm"}}
    with Service(store), process("top", "--store", store, **terminal) as top:
        os.close(theirs)
        screen = b""
        while screen.count(b"/pricing/rates") < 2:
            screen += os.read(ours, 65_536)
        os.write(ours, b"q")
        while b"\x1b[?1049l" not in screen:
            screen += os.read(ours, 65_536)
        assert top.wait() == 0
    os.close(ours)
