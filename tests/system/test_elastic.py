"""Elastic restarts under real torchrun agents, one for each node, over loopback."""

import os
import socket
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import HANG, kill_with_children, wait_until

WORKER = Path(__file__).parent / "trainings" / "elastic.py"


class Job:
    """The agents of one rendezvous, and what their workers report."""

    def __init__(self, folder):
        self.folder, self.agents = folder, []
        self.relaunch()

    def relaunch(self):
        for agent in reversed(self.agents):
            if agent.poll() is None:
                kill_with_children(agent)
        for report in self.folder.glob("*.report"):
            report.unlink()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port, self.agents = free.getsockname()[1], []

    def add_node(self, address, nodes="2", name="job"):
        """Ranks follow the order of the nodes' addresses. The first node hosts the rendezvous."""
        settings = f"is_host={not self.agents},last_call_timeout=1,keep_alive_interval=1"
        command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={nodes}"]
        command += ["--max-restarts=3", "--rdzv-backend=c10d", f"--rdzv-conf={settings}"]
        command += [f"--rdzv-endpoint=127.0.0.1:{self.port}", f"--local-addr={address}"]
        command += [f"--rdzv-id={name}"] if name else []
        # With a shared store, torch leaves a node that joins later waiting for its address.
        env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(nodes != "2"))}
        env["TMPDIR"] = str(self.folder)
        self.agents.append(psutil.Popen([*command, WORKER, self.folder], env=env))

    def workers(self, count):
        """Wait for the next workers. By rank: their run, restored step, restart count and pid."""
        wait_until(lambda: len(list(self.folder.glob("*.report"))) == count or self._has_ended())
        reports = sorted(self.folder.glob("*.report"))
        assert len(reports) == count
        rows = [report.read_text().split() for report in reports]
        for path in [*reports, *self.folder.glob("*.opened")]:
            path.unlink()
        return [(run_id, *map(int, numbers)) for run_id, *numbers in rows]

    def _has_ended(self):
        return any(agent.poll() is not None for agent in self.agents)


@pytest.fixture
def job(tmp_path):
    job = Job(tmp_path)
    yield job
    job.relaunch()


def places(workers):
    return [(run_id, step) for run_id, step, *_ in workers]


@pytest.mark.parametrize(("failing", "name"), [(0, "job"), (1, "job"), (1, None)])
def test_both_nodes_resume_after_a_failure_on_one(job, store, failing, name):
    job.add_node("127.0.0.1", name=name)
    job.add_node("127.0.0.2", name=name)
    first = job.workers(2)
    run_id = first[0][0]
    assert places(first) == [(run_id, 0)] * 2
    psutil.Process(first[failing][3]).kill()
    second = job.workers(2)
    assert [restarts for _, _, restarts, _ in second] == [failing == 0, failing == 1]
    assert places(second) == [(run_id, 100)] * 2
    (job.folder / "stop").touch()
    assert [agent.wait(HANG) for agent in job.agents] == [0, 0]
    assert store.runs().select("run_id", "status").rows() == [(run_id, "finished")]


def test_the_run_goes_on_as_a_node_joins_as_rank_0_and_leaves(job, store):
    job.add_node("127.0.0.2", "1:2")
    ((run_id, *_),) = job.workers(1)
    job.add_node("127.0.0.1", "1:2")
    both = job.workers(2)
    assert places(both) == [(run_id, 100)] * 2
    assert psutil.Process(both[0][3]).ppid() == job.agents[1].pid
    kill_with_children(job.agents.pop())
    psutil.Process(both[1][3]).kill()  # as its next collective call would
    assert places(job.workers(1)) == [(run_id, 100)]
    assert store.runs()["run_id"].to_list() == [run_id]


def test_a_node_that_replaces_a_lost_one_joins_the_run(job):
    job.add_node("127.0.0.2", "2:2")
    job.add_node("127.0.0.3", "2:2")
    first = job.workers(2)
    kill_with_children(job.agents.pop())
    psutil.Process(first[0][3]).kill()
    (job.folder / "slow-rank-1").touch()  # so that the new node has to wait for the old one
    job.add_node("127.0.0.1", "2:2")
    assert places(job.workers(2)) == [(first[0][0], 100)] * 2


def test_two_launches_of_one_name_run_side_by_side_and_restart_apart(job, tmp_path):
    (folder := tmp_path / "other").mkdir()
    other, first = Job(folder), []
    try:
        for each in (job, other):
            each.add_node("127.0.0.1", "1")
            first += each.workers(1)
        assert [step for _, step in places(first)] == [0, 0]
        psutil.Process(first[0][3]).kill()
        assert places(job.workers(1)) == [(first[0][0], 100)]
    finally:
        other.relaunch()


def test_a_new_launch_of_the_same_name_starts_a_new_run_and_restarts_into_that(job, store):
    runs = []
    (job.folder / "impatient").touch()
    for _ in range(2):
        job.relaunch()
        job.add_node("127.0.0.1")
        job.add_node("127.0.0.2")
        workers = job.workers(2)
        runs.append(workers[0][0])
        assert places(workers) == [(runs[-1], 0)] * 2
    psutil.Process(workers[1][3]).kill()
    assert places(job.workers(2)) == [(runs[1], 100)] * 2
    assert dict(store.runs().select("run_id", "attempts").rows()) == {runs[0]: 1, runs[1]: 2}
