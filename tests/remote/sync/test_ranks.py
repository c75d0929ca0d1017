"""Ranks on separate disks never train on from different steps."""

import pytest

import runstore
from runstore.errors import StateError
from runstore.history.state.reader import RunReader
from runstore.remote.backends.endpoints import endpoint_at
from runstore.remote.sync import ranks, worker
from tests.remote.support import opened, train, trained
from tests.support import weights


class Node:
    """One rank and its disk, whose sync runs only when it is told to."""

    def __init__(self, folder, remote, rank):
        self._folder, self._remote, self._rank = folder, remote, rank

    def start(self, **restoring):
        with endpoint_at(self._folder) as local, endpoint_at(self._remote) as remote:
            worker.fetch(local, remote, "r", self._rank, "allow")
        self.run = opened(self._folder, rank=self._rank, world_size=2)
        self.run.register(state={"w": weights(0)})
        return self.run.restore(**restoring)

    def push(self):
        log = RunReader(self._folder, "r").read().metadata.newest(self._rank).log
        with endpoint_at(self._folder) as local, endpoint_at(self._remote) as remote:
            worker.Pusher(local, remote, "r", log).push(final=False)


@pytest.fixture
def nodes(root, tmp_path, monkeypatch):
    """Rank 0 has trained alone up to step 4, and the remote has only step 2."""
    monkeypatch.setattr(worker, "say", lambda **_: None)
    remote = tmp_path / "remote"
    run = train(opened(root), 2)
    runstore.open(root).push(remote)
    train(run, 4).finish()
    return Node(root, remote, 0), Node(tmp_path / "other", remote, 1)


def test_ranks_that_had_not_heard_of_each_other_are_stopped_and_then_agree(nodes, monkeypatch):
    leader, other = nodes
    assert (leader.start(), other.start()) == (4, 2)
    leader.run.log({"x": 1})
    for node in (leader, other, leader):
        node.push()
    for node in nodes:
        with pytest.raises(StateError, match=r"from step 4 and rank 1 from step 2.*job again"):
            node.run.flush()

    assert (leader.start(), other.start()) == (4, 4)
    leader.run.log({"x": 1})
    for node in (leader, other, leader):
        node.push()
        node.run.flush()


def discords(root):
    run = RunReader(root, "r").read()
    return [ranks.resume_step_mismatch(run, run.metadata.newest(rank).log) for rank in (0, 1)]


def test_a_rank_that_starts_again_by_itself_is_no_discord(root):
    leader = train(opened(root, rank=0, world_size=2), 4)
    assert train(opened(root, rank=1, world_size=2), 4).step == 4
    leader.log({"x": 1})
    assert discords(root) == [None, None]


def test_a_rank_of_the_job_before_is_no_discord(root):
    trained(root, 4)
    train(opened(root, rank=1, world_size=2), 4).finish()
    leader = opened(root, rank=0, world_size=2)
    leader.register(state={"w": weights(0)})
    leader.restore(rewind_to=2)
    assert discords(root) == [None, None]
