import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from regrow import ActorCrashed, Child, Runtime
from tests.monitoring.support import Tally, Worker


@asynccontextmanager
async def served(app):
    """What an ASGI server does: the lifespan has a Task of its own, and lends its state."""
    orders, answers, state = asyncio.Queue(), asyncio.Queue(), {}
    life = asyncio.create_task(app({"type": "lifespan", "state": state}, orders.get, answers.put))

    async def order(phase):
        await orders.put({"type": f"lifespan.{phase}"})
        if (await answers.get())["type"] != f"lifespan.{phase}.complete":
            await life

    async def with_state(scope, receive, send):
        await app({**scope, "state": state}, receive, send)

    await order("startup")
    transport = httpx.ASGITransport(with_state)
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
        yield client
    await order("shutdown")
    await life


class Lodger(Worker):
    async def on_start(self):
        self.ctx.resource(list).append("actor starts")

    async def on_stop(self, error):
        self.ctx.resource(list).append("actor stops")


async def test_the_lifespan_alone_opens_and_closes_the_runtime_each_time_the_app_starts(store):
    events, tasks = [], asyncio.all_tasks()
    runtime = Runtime(Child("a", Lodger), store=store, entities=[Tally], resources={list: events})

    async def add(request):
        await runtime.entity(Tally, request.path_params["key"]).ask(Tally.add)
        return JSONResponse(await runtime.keys(Tally))

    app = Starlette(routes=[Route("/{key}", add)], lifespan=runtime.lifespan)
    for keys in (["a"], ["a", "b"]):
        async with served(app) as client:
            assert (await client.get(f"/{keys[-1]}")).json() == keys
        assert runtime.health().status == "closed"
    assert events == ["actor starts", "actor stops"] * 2
    assert asyncio.all_tasks() <= tasks


async def test_it_nests_in_the_host_s_own_lifespan_and_leaves_the_host_its_state():
    events = []
    runtime = Runtime(Child("a", Lodger), resources={list: events})

    @asynccontextmanager
    async def lifespan(app):
        events.append("host starts")
        async with runtime.lifespan(app):
            yield {"greeting": "hello"}
        events.append("host stops")

    def greet(request):  # a plain function, which the framework runs on a thread
        runtime.portal().ask(runtime.ref(Lodger, "/a"), Lodger.work)
        return JSONResponse(request.state.greeting)

    async with served(Starlette(routes=[Route("/", greet)], lifespan=lifespan)) as client:
        assert (await client.get("/")).json() == "hello"
    assert events == ["host starts", "actor starts", "actor stops", "host stops"]


async def test_a_host_that_fails_to_start_closes_the_runtime_behind_it():
    events = []
    runtime = Runtime(Child("a", Lodger), resources={list: events})

    @asynccontextmanager
    async def lifespan(app):
        async with runtime.lifespan(app):
            raise OSError("no cache")
            yield

    with pytest.raises(OSError, match="no cache"):
        await served(Starlette(lifespan=lifespan)).__aenter__()
    assert events == ["actor starts", "actor stops"]


async def test_an_actor_that_fails_to_start_fails_the_app_s_start():
    class Broken(Worker):
        async def on_start(self):
            raise OSError("no connection")

    runtime = Runtime(Child("db", Broken))
    with pytest.raises(ActorCrashed, match=r"/db failed to start.*no connection"):
        await served(Starlette(lifespan=runtime.lifespan)).__aenter__()
    assert not runtime.health().live
