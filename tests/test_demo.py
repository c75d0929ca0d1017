import re
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.usefixtures("checking")
def test_the_demo_kills_resumes_and_matches_the_unbroken_twin(store):
    result = subprocess.run(
        [sys.executable, "-m", "runstore", "demo"], capture_output=True, text=True, timeout=600
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "checked itself: all 60 numbers logged twice are identical" in result.stdout
    assert float(re.search(r"test accuracy (\S+)", result.stdout)[1]) > 0.9

    statuses = store.sql("select status from attempts where run_id = 'killed' order by attempt")
    assert statuses["status"].to_list() == ["crashed", "finished"]
    killed, unbroken = (store.metrics(runs=run) for run in ("killed", "lr0.003-seed0"))
    assert set(killed["attempt"]) == {1, 2}
    assert killed.select("key", "step", "value").equals(unbroken.select("key", "step", "value"))
