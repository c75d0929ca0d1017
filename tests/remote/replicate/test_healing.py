"""Copies between stores of which one has damaged blobs."""

import pytest

import runstore
from runstore import RunstoreWarning
from runstore.errors import DamageError
from runstore.remote.backends import bucket_blobs
from runstore.remote.backends.endpoints import endpoint_at
from runstore.remote.sync import worker
from runstore.storage.run_files import Log
from tests.remote.support import has_weights, new_store, opened, trained
from tests.support import blob_of, flip, weights


def test_a_pull_that_names_a_run_replaces_its_damaged_blobs(store, root, dest):
    trained(root)
    store.push(dest)
    assert store.pull(dest, runs="r").files == 0
    flip(blob_of(root, weights(2)), 100)
    values = list(root.glob("blobs/values/*/*"))
    for path in values:
        flip(path, 14)
    assert store.pull(dest, runs="r").files == 1 + len(values)
    assert store.verify() == []
    assert not list(root.glob("runs/r/*.omitted"))


def test_a_new_checkpoint_does_not_inherit_a_damaged_chunk_in_a_bucket(
    store, root, bucket, tmp_path
):
    trained(root, 2)
    store.push(bucket)
    flip(blob_of(tmp_path / "bucket", weights(2)), 100)
    trained(root, 2, "twin")
    store.push(bucket)
    assert has_weights(bucket, 2, "twin")


def test_a_sync_reads_frozen_weights_back_only_now_and_then(root, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "say", lambda **_: None)
    chunk = blob_of(tmp_path / "bucket", weights(1))
    with opened(root) as run, endpoint_at(root) as local, endpoint_at(bucket) as remote:
        run.register(state=(state := {"w": weights(1)}))
        pusher = worker.Pusher(local, remote, "r", Log(0, 1))

        def save(step):
            state["head"] = weights(100 + step)
            run.checkpoint(step)
            pusher.push(final=False)
            return chunk.read_bytes()

        valid = save(1)
        save(2)
        flip(chunk, 100)
        assert save(3) != valid
        monkeypatch.setattr(bucket_blobs, "TRUST", 0)
        assert save(4) == valid


@pytest.mark.parametrize("area", ["state", "values"])
def test_a_loss_that_is_on_record_is_only_a_warning(store, root, dest, tmp_path, area):
    trained(root)
    for path in root.glob("blobs/values/*/*") if area == "values" else [blob_of(root, weights(2))]:
        flip(path, 14)
    with pytest.raises(DamageError, match="was copied, but"):
        store.push(tmp_path / "early")
    assert all(problem.repaired for problem in store.verify(repair=True))
    with pytest.warns(RunstoreWarning, match="'r' has damage on record.*cannot be loaded"):
        store.push(dest)
    with pytest.warns(RunstoreWarning, match="'r' has damage on record"):
        (other := new_store(tmp_path / "other")).pull(dest)
    assert (store.push(dest).files, other.pull(dest).files) == (0, 0)
    assert all(problem.repaired for problem in other.verify())
    with pytest.warns(RunstoreWarning, match="cannot be loaded"):
        assert has_weights(other.path, 4)


def test_a_damaged_checkpoint_does_not_cost_a_copy_its_only_valid_one(init, store, root, tmp_path):
    (run := init(keep=runstore.Keep())).register(state=(state := {"w": weights(1)}))
    run.checkpoint(1)
    store.push(tmp_path / "backup")
    state["w"] = weights(2)
    run.checkpoint(2)
    flip(blob_of(root, weights(2)), 99)
    with pytest.raises(OSError, match="without a checkpoint that loads"):
        store.push(tmp_path / "backup")
    backup = runstore.open(tmp_path / "backup").run("r")
    assert (backup.checkpoint().load()["state"]["w"] == weights(1)).all()
    state["w"] = weights(3)
    run.checkpoint(3)
    store.push(tmp_path / "backup")
    assert backup.checkpoint().step == 3
