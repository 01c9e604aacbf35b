import asyncio
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from regrow import Budget, Retry, Runtime, step
from regrow.runtime.isolation import Isolation
from regrow.storage.errors import DefinitionError, EncodingError
from tests.budgets import work
from tests.budgets.support import calling, job, overrun
from tests.waiting import until


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client.get_executor()


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        yield executor


@pytest.fixture(params=["processes", "cluster"])
def away(request):
    return Isolation({"away": request.getfixturevalue(request.param)})


async def test_results_errors_and_the_context_cross_over(away):
    assert await away.run(job("away", work.pid)) != os.getpid()
    assert await away.run(job("away", work.add_later, 1, 2)) == 3
    attempt = job("away", work.introduce)
    assert await away.run(attempt) == ("k", 2)
    assert attempt.usage.spent == {"network": 7}
    with pytest.raises(work.Declined) as caught:
        await away.run(job("away", work.decline))
    assert caught.value.code == 51 and "in decline" in str(caught.value.__cause__)
    with pytest.raises(EncodingError, match="a_socket"):
        await away.run(job("away", work.a_socket))


async def test_equal_calls_each_run(away):
    results = await asyncio.gather(*(away.run(job("away", work.unique)) for _ in range(3)))
    assert len(set(results)) == 3


async def test_a_run_survives_the_death_of_a_dask_worker_in_mid_step(cluster, tmp_path):
    flow = calling(step(work.hang_the_first_time, isolation="cluster"), str(tmp_path))
    async with Runtime(
        store=":memory:", workflows=[flow], executors={"cluster": cluster}
    ) as runtime:
        run = await runtime.run(flow).start()
        (victim,) = map(int, await until(lambda: os.listdir(tmp_path)))
        assert [record.status for record in await run.history()] == ["running"]
        os.kill(victim, signal.SIGKILL)
        assert await run.result() not in (victim, os.getpid())


async def test_a_step_on_dask_has_its_time_budget_and_its_retries(cluster, tmp_path):
    options = {"isolation": "cluster", "budget": Budget(time=1), "retry": Retry(attempts=20)}
    flow = calling(step(work.hang_the_first_time, **options), str(tmp_path))
    async with Runtime(
        store=":memory:", workflows=[flow], executors={"cluster": cluster}
    ) as runtime:
        run = runtime.run(flow)
        await run.execute()
        [record] = await run.history()
        assert (record.status, record.attempts > 1) == ("completed", True)
    os.kill(int(os.listdir(tmp_path)[0]), signal.SIGKILL)  # the first call still hangs there


async def test_the_time_budget_holds_and_other_limits_are_refused():
    release = threading.Event()

    def block():
        release.wait()

    with ThreadPoolExecutor(1) as executor:
        away = Isolation({"away": executor})
        assert await overrun(away.run(job("away", block, time=0.02))) == "time"
        release.set()
        with pytest.raises(DefinitionError, match="cpu budget"):
            await away.run(job("away", block, cpu=1))


def test_an_executor_cannot_take_a_built_in_name():
    with pytest.raises(DefinitionError, match="Rename"):
        Isolation({"process": ThreadPoolExecutor()})
