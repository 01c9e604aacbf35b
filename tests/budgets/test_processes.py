import asyncio
import logging
import os
import signal
import subprocess
import sys
import textwrap
import traceback

import pytest

from regrow.runtime.isolation import Isolation
from regrow.storage.errors import DefinitionError, EncodingError
from tests.budgets import work
from tests.budgets.support import ENVIRONMENT, job, overrun
from tests.budgets.work import running
from tests.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="limits and /proc are Linux's")


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="module")
async def isolation(anyio_backend):
    made = Isolation({})
    yield made
    await made.close()


@pytest.fixture
def call(isolation):
    return lambda *args, **budget: isolation.run(job("process", *args, **budget))


async def test_a_worker_is_reused_for_plain_and_async_functions(call):
    first = await call(work.pid)
    assert await call(work.add, 1, 2) == await call(work.add_later, 1, 2) == 3
    assert await call(work.pid) == first != os.getpid()


async def test_usage_is_filled_in(isolation):
    attempt = job("process", work.allocate, 30, fuel=100)
    await isolation.run(attempt)
    usage = attempt.usage
    assert usage.wall > 0 and usage.cpu > 0 and usage.fuel == 1
    assert 25e6 < usage.peak_memory < 40e6


async def test_limits_allow_what_fits_and_end_with_the_attempt(call):
    assert await call(work.allocate, 30, memory="40MB") == 30_000_000
    assert await call(work.open_files, 5, files=5, cpu=5) == 5
    assert await call(work.allocate, 60) == 60_000_000
    assert await call(work.open_files, 50) == 50


async def test_an_error_keeps_its_class_and_traceback(call):
    with pytest.raises(ValueError, match="no such order") as caught:
        await call(work.fail)
    assert 'raise ValueError("no such order")' in "".join(traceback.format_exception(caught.value))
    with pytest.raises(LookupError, match="held"):
        await call(work.fail_with_a_lock)


async def test_a_rejected_with_its_own_init_keeps_its_class(call):
    with pytest.raises(work.Declined) as caught:
        await call(work.decline)
    assert (str(caught.value), caught.value.code) == ("card 4242 declined", 51)


async def test_a_workers_keyboard_interrupt_is_not_the_hosts(call):
    with pytest.raises(Exception, match="KeyboardInterrupt"):
        await call(work.throw, KeyboardInterrupt)


async def test_logs_reach_the_host_at_the_hosts_levels(call, caplog):
    caplog.set_level(logging.INFO, "shop")
    await call(work.talk)
    plain, structured = caplog.records
    assert (plain.name, plain.getMessage()) == ("shop", "packed 3 boxes")
    assert "low stock" in structured.getMessage() and "tea" in str(vars(structured))


async def test_the_context_knows_the_call_and_refuses_the_rest(isolation, call):
    attempt = job("process", work.introduce)
    assert await isolation.run(attempt) == ("k", 2)
    assert attempt.usage.spent == {"network": 7}
    with pytest.raises(DefinitionError, match=r"context\(\).resource"):
        await call(work.reach_for_the_runtime)


async def test_a_result_that_cannot_travel_names_the_step(call):
    with pytest.raises(EncodingError, match=r"'a_socket'.*socket"):
        await call(work.a_socket)


@pytest.mark.parametrize(
    ("function", "args", "budget"),
    [
        (work.swallow_every_interrupt, (), {"fuel": 1000}),
        (work.hoard_shared, (200,), {"memory": "20MB"}),
        (work.open_files, (6,), {"files": 5}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
async def test_going_over_names_the_limit(call, function, args, budget):
    assert await overrun(call(function, *args, **budget)) in budget


async def test_a_dead_worker_fails_its_own_attempt_only(call):
    died, lived = await asyncio.gather(call(work.die), call(work.add, 1), return_exceptions=True)
    assert "'die' was ended by signal 9" in str(died)
    assert lived == await call(work.add, 1) == 1


async def test_a_worker_that_died_while_idle_costs_no_attempt(call):
    pid = await call(work.pid)
    os.kill(pid, signal.SIGKILL)
    await until(lambda: not running(pid))
    assert await call(work.pid) != pid


async def test_cancelling_kills_the_worker_and_what_it_started(call, tmp_path):
    task = asyncio.create_task(call(work.start_a_helper_and_backtrack, tmp_path))
    await until(lambda: len(os.listdir(tmp_path)) == 2)
    task.cancel()
    await asyncio.wait([task])
    await until(lambda: not any(map(running, os.listdir(tmp_path))))


def test_a_function_that_no_worker_can_import_is_refused_with_the_reason():
    def local():
        pass

    with pytest.raises(DefinitionError, match="defined inside a function"):
        Isolation({}).check("process", "local", local)


SCRIPT = """
import asyncio, dataclasses, sys
from regrow.runtime.isolation import Isolation
from tests.budgets import work
from regrow.actors.policies import Budget, Limits
from regrow.workflows.execution.isolation import Job, Usage

@dataclasses.dataclass
class Box:
    size: int

def grow(box):
    return Box(box.size + 1)

async def main(function, *args):
    isolation = Isolation({})
    job = Job("process", "it", function, args, {}, Limits.of(Budget()), "k", 1, {}, Usage())
    try:
        print(await isolation.run(job) == Box(2))
    finally:
        await isolation.close()
"""


def launch(tmp_path, ending):
    script = tmp_path / "my script.py"
    script.write_text(SCRIPT + textwrap.dedent(ending))
    return subprocess.Popen(
        [sys.executable, script],
        env=ENVIRONMENT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )


def test_functions_and_classes_of_the_users_script_work(tmp_path):
    host = launch(tmp_path, "if __name__ == '__main__': asyncio.run(main(grow, Box(1)))")
    assert host.communicate() == ("True\n", "")


@pytest.mark.parametrize("decoy", ["", "if __name__ == '__main__': pass\n"])
def test_a_script_without_a_main_guard_is_told_to_add_one(tmp_path, decoy):
    _, errors = launch(tmp_path, decoy + "asyncio.run(main(grow, Box(1)))").communicate()
    assert "DefinitionError" in errors and "if __name__" in errors.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
async def test_workers_die_quietly_with_their_host(tmp_path, number):
    (pids := tmp_path / "pids").mkdir()
    host = launch(
        tmp_path,
        f"""
        try:
            asyncio.run(main(work.start_a_helper_and_backtrack, {str(pids)!r}))
        except KeyboardInterrupt:
            pass
        """,
    )
    await until(lambda: len(os.listdir(pids)) == 2)
    os.killpg(host.pid, number)
    assert host.communicate() == ("", "")
    await until(lambda: not any(map(running, os.listdir(pids))))
