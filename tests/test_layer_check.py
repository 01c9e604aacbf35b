import runpy
from pathlib import Path

import pytest

CHECK = runpy.run_path(str(Path(__file__).parent.parent / ".ci" / "layers.py"))


def check(root, source):
    for layer in CHECK["LAYERS"]:
        (root / layer).mkdir()
        (root / layer / "__init__.py").touch()
    (root / "actors" / "planted.py").write_text(source)
    return CHECK["main"](root)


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
    ],
)
def test_an_import_from_a_later_layer_fails_the_check(tmp_path, capsys, source):
    assert check(tmp_path, source) == 1
    assert "planted.py:1: imports" in capsys.readouterr().out


def test_imports_from_the_same_and_earlier_layers_pass(tmp_path):
    assert check(tmp_path, "import asyncio, regrow.storage.errors\nfrom . import units") == 0


def test_a_checkout_with_nothing_to_check_fails(tmp_path):
    assert CHECK["main"](tmp_path) == 1
