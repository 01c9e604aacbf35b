import pytest

from tests.postgres import execute

SQLITE = ["sqlite+aiosqlite", "sqlite+pysqlite"]
POSTGRES = ["postgresql+asyncpg", "postgresql+psycopg"]
QUICK = ["sqlite+aiosqlite"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(
    params=[
        pytest.param(driver, marks=[] if driver in QUICK else [pytest.mark.slow])
        for driver in SQLITE + POSTGRES
    ]
)
def url(request, tmp_path):
    """An empty database of the application's, for each driver."""
    if request.param in SQLITE:
        return f"{request.param}:///{tmp_path / 'shop.db'}"
    url = request.getfixturevalue("postgres_url")
    server, _, schema = url.rpartition("schema=")
    execute(server[:-1], f"CREATE SCHEMA {schema}")
    return f"{request.param}://{url.partition('://')[2]}"


@pytest.fixture
async def shop(url):
    from tests.database.shop import Shop

    async with Shop(url).opened() as shop:
        yield shop
