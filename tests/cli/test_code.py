import json
import os
import signal
import sys
import uuid

import pytest

from tests.cli import shop
from tests.cli.support import Service, listed, process, regrow, site

SHOP = "tests.cli.shop"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module in the working directory, and returns its name."""
    monkeypatch.chdir(tmp_path)
    name = f"app_{uuid.uuid4().hex[:8]}"

    def write(source):
        (tmp_path / f"{name}.py").write_text(source)
        return name

    yield write
    sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("workflow", "given", "result"),
    [
        ("restock", '"tea"', 1),
        ("restock", '["tea", 3]', 3),
        ("restock", '{"sku": "tea", "quantity": 4}', 4),
        ("judge", '{"approved": true}', True),
        ("judge", '{"verdict": {"approved": false}}', False),
        ("pay", "[0]", "charged"),
    ],
)
def test_run_takes_arguments_alone_by_position_or_by_name(workflow, given, result):
    assert json.loads(regrow("run", f"{SHOP}:{workflow}", given).stdout) == result


def test_run_reports_progress_apart_from_the_result(store):
    result = regrow("run", f"{SHOP}:etl", "--store", store, "--create", "--id", "one")
    assert json.loads(result.stdout)["last"] == "charged"
    for expected in ("Created the store", "[5/5]", "2 attempts", "skipped  never"):
        assert expected in result.stderr
    assert regrow("run", f"{SHOP}:etl", "--store", store, "--id", "one", "-q").stderr == ""
    assert [run["id"] for run in listed("runs", "--store", store)] == ["one"]


def test_run_fails_with_the_reason_when_the_run_fails_or_is_stuck():
    assert "the bank hung up" in regrow("run", f"{SHOP}:pay", 2, code=1).stderr
    assert site("the bug") in regrow("run", f"{SHOP}:outer", code=1).stderr


def test_input_that_does_not_fit_creates_no_store(store):
    for given, complaint in (([], "verdict"), (['{"approved": 3}'], "approved")):
        command = "run", f"{SHOP}:judge", *given, "--store", store, "--create"
        assert complaint in regrow(*command, code=1).stderr
    assert not store.exists()


def test_serve_and_run_create_no_store_unless_they_are_told_to(location):
    for command in (("serve", f"{SHOP}:make"), ("run", f"{SHOP}:etl")):
        assert "add --create" in regrow(*command, "--store", location, code=1).stderr
        assert "add --create" in regrow(*command, env={"REGROW_STORE": location}, code=1).stderr
    assert "no store" in regrow("runs", "--store", location, code=1).stderr


def test_run_leaves_the_work_to_a_live_service(location):
    with Service(location) as service:
        result = regrow("run", f"{SHOP}:restock", '["tea", 2]', "--store", location)
        assert result.stdout == "2\n" and "in the service" in result.stderr
        assert "/Inventory/tea" in [each.path for each in service.runtime.actors()]


def test_run_borrows_the_resources_of_the_modules_runtime_but_not_its_store(module):
    name = module(
        "from regrow import *\n"
        "@step\nasync def greet() -> str: return context().resource(str)\n"
        "@workflow\nasync def hello(flow) -> str: return await greet()\n"
        "runtime = Runtime(store='live.db', workflows=[hello], resources={str: 'hi'})\n"
    )
    assert regrow("run", f"{name}.py:hello").stdout == '"hi"\n'
    assert not os.path.exists("live.db")


def test_an_interrupted_run_stays_in_the_store(store):
    command = "run", f"{SHOP}:approve", '"tea"', "--store", store, "--id", "a"
    with process(*command, "--create") as child:
        assert any("waits for signal 'decision'" in line for line in child.stderr)
        child.send_signal(signal.SIGINT)
        assert child.wait() == 130
        assert "--id 'a'" in child.stderr.read()
    regrow("signal", "a", "decision", '{"approved": true}', "--store", store)
    assert regrow(*command).stdout == '"tea: True"\n'


def test_check_fails_for_code_that_would_leave_a_run_stuck(location, module):
    name = module(
        "from regrow import *\n"
        "@workflow\nasync def approve(flow, item: str) -> None: await flow.sleep(5)\n"
        f"runtime = Runtime(store={location!r}, workflows=[approve])\n"
    )
    with Service(location) as service:
        service.start(shop.approve, "a", "tea")
        assert "1 live run. None" in regrow("check", f"{SHOP}:make", "--store", location).stdout
        refused = regrow("check", f"{name}:runtime", code=1)
        assert "decision" in refused.stdout and "1 of 1 live run" in refused.stderr
        assert service.status("a") == "waiting"
    assert [each["id"] for each in listed("check", f"{name}:runtime", code=1)] == ["a"]


def test_a_run_that_new_code_left_stuck_goes_on_when_its_changes_are_accepted(store, module):
    name = module(
        "from regrow import *\n"
        "@workflow\nasync def approve(flow, item: str) -> str:\n"
        "    await flow.sleep(0)\n"
        "    return 'new'\n"
    )
    with Service(store) as service:
        service.start(shop.approve, "a", "tea")
    again = "run", f"{name}:approve", '"tea"', "--id", "a", "--store", store
    regrow("signal", "a", "decision", '{"approved": true}', "--store", store)
    assert "is stuck" in regrow(*again, code=1).stderr
    regrow("retry", "a", "--accept-changes", "--store", store)
    assert regrow(*again).stdout == '"new"\n'


def test_graph_draws_the_same_from_code_and_from_a_stored_run(store):
    with Service(store) as service:
        service.start(shop.etl, "nightly")
    assert regrow("graph", f"{SHOP}:etl").stdout == shop.etl.mermaid()
    assert regrow("graph", "--run", "nightly", "--store", store).stdout == shop.etl.mermaid()


@pytest.mark.parametrize(
    ("source", "target", "complaint"),
    [
        ("", "{}", "MODULE:NAME"),
        ("", "{}x:runtime", "Did you mean"),
        ("", "no/such.py:runtime", "There is no file"),
        ("", ".{}:runtime", "Importing"),
        ("import regrow; runtime = regrow.Runtime()", "{}:runtme", "Did you mean 'runtime'?"),
        ("import regrow; app, real = 1, regrow.Runtime()", "{}:app", "Runtimes are: real"),
        ("\nimport not_installed", "{}:runtime", ".py:2. ModuleNotFoundError"),
        ("\n\ndef (", "{}:runtime", ".py:3. SyntaxError"),
        ("def make(): raise KeyError('DSN')", "{}:make", ".py:1. KeyError: 'DSN'"),
    ],
)
def test_code_that_cannot_be_loaded_gets_one_line(module, source, target, complaint):
    result = regrow("serve", target.format(module(source)), code=1 if ":" in target else 2)
    assert complaint in result.stderr
