import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KILLS = int(os.environ.get("REGROW_TEST_KILLS", 10))  # each ten take in every kind of ending


@pytest.mark.timeout(120 + 3 * KILLS)
@pytest.mark.parametrize(
    "location",
    ["sqlite", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("postgres", "pooled"))],
    indirect=True,
)
def test_money_is_conserved_and_each_confirmed_transfer_is_there_once_after_sigkills(location):
    store = f"{location}&lease=1" if location.startswith("postgres") else location
    command = [sys.executable, "-m", "tests.durable.bank", store, str(KILLS), "0"]
    audit = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    print(audit)
    assert audit["confirmed"] > 0
    assert {fault: found for fault, found in audit["faults"].items() if found} == {}
