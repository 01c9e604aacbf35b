import asyncio
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from regrow.runtime.isolation import Isolation
from regrow.storage.errors import DefinitionError, EncodingError
from tests.budgets import work
from tests.budgets.support import job, overrun, until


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


async def test_a_step_survives_the_death_of_its_dask_worker(cluster, tmp_path):
    away = Isolation({"away": cluster})
    task = asyncio.create_task(away.run(job("away", work.hang_the_first_time, str(tmp_path))))
    (victim,) = map(int, await until(lambda: os.listdir(tmp_path)))
    os.kill(victim, signal.SIGKILL)
    assert await task != victim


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
