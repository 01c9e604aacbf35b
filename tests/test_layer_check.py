import runpy
from pathlib import Path

import pytest

CHECK = runpy.run_path(str(Path(__file__).parent.parent / ".ci" / "layers.py"))


def check(root, source="", files=None):
    files = {"actors/planted.py": source, **(files or {})}
    for path, text in {
        **{f"{layer}/__init__.py": "" for layer in CHECK["LAYERS"]},
        **files,
    }.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return CHECK["main"](root)


def ring(count):
    return {f"runtime/f{n}.py": f"from . import f{(n + 1) % count}" for n in range(count)}


@pytest.mark.parametrize(
    "source",
    [
        "import regrow.runtime.scheduler",
        "from regrow.supervision import Child",
        "from regrow import workflows",
        "from regrow import Actor",
        "import regrow",
        "from ..workflows import steps",
        "def later(): from regrow.cli import main",
        "importlib.import_module('regrow.runtime')",
        "from storage import errors",
        "if TYPE_CHECKING: from regrow.actors.durable.cell import DurableCell",
    ],
)
def test_an_import_from_a_later_layer_fails_the_check(tmp_path, capsys, source):
    assert check(tmp_path, source) == 1
    assert "planted.py:1: imports" in capsys.readouterr().out


def test_imports_from_the_same_and_earlier_layers_pass(tmp_path):
    assert check(tmp_path, "import asyncio, regrow.storage.errors\nfrom . import units") == 0


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"workflows/store/a.py": "from ..engine import engine"}, "store comes before"),
        ({"actors/mail/a.py": "from regrow.actors.cell import Cell"}, "must not depend"),
        (ring(11), "cycle has 11 files"),
        (
            {
                "runtime/a.py": "if TYPE_CHECKING: from regrow.runtime.inner.b import B",
                "runtime/inner/b.py": "import regrow.runtime.a",
            },
            "crosses folders",
        ),
        ({f"src/regrow/static/{n}.js": "" for n in range(26)}, "holds 26 files"),
        ({"storage/a.py": "class Twin: ...", "runtime/b.py": "Twin: TypeAlias = int"}, "Twin too"),
    ],
)
def test_each_fault_of_structure_fails_the_check(tmp_path, capsys, files, said):
    assert check(tmp_path, files=files) == 1
    assert said in capsys.readouterr().out


def test_a_cycle_and_a_folder_at_their_limits_pass(tmp_path):
    assert check(tmp_path, files=ring(10) | {f"storage/{n}.py": "" for n in range(24)}) == 0


def test_a_checkout_with_nothing_to_check_fails(tmp_path):
    assert CHECK["main"](tmp_path) == 1
