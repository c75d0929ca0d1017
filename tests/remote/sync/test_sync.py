"""`init(remote=...)`, with a folder as the remote."""

import shutil
import sys
import time
from contextlib import suppress

import psutil
import pytest

import runstore
from runstore import Keep, RunstoreWarning
from runstore.errors import DamageError, ExistsError, InvalidError, NoFileError, StateError
from runstore.remote.backends.endpoints import endpoint_at
from runstore.remote.replicate import log_replication
from runstore.remote.sync import worker
from runstore.storage import host
from runstore.storage.log import lease
from runstore.storage.run_files import Log
from tests.remote.support import files, has_weights, history, opened, train, trained
from tests.support import blob_of, flip, ours, python, wait_until, weights

TRAIN = "from tests.remote.support import train; train(run, last)"


@pytest.fixture
def remote(tmp_path):
    (tmp_path / "mount").mkdir()
    return tmp_path / "mount" / "remote"


def steps_at(remote):
    if not files(remote):
        return []
    return runstore.open(remote).sql("select step from checkpoints order by 1")["step"].to_list()


def workers_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):  # another test's, which has ended
            if "runstore.remote.sync.worker" in child.cmdline():
                found.append(child)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_run_resumes_on_an_empty_disk(root, remote, spawn, tmp_path):
    job = spawn(id="r", remote=remote, keep=Keep(last=2))
    job(TRAIN, last=7)
    wait_until(lambda: steps_at(remote) == [4, 6])
    (syncing,) = workers_of(job.pid)
    syncing.kill()
    job.kill()
    shutil.rmtree(root)

    run = opened(tmp_path / "new", remote=remote, keep=Keep(last=2))
    run.register(state=(state := {"w": weights(0)}))
    assert not blob_of(tmp_path / "new", weights(4)).exists()
    assert run.load_state(4) == 4
    assert (state["w"] == weights(4)).all()
    assert run.restore() == 6
    assert (state["w"] == weights(6)).all()
    train(run, 10).finish()
    store = runstore.open(remote)
    assert store.metrics("loss")["step"].to_list() == list(range(1, 11))
    assert history(remote) == history(tmp_path / "new")
    assert steps_at(remote) == [8, 10]
    assert not blob_of(remote, weights(4)).exists()
    assert not workers_of(psutil.Process().pid)


@pytest.mark.slow
def test_the_sync_of_a_killed_job_sends_the_rest_and_ends(root, remote, spawn):
    job = spawn(id="r", remote=remote)
    wait_until(lambda: files(remote))
    (syncing,) = workers_of(job.pid)
    syncing.terminate()  # as a scheduler does to every process
    job("run.log({'x': 1})")
    job.kill()
    wait_until(lambda: is_gone(syncing))
    assert history(remote) == history(root)


@pytest.mark.slow
def test_an_outage_only_delays_the_sync_and_finish_says_what_is_left(root, remote):
    run = train(opened(root, remote=remote), 2)
    wait_until(lambda: steps_at(remote) == [2])
    (syncing,) = workers_of(psutil.Process().pid)
    syncing.suspend()
    remote.parent.rename("away")
    syncing.kill()  # and so its successor meets the outage
    train(run, 4)
    with pytest.warns(RunstoreWarning) as heard:
        run.finish()
    message = ours(heard)[-1]
    assert "events, with the checkpoint at step 4, have not been sent: cannot reach" in message
    assert message.endswith(f"runstore push {remote} --run r --store {root}")
    assert has_weights(root, 4)


def test_a_remote_out_of_reach_is_never_a_fresh_start(root, tmp_path):
    with pytest.raises(NoFileError, match="cannot open run 'r' with remote="):
        opened(root, remote=tmp_path / "not" / "mounted")
    assert not files(root)


@pytest.mark.slow
@pytest.mark.parametrize("id", ["r", None], ids=["on this disk", "with a new id"])
def test_a_run_that_needs_nothing_from_the_remote_starts_without_it(root, tmp_path, id):
    trained(root, 2)
    with pytest.warns(RunstoreWarning, match="cannot reach") as heard:
        trained(root, 4, id, remote=tmp_path / "not" / "mounted")
    assert "have not been sent" in ours(heard)[-1]


@pytest.mark.slow
def test_another_history_at_the_remote_stops_init(root, remote):
    trained(remote, 1)
    trained(root, 1)
    with pytest.raises(ExistsError, match="different history"):
        opened(root, remote=remote)


@pytest.mark.slow
def test_a_damaged_checkpoint_at_the_remote_is_no_fresh_start(root, remote):
    trained(remote, 4)
    flip(blob_of(remote, weights(4)), 100)
    with pytest.warns(RunstoreWarning, match="damaged"):
        run = opened(root, remote=remote)
    run.register(state={"w": weights(0)})
    with pytest.warns(RunstoreWarning, match="falling back to the checkpoint at step 2"):
        assert run.restore() == 2
    flip(blob_of(remote, weights(2)), 100)
    with pytest.raises(DamageError, match="no checkpoint of run 'r' is valid"):
        run.restore()
    run.finish()


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [False, True], ids=["overwritten", "deleted"])
def test_an_id_can_start_afresh_on_an_empty_disk(root, remote, deleted):
    trained(remote, 4)
    if deleted:
        runstore.open(remote).delete("r")
    trained(root, 1, remote=remote, resume="allow" if deleted else "overwrite")
    assert history(remote) == history(root)
    assert runstore.open(remote).metrics("loss")["step"].to_list() == [1]


