"""Why a replay does not fit its journal, in words.

Values stand only at the end, where `without_values` cuts them off, and only those that the
argument's own `repr` would show.
"""

import enum
import reprlib
from typing import Any, NamedTuple

from regrow.storage.codec import Signature, readable
from regrow.storage.codec.fingerprint import Fields, FieldTraits, fingerprint, is_standard, made_up
from regrow.workflows.match import MATCH, is_marked, kept_value
from regrow.workflows.replay.request import Request
from regrow.workflows.replay.sites import short_site
from regrow.workflows.store.journal import Call
from regrow.workflows.store.spelling import parts_of
from regrow.workflows.store.wording import WITH_VALUES

_MOST_ARGUMENTS = 10
_HIDDEN = "..."
_CHANGED = (
    "Put the old code back and guard the change with flow.version, or go on regardless with "
    "retry(accept_changes=True)."
)
_ORDER = (
    "the order of its calls may differ on each replay, as that of a set does: loop over "
    "sorted(...), and give asyncio.as_completed tasks instead of coroutines"
)
_ARGUMENT = (
    "an argument differs on each replay: get times, ids and random numbers from flow.now(), "
    "flow.uuid() or a step"
)

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 60


class _Difference(NamedTuple):
    path: str  # with no dict's key in it
    exact_path: str
    old: str
    new: str


def lost_timeout(old: Call) -> str:
    """`old` fired, and the body has set none like it."""
    return (
        f"its code has changed: a {old.name} that it set at {short_site(old.site)} once ran out, "
        f"and now it has none at that point. {_CHANGED}"
    )


def mismatch(old: Call, signature: Signature | None, new: Request | None, ended: bool) -> str:
    """`old` was not made again, and `new` was. `signature` reads the arguments of `old`."""
    before = _arguments(signature, old.arguments)
    after = None if new is None else _arguments(new.signature, new.arguments)

    def both(old_values: dict[str, Any] | None, new_values: dict[str, Any] | None) -> str:
        now = f"calls {_describe(new, new_values)}" if new else "ends" if ended else "does not"
        return f"it once called {_describe(old, old_values)}, and now it {now}."

    bare, quoted = both(None, None), both(before, after)
    values = [] if quoted == bare else [quoted]
    if new is None or (new.kind, new.name) != (old.kind, old.name):
        reason = f"its code has changed: {bare} {_CHANGED} If the code is the same, {_ORDER}."
    else:
        where = ""
        if signature is not None and old.arguments is not None and after is not None:
            if before is None:
                where = " The old arguments do not fit its parameters."
            elif is_marked(old.arguments) and new.unstored is None:
                where = " It was recorded with `match`, and the step has none."
            elif found := _difference(signature, old.arguments, new, after):
                where = f" They differ at `{found.path}`."
                if found.old != found.new:
                    values.append(f"`{found.exact_path}` was {found.old}, and is {found.new}.")
        reason = (
            f"{bare}{where} If the code is the same, {_ORDER}. Or {_ARGUMENT}. "
            f"If not: {_CHANGED[0].lower()}{_CHANGED[1:]}"
        )
    return reason + (WITH_VALUES + " ".join(values) if values else "")


def _arguments(signature: Signature | None, blob: bytes | None) -> dict[str, Any] | None:
    try:
        if blob is not None and is_marked(blob):
            return {MATCH: kept_value(blob)}
        return None if signature is None or blob is None else signature.arguments(blob)
    except Exception:
        return None


def _describe(call: Call | Request, values: dict[str, Any] | None) -> str:
    """Such as `step charge(order=17) at shop.py:12`."""
    text = call.kind.label.format(name=call.name)
    if call.arguments is not None and isinstance(given := readable(call.arguments), dict):
        names = [name for name in given if not name.startswith("_regrow")]
        shown = [f"{name}={_shown((values or {}).get(name, ...))}" for name in names]
        text += f"({', '.join(shown[:_MOST_ARGUMENTS])})"
    return text + (f" at {short_site(call.site)}" if call.site else "")


def _shown(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    simple = value is None or type(value) in (bool, int, float, str, bytes) or is_standard(value)
    try:
        return _brief.repr(value) if simple else _HIDDEN
    except ValueError:  # an int too long to print
        return _HIDDEN


def _difference(
    signature: Signature, recorded: bytes, new: Request, after: dict[str, Any]
) -> _Difference | None:
    if new.unstored is None:
        return _first_difference(signature, recorded, after)
    if is_marked(recorded):
        old, lacking = kept_value(recorded), frozenset[tuple[type, str]]()
        differs = _differ(old, after[MATCH], lacking)
        return _descend(MATCH, old, after[MATCH], lacking) if differs else None
    given = _arguments(signature, new.unstored.encoded())
    found = None if given is None else _first_difference(signature, recorded, given)
    # The reason is stored, and these arguments are not to be.
    return found and found._replace(old=_HIDDEN, new=_HIDDEN)


def _first_difference(
    signature: Signature, recorded: bytes, after: dict[str, Any]
) -> _Difference | None:
    try:
        before, lacking = made_up(signature.arguments, recorded)
        before, after = {**signature.defaults, **before}, {**signature.defaults, **after}
        for name in {**before, **after}:
            old, new = before.get(name, ...), after.get(name, ...)
            if _differ(old, new, lacking):
                return _descend(name, old, new, lacking)
    except Exception:  # from the user's own code, and the reason can do without
        return None
    return None


def _differ(old: object, new: object, lacking: Fields) -> bool:
    return bool(fingerprint(old, ignoring=lacking) != fingerprint(new, ignoring=lacking))


def _descend(path: str, old: Any, new: Any, lacking: Fields) -> _Difference:
    exact, shown = path, True
    while type(old) is type(new):
        before, after = _by_key(old, lacking), _by_key(new, lacking)
        for key in {**before, **after}:
            if _differ(before.get(key, ...), after.get(key, ...), lacking):
                break
        else:
            break
        if type(key) is FieldTraits:
            step = exact_step = f".{key.name}"
        else:
            exact_step = f"[{_shown(key)}]"
            step = "[...]" if isinstance(old, dict) else exact_step
        path, exact = path + step, exact + (exact_step if shown else step)
        old, new = before.get(key, ...), after.get(key, ...)
        shown = shown and (type(key) is not FieldTraits or key.shown)
    return _Difference(path, exact, *(_shown(one) if shown else _HIDDEN for one in (old, new)))


def _by_key(value: object, lacking: Fields) -> dict[Any, Any]:
    """The parts that are compared. Those of a set have no place to name."""
    parts = parts_of(value) or ()
    if not isinstance(parts, dict):
        return {} if isinstance(parts, set | frozenset) else dict(enumerate(parts))
    return {
        key: part
        for key, part in parts.items()
        if type(key) is not FieldTraits or (key.compared and (type(value), key.name) not in lacking)
    }
