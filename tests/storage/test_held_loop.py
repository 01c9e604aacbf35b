"""The store is not blamed for time in which the event loop could not hear its answer."""

import asyncio
import time

from regrow.storage import retry


async def test_a_call_that_a_held_loop_made_late_does_not_time_out(monkeypatch, caplog):
    monkeypatch.setattr(retry, "TIMEOUT_SECONDS", 0.01)
    patient, confirmed = retry.StoreRetry("s"), asyncio.get_running_loop().create_future()

    async def commit():
        time.sleep(0.2)  # as an actor that spins would
        for _ in range(5):
            await asyncio.sleep(0)

    patient.watch(confirmed)
    await patient.retrying(commit)
    patient.close()
    assert not confirmed.done()
    assert "does not answer" not in caplog.text
