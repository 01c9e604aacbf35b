"""The results of steps that have a `cache`, kept across runs."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress

from regrow.actors.clock import Clock
from regrow.storage.codec import Signature
from regrow.storage.errors import EncodingError
from regrow.storage.tables.runs import CACHE, CacheRow
from regrow.storage.writer import Writer
from regrow.workflows.journal import Call
from regrow.workflows.steps import StepSpec


class Cache:
    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer = writer
        self._clock = clock

    def look_up(
        self,
        step: StepSpec,
        signature: Signature,
        call: Call,
        then: Callable[[CacheRow | None], object],
    ) -> None:
        def fetched(future: "asyncio.Future[CacheRow | None]") -> None:
            row = None if future.cancelled() or future.exception() else future.result()
            if row is not None and self._clock.wall() < min(row.expires, row.created + lifetime):
                with suppress(EncodingError):  # a result that no longer fits is a miss
                    signature.result.decode(row.result, "A cached result")
                    then(row)
                    return
            then(None)

        lifetime = step.cache or 0.0
        found = self._writer.fetch(CACHE, _digest(step, signature, call))
        found.add_done_callback(fetched, context=self._clock.context)

    def keep(self, step: StepSpec, signature: Signature, call: Call, result: bytes) -> None:
        now = self._clock.wall()
        digest = _digest(step, signature, call)
        self._writer.put(CACHE, CacheRow(digest, step.name, result, now, now + (step.cache or 0.0)))


def _digest(step: StepSpec, signature: Signature, call: Call) -> str:
    """The same in every process, which a fingerprint's hash is not."""
    text = _spell((step.name, signature.fingerprint(call.arguments or b"")))
    return hashlib.sha256(text.encode()).hexdigest()


def _spell(mark: object) -> str:
    if isinstance(mark, frozenset):
        return "{" + ",".join(sorted(map(_spell, mark))) + "}"
    if isinstance(mark, tuple):
        return "(" + ",".join(map(_spell, mark)) + ")"
    return hex(mark) if type(mark) is int else ascii(mark)
