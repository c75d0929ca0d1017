import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.targets import Targets

REPO = Path(__file__).parents[2]


@pytest.mark.parametrize("name", Targets.NAMES)
def test_a_few_hundred_seeded_inputs_of_the_fuzzer_find_nothing(name):
    command = [sys.executable, "-m", "tests.fuzz", name, "-runs=300", "-seed=1"]
    env = {**os.environ, "PYTHONPATH": str(REPO)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    assert "Done 300 runs" in result.stderr
