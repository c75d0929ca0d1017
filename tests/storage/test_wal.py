import errno
import os
import threading

import pytest

import runstore
from runstore.storage import fs, wal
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
    monkeypatch.setattr(wal, "SYNC_INTERVAL", 1000)
    run, sizes = init(), []
    monkeypatch.setattr(fs, "sync", lambda fd: sizes.append(os.fstat(fd).st_size))
    run.log({"x": 1})
    run.flush()
    assert sizes == [run._recorder._writer._segment.path.stat().st_size]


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
    monkeypatch.setattr(wal, "SYNC_INTERVAL", 1000)
    run = init()
    durable = run._recorder._writer._segment.path.stat().st_size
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
    monkeypatch.setattr(wal, "SYNC_INTERVAL", 0.01)
    run = init()
    for step in range(100):
        run.log({"x": step})
    wait_until(lambda: not (root / "runs/r/g1-r0-a1-s0.wal").exists())
    assert list(root.glob("runs/r/*.metrics.parquet"))
    run.log({"x": 100})
    run.finish()
    assert curve("x") == [(step, step) for step in range(101)]
    assert not list(root.glob("runs/r/*.wal"))


def test_a_removed_log_stops_the_run_loudly(run, root):
    (root / "runs/r/g1-r0-a1-s0.wal").unlink()
    with pytest.raises(RuntimeError, match="log was removed"):
        run.flush()
