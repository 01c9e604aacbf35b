"""Generated nestings of blocks, and ways to interrupt one at each place that would be accepted.

Each block notes what it takes with `took(n)`, and its clean-up notes `began(n)` and then `gave(n)`.
All three are C functions, in which nothing can land. `python -m tests.budgets.nestings DEPTH`
tries every nesting, and needs no pytest.
"""

import contextlib
import gc
import inspect
import itertools
import sys
import textwrap
import threading
from collections import Counter
from functools import partial

from regrow.actors.interrupt import Interrupt, enter
from regrow.runtime.fuel import Fuel
from regrow.runtime.watchdog.trap import Trap

TAKE = "took(N)\ntry:\n    BODY\n"
FINALLY = "finally:\n    began(N)\n    for _ in 1, 2:\n        work()\n    gave(N)"
BLOCKS = {
    "lock": "with locks[N]:\n    BODY",
    "two locks": "with locks[N], locks[-N]:\n    BODY",
    "class": "with Manager(N):\n    BODY",
    "contextmanager": "with managed(N):\n    BODY",
    "ExitStack": (
        "with ExitStack() as sN:\n    sN.enter_context(managed(N))\n"
        "    sN.enter_context(Manager(-N))\n    BODY"
    ),
    "suppress": "with suppress(OSError):\n    BODY\n    raise OSError",
    "async with": "async with Manager(N):\n    BODY",
    "asynccontextmanager": "async with managed_later(N):\n    BODY",
    "finally": TAKE + FINALLY,
    "return": TAKE + "    return work()\n" + FINALLY,
    "in finally": "took(N)\ntry:\n    work()\nfinally:\n    began(N)\n    BODY\n    gave(N)",
    "except": "try:\n    BODY\n    fail()\nexcept OSError:\n    pass",
    "in except": "try:\n    fail()\nexcept OSError as eN:\n    BODY",
    "except*": "try:\n    BODY\n    fail()\nexcept* OSError:\n    pass",
    "for": "for _ in 1, 2:\n    BODY",
    "continue": "for iN in 0, 1, 2:\n    if not iN:\n        continue\n    BODY\n    if iN: break",
    "while": "iN = [1, 2]\nwhile iN and iN.pop():\n    BODY",
    "while taking": (
        "iN = [1, 2]\nwhile iN and iN.pop() and not took(N):\n"
        + textwrap.indent("try:\n    BODY\n" + FINALLY, "    ")
    ),
    "taking in try": (
        "iN = [0, 1]\nwhile True:\n    try:\n        took(N)\n        BODY\n"
        "        if not iN.pop(): break\n" + textwrap.indent(FINALLY, "    ")
    ),
    "retry": (
        "iN = [0, 1]\nwhile True:\n    try:\n        BODY\n        if iN.pop(): fail()\n"
        "        break\n    except OSError:\n        continue"
    ),
    "try in loop": (
        "iN = [0, 1, 1]\nwhile True:\n    try:\n        BODY\n    except OSError:\n        pass\n"
        "    if not iN.pop(): break"
    ),
    "comprehension": "BODY\n[work() for i in (0, 1) if i for _ in (1, 2)]",
    "generator": "for _ in generate(N):\n    BODY",
    "async for": (
        "async with aclosing(generate_later(N)) as gN:\n    async for _ in gN:\n        BODY"
    ),
}

HELPERS = """
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from types import coroutine

def work():
    return 1

def fail():
    raise OSError

@coroutine
def pause():
    yield

def take(n):
    took(n)
    for _ in 1, 2:
        work()

def give(n):
    began(n)
    for _ in 1, 2:
        work()
    gave(n)

class Manager:
    def __init__(self, n):
        self.n = n
    def __enter__(self):
        take(self.n)
    def __exit__(self, *error):
        give(self.n)
    async def __aenter__(self):
        take(self.n)
    async def __aexit__(self, *error):
        await pause()
        give(self.n)

@contextmanager
def managed(n):
    take(n)
    try:
        yield
    finally:
        give(n)

@asynccontextmanager
async def managed_later(n):
    take(n)
    try:
        yield
    finally:
        await pause()
        give(n)

def generate(n):
    with managed(n):
        yield from (each for each in (1, 2))

async def generate_later(n):
    async with Manager(n):
        for each in 1, 2:
            yield each
"""
_HELPERS = compile(HELPERS, "<helpers>", "exec")


