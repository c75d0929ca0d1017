"""Two hosts on real NFS. `nfs_hosts.py` and `nfs_race.py` have what they do."""

import json
import sys

import pytest

from tests.system import nfs, nfs_hosts, nfs_race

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


def test_after_a_race_and_kills_the_other_host_restores_what_was_saved(outcomes):
    (saved_0, restored_0), (saved_1, restored_1), (saved, restored) = (
        outcomes["race"]["steps"][writer] for writer in ("job 0", "job 1", "twin 0")
    )
    assert restored_0 == restored_1 >= min(saved_0, saved_1) >= nfs_race.SAVES * nfs_race.LOGS
    assert restored >= saved


def test_after_a_race_both_hosts_see_each_step_once_and_the_checkpoints_that_keep_holds(outcomes):
    race = outcomes["race"]
    assert race["problems"] == []
    for view in race["views"]:
        for run_id, ranks in (("job", 2), ("twin", 1)):
            restored = race["steps"][f"{run_id} 0"][1]
            last = restored + nfs_race.LOGS
            assert view[run_id] == {
                "status": "finished",
                "checkpoints": [restored, last],
                "steps": [list(range(1, last + 1))] * ranks,
            }


def test_ranks_on_two_hosts_that_finish_together_compact_once(outcomes):
    assert outcomes["race"]["commits"] == 1
    assert [view["logs"] for view in outcomes["race"]["views"]] == [[], []]
