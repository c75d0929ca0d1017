"""Copies of one run that go on alone, fork, or lose files."""

import os
from functools import partial

import pytest

import runstore
from runstore import Keep
from runstore.errors import DamageError, ExistsError, NoFileError
from runstore.record.checkpoints import misuse
from runstore.record.process import background
from runstore.remote.backends.endpoints import endpoint_at
from runstore.remote.replicate import log_replication
from runstore.remote.sync import worker
from runstore.storage import host
from runstore.storage.log import lease
from runstore.storage.run_files import Log
from tests.remote.support import has_weights, history, new_store, opened, train, trained
from tests.support import weights

OUTAGE = """
import sys
from runstore.errors import NoFileError
from runstore.remote.replicate import log_replication; from runstore.remote.sync import worker

def fail(*_):
    raise NoFileError("cannot reach it")

log_replication.Writer.send_commit = fail
worker.main(*sys.argv[1:])
"""


def sync(root, dest, log, alone=False):
    with endpoint_at(root) as local, endpoint_at(dest) as remote:
        worker.Pusher(local, remote, "r", log, alone).push(final=False)


def fetch(root, dest, rank=0):
    with endpoint_at(root) as local, endpoint_at(dest) as remote:
        worker.fetch(local, remote, "r", rank, "allow")


@pytest.fixture(autouse=True)
def silent_worker(monkeypatch):
    monkeypatch.setattr(worker, "say", lambda **_: None)


@pytest.fixture
def laptop(root, tmp_path, monkeypatch):
    """It has resumed a copy from step 2, while the run itself went on to step 8."""
    with monkeypatch.context() as there:
        there.setattr(host, "scope", lambda: "another boot")
        run = opened(root, keep=Keep(last=1))
    run.register(state=(state := {"w": weights(2)}))
    for step in (1, 2):
        run.log({"loss": 1}, step=step)
    run.checkpoint(2)
    (laptop := new_store(tmp_path / "laptop")).pull(root)
    run.log({"loss": 0}, step=8)
    state["w"] = weights(8)
    run.checkpoint(8)
    run.finish()
    with monkeypatch.context() as later:
        later.setattr(lease, "LEASE", 0)
        trained(laptop.path, 3)
    return laptop


def test_resuming_a_stale_copy_never_costs_the_run_its_later_checkpoints(laptop, root):
    before = history(root), history(laptop.path)
    for copy in (laptop.push, laptop.pull, partial(sync, laptop.path, log=Log(0, 2), alone=True)):
        with pytest.raises(ExistsError, match="attempt 1 of rank 0 went on"):
            copy(root)
    assert (history(root), history(laptop.path)) == before
    assert has_weights(root, 8)


def test_a_machine_that_was_cut_off_gives_way_to_its_remote(laptop, root):
    sync(root, laptop.path, Log(0, 1))
    fetch(root, laptop.path)
    assert history(root) == history(laptop.path)
    assert laptop.metrics("loss")["step"].to_list() == [1, 2, 3]
    assert laptop.sql("select last_step, count from summary where key = 'loss'").rows() == [(3, 3)]
    assert has_weights(root, 2)


def test_a_takeover_stands_though_the_old_machine_got_a_push_in_first(laptop, root):
    sync(laptop.path, root, Log(0, 2))
    assert runstore.open(root).run("r").checkpoint().step == 2
    assert has_weights(root, 2)