def every_nesting(depth):
    for each in range(1, depth + 1):
        for names in itertools.product(BLOCKS, repeat=each):
            # A `return` would leave a `finally` early by itself.
            if "in finally" not in names or "return" not in names[names.index("in finally") :]:
                yield names


def source_of(names):
    text = "work()"
    for number, name in reversed(list(enumerate(names, 1))):
        block = BLOCKS[name].replace("N", str(number))
        (line,) = [line for line in block.splitlines() if line.endswith("BODY")]
        text = block.replace(line, textwrap.indent(text, line.removesuffix("BODY")))
    kind = "async def" if "async" in text else "def"
    return f"{kind} program():\n{textwrap.indent(text, '    ')}\n"


class Program:
    def __init__(self, names):
        self.source = source_of(names)
        self.taken, self.begun, self.given = [], [], []
        self.locks = {n: threading.Lock() for n in range(-len(names), len(names) + 1)}
        self._space = {
            "__name__": "generated",
            "locks": self.locks,
            "took": self.taken.append,
            "began": self.begun.append,
            "gave": self.given.append,
        }
        exec(_HELPERS, self._space)
        exec(self.source, self._space)

    def run(self):
        self.taken.clear(), self.begun.clear(), self.given.clear()
        try:
            if inspect.iscoroutine(running := enter(self._space["program"], (), {})):
                while True:
                    enter(running.send, (None,), {})
        except* (StopIteration, Interrupt):
            pass

    def left_undone(self, whole):
        held = [lock for lock in self.locks.values() if lock.locked()]
        for lock in held:
            lock.release()
        taken, given = Counter(self.taken), Counter(self.given if whole else self.begun)
        return held or taken - given or (whole and given - taken)


@contextlib.contextmanager
def trap_at(point, on_interrupt=lambda: None):
    """Interrupt this thread at the place of that number, among those that a trap accepts."""
    places, armed = itertools.count(), set()

    def claim():
        if next(places) == point:
            on_interrupt()
            return Interrupt("test")

    trap = Trap(threading.get_ident(), claim, counted=True)

    def arm(frame, event, _):  # as the watchdog may, at any moment
        if event == "call" and id(frame.f_code) not in armed:
            armed.add(id(frame.f_code))
            trap.arm(frame)

    if sys.version_info >= (3, 12):
        sys.setprofile(arm)
    else:
        trap.arm(sys._getframe())
    try:
        yield
    finally:
        sys.setprofile(None)
        trap.disarm()


@contextlib.contextmanager
def no_collection():
    """The finalizers of other tests' garbage would add places, and swallow an interrupt there."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def check(nestings, interrupter=trap_at, whole=True):
    """The number of programs, the number of interrupts, and those that left something undone."""
    programs, points, faults = 0, 0, []
    for names in nestings:
        program = Program(names)
        programs += 1
        for point in itertools.count():
            interrupted = []  # noted as it is raised, since the program may swallow it
            with no_collection(), interrupter(point, partial(interrupted.append, True)):
                program.run()
            if program.left_undone(whole):
                faults.append((names, point))
            if not interrupted:
                break
            points += 1
    return programs, points, faults


if __name__ == "__main__":
    for way in (trap_at, Fuel)[: int(sys.argv[2]) if sys.argv[2:] else 2]:
        programs, points, faults = check(every_nesting(int(sys.argv[1])), way)
        print(way.__name__, programs, "programs,", points, "points,", len(faults), "faults")
        print(*faults[:5], sep="\n", end="\n" * bool(faults))
