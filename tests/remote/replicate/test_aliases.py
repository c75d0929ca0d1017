"""Aliases travel with their checkpoints, and each alias of a store loads from that store."""

import itertools
import shutil

import pytest

import runstore
from runstore import Keep, RunstoreWarning
from runstore.errors import DamageError, ExistsError, NotFoundError, StateError
from runstore.remote.backends.bucket_blobs import key_of
from runstore.remote.replicate.blob_replication import BlobReplicator
from tests.history.checkpoints.test_aliases import loads, moves
from tests.history.format.test_store_log import file_of, ruin
from tests.remote.support import backend_of, dying, new_store, opened, train, trained
from tests.support import blob_of, flip, weights


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


def point(store, name, step, run="r"):
    store.run(run).checkpoint(step).alias(name)


def current(where):
    """The step of each alias, once it has been seen to load."""
    store = runstore.open(where)
    steps = dict(store.sql("select name, step from aliases where is_current").rows())
    assert all(loads(store, name, step) for name, step in steps.items())
    return steps


def has_blob(where, step):
    return backend_of(where).has(key_of("state", blob_of(runstore.open().path, weights(step)).name))


def test_an_alias_travels_without_its_run_and_what_it_leaves_is_freed(root, store, dest, tmp_path):
    trained(root, 6)
    for name, step in [("release", 2), ("release", 4), ("other", 6)]:
        point(store, name, step)
    store.delete("r")
    store.gc()
    assert store.push(dest).runs == ()
    assert store.push(dest).files == 0
    assert (current(dest), moves(runstore.open(dest))) == ({"release": 4, "other": 6}, moves(store))
    assert backend_of(dest).get("runstore.json").data == b'{"format":2}\n'
    store.unalias("release")
    store.push(dest)
    assert (has_blob(dest, 4), has_blob(dest, 6)) == (False, True)
    (third := new_store(tmp_path / "third")).pull(dest)
    assert (current(third.path), moves(third), third.verify()) == ({"other": 6}, moves(store), [])


def test_the_destination_keeps_what_its_own_alias_points_to(root, store, dest, tmp_path):
    trained(root, 2, keep=Keep(best=0))
    store.push(dest)
    (laptop := new_store(tmp_path / "laptop")).pull(dest)
    point(laptop, "release", 2)
    laptop.push(dest)
    trained(root, 4, keep=Keep(best=0))
    store.push(dest)
    assert runstore.open(dest).sql("from checkpoints")["step"].to_list() == [4]
    assert (has_blob(root, 2), has_blob(dest, 2)) == (False, True)
    store.pull(dest)
    assert current(root) == current(dest) == {"release": 2}


def test_a_bucket_is_read_by_alias_and_forked_but_not_changed(root, store, bucket, init):
    trained(root)
    point(store, "release", 2)
    store.push(bucket)
    released = (there := runstore.open(bucket)).checkpoint("release")
    assert loads(there, "release", 2)
    assert not list(there.path.glob("runs/*/*"))
    for change in (lambda: released.alias("other"), lambda: there.unalias("release")):
        with pytest.raises(StateError, match="read-only"):
            change()
    with init(id="fork", fork=released):
        assert store.run("fork").checkpoint().step == 2
    point(store, "release", 4)
    store.push(bucket)
    assert loads(there, "release", 4)


def test_with_some_runs_only_their_aliases_travel(root, store, dest):
    trained(root, 2)
    trained(root, 4, "s")
    for name, step, run in [("mine", 2, "r"), ("shared", 2, "r"), ("theirs", 4, "s")]:
        point(store, name, step, run)
    store.push(dest, runs="r")
    assert current(dest) == {"mine": 2, "shared": 2}
    point(store, "shared", 4, "s")
    store.unalias("mine")
    store.push(dest, runs="s")
    assert current(dest) == {"mine": 2, "shared": 4, "theirs": 4}
    store.push(dest, runs="r")
    assert moves(runstore.open(dest)) == moves(store)


@pytest.mark.slow
def test_without_checkpoints_only_those_travel_that_need_none(root, store, dest, capsys):
    trained(root, 2)
    store.push(dest)
    trained(root, 4)
    for name, step in [("old", 2), ("new", 4)]:
        point(store, name, step)
    store.push(dest, checkpoints=False)
    assert "the alias 'new' is not copied" in capsys.readouterr().err
    assert (current(dest), has_blob(dest, 4)) == ({"old": 2}, False)
    store.push(dest)
    assert current(dest) == {"old": 2, "new": 4}


def test_the_alias_of_a_run_in_conflict_stays_behind(root, store, tmp_path):
    trained(root, 2)
    trained(dest := tmp_path / "dest", 4)
    point(store, "release", 2)
    with pytest.raises(ExistsError, match="run 'r' was not copied"):
        store.push(dest)
    assert current(dest) == {}


def test_a_copy_that_moves_an_alias_says_so(root, store, tmp_path, capsys):
    trained(root, 4)
    for step in (2, 4):
        point(store, "release", step)
        store.push(tmp_path / "dest")
    assert capsys.readouterr().err.count("the alias 'release' now points to step 4 of run 'r'") == 1