@pytest.mark.slow
def test_a_pull_that_breaks_off_is_not_resumed_from(root, tmp_path, monkeypatch):
    trained(root, 2)
    runstore.open(root).push(remote := tmp_path / "remote")
    trained(remote, 4)
    (tmp_path / "outage.py").write_text(OUTAGE)
    start = background.start_process
    monkeypatch.setattr(
        background, "start_process", lambda _, *rest, **named: start("outage", *rest, **named)
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(NoFileError, match="cannot open run 'r'"):
        opened(root, remote=remote)


def test_a_fork_that_was_copied_before_it_inherited_is_valid_at_each_step(
    store, root, tmp_path, monkeypatch
):
    trained(root, 5, "parent")
    trained(root, 8, "parent")
    runstore.prepare(id="r", store=root)
    store.push(dest := tmp_path / "dest", runs="r")
    run = train(opened(root, fork=store.run("parent").checkpoint(6)), 8)
    real = log_replication.Writer.send_segments

    def send_and_verify(*arguments):
        real(*arguments)
        assert runstore.open(dest).verify() == []

    monkeypatch.setattr(log_replication.Writer, "send_segments", send_and_verify)
    store.push(dest)
    assert history(dest) == history(root)
    run.finish()


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_the_lost_commit_of_a_live_copy_is_found_and_rebuilt(store, root, tmp_path, before, after):
    run, dest = opened(root), tmp_path / "dest"
    if before:
        store.push(dest)
    train(run, 4)
    store.compact()
    store.push(dest)
    if after:
        run.log({"loss": 0}, step=5)
        store.push(dest)
    (dest / "runs/r/g1-c1.commit").unlink()
    with pytest.raises(DamageError, match="commit is missing"):
        fetch(tmp_path / "new", dest)
    (problem,) = runstore.open(dest).verify(repair=True)
    assert (problem.repaired, problem.cost) == (True, None)
    assert history(dest) == history(root)
    run.finish()


@pytest.mark.filterwarnings("ignore:runstore.*lost")
def test_rebuilding_a_live_copy_loses_only_the_part_that_is_gone(store, root, tmp_path):
    with train(opened(root), 6):
        store.compact()
        store.push(dest := tmp_path / "dest")
        for pattern in ("*.commit", "*.values.parquet"):
            next(dest.glob(f"runs/r/{pattern}")).unlink()
        runstore.open(dest).verify(repair=True)
        assert runstore.open(dest).metrics("loss")["step"].to_list() == [1, 2, 3, 4, 5, 6]
        assert has_weights(dest, 6)


def test_credentials_that_the_script_lets_out_are_in_no_event(store, root, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, value := f"made-up-{name.lower()}")
        with pytest.raises(ValueError, match=value), opened(root):
            raise ValueError(f"cannot sign with {value}")
    payloads = str(store.sql("select payload from events").rows())
    assert "cannot sign with <hidden>" in payloads
    assert "made-up" not in payloads


def test_ranks_on_separate_disks_can_fork(store, root, tmp_path):
    trained(root, 2, "parent")
    for rank in (0, 1):
        fork = store.run("parent").checkpoint()
        opened(tmp_path / f"node{rank}", fork=fork, rank=rank, world_size=2).finish()
        runstore.open(tmp_path / f"node{rank}").push(tmp_path / "dest")
    assert runstore.open(tmp_path / "dest").metrics("loss")["step"].to_list() == [1, 2]


def test_forks_of_different_checkpoints_do_not_merge(store, root, tmp_path):
    trained(root, 4, "parent")
    for rank, step in enumerate([2, 4]):
        fork = store.run("parent").checkpoint(step)
        opened(tmp_path / f"node{rank}", fork=fork, rank=rank, world_size=2).finish()
    with pytest.raises(ExistsError, match="it is another fork"):
        runstore.open(tmp_path / "node1").push(tmp_path / "node0")


@pytest.mark.slow
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_rank_0_does_not_miss_the_shards_that_are_on_other_disks(root, tmp_path):
    with opened(root, rank=0, world_size=2, remote=tmp_path / "remote") as run:
        run.register(state=(state := {}))
        for step in range(1, misuse._AHEAD + 1):
            state["w"] = weights(step)
            run.checkpoint(step, all_ranks=True)
    assert len(list((tmp_path / "remote").glob("blobs/state/??/*"))) >= misuse._AHEAD


@pytest.mark.filterwarnings("ignore:.*rank 0 has not opened")  # which remote= would silence
@pytest.mark.parametrize("alone", [0, 1])
def test_checkpoints_are_whole_after_a_start_that_only_one_node_made(tmp_path, alone):
    dest, nodes = tmp_path / "dest", [tmp_path / "node0", tmp_path / "node1"]
    opened(nodes[alone], rank=alone, world_size=2).finish()
    runstore.open(nodes[alone]).push(dest)
    for rank in (0, 1):
        fetch(nodes[rank], dest, rank)
    runs = [opened(nodes[rank], rank=rank, world_size=2) for rank in (0, 1)]
    for rank in (0, 1, 0):
        sync(nodes[rank], dest, Log(rank, 1 + (rank == alone)))
    for rank, run in enumerate(runs):
        run.register(state={"w": weights(rank)})
        run.checkpoint(5, all_ranks=True)
        run.finish()
        runstore.open(nodes[rank]).push(dest)
    assert runstore.open(dest).sql("select step from checkpoints").rows() == [(5,)]
