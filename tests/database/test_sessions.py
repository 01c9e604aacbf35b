"""The sessions, engines and tools that applications bring."""

import ast
import asyncio
import importlib
from pathlib import Path

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session, scoped_session, sessionmaker

import regrow
from regrow import DefinitionError, EncodingError, RunStuck, Runtime, workflow
from regrow.sqlalchemy import Database
from tests.database.shop import Shop, ledger, make_engine
from tests.waiting import until

sync = pytest.mark.parametrize("url", ["sqlite+pysqlite"], indirect=True)


@pytest.mark.parametrize("integration", ["sqlalchemy", "pydantic_ai"])
def test_an_integration_imports_only_public_names(integration):
    private = []
    for file in Path(regrow.__file__).with_name(integration).glob("*.py"):
        module = ast.parse(file.read_text())
        module.body = [n for n in module.body if not ast.unparse(n).startswith("if TYPE_CHECKING")]
        for node in ast.walk(module):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("regrow"):
                if not node.module.startswith(f"regrow.{integration}"):
                    public = getattr(importlib.import_module(node.module), "__all__", ())
                    private += [each.name for each in node.names if each.name not in public]
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                private += [node.attr] * (node.attr[0] == "_" and node.attr[1] != "_")
    assert private == []


@pytest.mark.parametrize("url", ["sqlite+aiosqlite"], indirect=True)
async def test_a_commit_on_another_event_loop_wakes_the_relay(url, shop, store, monkeypatch):
    monkeypatch.setattr("regrow.transactional.relay._SCAN_SECONDS", 1e6)

    async def place():
        async with Shop(url).opened() as other, AsyncSession(other.engine) as session:
            shop.database.start(session, runtime.run(shop.order, "o-1"), "o-1")
            await session.commit()

    async with shop.runtime(store) as runtime:
        await asyncio.to_thread(asyncio.run, place())
        await until(shop.entries)


@sync
async def test_a_scoped_session_with_binds_can_be_used_for_one_commit_after_another(shop, store):
    session = scoped_session(sessionmaker(binds={ledger: shop.engine}))
    async with shop.runtime(store) as runtime:
        for id in ("a", "b"):
            shop.database.start(session, run := runtime.run(shop.order, id), id)
            session.commit()
            assert (await run.result())[0] == f"BOOKED {id.upper()}"
    session.remove()


@sync
@pytest.mark.skipif(sa.__version__.startswith("2.0"), reason="a session's binds are private")
async def test_a_session_of_several_databases_writes_to_the_right_outbox(shop, store, tmp_path):
    default = sa.create_engine(f"sqlite:///{tmp_path / 'default.db'}")
    async with shop.runtime(store) as runtime:
        with Session(default, binds={ledger: shop.engine.execution_options()}) as session:
            session.execute(ledger.insert().values(entry="placed"))
            shop.database.start(session, run := runtime.run(shop.order, "a"), "a")
            session.commit()
        await run.result()
    assert await shop.entries() == ["booked a", "placed"]


@sync
@pytest.mark.skipif(sa.__version__.startswith("2.0"), reason="a session's binds are private")
@pytest.mark.parametrize("order", [1, -1])
async def test_one_session_can_start_runs_through_two_databases(shop, store, tmp_path, order):
    engine = sa.create_engine(f"sqlite:///{tmp_path / 'other.db'}")
    other = Database(engine, "other")
    async with Runtime(shop.database, other, store=store, workflows=[shop.order]) as runtime:
        with Session(engine, binds={ledger: shop.engine}) as session:
            for database, id in [(shop.database, "a"), (other, "b")][::order]:
                database.start(session, runtime.run(shop.order, id), id)
            session.commit()
        for id in "ab":
            await runtime.run(shop.order, id).result()
    engine.dispose()


@sync
@pytest.mark.slow
async def test_a_step_gets_sqlmodels_session_and_may_return_a_new_row(shop, store):
    import sqlmodel

    class Invoice(sqlmodel.SQLModel, table=True):
        id: int | None = sqlmodel.Field(None, primary_key=True)
        cents: int

    @shop.database.step
    def bill(session: sqlmodel.Session, cents: int) -> Invoice:
        assert session.exec(sqlmodel.select(Invoice)).all() == []
        session.add(invoice := Invoice(cents=cents))
        return invoice

    @workflow
    async def billing(flow) -> int:
        return (await bill(5)).id

    Invoice.__table__.create(shop.engine)
    async with shop.runtime(store, billing) as runtime:
        with sqlmodel.Session(shop.engine) as session:
            shop.database.start(session, run := runtime.run(billing))
            session.commit()
        assert await run.result() == 1


@pytest.mark.slow
@pytest.mark.parametrize("url", ["sqlite+pysqlite", "postgresql+psycopg"], indirect=True)
async def test_alembic_writes_a_migration_after_which_it_finds_no_difference(url, store):
    from alembic import autogenerate
    from alembic.migration import MigrationContext
    from alembic.operations import Operations

    engine = make_engine(url)
    with engine.begin() as connection:
        context = MigrationContext.configure(connection)
        script = autogenerate.produce_migrations(context, [sa.MetaData(), Database.metadata])
        code = autogenerate.render_python_code(script.upgrade_ops)
        exec(f"if True:\n    {code}", {"sa": sa, "op": Operations(context)})
    async with Runtime(Database(engine), store=store):
        with engine.connect() as connection:
            context = MigrationContext.configure(connection)
            assert autogenerate.compare_metadata(context, Database.metadata) == []
    engine.dispose()


@sync
async def test_each_mistake_is_refused_with_its_way_out(url, shop, store):
    async def awaited(session): ...

    @workflow
    async def in_a_body(flow) -> None:
        shop.database.start(Session(shop.engine), flow.run(shop.order), "x")

    for mistake, advice in [
        (lambda: Database(url), "create_engine"),
        (lambda: Database(sa.create_engine("sqlite://")), "Use a file"),
        (lambda: shop.database.step(awaited), "Make it a `def`"),
        (lambda: shop.database.step(lambda: None, name="x"), "first parameter"),
    ]:
        with pytest.raises(DefinitionError, match=advice):
            mistake()
    with pytest.raises(DefinitionError, match="store="):
        await Runtime(shop.database).__aenter__()
    with pytest.raises(DefinitionError, match="AUTOCOMMIT"):
        engine = shop.engine.execution_options(isolation_level="AUTOCOMMIT")
        await Runtime(Database(engine), store=store).__aenter__()
    async with shop.runtime(store, in_a_body) as runtime:
        with Session(shop.engine) as session, pytest.raises(EncodingError):
            shop.database.start(session, runtime.run(shop.order), 5)
        with pytest.raises(TypeError, match="Give a Session"):
            shop.database.start(shop.engine, runtime.run(shop.order), "x")
        with pytest.raises(RunStuck, match="in a step"):
            await runtime.run(in_a_body).execute()
