"""regrow's pytest plugin.

pytest loads it in every project that has regrow installed. It therefore stands outside the package,
and imports it only when a test asks for a runtime.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from regrow import Runtime

seeds: Sequence[int] | None = None  # of the command line; the explorer reads them here


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("regrow")
    group.addoption(
        "--regrow-seed",
        type=int,
        metavar="SEED",
        help="simulate this seed alone, or with --regrow-seeds begin at it",
    )
    group.addoption(
        "--regrow-seeds",
        type=int,
        metavar="COUNT",
        help="simulate this many seeds in each explorer, and in each test that takes regrow_seed",
    )


def pytest_configure(config: pytest.Config) -> None:
    global seeds
    first, count = config.getoption("regrow_seed"), config.getoption("regrow_seeds")
    if count is not None and count < 1:
        raise pytest.UsageError(f"--regrow-seeds is {count}. Give a count from 1 up.")
    config.add_cleanup(partial(globals().update, seeds=seeds))  # sessions can nest
    given = first is not None or count is not None
    seeds = range(first or 0, (first or 0) + (count or 1)) if given else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if seeds is not None and "regrow_seed" in metafunc.fixturenames:
        metafunc.parametrize("regrow_seed", seeds, indirect=True, ids="seed{}".format)


@pytest.fixture
def regrow_seed(request: pytest.FixtureRequest) -> int:
    """A seed for `simulate` or `Chaos`: 0, or each of those that the command line asks for."""
    return getattr(request, "param", 0)


@pytest.fixture
async def regrow_runtime(
    anyio_backend: object, anyio_backend_name: str, tmp_path: Path
) -> "AsyncIterator[Callable[..., Awaitable[Runtime]]]":
    """`await regrow_runtime(...)` opens a Runtime with those arguments, until the test ends.

    Unless told otherwise, its store is a file of this test's own.
    """
    if anyio_backend_name != "asyncio":
        pytest.skip("regrow runs on asyncio.")
    from regrow import Runtime

    async with AsyncExitStack() as stack:

        async def open_runtime(*children: Any, **options: Any) -> Runtime:
            options = {"store": tmp_path / "regrow.db", "sync": "normal", **options}
            return await stack.enter_async_context(Runtime(*children, **options))

        yield open_runtime
