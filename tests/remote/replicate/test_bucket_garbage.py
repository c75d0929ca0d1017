"""`gc` in a bucket, and freeing in a large one. tests/system has some of these with a real one."""

import os
import sys
import threading

import pytest
from msgspec.structs import replace

import runstore
from runstore import Keep
from runstore.errors import StorageError
from runstore.record.attempt import claim
from runstore.remote.backends import bucket_blobs, endpoints
from runstore.remote.replicate import blob_replication, generation_replication, log_replication
from runstore.remote.sync import worker
from runstore.storage.run_files import Log
from tests.remote.support import backend_of, dying, files, has_weights, history, opened, train
from tests.remote.support import trained as train_and_finish
from tests.support import blob_files, flip, wait_until

pytestmark = pytest.mark.slow


def sizes(bucket):
    listed = {top: backend_of(bucket).list(top) for top in ("runs", "blobs/state", "blobs/values")}
    own = {(top, name): file.size for top in listed for name, file in listed[top].items()}
    return {key: size for key, size in own.items() if not key[1].endswith(".fate")}


def is_whole(bucket, step, run_id="r"):
    picture = runstore.open(bucket).run(run_id).load("picture", step)
    return has_weights(bucket, step, run_id) and picture.getpixel((0, 0)) == step


@pytest.fixture
def deleted(store, root, bucket):
    """The run `r`, which is deleted in both stores."""
    train_and_finish(root, 2)
    store.push(bucket)
    store.delete("r")
    store.push(bucket)


def test_gc_removes_exactly_what_its_dry_run_says(store, root, bucket):
    train_and_finish(root, 4)
    train_and_finish(root, 2, "twin")
    store.push(bucket)
    store.delete("r")
    store.push(bucket)
    remote, before = runstore.open(bucket), sizes(bucket)
    planned = remote.gc(dry_run=True)
    assert (sizes(bucket), endpoints.check_marker(backend_of(bucket))) == (before, 1)
    assert remote.gc() == planned
    gone = before.keys() - sizes(bucket).keys()
    assert (planned.files, planned.bytes) == (len(gone), sum(before[key] for key in gone))
    assert (planned.runs, endpoints.check_marker(backend_of(bucket))) == (("r",), 2)
    store.gc()
    for area in ("state", "values"):
        left = {name.partition("/")[2] for name in files(bucket, f"blobs/{area}")}
        assert left == {path.name for path in blob_files(root, area)}
    assert is_whole(bucket, 2, "twin")
    assert (store.push(bucket).files, remote.gc().files) == (0, 0)


def test_a_purged_run_comes_back_from_a_store_that_has_it(store, root, bucket, deleted):
    assert runstore.open(bucket).gc().runs == ("r",)
    store.undelete("r")
    store.push(bucket)
    assert history(bucket) == history(root)
    assert is_whole(bucket, 2)


def test_an_undelete_that_comes_just_before_the_purge_wins(store, bucket, deleted, before):
    before(generation_replication, "publish", lambda: (store.undelete("r"), store.push(bucket)))
    assert runstore.open(bucket).gc().files == 0
    assert is_whole(bucket, 2)


def test_a_push_does_not_bring_back_a_run_that_was_purged_under_it(store, root, bucket, before):
    run = train(opened(root), 2)
    store.push(bucket)
    run.finish()
    opened(root, resume="overwrite").finish()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runstore.storage.log.lease.LEASE", 0)
        patch.setattr("runstore.storage.host.scope", lambda: "another host")
        store.push(bucket)
        store.undelete("r", replace=True)
        before(log_replication.Writer, "send_commit", runstore.open(bucket).gc)
        with pytest.raises(StorageError, match="gc is removing it"):
            store.push(bucket)
    runstore.open(bucket).gc()
    store.push(bucket)
    assert is_whole(bucket, 2)


def test_a_push_waits_for_a_slow_gc_before_it_undoes_the_purge(store, bucket, deleted, monkeypatch):
    store.undelete("r")
    push, waiting = threading.Thread(target=store.push, args=[bucket]), threading.Event()

    def slowly(backend, area, hashes, choose, removed, real=bucket_blobs.remove_under_notice):
        def then_others_act():
            keys = choose()
            monkeypatch.setattr(bucket_blobs, "remove_under_notice", real)
            runstore.open(bucket).gc()
            monkeypatch.setattr(type(backend), "touch", lambda *_: waiting.set())
            push.start()
            wait_until(lambda: waiting.is_set() or not push.is_alive())
            return keys

        return real(backend, area, hashes, then_others_act, removed)

    monkeypatch.setattr(bucket_blobs, "remove_under_notice", slowly)
    runstore.open(bucket).gc()
    push.join()
    assert is_whole(bucket, 2)