@pytest.mark.parametrize("first", ["push", "pull"])
def test_stores_agree_and_a_later_move_that_loses_is_told(root, store, tmp_path, first):
    trained(root, 6)
    (other := new_store(tmp_path / "other")).pull(root)
    for step in (2, 4):
        point(other, "release", step)
    point(store, "release", 6)
    with pytest.warns(RunstoreWarning, match=f"both stores. The move in {other.path} counts"):
        getattr(store, first)(other.path)
    getattr(other, first)(root)
    assert moves(store) == moves(other)
    assert current(root) == {"release": 4}
    point(store, "release", 6)
    store.push(other.path)
    assert current(other.path) == {"release": 6}


def test_a_move_after_a_pull_overrules_even_the_moves_that_were_left_out(root, store, tmp_path):
    trained(root, 2)
    trained(root, 4, "s")
    for _ in range(3):
        point(store, "release", 4, "s")
    (laptop := new_store(tmp_path / "laptop")).pull(root, runs="r")
    point(laptop, "release", 2)
    laptop.push(root)
    assert current(root) == {"release": 2}


@pytest.mark.slow
def test_a_copy_that_breaks_off_leaves_an_alias_that_loads(root, store, tmp_path):
    trained(root, 6)
    point(store, "release", 2)
    store.delete("r")
    store.push(start := tmp_path / "start")
    store.undelete("r")
    for step in (4, 6):
        point(store, "release", step)
    store.delete("r")
    seen = set()
    for changes in itertools.count():
        dest = shutil.copytree(start, tmp_path / str(changes))
        with dying(changes):
            store.push(dest)
        seen.add(current(dest)["release"])
        is_whole = moves(runstore.open(dest)) == moves(store)
        store.push(dest)
        assert moves(runstore.open(dest)) == moves(store)
        if is_whole:
            break
    assert seen == {2, 6}


def test_an_alias_that_moves_during_the_copy_is_sent_as_it_is_then(root, store, dest, monkeypatch):
    trained(root)
    point(store, "release", 2)
    point(store, "next", 4)
    store.delete("r")
    send = BlobReplicator.send

    def move_first(*arguments):
        if store.checkpoint("release").step == 2:
            store.checkpoint("next").alias("release")
            store.gc()
        send(*arguments)

    monkeypatch.setattr(BlobReplicator, "send", move_first)
    store.push(dest)
    assert current(dest) == {"release": 4, "next": 4}


@pytest.mark.parametrize("what", ["move", "blob"])
def test_damage_is_not_copied_and_a_pull_mends_it(root, store, tmp_path, what):
    trained(root)
    for step in (2, 4):
        point(store, "release", step)
    store.push(backup := tmp_path / "backup")
    for where in (root, backup):
        runstore.open(where).delete("r")
    ruin(file_of(root, 2)) if what == "move" else flip(blob_of(root, weights(4)), 100)
    with pytest.raises(DamageError, match=r"was not copied.* is damaged"):
        store.push(dest := tmp_path / "dest")
    with pytest.raises(NotFoundError, match="no alias"):
        runstore.open(dest).checkpoint("release")
    store.verify(repair=True)
    store.gc()
    store.pull(backup, runs="r" if what == "blob" else None)
    assert (current(root), store.verify()) == ({"release": 4}, [])


@pytest.mark.slow
def test_a_remote_sync_sends_moves_and_a_new_machine_can_overrule_them(root, remote, tmp_path):
    for disk, steps in [(root, (2, 4, 6)), (tmp_path / "new", (8,))]:
        with opened(disk, remote=remote, keep=Keep(best=0)) as run:
            run.register(state=(state := {"w": weights(0)}))
            run.restore()
            for step in steps:
                state["w"] = weights(step)
                run.checkpoint(step)
                point(runstore.open(disk), "latest", step)
        assert current(remote) == {"latest": steps[-1]}
    assert [step for _, _, step, _ in moves(runstore.open(remote))] == [2, 4, 6, 8]
    assert not has_blob(remote, 6)


PUSH = """
from runstore.remote.replicate import transfer
while not (root.parent / "stop").exists():
    transfer.push(root, dest, None, True)
"""
COLLECT = """
while not (root.parent / "stop").exists():
    runstore.open(dest).gc()
"""


@pytest.mark.slow
def test_pushes_race_with_moves_and_with_collectors_at_both_ends(root, store, spawn, tmp_path):
    run = train(opened(root, keep=Keep(best=0)), 2)
    point(store, "release", 2)
    store.push(dest := tmp_path / "dest")
    others = [spawn() for _ in range(3)]
    for process, source in zip(others, (PUSH, PUSH, COLLECT), strict=True):
        process.start(source, dest=dest)
    there, seen = runstore.open(dest), set()
    run.register(state=(state := {}))
    for step in itertools.count(3):
        state["w"] = weights(step)
        run.checkpoint(step)
        point(store, "release", step)
        try:
            released = there.checkpoint("release")
            assert (released.load()["state"]["w"] == weights(released.step)).all()
        except NotFoundError:  # it may be freed, but only once the alias has left it
            assert there.checkpoint("release").step > released.step
        seen.add(released.step)
        if len(seen) > 4 or any(process.is_done() for process in others):
            break
    (root.parent / "stop").touch()
    for process in others:
        process.result()
    store.push(dest)
    assert (current(dest), moves(there), there.verify()) == ({"release": step}, moves(store), [])
