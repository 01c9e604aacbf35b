"""Steps that store a receipt in the transaction that holds their writes."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from regrow.actors.context import context
from regrow.storage.codec import Codec, signature_of
from regrow.storage.errors import DefinitionError
from regrow.storage.table import Query
from regrow.storage.tables.runs import RUNS
from regrow.transactional.encoding import ThreadCodecs
from regrow.workflows.specs import StepOptions, StepSpec
from regrow.workflows.steps import Step
from regrow.workflows.store.names import call_key, digest
from regrow.workflows.store.reading import LARGE, Reader

_KEY = re.compile(r"(.*):(\d{1,15}):(\d{1,15})(?::[0-9a-f]{16})?", re.DOTALL)  # see `call_key`
_RUNS_AT_ONCE = 200


@dataclass(frozen=True)
class StepReceipt:
    """Says that a call of a step has committed. Keep its fields, and the result, in one row.

    `id` is 32 characters, and the same on every attempt. `key` is the call's `ctx.key`, and `root`
    the text by which `Tables.receipts_of` finds it, of up to 512 bytes.
    """

    id: str
    key: str
    root: str
    _codec: Codec = field(repr=False, compare=False)
    _what: str = field(repr=False, compare=False)

    def encode(self, result: object) -> bytes:
        """The step's result, stored by its annotation."""
        return self._codec.encode(result, self._what)

    def decode(self, blob: bytes) -> Any:
        """The result that `encode` was given."""
        return self._codec.decode(blob, self._what)


# Is given the receipt, if any, and the user's function with all but its first argument filled in.
Perform = Callable[[StepReceipt | None, Callable[[Any], Any]], Any]


def root_of(run: str) -> str:
    """The same for a run and all of its children."""
    return run.partition("~")[0]


class _Work(functools.partial[Any]):
    """As a partial, it has the annotations and parameters of the function, but for the first."""

    perform: Perform
    codecs: ThreadCodecs
    spec: StepSpec

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key, name = context().key, self.spec.name
        codec = self.spec.signature(self.codecs.codecs).result
        # After `retry(accept_changes=True)`, another step may have the same key.
        id, root = digest(key, name), root_of(_parts_of(key)[0])
        receipt = StepReceipt(id, key, root, codec, f"The result of step {name}")
        return self.call(receipt, args, kwargs)

    def call(self, receipt: StepReceipt | None, args: Any, kwargs: Any) -> Any:
        return self.perform(receipt, lambda first: self.func(first, *args, **kwargs))


class _StepWithReceipt(Step[..., Any]):
    def _plain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Outside a body there is no key of its own, even if another step is the caller."""
        work = self._spec.work
        assert isinstance(work, _Work)
        return work.call(None, args, kwargs)


def step_with_receipt(
    function: Callable[..., Any], perform: Perform, options: StepOptions, codecs: ThreadCodecs
) -> Step[..., Any]:
    spec = StepSpec(function, {"name": options["name"]} if "name" in options else {})
    first = next(iter(signature_of(function).parameters.values()), None)
    if spec.is_class or first is None or first.kind > first.POSITIONAL_OR_KEYWORD:
        raise DefinitionError(
            f"Step {spec.name!r} must be a function whose first parameter takes the session."
        )
    work = _Work(function, None)
    functools.update_wrapper(work, function, updated=())
    del work.__wrapped__  # type: ignore[attr-defined]  # or its first parameter would show again
    made = _StepWithReceipt(work, options)
    work.perform, work.codecs, work.spec = perform, codecs, made._spec
    return made


def _parts_of(key: str) -> tuple[str, int, int]:
    found = _KEY.fullmatch(key)
    return (key, 0, 0) if found is None else (found[1], int(found[2]), int(found[3]))


async def without_a_run(reader: Reader, keys: Mapping[str, str]) -> list[str]:
    """The ids of those receipts whose run is gone, though a later one may have its id."""
    parts = {id: _parts_of(key) for id, key in keys.items()}
    runs = sorted({run for run, _, _ in parts.values()})
    nonces: dict[str, str | None] = {}
    for start in range(0, len(runs), _RUNS_AT_ONCE):
        query = Query(RUNS, [("id", "in", runs[start : start + _RUNS_AT_ONCE])], without=LARGE)
        nonces |= {row.id: row.nonce for row in await reader.select(query)}
    return [
        id
        for id, (run, generation, number) in parts.items()
        if run not in nonces or keys[id] != call_key(run, nonces[run], generation, number)
    ]
