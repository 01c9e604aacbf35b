"""A shape is one compiled annotation: it turns a value into plain data, and that back again.

msgspec's encoder checks nothing, and its typed decoder drops the fields that it does not know. So
shapes do the checking both ways, and msgspec reads and writes the bytes.
"""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from regrow.storage.codec.wire import VALUE, JsonNumber, marked

MAX_BYTES = 16 * 1024 * 1024
# Each level takes up to four Python frames, and the caller needs some of the usual 1,000 too.
MAX_DEPTH = 100

TAG = "$type"
"""The key that says which member of a union a value is, where its data alone would not."""

ANY_KEY = "[...]"
"""In an error's path, for a dict's key. That is the user's data, and errors reach logs."""

NoneType = type(None)
SCALARS: frozenset[type] = frozenset({NoneType, bool, int, float, str, bytes})
EVERY_KIND = SCALARS | {list, dict}

Room: TypeAlias = list[int]
"""One number: the bytes left. Counting down while packing stops a huge value before it is built."""

UNMARKED: Any = None
"""As `loose`, it is false, and also says that the data has no marks to look for."""


class Misfit(Exception):
    """A value or its data does not fit. The path is filled in as the error travels outwards."""

    def __init__(self, problem: str, *path: str) -> None:
        self.problem = problem
        self.steps = list(reversed(path))

    def at(self, step: str) -> "Misfit":
        self.steps.append(step)
        return self

    @property
    def path(self) -> str:
        steps = self.steps[::-1]
        if len(steps) > 12:
            steps[8:-3] = ["…"]
        return "".join(steps).removeprefix(".")


class OverLimit(Misfit):
    """Too large or too deep, which no other member of a union would mend."""


class UnknownField(Misfit):
    """A key that its class does not declare."""


class Trial(list[int]):
    """The room of a value that is packed only to be compared, so that it is not proved again."""


def too_large(size: int, exact: bool = False) -> OverLimit:
    return OverLimit(
        f"brings the size to {'' if exact else 'at least '}{size:,} bytes, over the limit of 16 MiB"
        f" ({MAX_BYTES:,} bytes). Keep large data elsewhere, and store its name"
    )


def too_deep() -> OverLimit:
    return OverLimit(f"is nested over {MAX_DEPTH} levels deep, or contains itself. Flatten it")


@contextmanager
def tolerating() -> Iterator[None]:
    """Suppresses whatever the user's code raises, even `SystemExit`."""
    try:
        yield
    except BaseException as error:
        if _stops_the_caller(error):
            raise


def said(error: BaseException) -> str:
    """An error of the user's code in a few words, whatever its `__str__` does."""
    text = ""
    with tolerating():
        if type(error).__module__.startswith("pydantic_core") and hasattr(error, "errors"):
            # Its own text quotes the input, and errors reach logs.
            found = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            text = "; ".join(found)[:500]
        else:
            text = str(error)[:500]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _stops_the_caller(error: BaseException) -> bool:
    """Ctrl-C and the watchdog's interrupt say nothing about the value in which they land."""
    own = not isinstance(error, Exception) and type(error).__module__.startswith("regrow.")
    return own or isinstance(error, KeyboardInterrupt)


def as_misfit(error: BaseException) -> Misfit:
    """Whatever a value's own code raised, as its cause. What must pass through is raised again."""
    if isinstance(error, Misfit):
        return error
    if _stops_the_caller(error):
        raise error
    misfit = Misfit(f"raised {said(error)}")
    if isinstance(error, RecursionError):
        misfit = OverLimit(
            f"raised RecursionError. It is nested over {MAX_DEPTH} levels deep, or code of its"
            " class calls itself without end"
        )
    misfit.__cause__ = error
    return misfit


def locate(error: BaseException, step: str) -> None:
    """Add `step` to the path of an error that is about to be raised again."""
    if (misfit := as_misfit(error).at(step)) is not error:
        raise misfit


def spend(room: Room, size: int, depth: int = 0) -> None:
    room[0] -= size
    if room[0] < 0:
        raise too_large(MAX_BYTES - room[0])
    if depth > MAX_DEPTH:
        raise too_deep()


def brief(value: object) -> str:
    """A short repr that cannot fail."""
    with tolerating():
        return reprlib.repr(value)
    return f"<{type(value).__name__}>"


def described(value: object) -> str:
    if value is None:
        return "None"
    # Types only: errors reach logs, and the value may be a secret.
    name = "float" if type(value) is JsonNumber else type(value).__name__
    return f"{'an' if name[:1] in 'aeioAEIO' else 'a'} {name}"


class Shape:
    name: str
    """The annotation in words, which is also the tag inside a union."""

    types: frozenset[type] | None = None
    """The exact classes of the values that fit, if they are known."""

    kinds: frozenset[type] = EVERY_KIND
    """The classes of the data that it writes."""

    natural = False
    """Whether the data is of the value's own class, so that it needs no tag in a union."""

    verbatim: type | None = None
    """A class whose instances are their own data. Containers skip the call for those."""

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        raise NotImplementedError

    def unpack(self, data: Any, loose: bool) -> Any:
        """`loose` also takes what JSON makes of the data, and values that are already typed."""
        raise NotImplementedError

    def settled(self) -> "Shape":
        return self

    def refuse(self, value: object) -> Misfit:
        given = type(value)
        problem = f"is {described(value)}, but its annotation is {self.name}. "
        if any(issubclass(given, known) for known in self.types or ()):
            return Misfit(
                f"{problem}A subclass would come back as its base: convert the value, or annotate"
                f" it as Annotated[{given.__name__}, regrow.StoredAs(kind, dump, load)]"
            )
        if given.__name__ == self.name:
            return Misfit(f"{problem}Those are two classes of one name: define it only once")
        return Misfit(f"{problem}Change the value or the annotation")

    def otherwise(self, data: Any, loose: bool) -> Any:
        """The last resort of `unpack`: a `migrate` may return a value that is already typed."""
        if marked(data, VALUE):  # it was stored under Any, and has been annotated since
            return self.unpack(data[VALUE], loose)
        if loose and type(data) not in EVERY_KIND:
            return self.unpack(self.pack(data, 0, [MAX_BYTES]), False)
        raise Misfit(f"is {described(data)}, which does not fit {self.name}")


class Unstorable(Shape):
    """Refuses at the first value, so that `Socket | None` works for as long as it is None."""

    kinds = frozenset()

    def __init__(self, name: str, why: str, unresolved: bool = False) -> None:
        self.name, self.unresolved = name, unresolved
        self.problem = f"is annotated as {name}, {why}"

    def pack(self, value: Any, depth: int, room: Room) -> Any:
        raise Misfit(self.problem)

    def unpack(self, data: Any, loose: bool) -> Any:
        raise Misfit(self.problem)
