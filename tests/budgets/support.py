import os
from pathlib import Path

import pytest

from regrow import Backoff, Flow, Retry, workflow
from regrow.actors.errors import BudgetExceeded
from regrow.actors.policies import Budget, Limits
from regrow.workflows.execution.isolation import Job, Usage

ROOT = Path(__file__).parents[2]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}
ONCE = Retry(attempts=1)
TWICE = Retry(attempts=2, backoff=Backoff(first=0))


def calling(one, *args):
    @workflow
    async def job(flow: Flow):
        return await one(*args)

    return job


def job(isolation, function, *args, **budget):
    limits = Limits.of(Budget(**budget))
    return Job(
        isolation, function.__name__, function, args, {}, limits, "k", 2, {"run": "r"}, Usage()
    )


async def overrun(awaitable):
    """The limit that ends `awaitable`."""
    with pytest.raises(BudgetExceeded) as caught:
        await awaitable
    return caught.value.limit