@pytest.mark.slow
def test_ranks_sync_from_separate_disks_and_each_resumes_with_its_own_shard(remote, tmp_path):
    def open_ranks(job):
        places = [{"rank": rank, "world_size": 2, "remote": remote} for rank in (0, 1)]
        runs = [opened(tmp_path / f"{job}{place['rank']}", **place) for place in reversed(places)]
        return runs[::-1]

    for rank, run in enumerate(open_ranks("old")):
        run.register(state={"w": weights(rank)})
        run.checkpoint(5, all_ranks=True)
        run.finish()
    for rank, run in enumerate(open_ranks("new")):
        run.register(state=(state := {"w": weights(9)}))
        assert run.restore() == 5
        assert (state["w"] == weights(rank)).all()
        run.finish()


@pytest.mark.slow
def test_one_of_several_ranks_does_not_start_without_the_remote(root, tmp_path):
    trained(root, 1, rank=0, world_size=2)
    with pytest.raises(NoFileError, match="cannot reach"):
        opened(root, rank=0, world_size=2, remote=tmp_path / "not" / "mounted")


@pytest.mark.slow
def test_the_trainer_loads_nothing_heavy_for_it(root, remote):
    trained(remote, 2)
    script = """
        import os, sys, runstore
        run = runstore.init(id="r", remote=sys.argv[1], capture=False)
        run.log({"x": 1}, step=3)
        print(sorted({"boto3", "pyarrow", "duckdb", "polars"} & sys.modules.keys()))
    """
    result = python(script, remote)
    assert result.stdout == "[]\n", result.stderr
    assert history(remote) == history(root)


def test_what_cannot_work_is_refused_before_anything_is_written(root, remote, monkeypatch):
    with pytest.raises(InvalidError, match="this very store"):
        opened(root, remote=root)
    with pytest.raises(InvalidError, match="temporary"):
        opened(root, remote=remote, temporary=True)
    with pytest.raises(InvalidError, match="ranks need an id"):
        opened(root, None, remote=remote, world_size=2)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ImportError, match="extra 's3'"):
        opened(root, remote="s3://bucket")
    opened(root, remote=remote, disabled=True).finish()
    assert not any(root.iterdir())
    assert not remote.exists()


@pytest.fixture
def old_machine(root, dest, monkeypatch):
    """A run that another host is writing, and what pushes it."""
    monkeypatch.setattr(worker, "say", lambda **_: None)
    with monkeypatch.context() as there:
        there.setattr(host, "scope", lambda: "another boot")
        there.setattr(host, "name", lambda: "old")
        run = train(opened(root), 3)
    with endpoint_at(root) as local, endpoint_at(dest) as remote:
        pusher = worker.Pusher(local, remote, "r", Log(0, 1))
        pusher.push(final=False)
        yield run, pusher


def fetch(path, dest, resume="allow"):
    with endpoint_at(path) as local, endpoint_at(dest) as remote:
        worker.fetch(local, remote, "r", 0, resume)


def test_a_checkpoint_that_other_nodes_cannot_have_seen_is_sent_first(root, remote, tmp_path):
    opened(remote, rank=1, world_size=2).finish()
    trained(root, 2, rank=0, world_size=2)
    with pytest.raises(StateError, match="start the job again"):
        fetch(root, remote)
    assert has_weights(remote, 2)
    fetch(root, remote)


def test_a_run_that_is_alive_elsewhere_is_not_taken_over(old_machine, dest, tmp_path, monkeypatch):
    _, pusher = old_machine
    monkeypatch.setattr(log_replication, "BEAT", 0.001)
    monkeypatch.setattr(worker.time, "sleep", lambda _: pusher.beat())
    with pytest.raises(StateError, match="is being written on old"):
        fetch(tmp_path / "new", dest)


def test_a_takeover_fences_the_old_machine(old_machine, store, dest, tmp_path, monkeypatch):
    run, pusher = old_machine
    with monkeypatch.context() as later:
        later.setattr(lease, "LEASE", 0.2)
        fetch(tmp_path / "new", dest)
        trained(tmp_path / "new", 4)
    runstore.open(tmp_path / "new").push(dest)
    run.log({"loss": 99}, step=4)
    run.checkpoint(8)
    pusher.push(final=False)
    with pytest.raises(StateError, match="a later attempt has taken over"):
        run.flush()
    copy = runstore.open(dest)
    assert copy.metrics("loss")["value"].to_list() == [1, 1 / 2, 1 / 3, 1 / 4]
    assert (copy.run("r").status, copy.run("r").checkpoint().step) == ("finished", 4)
    assert copy.sql("from events where payload like '%99.0%'").height == 1


def test_a_copy_is_running_only_while_its_heartbeat_comes(old_machine, root, dest, monkeypatch):
    _, pusher = old_machine
    now = time.time() + 2 * lease.LEASE
    monkeypatch.setattr(time, "time", lambda: now)
    assert runstore.open(dest).run("r").status == "crashed"
    pusher.beat()
    assert runstore.open(dest).run("r").status == "running"


def test_small_segments_give_way_to_parquet(old_machine, root, dest, tmp_path, monkeypatch):
    run, pusher = old_machine
    fetch(tmp_path / "evaluator", dest, "attach")
    opened(tmp_path / "evaluator", resume="attach").finish()
    runstore.open(tmp_path / "evaluator").push(dest)  # a commit that ours does not cover
    monkeypatch.setattr(worker, "MAX_SEGMENTS", 3)
    for step in range(4, 13):
        run.log({"loss": 0}, step=step)
        pusher.push(final=False)
        assert sum(name.endswith(".wal") for name in files(dest)) <= 6
    assert history(dest) == history(root)
