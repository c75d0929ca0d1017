"""Starting again after a kill or an outage, when some disk has what the remote has not."""

import os

import pytest

import runstore
from runstore import Keep, RunstoreWarning
from runstore.errors import ExistsError, NoFileError, StateError
from runstore.record.process import background
from runstore.storage.run_files import Log
from tests.remote.replicate.test_divergence import OUTAGE, fetch, silent_worker, sync  # noqa: F401
from tests.remote.support import has_weights, new_store, opened, train, trained

TRAIN = "from tests.remote.support import train; train(run, last)"


@pytest.fixture
def remote(store, spawn, tmp_path):
    """It has the checkpoint at step 2. A job on this host went on to drop that, and was killed."""
    job = spawn(id="r", keep=Keep(last=1))
    job(TRAIN, last=2)
    store.push(tmp_path / "remote")
    job(TRAIN, last=4)
    job.kill()
    return tmp_path / "remote"


@pytest.mark.slow
def test_a_dead_attempt_cannot_drop_the_checkpoint_that_another_disk_resumed(
    root, remote, tmp_path
):
    trained(tmp_path / "new", 3, remote=remote)
    sync(root, remote, Log(0, 1))
    fetch(root, remote)
    for where in (remote, root):
        assert runstore.open(where).run("r").checkpoint().step == 2
        assert has_weights(where, 2)
        assert runstore.open(where).metrics("loss")["step"].to_list() == [1, 2, 3]


@pytest.mark.slow
def test_without_a_fence_such_a_drop_is_a_conflict(root, remote, tmp_path):
    (new := new_store(tmp_path / "new")).pull(remote)
    trained(new.path, 3)
    new.push(remote)
    with pytest.raises(ExistsError, match="attempt 1 of rank 0 went on"):
        sync(root, remote, Log(0, 1))
    assert has_weights(remote, 2)


@pytest.mark.parametrize("seen_by", ["fetch", "sync"])
def test_an_unsent_checkpoint_stops_the_start_though_other_nodes_have_no_news(
    root, tmp_path, seen_by
):
    opened(remote := tmp_path / "remote", rank=1, world_size=2).finish()
    if seen_by == "fetch":
        fetch(root, remote)
    run = opened(root, rank=0, world_size=2)
    if seen_by == "sync":
        sync(root, remote, Log(0, 1))
        runstore.open(root).pull(remote)
    train(run, 2).finish()
    with pytest.raises(StateError, match="start the job again"):
        fetch(root, remote)
    assert has_weights(remote, 2)
    fetch(root, remote)


def test_ranks_that_now_share_a_disk_go_on_from_an_unsent_checkpoint(root, tmp_path):
    for rank in (1, 0):
        opened(remote := tmp_path / "remote", rank=rank, world_size=2).finish()
    fetch(root, remote)
    runs = [opened(root, rank=rank, world_size=2) for rank in (0, 1)]
    sync(root, remote, Log(0, 2))
    train(runs[0], 2)
    for run in runs:
        run.finish()
    fetch(root, remote)
    assert runstore.open(remote).sql("from checkpoints").is_empty()


@pytest.mark.slow
def test_what_is_left_of_a_larger_job_does_not_go_on_alone(root, tmp_path):
    """The other ranks' shards may be only at the remote, and it would start afresh."""
    with opened(root, rank=0, world_size=2) as run:
        run.checkpoint(1, all_ranks=True)
    with pytest.raises(NoFileError, match="cannot open run 'r'"):
        opened(root, remote=tmp_path / "not" / "mounted")


@pytest.mark.slow
def test_a_run_does_not_go_on_alone_until_a_pull_that_broke_off_is_done(
    root, tmp_path, monkeypatch
):
    trained(root, 2)
    runstore.open(root).push(remote := tmp_path / "remote")
    trained(remote, 4)
    (tmp_path / "outage.py").write_text(OUTAGE)
    start, unmounted = background.start_process, tmp_path / "not" / "mounted"
    with monkeypatch.context() as outage:
        outage.setattr(background, "start_process", lambda _, *a, **kw: start("outage", *a, **kw))
        outage.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
        with pytest.raises(NoFileError, match="cannot open run 'r'"):
            opened(root, remote=remote)
    with pytest.raises(NoFileError, match="cannot open run 'r'"):
        opened(root, remote=unmounted)
    fetch(root, remote)
    with pytest.warns(RunstoreWarning, match="cannot reach"):
        trained(root, 6, remote=unmounted)
    assert has_weights(root, 6)
