"""regrow's pytest plugin.

pytest loads it in every project that has regrow installed. It therefore stands outside the package,
and imports it only when a test asks for a runtime.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pytest

if TYPE_CHECKING:
    from regrow import Runtime

_Opener: TypeAlias = Callable[..., Awaitable["Runtime"]]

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


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Collector, name: str, obj: Any
) -> Generator[None, Any, None]:
    """Give anyio's plugin each test that takes `regrow_runtime`, unless pytest-asyncio has it.

    The fixture cannot simply depend on `anyio_backend`: anyio would then run a test's async
    fixtures on its own event loop, while pytest-asyncio runs the test on another.
    """
    outcome = yield
    items = None if outcome.excinfo else outcome.get_result()
    if isinstance(items, list) and any(map(_needs_anyio, items)):
        pytest.mark.usefixtures("anyio_backend")(getattr(obj, "__func__", obj))
        hook = collector.ihook.pytest_pycollect_makeitem
        outcome.force_result(hook(collector=collector, name=name, obj=obj))


def _needs_anyio(item: object) -> bool:
    return (
        isinstance(item, pytest.Function)
        and "regrow_runtime" in item.fixturenames
        and "anyio_backend" not in item.fixturenames
        and not any("anyio_backend" in mark.args for mark in item.iter_markers("usefixtures"))
        and item.config.pluginmanager.has_plugin("anyio")
        and not _is_for_pytest_asyncio(item)
    )


def _is_for_pytest_asyncio(item: pytest.Item) -> bool:
    config = item.config
    if not any(map(config.pluginmanager.has_plugin, ("asyncio", "pytest_asyncio.plugin"))):
        return False
    mode = config.getoption("asyncio_mode") or config.getini("asyncio_mode")
    return mode == "auto" or item.get_closest_marker("asyncio") is not None


@pytest.fixture
def regrow_runtime(request: pytest.FixtureRequest, tmp_path: Path) -> _Opener:
    """`await regrow_runtime(...)` opens a Runtime with those arguments, until the test ends.

    Unless told otherwise, its store is a file of this test's own.
    """
    stack: AsyncExitStack | None = None
    if "anyio_backend" in request.fixturenames and not _is_for_pytest_asyncio(request.node):
        stack = request.getfixturevalue("_regrow_anyio_stack")
    import asyncio

    from regrow import Runtime

    async def open_runtime(*children: Any, **options: Any) -> Runtime:
        options = {"store": tmp_path / "regrow.db", "sync": "normal", **options}
        runtime = Runtime(*children, **options)
        if stack is not None:
            return await stack.enter_async_context(runtime)
        await runtime.__aenter__()
        # Only now, so that it comes before the finalizer that closes this loop, whatever its scope.
        loop = asyncio.get_running_loop()
        request.node.addfinalizer(lambda: loop.run_until_complete(runtime.__aexit__()))
        return runtime

    return open_runtime


@pytest.fixture
async def _regrow_anyio_stack(
    anyio_backend: object, anyio_backend_name: str
) -> AsyncIterator[AsyncExitStack]:
    if anyio_backend_name != "asyncio":
        pytest.skip("regrow runs on asyncio.")
    async with AsyncExitStack() as stack:
        yield stack
