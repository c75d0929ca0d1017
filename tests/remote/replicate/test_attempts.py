"""Stores that add to one run at the same time, and what a later attempt leaves superseded."""

import itertools
import shutil

import pytest

import runstore
from runstore import Keep
from runstore.errors import ExistsError, StateError
from runstore.record.attempt.remote_sync import RemoteSync
from runstore.remote.backends.endpoints import endpoint_at
from runstore.remote.replicate import log_replication
from runstore.remote.replicate.replicator import Replicator
from runstore.remote.sync import worker
from runstore.storage import host
from runstore.storage.log import lease
from runstore.storage.run_files import Log
from tests.remote.support import dying, has_weights, history, new_store, opened, train, trained
from tests.support import weights


def fetch(root, dest):
    with endpoint_at(root) as local, endpoint_at(dest) as remote:
        worker.fetch(local, remote, "r", 0, "allow")


@pytest.fixture(autouse=True)
def silent_worker(monkeypatch):
    monkeypatch.setattr(worker, "say", lambda **_: None)


@pytest.fixture
def after_the_fetch(monkeypatch):
    """Let something happen once, between the pull of an `init` and its claim."""

    def arrange(act, real=RemoteSync.fetch):
        def fetch(remote_sync):
            real(remote_sync)
            monkeypatch.setattr(RemoteSync, "fetch", real)
            act()

        monkeypatch.setattr(RemoteSync, "fetch", fetch)

    return arrange


def test_edits_merge_with_a_resume_and_with_each_other(store, root, dest, tmp_path):
    trained(root, 2, name="first")
    store.push(dest)
    laptops = [new_store(tmp_path / name) for name in "ab"]
    for laptop, labels in zip(laptops, ({"name": "second"}, {"tags": ["good"]}), strict=True):
        laptop.pull(dest)
        laptop.run("r").edit(**labels, notes=laptop.path.name)
    trained(root, 4)
    for each in (*laptops, store):
        each.push(dest)
    store.pull(dest)
    trained(root, 6)
    assert store.sql("select name, tags, notes from runs").rows() == [("second", ["good"], "b")]
    assert store.sql("select attempt from attempts order by 1").rows() == [(1,), (2,), (3,)]


def test_an_edit_does_not_make_a_rank_pair_with_a_later_job(store, root):
    def start(rank):
        run = opened(root, rank=rank, world_size=2)
        run.register(state={"rank": rank})
        return run

    leader, other = start(0), start(1)
    store.run("r").edit(name="new")
    other.checkpoint(1, all_ranks=True)
    leader.checkpoint(1, all_ranks=True)
    other.checkpoint(2, all_ranks=True)
    leader.finish()
    with start(0) as leader:
        leader.checkpoint(2, all_ranks=True)
    other.finish()
    assert store.sql("select step from checkpoints").rows() == [(1,)]


@pytest.mark.slow
@pytest.mark.parametrize("resume", ["allow", "attach"])
def test_an_attempt_whose_number_another_disk_has_taken_takes_the_next(
    root, tmp_path, after_the_fetch, resume
):
    def evaluate():
        with opened(tmp_path / "evaluator", remote=remote, resume="attach") as run:
            run.log({"first": 1}, step=2)

    trained(remote := tmp_path / "remote", 2)
    after_the_fetch(evaluate)
    with opened(root, remote=remote, resume=resume) as run:
        run.log({"second": 1}, step=2)
    found = runstore.open(remote).sql("select key, attempt from metrics where attempt > 1")
    assert sorted(found.rows()) == [("first", 2), ("second", 3)]
    assert history(root) == history(remote)


@pytest.mark.slow
def test_of_two_machines_that_start_one_run_at_once_the_second_is_refused(
    root, tmp_path, after_the_fetch
):
    remote, first = tmp_path / "remote", []
    after_the_fetch(lambda: first.append(opened(tmp_path / "other", remote=remote)))
    with pytest.raises(StateError, match="is open in this process"):
        opened(root, remote=remote)
    train(first[0], 2).finish()
    assert has_weights(remote, 2)


