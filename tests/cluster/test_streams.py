"""Streams on three real workers, which are killed under their writers and their readers."""

import asyncio

import pytest

from tests.cluster.fleet import until
from tests.cluster.speaker import PARTS, WORDS

SERVICE = "tests.cluster.speaker:Speaker"


@pytest.mark.slow
async def test_a_reader_that_reconnects_to_another_worker_misses_and_repeats_nothing(fleet):
    workers = await fleet.start_together(3, service=SERVICE)
    ids = [await fleet.run_on(worker) for worker in (*workers, *workers)]
    for id in ids:
        await workers[0].start(id)

    def read(id):
        return [note[2:] for note in fleet.ledger.notes("read") if note[1] == id]

    async def follow(id, turn):
        while True:
            after = read(id)[-1][0] if read(id) else 0
            await asyncio.wait([reading := workers[turn % len(workers)].follow(id, after)])
            if not reading.cancelled():  # as it is when its worker dies
                return reading.result()
            turn += 1

    # Of each worker's two runs, one is first read on that worker, and one on another.
    readers = [asyncio.create_task(follow(id, turn + turn // 3)) for turn, id in enumerate(ids)]
    for part in range(PARTS):
        # In turn, the kill comes while the steps stand halfway, and while they write.
        last = f"{part}.{WORDS // 2 - 1}"
        await until(lambda last=last: all(last in [each[1] for each in read(id)] for id in ids))
        if part % 2:
            fleet.ledger.open(f"part {part}")
            await asyncio.sleep(0.03)
        await workers.pop(0).kill()
        workers.append(await fleet.start(service=SERVICE))
        fleet.ledger.open(f"part {part}")
    await asyncio.gather(*readers)

    expected = [
        text
        for part in range(PARTS)
        for text in (f"part {part}", *(f"{part}.{word}" for word in range(WORDS)))
    ]
    for id in ids:
        seen, stored = read(id), await workers[0].stored(id)
        positions = [position for position, *_ in seen]
        assert positions == sorted(set(positions))
        last_attempts = {call: attempt for _, _, call, attempt in seen}
        assert [each for each in seen if each[3] == last_attempts[each[2]]] == stored
        assert [value for _, value, *_ in stored] == expected
    assert any(attempt > 1 for id in ids for *_, attempt in read(id))
    assert len({pid for pid, *_ in fleet.ledger.notes("read")}) > 3
