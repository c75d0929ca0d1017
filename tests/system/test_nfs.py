"""Two hosts on real NFS. `nfs_hosts.py` has what they do."""

import json
import sys

import pytest

from tests.system import nfs, nfs_hosts

# The last value of x and the steps of the checkpoints, which the old job must leave alone.
LEFT = {
    "finished": {"last": -2, "checkpoints": [1]},
    "resumed": {"last": -2, "checkpoints": [1]},
    "overwritten": {"last": -2, "checkpoints": []},
    "deleted": None,
    "purged": None,
}


@pytest.fixture(scope="module", params=nfs.VERSIONS)
def outcomes(request, tmp_path_factory):
    command = [sys.executable, "-m", "tests.system.nfs_hosts"]
    lines = nfs.run_in_guest(command, request.param, tmp_path_factory.mktemp("guest"))
    return dict(json.loads(line[8:]) for line in lines if line.startswith("outcome:"))


@pytest.mark.parametrize("case", nfs_hosts.CASES)
def test_a_job_that_wakes_after_another_host_took_its_run_is_stopped(outcomes, case):
    assert outcomes[case]["call"].startswith("StateError")
    assert "can no longer write" in outcomes[case]["call"]
    assert outcomes[case]["run"] == LEFT[case.partition("-")[0]]


def test_a_job_that_wakes_after_another_host_compacted_its_run_goes_on(outcomes):
    saved = {"last": 2, "checkpoints": [1, 2]}
    assert outcomes["compacted-checkpoint"] == {"call": "returned True", "run": saved}


def test_a_reader_whose_open_log_another_host_removes_looks_again(outcomes):
    assert outcomes["stale"] == {"last": 2, "checkpoints": [1]}
