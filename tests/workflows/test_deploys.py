"""Changing the code under a run that waits."""

from uuid import uuid4

import msgspec
import pytest

from regrow import Flow, RunCancelled, RunStuck, Runtime, Signal, step, workflow
from tests.workflows.support import do

go = Signal[None]("go")
renamed = do.using(name="renamed")


def version(*before, after=("z",), number=1):
    @workflow(name="job", version=number)
    async def job(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        for name in before:
            try:
                await (renamed(name[1:]) if name[0] == "*" else do(name))
            except Exception:
                await do("caught")
        await flow.wait(go, timeout=3600 * number)
        for name in after:
            await do(name)

    return job


async def deploy(host, old, new):
    await host.start(old)
    await host.reaches("waiting")
    await host.close()
    warnings = await Runtime(store=host.store, workflows=[new]).dry_run()
    await host.open(new)
    await host.run().signal(go, None)
    return warnings


@pytest.mark.parametrize(
    ("new", "done"),
    [
        (version("a", "b", number=2), "abz"),
        (version("a", "b", after="yz"), "abyz"),
        (version("b", "a"), "abz"),
    ],
    ids=["a timeout changed", "a step appended", "steps reordered"],
)
async def test_a_change_that_leaves_the_recorded_calls_alone_resumes(host, new, done):
    assert await deploy(host, version("a", "b"), new) == []
    await host.run().result()
    assert host.world.done == list(done) and len(host.world.events) == 2 * len(done)


@pytest.mark.parametrize(
    ("new", "names"),
    [
        (version("a", "new", "b"), r"do\(name='b'\).*calls step do\(name='new'\) at test_deploys"),
        (version("a", "*b"), r"do\(name='b'\).*calls step renamed"),
        (version("a"), r"once called step do\(name='b'\)"),
    ],
    ids=["inserted", "renamed", "removed"],
)
async def test_any_other_change_executes_nothing_and_heals_when_it_is_put_back(host, new, names):
    [warning] = await deploy(host, version("a", "b"), new)
    with pytest.raises(RunStuck, match=names):
        await host.run().result()
    assert warning.id == "r" and warning.reason in await host.run().explain()
    assert [stuck.id for stuck in await host.runtime.dry_run()] == ["r"]
    assert host.world.done == ["a", "b"]
    await host.restart(version("a", "b"))
    await host.run().result()
    assert host.world.events == ["+a", "-a", "+b", "-b", "+z", "-z"]


@pytest.mark.parametrize(
    ("before", "done"), [(("a", "new", "b"), ["new", "z"]), (("a",), ["z"]), (("*a", "b"), "az")]
)
async def test_only_accepting_the_changes_goes_on_despite_them(host, before, done):
    await deploy(host, version("a", "b"), version(*before))
    await host.reaches("stuck")
    await host.run().retry()
    await host.reaches("stuck")
    host.world.hold("z")
    await host.run().retry(accept_changes=True)
    await host.world.begun("z")
    await host.crash()
    host.world.release()
    await host.run().result()
    assert host.world.done == ["a", "b", *done]


async def test_a_cancel_waits_until_the_undo_actions_can_be_rebuilt(host):
    await deploy(host, version("a", "b"), version("a", "new", "b"))
    await host.run().cancel()
    with pytest.raises(RunStuck, match="name='new'"):
        await host.run().result()
    await host.restart(version("a", "b"))
    with pytest.raises(RunCancelled):
        await host.run().result()
    assert host.world.done == ["a", "b", "undo"]


async def test_flow_version_guards_a_change(host):
    @workflow(name="job", version=2)
    async def guarded(flow: Flow) -> None:
        if flow.version >= 2:
            await do("new")
        await do("a")
        await flow.wait(go)

    await deploy(host, version("a"), guarded)
    await host.run().result()
    await host.run("second").start()
    await host.reaches("waiting", "second")
    assert host.world.done == ["a", "new", "a"]


async def test_set_order_keywords_and_new_defaults_change_nothing(host):
    class Old(msgspec.Struct):
        id: int

    class New(msgspec.Struct):
        id: int
        gift: bool = False

    @step(name="pack")
    async def old_pack(order: Old, tags: set[int]) -> None:
        await do("pack")

    @step(name="pack")
    async def new_pack(order: New, tags: set[int], rush: bool = False) -> None:
        await do("pack again")

    @workflow(name="job")
    async def old(flow: Flow) -> None:
        await old_pack(Old(1), {0, 8})
        await flow.wait(go)

    @workflow(name="job")
    async def new(flow: Flow) -> None:
        flow.log.info("a new line")
        await new_pack(tags={8, 0}, order=New(1), rush=False)
        await flow.wait(go)

    assert await deploy(host, old, new) == []
    await host.run().result()
    assert host.world.done == ["pack"]


async def test_a_stored_result_that_no_longer_fits_is_stuck_and_undoes_nothing(host):
    @step(name="do")
    async def changed(name: str) -> int:
        return 1

    @workflow(name="job")
    async def new(flow: Flow) -> None:
        flow.undo(lambda: do("undo"))
        await changed("a")

    assert len(await deploy(host, version("a"), new)) == 1
    with pytest.raises(RunStuck, match="no longer fits"):
        await host.run().result()
    assert host.world.done == ["a"]


async def test_a_dry_run_names_runs_whose_workflow_is_gone_and_leaves_the_store_as_it_was(host):
    await host.start(version("a"))
    await host.reaches("waiting")
    await host.close()
    before = host.store.read_bytes()
    [stuck] = await Runtime(store=host.store).dry_run()
    assert "no workflow named 'job'" in stuck.reason and host.store.read_bytes() == before


async def test_an_argument_that_differs_on_replay_leaves_the_run_stuck(host):
    @workflow(name="job")
    async def job(flow: Flow) -> None:
        await do(uuid4().hex)
        await flow.wait(go)

    assert len(await deploy(host, job, job)) == 1
    with pytest.raises(RunStuck, match=r"once called step do.*now it calls step do.*flow\.uuid"):
        await host.run().result()
    assert len(host.world.done) == 1
