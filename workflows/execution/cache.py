"""The results of steps that have a `cache`, kept across runs.

The cache only saves work. Whatever goes wrong in it is a miss, and the step runs. `key` and `holds`
run the user's code, so they are for an actor's message, where a budget stops one that spins.
"""

import asyncio
import hashlib
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress

from regrow.actors.clock import Clock
from regrow.actors.interrupt import enter
from regrow.actors.log import logger
from regrow.storage.codec import Signature, plain
from regrow.storage.errors import EncodingError
from regrow.storage.tables.runs import CACHE, CacheRow
from regrow.storage.writer import Writer
from regrow.workflows.identity import Description
from regrow.workflows.specs import StepSpec
from regrow.workflows.store.spelling import Speller, parts_of, spell

# A step's text, with what it closed over when it was first called.
_definitions: weakref.WeakKeyDictionary[object, tuple[str, str]] = weakref.WeakKeyDictionary()
_tokens: dict[int, str] = {}  # by the id of a live object


class Cache:
    def __init__(self, writer: Writer, clock: Clock) -> None:
        self._writer = writer
        self._clock = clock
        self._warned: set[str] = set()

    def key(self, step: StepSpec, signature: Signature, arguments: bytes) -> str | None:
        try:
            definition, unknown = _definition(step.work)
            text = spell((step.name, definition, _spell_call(signature, arguments)))
        except Exception:
            _failed(step)
            return None
        if unknown and step.name not in self._warned:
            self._warned.add(step.name)
            logger("regrow.workflows", step=step.name).warning(
                "a cached step closes over an object that is not plain data, or is very large, so"
                " only this process can reuse its results; get the object from"
                " context().resource(), or define it at the top of a module",
                closes_over=unknown,
            )
        return hashlib.sha256(text.encode()).hexdigest()

    def look_up(self, key: str, then: Callable[[CacheRow | None], object]) -> None:
        def fetched(future: "asyncio.Future[CacheRow | None]") -> None:
            then(None if future.cancelled() or future.exception() else future.result())

        self._writer.fetch(CACHE, key).add_done_callback(fetched, context=self._clock.context)

    def holds(self, row: CacheRow, step: StepSpec, signature: Signature) -> bool:
        if self._clock.wall() >= min(row.expires, row.created + (step.cache or 0.0)):
            return False
        try:
            enter(signature.result.decode, (row.result, "A cached result"), {})
        except Exception as error:
            if not isinstance(error, EncodingError):  # that is only a type that has changed
                _failed(step)
            return False
        return True

    def keep(self, key: str, step: StepSpec, result: bytes) -> None:
        now = self._clock.wall()
        self._writer.put(CACHE, CacheRow(key, step.name, result, now, now + (step.cache or 0.0)))


def _failed(step: StepSpec) -> None:
    logger("regrow.workflows", step=step.name).exception("a step's cache could not be used")


def _definition(work: object) -> tuple[str, str]:
    """Its text, and the class of an object in it for which that holds only in this process."""
    with suppress(KeyError, TypeError):
        return _definitions[work]
    found = Description(work)
    text = " ".join([found.text, *map(_token, found.unknown)])
    known = text, type(found.unknown[0]).__qualname__ if found.unknown else ""
    with suppress(TypeError):
        _definitions[work] = known
    return known


def _token(value: object) -> str:
    if (token := _tokens.get(id(value))) is None:
        token = uuid.uuid4().hex
        with suppress(TypeError):  # there is no telling when its id is used again
            weakref.finalize(value, _tokens.pop, id(value), None)
            _tokens[id(value)] = token
    return token


class _Stored(Speller):
    def other(self, value: object) -> str:
        return f"<{value}>"  # all that is not plain in stored data is the codec's own keys


def _spell_call(signature: Signature, blob: bytes) -> str:
    """By its stored data, which has the fields that `==` and `repr` leave out."""
    data, given = plain(blob, "The call"), enter(signature.arguments, (blob,), {})
    for name, default in signature.defaults.items():
        # One that cannot be stored belongs to the definition, which is told apart.
        if name not in data:
            with suppress(Exception):
                data[name], given[name] = enter(signature.data_of, (name, default), {}), default
    return _Stored().spell((data, [*_orders(given)]))


def _orders(value: object) -> Iterator[str]:
    """The keys of each `OrderedDict` in it. The order of any other dict does not count."""
    if isinstance(value, OrderedDict):
        yield spell(list(value))
    parts = parts_of(value) or ()
    for part in map(parts.get, sorted(parts, key=spell)) if isinstance(parts, dict) else parts:
        yield from _orders(part)
