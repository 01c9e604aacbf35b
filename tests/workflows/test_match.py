"""A step's `match`, which the journal keeps in place of its arguments."""

import asyncio
import functools
import json
import sqlite3
import threading
from contextlib import closing

import pytest
from click.testing import CliRunner

from regrow import (
    Actor,
    DefinitionError,
    Flow,
    Graph,
    RunStuck,
    Runtime,
    Signal,
    step,
    workflow,
)
from regrow.cli import main
from regrow.testing import Fake
from tests.workflows.support import QUICK, Declined, do

go = Signal[None]("go")


class Client:
    """Nothing that can be stored."""

    def __init__(self):
        self.lock = threading.Lock()
        self.token = "hunter2-marker"


async def send(client: Client, text: str) -> str:
    return await do(f"{text} with {len(client.token)}")


sent = step(send, retry=QUICK, match=lambda client, text: text)


async def say(text: str, loud: bool = False) -> str:
    return await do(text)


def saying(*texts, **options):
    said = step(say, **options)

    @workflow
    async def talk(flow: Flow) -> list[str]:
        answers = [await said(text) for text in texts]
        await flow.wait(go)
        return answers

    return talk


def by_length(text, loud=False):
    return {"length": len(text)}


async def test_a_conversation_of_200_turns_and_400_kb_stores_under_2_mb(tmp_path):
    @step(match=lambda history: len(history))
    async def reply(history: list[str]) -> str:
        return f"{len(history):2000}"

    @workflow
    async def chat(flow: Flow) -> int:
        history = []
        for _ in range(200):
            history.append(await reply(history))
        return sum(map(len, history))

    async with Runtime(store=tmp_path / "app.db", workflows=[chat], sync="normal") as runtime:
        assert await runtime.run(chat).execute() == 400_000
    assert sum(file.stat().st_size for file in tmp_path.glob("app.db*")) < 2_000_000


class Sender(Actor):
    async def run(self, client: Client) -> int:
        return id(client)


@pytest.mark.parametrize("work", [Sender, lambda client: id(client)], ids=["loop", "thread"])
async def test_arguments_are_shared_and_need_not_be_storable(host, work):
    identify = step(work, name="identify", match=lambda client: None)

    @workflow
    async def same(flow: Flow) -> bool:
        client = Client()
        return await identify(client) == id(client)

    assert await (await host.start(same)).result()


def total(numbers: list[int]) -> int:
    return sum(numbers)


@pytest.mark.slow
async def test_a_step_in_a_process_gets_a_copy_that_must_fit_its_annotations(host):
    far = step(total, isolation="process", match=len)

    @workflow
    async def add(flow: Flow) -> None:
        numbers = [1, 2]
        adding = asyncio.create_task(far(numbers))
        await asyncio.sleep(0)
        numbers.append(100)
        await do(str(await adding))
        await far([Client()])

    with pytest.raises(RunStuck, match="cannot be stored"):
        await (await host.start(add)).result()
    assert host.world.done == ["3"]


async def test_an_attempt_after_a_crash_and_an_undo_get_the_arguments_of_the_replay(host):
    @workflow
    async def post(flow: Flow) -> None:
        client = Client()
        await sent(client, "a")
        flow.undo(lambda: sent(client, "undo"))
        await sent(client, "b")
        raise Declined

    host.world.hold("b with 14", "undo with 14")
    await host.start(post)
    for name in ("b with 14", "undo with 14"):
        await host.world.begun(name)
        assert await host.runtime.dry_run() == []
        await host.crash()
        host.world.failures[name] = [OSError()]
        host.world.release(name)
    with pytest.raises(Declined):
        await host.run().result()
    assert host.world.done == ["a with 14", "b with 14", "undo with 14"]


async def test_calls_side_by_side_get_their_own_results_in_another_order(host):
    def posting(texts):
        @workflow
        async def post(flow: Flow) -> dict[str, str]:
            answers = await asyncio.gather(*(sent(Client(), text) for text in texts))
            await flow.wait(go)
            return dict(zip(texts, answers, strict=True))

        return post

    await host.start(posting("abc"))
    await host.reaches("waiting")
    await host.restart(posting("cab"))
    await host.run().signal(go, None)
    assert await host.run().result() == {text: f"{text} with 14" for text in "abc"}
    assert len(host.world.events) == 6


async def test_adding_match_strands_no_run_even_halfway_through(host):
    host.world.hold("bb", "ccc")
    await host.start(saying("a", "bb", "ccc"))
    for name in ("bb", "ccc"):
        await host.world.begun(name)
        await host.crash(saying("a", "bb", "ccc", match=by_length))
        assert await host.runtime.dry_run() == []
        host.world.release(name)
    await host.reaches("waiting")
    await host.restart()
    await host.run().signal(go, None)
    assert await host.run().result() == host.world.done == ["a", "bb", "ccc"]


