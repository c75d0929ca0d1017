"""Copies beside the writers and collectors of either store."""

import os
import sys
import threading

import pytest

import runstore
from runstore import Keep
from runstore.errors import ExistsError
from runstore.remote.backends import bucket_blobs, endpoints
from runstore.remote.replicate import blob_replication, log_replication
from tests.remote.support import (
    backend_of,
    files,
    has_weights,
    history,
    new_store,
    opened,
    train,
    trained,
)
from tests.support import blob_files, wait_until


def test_gc_at_the_destination_spares_what_is_ahead_of_its_commit(store, root, tmp_path, before):
    trained(root)
    dest = new_store(tmp_path / "dest")
    before(
        log_replication.Writer, "_create", lambda: (dest.gc(), dest.compact(), history(dest.path))
    )
    store.push(dest.path)
    assert dest.verify() == []
    assert has_weights(dest.path, 4)


def test_the_pin_of_a_dead_copy_lapses(store, root, tmp_path, before, monkeypatch):
    trained(root)
    dest = new_store(tmp_path / "dest")
    before(log_replication.Writer, "_create", sys.exit)
    monkeypatch.setattr("runstore.storage.pins.BlobWriter.release", lambda _: None)
    with pytest.raises(SystemExit):
        store.push(dest.path)
    assert dest.gc().files == 0
    for pin in dest.path.glob("runs/r/*.pin"):
        os.utime(pin, (0, 0))
    dest.gc()
    assert not blob_files(dest.path)


def test_a_compaction_at_the_destination_may_take_the_number(store, root, tmp_path, before):
    run, dest = train(opened(root), 2), new_store(tmp_path / "dest")
    store.push(dest.path)
    train(run, 4).finish()
    before(log_replication.Writer, "_create", dest.compact)
    store.push(dest.path)
    assert history(dest.path) == history(root)
    assert dest.verify() == []


def test_the_source_may_be_compacted_in_mid_push(store, root, dest, before):
    run = train(opened(root), 2)
    before(log_replication, "behind", lambda: train(run, 4).finish())
    store.push(dest)
    assert history(dest) == history(root)


def test_a_checkpoint_that_is_being_sent_outlasts_keep_and_is_then_freed(store, root, dest, before):
    run = train(opened(root, keep=Keep(best=0)), 2)
    before(blob_replication.BlobReplicator, "send", lambda: train(run, 4).finish())
    store.push(dest)
    assert has_weights(dest, 2)
    assert store.gc().files == 0


def test_a_pull_goes_on_to_the_next_checkpoint_if_keep_frees_one(root, tmp_path, before):
    run, other = train(opened(root, keep=Keep(best=0)), 2), new_store(tmp_path / "other")
    before(blob_replication.BlobReplicator, "send", lambda: train(run, 4).finish())
    other.pull(root)
    assert has_weights(other.path, 4)


def test_a_deletion_gives_way_to_a_writer_that_starts_meanwhile(store, root, tmp_path, before):
    trained(root, 2)
    store.push(dest := tmp_path / "dest")
    store.delete("r")
    before(type(backend_of(dest)), "create", lambda: opened(dest))
    with pytest.raises(ExistsError, match="newer events"):
        store.push(dest)
    assert runstore.open(dest).run("r").status == "running"


def test_a_collector_spares_the_blobs_that_a_push_has_found_in_the_bucket(
    store, root, bucket, tmp_path, before
):
    run = train(opened(root, keep=Keep(best=0)), 2)
    store.push(bucket)
    train(run, 4)
    trained(tmp_path / "twin", 2, "twin")
    before(log_replication.Writer, "send_commit", lambda: store.push(bucket))
    runstore.open(tmp_path / "twin").push(bucket)
    assert has_weights(bucket, 2, "twin")


def test_a_push_waits_for_a_collector_that_has_missed_its_pin(
    store, root, bucket, tmp_path, before, monkeypatch
):
    run = train(opened(root, keep=Keep(best=0)), 2)
    store.push(bucket)
    train(run, 4)
    trained(tmp_path / "twin", 2, "twin")
    twin = threading.Thread(target=runstore.open(tmp_path / "twin").push, args=[bucket])
    waiting = threading.Event()

    def sweep(backend, chunks, manifests, needed, real=bucket_blobs.sweep):
        def then_a_push_begins(digests):
            found = needed(digests)
            if files(bucket, "blobs/state/trash"):
                before(type(backend), "touch", waiting.set)
                twin.start()
                wait_until(lambda: waiting.is_set() or not twin.is_alive())
            return found

        return real(backend, chunks, manifests, then_a_push_begins)

    monkeypatch.setattr(endpoints.bucket_blobs, "sweep", sweep)
    store.push(bucket)
    twin.join()
    assert has_weights(bucket, 2, "twin")


def test_the_notice_of_a_dead_collector_lapses(store, root, bucket, monkeypatch):
    trained(root, 2)
    digests = "\n".join(path.name for path in blob_files(root))
    backend_of(bucket).put("blobs/state/trash/0.notice", digests.encode())
    monkeypatch.setattr(bucket_blobs, "NOTICE_LEASE", 0)
    store.push(bucket)
    assert not files(bucket, "blobs/state/trash")
