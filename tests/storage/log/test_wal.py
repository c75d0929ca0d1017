import errno
import os
import threading

import pytest

import runstore
from runstore.storage import fs
from runstore.storage.log import background_sync, lease, wal
from tests.support import curve, wait_until


def full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_the_log_is_synced_in_the_background_and_never_by_log(run, monkeypatch):
    syncers = []
    monkeypatch.setattr(fs, "sync", lambda fd: syncers.append(threading.current_thread()))
    run.log({"x": 1})
    wait_until(lambda: syncers)
    assert threading.current_thread() not in syncers


def test_flush_syncs_before_it_returns(init, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    run, sizes = init(), []
    monkeypatch.setattr(fs, "sync", lambda fd: sizes.append(os.fstat(fd).st_size))
    run.log({"x": 1})
    run.flush()
    assert sizes == [run._recorder._writer.segment.path.stat().st_size]


@pytest.mark.slow
def test_events_wait_out_a_full_disk_and_nothing_claims_success_meanwhile(run, monkeypatch):
    run.log({"x": 0})
    run.flush()
    with monkeypatch.context() as patch:
        patch.setattr(fs, "write", full)
        with pytest.warns(runstore.RunstoreWarning, match="No space left"):
            run.log({"x": 1})
        run.log({"x": 2})
        with pytest.raises(OSError, match="2 events are not saved") as raised:
            run.flush()
        assert isinstance(raised.value, runstore.Error)
        with pytest.raises(OSError, match="No space left"):
            run.checkpoint()
        with pytest.raises(OSError, match="3 events are not saved"):
            run.finish()
    run.finish()
    assert curve("x") == [(0, 0), (1, 1), (2, 2)]
    assert runstore.open().run("r").status == "finished"


def test_a_half_written_event_is_written_anew_without_being_asked(run, monkeypatch):
    def half(fd, data):
        monkeypatch.setattr(fs, "write", full)
        return os.write(fd, data[: len(data) // 2])

    run.log({"x": 0})
    run.flush()
    monkeypatch.setattr(fs, "write", half)
    with pytest.warns(runstore.RunstoreWarning):
        run.log({"x": 1})
    monkeypatch.setattr(fs, "write", os.write)
    wait_until(lambda: len(curve("x")) == 2)
    run.log({"x": 2})
    assert curve("x") == [(0, 0), (1, 1), (2, 2)]


def test_what_is_held_for_a_full_disk_is_bounded(run, monkeypatch):
    monkeypatch.setattr(wal, "MAX_HELD_BYTES", 1000)
    monkeypatch.setattr(fs, "write", full)
    with pytest.warns(runstore.RunstoreWarning):
        run.log({"text": "x" * 2000})
    with pytest.raises(OSError, match="no more can be held"):
        run.log({"x": 1})


@pytest.mark.parametrize("compact_first", [False, True])
def test_after_a_failed_fsync_the_unsynced_events_are_written_anew(
    init, store, monkeypatch, compact_first
):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    run = init()
    durable = run._recorder._writer.segment.path.stat().st_size
    for step in range(3):
        run.log({"x": step})
    if compact_first:
        store.compact()

    def lose_the_pages(fd):
        monkeypatch.setattr(fs, "sync", os.fsync)
        os.ftruncate(fd, durable)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(fs, "sync", lose_the_pages)
    run.flush()
    run.log({"x": 3})
    assert curve("x") == [(step, step) for step in range(4)]


def test_full_segments_are_compacted_by_another_process_while_the_run_goes_on(
    init, root, monkeypatch
):
    monkeypatch.setattr(wal, "SEGMENT_BYTES", 2000)
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 0.01)
    run = init()
    for step in range(100):
        run.log({"x": step})
    wait_until(lambda: not (root / "runs/r/g1-r0-a1-s0.wal").exists())
    assert list(root.glob("runs/r/*.metrics.parquet"))
    run.log({"x": 100})
    run.finish()
    assert curve("x") == [(step, step) for step in range(101)]
    assert not list(root.glob("runs/r/*.wal"))


def test_a_segment_that_cannot_be_rolled_over_keeps_taking_events(run, monkeypatch):
    writer = run._recorder._writer
    run.log({"x": 0})
    run.flush()
    monkeypatch.setattr(fs, "create", full)
    with pytest.raises(OSError, match="No space left"):
        writer._replace(writer.segment)
    run.log({"x": 1})
    assert curve("x") == [(0, 0), (1, 1)]


def test_a_roll_over_that_fails_after_its_rename_is_taken_up_again(init, store, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    run = init()
    writer = run._recorder._writer
    run.log({"x": 0})
    with monkeypatch.context() as patch:
        patch.setattr(fs, "sync_folder", full)
        with pytest.raises(OSError, match="No space left"):
            writer._replace(writer.segment)
    store.compact()  # removes the segment that the writer still has open
    with pytest.warns(runstore.RunstoreWarning):
        run.log({"x": 1})
    run.finish()
    assert curve("x") == [(0, 0), (1, 1)]


def test_a_handler_that_interrupts_a_rewrite_loses_nothing(init, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    run = init()

    def interrupted(source, target):
        monkeypatch.setattr(fs, "rename", os.replace)
        with pytest.warns(runstore.RunstoreWarning):
            run.log({"x": 1})
        with pytest.raises(OSError, match="not saved"):
            run.flush()
        os.replace(source, target)

    run.log({"x": 0})
    run._recorder._writer.segment.error = OSError("a fault")
    monkeypatch.setattr(fs, "rename", interrupted)
    run.flush()
    run.finish()
    assert curve("x") == [(0, 0), (1, 1)]


def test_the_heartbeat_goes_on_while_the_disk_is_full(init, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 0.01)
    monkeypatch.setattr(lease, "HEARTBEAT", 0.01)
    run, touches = init(), []
    monkeypatch.setattr(fs, "write", full)
    with pytest.warns(runstore.RunstoreWarning):
        run.log({"x": 0})
    monkeypatch.setattr(fs, "touch", touches.append)
    wait_until(lambda: len(touches) > 2)


def test_what_a_killed_attempt_left_in_the_kernel_is_synced_by_the_next(
    spawn, init, root, monkeypatch
):
    spawn(id="r").kill()
    synced = []
    monkeypatch.setattr(fs, "sync", lambda fd: synced.append(os.fstat(fd).st_ino))
    init()
    assert (root / "runs/r/g1-r0-a1-s0.wal").stat().st_ino in synced


def test_finish_succeeds_when_another_compaction_beats_it_to_the_log(run, store, monkeypatch):
    seal = wal.LogWriter.seal
    monkeypatch.setattr(wal.LogWriter, "seal", lambda *a: (seal(*a), store.compact()))
    run.finish()
    assert store.run("r").status == "finished"


def test_a_removed_log_stops_the_run_loudly(run, root):
    (root / "runs/r/g1-r0-a1-s0.wal").unlink()
    with pytest.raises(RuntimeError, match="log was removed"):
        run.flush()