@pytest.mark.parametrize("compacted", [False, True])
def test_a_resume_pulls_the_best_checkpoint_wherever_its_score_lies(
    store, root, dest, tmp_path, spawn, compacted
):
    job = spawn(id="r", maximize="loss", keep=Keep(last=2))
    job("from tests.remote.support import train; _ = train(run, 6)")
    if compacted:
        store.compact()
    job("_ = train(run, 8)")
    job.kill()
    store.push(dest)
    fetch(new := tmp_path / "new", dest)
    assert has_weights(new, 2)
    assert has_weights(new, 8)
    with pytest.raises(FileNotFoundError, match="left out"):
        has_weights(new, 6)


def test_gc_keeps_the_files_that_a_fenced_attempt_saved(store, root, dest, tmp_path, monkeypatch):
    with monkeypatch.context() as there:
        there.setattr(host, "scope", lambda: "another boot")
        old = train(opened(root), 2)
    (new := new_store(tmp_path / "new")).pull(root)
    monkeypatch.setattr(lease, "LEASE", 0)
    trained(new.path, 4)
    (late := tmp_path / "late.txt").write_text("too late")
    old.save(late)
    old.flush()
    new.pull(root)
    new.gc()
    new.push(dest)
    assert history(dest) == history(new.path)


@pytest.mark.slow
@pytest.mark.parametrize("backlog", ["long", "of two attempts"])
def test_a_push_that_is_cut_never_leaves_a_last_checkpoint_that_was_freed_unsent(
    store, root, tmp_path, monkeypatch, backlog
):
    run = train(opened(root, keep=Keep(best=0)), 2)
    store.push(tmp_path / "dest")
    train(run, 4)
    if backlog == "long":
        monkeypatch.setattr(log_replication, "SEGMENT_BYTES", 500)
    else:
        run.finish()
        run = opened(root, keep=Keep(best=0))
    train(run, 6)
    for after in itertools.count():
        source = shutil.copytree(root, tmp_path / f"source{after}")
        dest = shutil.copytree(tmp_path / "dest", tmp_path / f"dest{after}")
        with dying(after):
            runstore.open(source).push(dest)
        step = runstore.open(dest).run("r").checkpoint().step
        assert has_weights(dest, step)
        if step == 6:
            break


def test_an_import_that_has_grown_apart_in_two_stores_is_a_conflict(store, tmp_path):
    def grow(store, steps):
        (tmp_path / "log.csv").write_text("step,loss\n" + "".join(f"{n},1\n" for n in range(steps)))
        assert store.import_(tmp_path / "log.csv").runs

    grow(store, 2)
    (other := new_store(tmp_path / "other")).pull(store.path)
    grow(other, 4)
    grow(store, 9)
    with pytest.raises(ExistsError, match="different history"):
        other.pull(store.path)


@pytest.mark.parametrize("moment", ["_read_tails", "_report", "_send_history"])
def test_a_takeover_keeps_its_checkpoint_from_the_old_machine_s_last_push(
    store, root, dest, tmp_path, monkeypatch, moment
):
    def old_machine_cuts_in(*arguments, real=getattr(Replicator, moment)):  # noqa: B008
        monkeypatch.setattr(Replicator, moment, real)
        store.push(dest)
        return real(*arguments)

    with monkeypatch.context() as there:
        there.setattr(host, "scope", lambda: "another boot")
        old = train(opened(root, keep=Keep(best=0)), 2)
    store.push(dest)
    monkeypatch.setattr(lease, "LEASE", 0)
    fetch(new := tmp_path / "new", dest)
    train(opened(new), 3)
    for step in (3, 4):
        old.register(state={"w": weights(step)})
        old.checkpoint(step)
    monkeypatch.setattr(Replicator, moment, old_machine_cuts_in)
    with endpoint_at(new) as local, endpoint_at(dest) as remote:
        worker.Pusher(local, remote, "r", Log(0, 2)).push(final=False)
    assert runstore.open(dest).run("r").checkpoint().step == 2
    assert has_weights(dest, 2)