@pytest.mark.parametrize(
    ("before", "text", "after", "reason"),
    [
        (by_length, "z", by_length, None),
        (by_length, "zz", by_length, "`(match)['length']` was 1, and is 2."),
        (by_length, "a", lambda text, loud=False: text, "`(match)` was ..., and is 'a'."),
        (by_length, "a", None, "It was recorded with `match`"),
        (None, "z", by_length, "They differ at `text`."),
    ],
)
async def test_a_dry_run_compares_each_call_as_it_was_recorded(host, before, text, after, reason):
    await host.start(saying("a", match=before))
    await host.reaches("waiting")
    await host.close()
    stuck = await Runtime(store=host.store, workflows=[saying(text, match=after)]).dry_run()
    assert [reason in each.reason for each in stuck] == [True] * (reason is not None)
    assert not [each for each in stuck if "'z'" in each.reason]


async def test_equal_values_match_in_any_order_of_keys(host):
    await host.start(saying("a", match=lambda *_: {"x": 1, "y": {2, 3}}))
    await host.reaches("waiting")
    await host.restart(saying("a", match=lambda *_: {"y": {3, 2}, "x": 1}))
    assert await host.runtime.dry_run() == []


@pytest.mark.parametrize(("before", "after"), [(by_length, None), (None, by_length)])
async def test_a_node_of_a_graph_may_gain_or_lose_match_while_it_runs(host, before, after):
    def graph(match):
        made = Graph("g")
        made.add("say", step(say, match=match), "a")
        return made

    host.world.hold("a")
    await host.start(graph(before))
    await host.world.begun("a")
    await host.crash(graph(after))
    host.world.release()
    assert await host.run().result() == {"say": "a"}


@workflow
async def secretive(flow: Flow) -> None:
    await sent(Client(), "hello")
    await flow.wait(go)


async def test_the_store_and_the_command_line_have_only_what_match_returned(host):
    host.world.failures["hello with 14"] = [OSError()]
    await host.start(secretive)
    await host.reaches("waiting")
    await host.close()
    shown = await asyncio.to_thread(
        CliRunner().invoke, main, ["show", "r", "--json", "--store", str(host.store)]
    )
    assert json.loads(shown.stdout)["calls"][0]["arguments"] == {"(match)": "hello"}
    assert "hunter2" not in shown.stdout
    if "://" not in str(host.store):
        with closing(sqlite3.connect(host.store)) as database:
            assert b"hunter2" not in database.serialize()


async def test_a_fake_gets_the_arguments_and_remembers_a_list_as_it_was(host):
    @step(match=lambda client, history: len(history))
    async def reply(client: Client, history: list[str]) -> str: ...

    client = Client()

    @workflow
    async def chat(flow: Flow) -> None:
        history = []
        for _ in range(2):
            history.append(await reply(client, history))

    fake = Fake(await host.open(chat), reply, lambda client, history: client.token[len(history)])
    await host.run().execute()
    assert [call.arguments["history"] for call in fake.calls] == [[], ["h"]]
    assert fake.calls[0].arguments["client"] is client


@pytest.mark.parametrize(
    ("match", "args", "reason"),
    [
        (lambda *args: Client(), ("a",), "Have `match` return a little plain data"),
        (lambda *args: 1 / 0, ("a",), "ZeroDivisionError"),
        (lambda *args: None, (), "missing a required argument: 'text'"),
    ],
)
async def test_a_wrong_call_or_a_faulty_match_is_a_bug_in_the_body(host, match, args, reason):
    @workflow
    async def talk(flow: Flow) -> None:
        await step(say, match=match)(*args)

    with pytest.raises(RunStuck, match=reason):
        await (await host.start(talk)).result()
    assert await host.outline() == []


@pytest.mark.parametrize(
    "match", [lambda: 0, lambda text: 0, lambda text, loud: 0, lambda a, b, c: 0, "text", say]
)
def test_a_match_that_does_not_take_the_calls_of_its_step_is_refused(match):
    with pytest.raises(DefinitionError, match="Step 'say': match"):
        step(say, match=match)


async def test_match_leaves_out_what_a_decorator_supplies(host):
    @functools.wraps(send)
    async def with_client(*args):
        return await send(Client(), *args)

    @workflow
    async def post(flow: Flow) -> str:
        return await step(with_client, match=lambda text: text)("a")

    assert await (await host.start(post)).result() == "a with 14"


def test_match_is_refused_beside_cache():
    with pytest.raises(DefinitionError, match="cache"):
        sent.using(cache=60)