def test_gc_spares_what_a_push_has_found_or_sent_ahead_of_its_history(root, store, bucket, before):
    train_and_finish(root, 2)
    store.push(bucket)
    store.delete("r")
    store.push(bucket)
    train_and_finish(root, 4, "twin")
    before(log_replication.Writer, "send_commit", runstore.open(bucket).gc)
    store.push(bucket)
    assert files(bucket) == ["f2.fate"]
    assert is_whole(bucket, 2, "twin")
    assert is_whole(bucket, 4, "twin")


def test_gc_removes_what_a_dead_push_has_left_once_its_pins_lapse(
    store, root, bucket, tmp_path, before, monkeypatch
):
    train_and_finish(root, 2)
    before(log_replication.Writer, "send_commit", sys.exit)
    monkeypatch.setattr(bucket_blobs.BucketBlobWriter, "release", lambda _: None)
    with pytest.raises(SystemExit):
        store.push(bucket)
    assert runstore.open(bucket).gc().files == 0
    for pin in tmp_path.glob("bucket/runs/r/*.pin"):
        os.utime(pin, (0, 0))
    assert runstore.open(bucket).gc().files
    assert not sizes(bucket)


def test_gc_frees_the_dropped_checkpoints_that_a_push_has_left(store, root, bucket, monkeypatch):
    run = train(opened(root, keep=Keep(best=0)), 2)
    store.push(bucket)
    train(run, 4)
    monkeypatch.setattr(blob_replication, "free", lambda endpoint, run_ids: False)
    store.push(bucket)
    assert runstore.open(bucket).gc().bytes > 1 << 19
    assert len(files(bucket, "blobs/state")) == len(blob_files(root))
    assert not [name for name in files(bucket) if name.endswith(".unfreed")]
    assert is_whole(bucket, 4)


def test_a_gc_that_is_killed_is_finished_by_the_next(bucket, deleted, monkeypatch):
    for after in (8, 12, 16):
        with dying(after):
            runstore.open(bucket).gc()
    runstore.open(bucket).gc()
    assert all(name.endswith(".notice") or ".draft-" in name for _, name in sizes(bucket))


def test_an_unreadable_run_keeps_every_blob(root, store, bucket, deleted, tmp_path):
    train_and_finish(root, 4, "damaged")
    store.push(bucket)
    flip(next(tmp_path.glob("bucket/runs/damaged/*.values.parquet")), 50)
    values = files(bucket, "blobs/values")
    with pytest.warns(runstore.RunstoreWarning, match=f"no blob of logged values.*{bucket}"):
        assert runstore.open(bucket).gc().runs == ("r",)
    assert files(bucket, "blobs/values") == values


def test_values_stay_beside_a_sync_of_the_first_release(root, store, bucket, deleted, monkeypatch):
    started = claim.Started
    monkeypatch.setattr(
        claim, "Started", lambda *a, **k: replace(started(*a, **k), flags_changes=False)
    )
    opened(root, "old")
    store.push(bucket)
    with pytest.warns(runstore.RunstoreWarning, match="may still be sending run 'old'"):
        runstore.open(bucket).gc()
    assert files(bucket, "blobs/values")
    assert endpoints.check_marker(backend_of(bucket)) == 1


def test_a_bucket_that_is_too_slow_for_a_notice_is_an_error(bucket, deleted, monkeypatch):
    monkeypatch.setattr(bucket_blobs, "ACTING", -1)
    with pytest.raises(StorageError, match="answers too slowly"):
        runstore.open(bucket).gc()


def test_a_sync_indexes_a_large_bucket_bit_by_bit_and_then_reads_few_runs(
    root, tmp_path, bucket, all_stores_large, monkeypatch
):
    others = tmp_path / "others"
    for run_id in "abc":
        opened(others, run_id).finish()
    runstore.open(others).push(bucket)
    monkeypatch.setattr(worker, "INDEX_LIMIT", 2)
    monkeypatch.setattr(worker, "say", lambda **message: None)
    run, asked = train(opened(root, keep=Keep(best=0)), 2), []

    def chunks():
        return sum(
            size > 1 << 19 for size in bucket_blobs.stored_in(backend_of(bucket), "state").values()
        )

    with endpoints.endpoint_at(root) as local, endpoints.endpoint_at(bucket) as remote:
        pusher = worker.Pusher(local, remote, "r", Log(0, 1))
        pusher.push(final=True)
        train(run, 4)
        for expected in (2, 1):
            pusher.push(final=True)
            assert chunks() == expected
        train_and_finish(others, 6, "twin", keep=Keep(best=0))
        train(run, 6)
        pusher.push(final=True)
        runstore.open(others).push(bucket, runs="twin")
        listed = remote.backend.list
        monkeypatch.setattr(remote.backend, "list", lambda *at: asked.append(at[0]) or listed(*at))
        for step in (8, 10):
            train(run, step)
            pusher.push(final=True)
    assert {folder for folder in asked if folder.startswith("runs")} == {"runs/r", "runs/twin"}
    assert chunks() == 2
    assert has_weights(bucket, 6, "twin")
