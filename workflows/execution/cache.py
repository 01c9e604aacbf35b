"""The results of steps that have a `cache`, kept across runs.

The cache only saves work. Whatever goes wrong in it is a miss, and the step runs.
"""

import asyncio
import hashlib
from collections import OrderedDict, deque
from collections.abc import Callable

from regrow.actors.clock import Clock
from regrow.actors.log import logger
from regrow.storage.codec import Signature, plain
from regrow.storage.codec.fingerprint import fields_of
from regrow.storage.errors import EncodingError
from regrow.storage.tables.runs import CACHE, CacheRow
from regrow.storage.writer import Writer
from regrow.workflows.specs import StepSpec
from regrow.workflows.step_identity import describe_default, identity_of
from regrow.workflows.store.journal import Call
from regrow.workflows.store.spelling import spell

_DEPTH = 1_000  # more than stored data has


class Cache:
    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer = writer
        self._clock = clock
        self._warned: set[str] = set()

    def look_up(
        self,
        step: StepSpec,
        signature: Signature,
        call: Call,
        then: Callable[[CacheRow | None], object],
    ) -> None:
        def fetched(future: "asyncio.Future[CacheRow | None]") -> None:
            row = None if future.cancelled() or future.exception() else future.result()
            then(row if row is not None and self._holds(row, step, signature) else None)

        found = self._writer.fetch(CACHE, self._key(step, signature, call) or "")
        found.add_done_callback(fetched, context=self._clock.context)

    def _holds(self, row: CacheRow, step: StepSpec, signature: Signature) -> bool:
        if self._clock.wall() >= min(row.expires, row.created + (step.cache or 0.0)):
            return False
        try:
            signature.result.decode(row.result, "A cached result")
        except Exception as error:
            if not isinstance(error, EncodingError):  # that is only a type that has changed
                _failed(step)
            return False
        return True

    def keep(self, step: StepSpec, signature: Signature, call: Call, result: bytes) -> None:
        now = self._clock.wall()
        if (key := self._key(step, signature, call)) is not None:
            row = CacheRow(key, step.name, result, now, now + (step.cache or 0.0))
            self._writer.put(CACHE, row)

    def _key(self, step: StepSpec, signature: Signature, call: Call) -> str | None:
        try:
            identity = identity_of(step.work)
            text = spell((step.name, identity.text, _spell_call(signature, call.arguments or b"")))
        except Exception:
            _failed(step)
            return None
        if identity.unknown is not None and step.name not in self._warned:
            self._warned.add(step.name)
            logger("regrow.workflows", step=step.name).warning(
                "a cached step closes over an object that is not plain data, so only this process"
                " can reuse its results; get the object from context().resource() instead",
                closes_over=identity.unknown,
            )
        return hashlib.sha256(text.encode()).hexdigest()


def _failed(step: StepSpec) -> None:
    logger("regrow.workflows", step=step.name).exception("a step's cache could not be used")


def _spell_call(signature: Signature, blob: bytes) -> str:
    """By its stored data, which has the fields that `==` and `repr` leave out."""
    data = plain(blob, "The call")
    given = signature.arguments(blob)
    unstorable = {}
    for name, default in signature.defaults.items():
        if name not in data:
            try:
                data[name] = signature.data_of(name, default)
            except Exception:
                unstorable[name] = describe_default(default)
    orders = {name: _orders(value) for name, value in {**signature.defaults, **given}.items()}
    # All that is not plain in stored data is the codec's own keys.
    return spell((data, unstorable, orders), lambda mark: f"<{mark}>", _DEPTH)


def _orders(value: object) -> list[str]:
    """The keys of each `OrderedDict` in it. The order of any other dict does not count."""
    if (fields := fields_of(value)) is not None:
        parts = [getattr(value, field.name, None) for field in fields]
    elif isinstance(value, dict):
        parts = [value[key] for key in sorted(value, key=spell)]
    else:
        parts = list(value) if isinstance(value, list | tuple | deque) else []
    own = [spell(list(value))] if isinstance(value, OrderedDict) else []
    return own + [order for part in parts for order in _orders(part)]
