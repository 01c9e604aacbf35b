import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KILLS = int(os.environ.get("REGROW_TEST_KILLS", 10))  # each ten take in every kind of ending


@pytest.mark.timeout(120 + 2 * KILLS)
def test_money_is_conserved_and_each_confirmed_transfer_is_there_once_after_sigkills(store):
    command = [sys.executable, "-m", "tests.durable.bank", store, str(KILLS), "0"]
    audit = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    print(audit)
    assert audit["confirmed"] > 0
    assert {fault: found for fault, found in audit["faults"].items() if found} == {}
