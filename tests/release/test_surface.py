import subprocess
import sys

import pytest

from docs import diagrams, reference
from tests.release import surface


def test_the_public_surface_has_lost_nothing():
    assert sorted(surface.recorded() - surface.current()) == []


def test_all_of_the_public_surface_is_recorded():
    assert sorted(surface.current() - surface.recorded()) == [], "run `make reference`"


@pytest.mark.slow
def test_the_surface_of_the_module_that_is_slow_to_import_is_as_recorded():
    assert surface.current_of_slow_module() == surface.recorded(of_slow_module=True)


def test_a_renamed_a_moved_or_a_newly_required_parameter_is_a_loss():
    def released(a, b=1): ...
    def widened(a, b=1, *, c=2): ...
    def renamed(a, bee=1): ...
    def moved(a, c=2, b=1): ...
    def demanding(a, b=1, *, c): ...

    before = set(surface.of_function("f", released))
    kept = [
        after
        for after in (widened, renamed, moved, demanding)
        if before <= set(surface.of_function("f", after))
    ]
    assert kept == [widened]


@pytest.mark.slow
def test_the_api_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.render(), "run `make reference`"


def test_the_state_diagrams_are_those_of_the_tables():
    assert diagrams.PAGE.read_text() == diagrams.render(), "run `make reference`"
    assert "running --> stopping" in diagrams.render() and "failed --> pending" in diagrams.render()


def test_importing_regrow_loads_no_front_end_no_extra_and_no_engine():
    script = "import regrow, sys; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    heavy = {"click", "rich", "asyncpg", "wasmtime", "starlette", "prometheus_client", "pydantic"}
    inside = {"regrow.runtime.assembly", "regrow.runtime.bodies", "regrow.storage.opening"}
    assert loaded & {*heavy, "opentelemetry", *inside} == set()


def test_a_program_of_plain_actors_loads_no_engine_and_no_store():
    script = """if True:
        import asyncio, sys, regrow
        assert not [name for name in sys.modules if name.startswith("regrow.workflows")]

        async def main():
            async with regrow.Runtime() as runtime:
                await runtime.spawn(regrow.Actor)

        asyncio.run(main())
        print(*sys.modules)
    """
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert loaded & {"regrow.workflows.engine", "regrow.storage.opening"} == set()


def test_each_public_name_can_be_the_first_that_a_program_imports():
    script = """if True:
        import os, regrow
        for name in set(regrow.__all__) - set(vars(regrow)):
            if not os.fork():
                getattr(regrow, name)
                os._exit(0)
            assert os.wait()[1] == 0, name
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_type_hints_of_a_runtimes_methods_resolve_before_any_workflow_is_imported():
    script = """if True:
        import collections.abc, inspect, typing, regrow
        hints = {
            name: typing.get_type_hints(method)
            for name, method in inspect.getmembers(regrow.Runtime, inspect.isfunction)
            if name == "__init__" or not name.startswith("_")
        }
        assert hints["__init__"]["schedules"] == collections.abc.Sequence[regrow.Schedule]
        assert hints["dry_run"]["return"] == list[regrow.StuckRun]
        assert typing.get_origin(hints["run"]["return"]) is regrow.Run
    """
    subprocess.run([sys.executable, "-c", script], check=True)
