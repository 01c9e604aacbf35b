import asyncio
import inspect
from dataclasses import dataclass

import pytest

from regrow.storage.errors import DefinitionError, EncodingError
from regrow.workflows.wasm.steps import wasm_command, wasm_function
from tests.budgets import guests
from tests.budgets.support import job, overrun

wasmtime = pytest.importorskip("wasmtime")


@dataclass
class Point:
    x: int
    y: int


def test_outside_a_workflow_it_is_a_plain_function_with_its_signature():
    assert guests.add(2**40, b=2) == 2**40 + 2
    assert guests.add(1) == 2
    assert str(inspect.signature(guests.add)) == "(a: int, b: int = 1) -> int"


@pytest.mark.parametrize("suffix", ["wat", "wasm"])
def test_a_module_is_read_from_text_or_binary(tmp_path, suffix):
    path = tmp_path / f"my module.{suffix}"
    path.write_bytes(guests.NUMBERS if suffix == "wat" else wasmtime.wat2wasm(guests.NUMBERS))

    @wasm_function(path, "add")
    def plus(a: int, b: int) -> int: ...

    assert plus(2, 3) == 5


async def test_each_attempt_has_a_fresh_instance_and_reports_its_usage(isolation):
    jobs = [job("wasm", guests.calls) for _ in range(2)]
    assert [await isolation.run(each) for each in jobs] == [1, 1]
    assert jobs[0].usage.fuel == jobs[1].usage.fuel > 0
    assert jobs[0].usage.peak_memory == 65536


@pytest.mark.parametrize("limit", [{"fuel": 10_000}, {"time": 0.03}, {"cpu": 0.03}], ids=str)
async def test_an_endless_loop_is_trapped(isolation, limit):
    isolation.check("wasm", "forever", guests.forever)
    assert await overrun(isolation.run(job("wasm", guests.forever, **limit))) in limit


async def test_stopping_one_instance_leaves_another_running(isolation):
    other = asyncio.create_task(isolation.run(job("wasm", guests.forever)))
    assert await overrun(isolation.run(job("wasm", guests.forever, time=0.05))) == "time"
    assert not other.done()
    other.cancel()
    await asyncio.wait([other])


async def test_a_memory_bomb_stops_at_the_limit(isolation):
    attempt = job("wasm", guests.bomb, memory="4MiB")
    assert await overrun(isolation.run(attempt)) == "memory"
    assert attempt.usage.peak_memory == 4 * 2**20
    assert await overrun(isolation.run(job("wasm", guests.calls, memory=1000))) == "memory"


async def test_a_trap_is_an_error_that_says_what_happened(isolation):
    with pytest.raises(RuntimeError, match=r"(?s)'divide'.*divide by zero"):
        await isolation.run(job("wasm", guests.divide, 1, 0, memory="100KB"))


def test_a_number_that_does_not_fit_is_refused():
    with pytest.raises(EncodingError, match="a=1099511627776, which is not an i32"):
        guests.divide(2**40, 1)


def test_a_command_takes_and_gives_json_by_the_annotations():
    @wasm_command(guests.ECHO)
    def same(point: Point) -> Point: ...

    @wasm_command(guests.ECHO)
    def pair(x: int, y: int) -> Point: ...

    @wasm_command(guests.ECHO)
    def wrong(text: str) -> int: ...

    assert same(Point(1, 2)) == pair(1, 2) == Point(1, 2)
    with pytest.raises(EncodingError, match="return annotation"):
        wrong("x")


def test_a_failed_command_shows_its_status_and_standard_error():
    with pytest.raises(RuntimeError, match=r"(?s)status 3.*the weather"):
        guests.complain("the weather")


async def test_endless_output_is_cut_off(isolation):
    with pytest.raises(EncodingError, match="16 MiB"):
        await isolation.run(job("wasm", guests.babble))


async def test_a_sleep_works_and_is_woken_at_the_time_limit(isolation):
    nap = job("wasm", guests.nap)
    assert await isolation.run(nap) == 1 and nap.usage.wall >= 0.02
    isolation.check("wasm", "hibernate", guests.hibernate)
    with pytest.raises(Exception, match="time budget") as caught:
        await isolation.run(job("wasm", guests.hibernate, time=0.05))
    assert "was stopped" in str(caught.value.__cause__)


def test_environment_and_files_are_there_only_if_granted(tmp_path):
    def number() -> int: ...

    def nothing() -> None: ...

    assert wasm_command(guests.COUNT_ENVIRONMENT)(number)() == 0
    assert wasm_command(guests.COUNT_ENVIRONMENT, env={"A": "b"})(number)() == 1
    with pytest.raises(RuntimeError, match="status"):
        wasm_command(guests.CREATE_NOTE, read={"/data": tmp_path})(nothing)()
    assert not (tmp_path / "note").exists()
    wasm_command(guests.CREATE_NOTE, write={"/data": tmp_path})(nothing)()
    assert (tmp_path / "note").exists()
    (tmp_path / "note").write_text("42")
    assert wasm_command(guests.READ_NOTE, read={"/data": tmp_path})(number)() == 42
    with pytest.raises(RuntimeError, match="status 7"):
        wasm_command(guests.READ_NOTE)(number)()


@pytest.mark.parametrize(
    ("module", "export", "reason"),
    [
        (b"\0asm\x01\0\0\0\xff\xff", "add", "not a valid module"),
        (b"(module (func", "add", "not a valid module"),
        (b"\xff\xfe", "add", "not a valid module"),
        (b"", "add", "not a valid module"),
        ("missing.wasm", "add", "No such file"),
        (guests.NUMBERS, "ad", "Did you mean 'add'"),
        (guests.NUMBERS, "add", r"takes \(i64, i64\)"),
        (b'(module (import "env" "f" (func)))', "f", "imports env.f"),
    ],
    ids=range(8),
)
async def test_a_module_that_cannot_work_is_refused_with_the_reason(
    isolation, module, export, reason
):
    @wasm_function(module, export)
    def broken() -> int: ...

    with pytest.raises(DefinitionError, match=reason):
        isolation.check("wasm", "broken", broken)
