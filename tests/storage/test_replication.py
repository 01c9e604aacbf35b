"""A primary whose commits wait for a standby."""

import asyncio

import pytest

from regrow.storage.errors import StoreUnavailable
from regrow.storage.opening import make_store
from regrow.storage.table import Query
from regrow.storage.tables.actors import INBOX, STATES
from tests.postgres import WAITING, execute, fetch
from tests.storage.helpers import batch_of, inbox, opened, state, writing
from tests.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def waits_for_the_standby(primary, work):
    """Returns once a commit is waiting, and fails if `work` ends first."""
    await until(lambda: work.done() or fetch(primary.url, WAITING))
    assert not work.done()


def visible(primary, key):
    return fetch(primary.url, f"SELECT 1 FROM regrow.inbox WHERE key = '{key}'")


@pytest.mark.parametrize("pooled", [False, True])
async def test_a_commit_whose_wait_is_cut_short_is_confirmed_only_once_the_standby_has_it(
    postgres_cluster, postgres_standby, start_pooler, pooled
):
    primary, standby = postgres_cluster, postgres_standby
    url = start_pooler(primary.url).url if pooled else primary.url
    cuts = {
        "restart": primary.restart,
        "cancel": lambda: execute(primary.url, f"SELECT pg_cancel_backend(pid) FROM ({WAITING}) w"),
    }
    # With so long a lease, no renewal is among the commits that wait.
    async with writing(f"{url}?lease=3600") as writer:
        for key, joined in [("cancel", False), ("cancel", True), ("restart", True)]:
            if joined:
                await writer.store.join(client=False)
            standby.stop()
            writer.append(INBOX, inbox(f"{key} {joined}"))
            confirmed = asyncio.create_task(writer.committed())
            await waits_for_the_standby(primary, confirmed)

            await asyncio.to_thread(cuts[key])

            await until(lambda: visible(primary, f"{key} {joined}"))  # noqa: B023
            await waits_for_the_standby(primary, confirmed)
            await asyncio.to_thread(standby.start)
            await confirmed
    primary.stop("immediate")
    standby.promote()
    assert len(fetch(standby.url, "SELECT 1 FROM regrow.inbox")) == 3


@pytest.mark.parametrize("pooled", [False, True])
async def test_a_member_is_not_shown_a_reply_that_the_standby_lacks(
    postgres_cluster, postgres_standby, start_pooler, pooled
):
    primary = postgres_cluster
    url = start_pooler(primary.url).url if pooled else primary.url
    async with opened(f"{url}?lease=3600") as reader, opened(primary.url) as sender:
        await reader.join(client=True)
        await reader.members()
        postgres_standby.stop()
        sending = asyncio.create_task(sender.commit(batch_of(INBOX, inbox("reply"))))
        await waits_for_the_standby(primary, sending)
        execute(primary.url, f"SELECT pg_cancel_backend(pid) FROM ({WAITING}) w")
        with pytest.raises(StoreUnavailable, match="standby"):
            await sending

        reading = asyncio.create_task(reader.select(Query(INBOX)))
        await waits_for_the_standby(primary, reading)
        await asyncio.to_thread(postgres_standby.start)
        assert [row.key for row in await reading] == ["reply"]


async def test_a_standby_is_passed_over_unless_it_is_to_be_read(postgres_cluster, postgres_standby):
    primary, standby = postgres_cluster, postgres_standby
    both = primary.url.replace(primary.place, f"{standby.place},{primary.place}")
    with pytest.raises(StoreUnavailable, match="is a standby"):
        await make_store(standby.url).open()
    async with opened(f"{both}?synchronous_commit=remote_apply") as db:
        await db.join(client=False)
        await db.commit(batch_of(STATES, state("a")))
        for url in (standby.url, both, f"{both}?target_session_attrs=standby"):
            async with opened(url, read_only=True) as reader:
                assert await reader.select(Query(STATES)) == [state("a")]
                assert [each.liveness for each in await reader.members()] == ["alive"]
