"""What other file systems do, simulated. tests/system has NFS, rclone and exFAT themselves."""

import errno
import io
import os
import time
from pathlib import Path

import pytest

import runstore
from runstore import events
from runstore.history.state.reader import RunReader
from runstore.storage import fs, host, layout, quarantine, regular, run_files
from runstore.storage.log import frames, lease, wal
from tests.fuzz import forge
from tests.support import curve, wait_until


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


class TestWithoutHardLinks:
    @pytest.fixture(autouse=True)
    def no_links(self, monkeypatch):
        monkeypatch.setattr(fs, "link", failing(errno.EPERM))

    @pytest.mark.parametrize("number", [errno.EPERM, errno.EIO])
    def test_a_reader_never_meets_an_empty_file(self, init, root, monkeypatch, number):
        def slow_rename(source, target):
            assert not target.exists() or target.stat().st_size
            runstore.open(root).runs()  # which would warn of damage
            os.replace(source, target)

        monkeypatch.setattr(fs, "link", failing(number))
        monkeypatch.setattr(fs, "rename", slow_rename)
        for value in (1, 2):
            with init() as run:
                run.log({"x": value})
        store = runstore.open(root)
        store.delete("r")
        store.undelete("r")
        assert curve("x") == [(0, 1), (1, 2)]
        assert not list(root.rglob(".draft-*"))

    def test_a_kill_before_the_rename_of_a_commit_holds_nobody_up(self, spawn, store, root):
        writer = spawn(id="r")
        writer.start("""
            import os
            from runstore.storage import fs
            def no_link(source, target):
                raise OSError(1, "Operation not permitted")
            def rename(source, target):
                if target.suffix == ".commit":
                    os.kill(os.getpid(), 9)
                os.replace(source, target)
            fs.link, fs.rename = no_link, rename
            run.log({"x": 1})
            run.finish()
        """)
        with pytest.raises(EOFError):
            writer.result()
        assert (store.verify(), curve("x")) == ([], [(0, 1)])
        assert store.compact()
        assert not list(root.rglob(".draft-*"))

    def test_one_who_stalls_before_its_rename_does_not_replace_the_winner(self, root, monkeypatch):
        def stalling(source, target):
            if target == path:
                monkeypatch.setattr(fs, "rename", os.replace)
                fs.publish(path, [b"quick"], exclusive=True)
            os.replace(source, target)

        path = root / "file"
        monkeypatch.setattr(fs, "rename", stalling)
        with pytest.raises(FileExistsError):
            fs.publish(path, [b"slow"], exclusive=True)
        assert [file.read_bytes() for file in root.iterdir()] == [b"quick"]

    def test_one_whose_contender_dies_tries_again(self, root, monkeypatch):
        def robbed(source, target):
            if target == path:
                monkeypatch.setattr(fs, "rename", os.replace)
                source.rename(layout.new_candidate(path))
            os.replace(source, target)

        path = root / "file"
        monkeypatch.setattr(fs, "rename", robbed)
        fs.publish(path, iter([b"whole"]), exclusive=True)
        assert [file.read_bytes() for file in root.iterdir()] == [b"whole"]

    def test_a_damaged_file_is_kept_as_a_copy(self, root):
        (root / "file").write_bytes(b"bytes")
        quarantine.add(root / "file")
        assert (root / "file.damaged").read_bytes() == b"bytes"


def test_one_failed_link_is_not_taken_for_a_disk_without_links(root, monkeypatch):
    def once(source, target):
        monkeypatch.setattr(fs, "link", os.link)
        failing(errno.EIO)()

    monkeypatch.setattr(fs, "link", once)
    with pytest.raises(OSError, match="Input/output"):
        fs.publish(root / "file", [b"bytes"], exclusive=True)
    assert list(root.iterdir()) == []


class TestWhatTheFirstReleaseLeftEmpty:
    def test_a_marker_is_filled(self, init, root):
        (root / layout.MARKER).touch()
        init().finish()
        assert (root / layout.MARKER).read_bytes() == b'{"format":1}\n'

    @pytest.mark.parametrize("name", ["g1-c2.commit", "f1.fate"])
    def test_a_commit_or_a_pointer_is_reported_and_repaired(self, run, store, root, name):
        run.log({"x": 1})
        run.finish()
        (root / "runs/r" / name).touch()
        assert [problem.path.name for problem in store.verify()] == [name]
        store.verify(repair=True)
        assert (store.verify(), curve("x")) == ([], [(0, 1)])

    def test_a_first_segment_is_passed_over(self, run, init, root):
        run.log({"x": 1})
        run.finish()
        (segment := root / "runs/r/g1-r0-a2-s0.wal").touch()
        os.utime(segment, (time.time() - 2 * lease.LEASE,) * 2)
        with init() as run:
            run.log({"x": 2})
        assert curve("x") == [(0, 1), (1, 2)]


class TestStaleHandles:
    @pytest.fixture
    def stale(self, monkeypatch):
        """Make the first read of each file fail, as if another host had just replaced it."""
        seen = set()

        class File(io.FileIO):
            def readall(self):
                if (inode := os.fstat(self.fileno()).st_ino) not in seen:
                    seen.add(inode)
                    failing(errno.ESTALE)()
                return super().readall()

        monkeypatch.setattr(regular, "io", type("io", (), {"FileIO": File}))
        return seen

    def test_every_kind_of_file_is_read_again(self, init, root, stale, tmp_path):
        with init() as run:
            run.register(state={"n": 1})
            run.log({"x": 1})
            run.checkpoint()
        store = runstore.open(root)
        store.delete("r")
        store.undelete("r")
        run = init()
        run.register(state=(state := {"n": 0}))
        run.log({"x": 2})
        for look in (store.gc, store.compact, lambda: store.push(tmp_path / "copy")):
            stale.clear()
            look()
        for look, expected in (
            (lambda: curve("x"), [(0, 1), (1, 2)]),
            (store.verify, []),
            (lambda: (run.restore(), state), (0, {"n": 1})),
        ):
            stale.clear()
            assert look() == expected

    def test_a_mount_that_stays_stale_does_not_pass_for_an_empty_one(self, run, init, monkeypatch):
        run.finish()
        monkeypatch.setattr(os, "listdir", failing(errno.ESTALE))
        with pytest.raises(runstore.Error, match="Stale file handle"):
            init()


class TestOnAMountThatUploadsLate:
    @pytest.fixture(autouse=True)
    def mount(self, monkeypatch):
        monkeypatch.setattr(host, "_file_system", lambda path: "fuse.unknown")

    def test_flushes_do_not_pile_files_up(self, init, root, monkeypatch):
        from runstore.record.attempt.compactor import Compactor

        monkeypatch.setattr(wal, "MAX_SEGMENTS", 4)
        monkeypatch.setattr(wal, "UPLOAD_DELAY", -1)
        monkeypatch.setattr(Compactor, "start", lambda self: runstore.open(root).compact())
        run, counts = init(), set()
        for step in range(10):
            run.log({"x": step})
            run.flush()
            run.flush()
            counts.add(len(list(root.glob("runs/r/*.wal"))))
        assert counts == {1, 2, 3, 4}
        assert curve("x") == [(step, step) for step in range(10)]

    def test_keep_leaves_a_checkpoint_that_has_been_uploaded(self, init, store, monkeypatch):
        run, start, kept = init(keep=runstore.Keep(last=1)), events.now(), {}
        for minute in range(0, 28, 4):
            monkeypatch.setattr(events, "now", lambda minute=minute: start + minute * 60_000_000)
            run.checkpoint(minute)
            kept[minute] = sorted(store.sql("select step from checkpoints")["step"])
        assert (kept[8], kept[12], kept[24]) == ([0, 8], [0, 8, 12], [8, 16, 24])

    def test_a_mount_that_has_died_gives_an_error_of_ours_at_the_end(self, run, monkeypatch):
        def is_dir(path, real=Path.is_dir):
            return failing(errno.ENOTCONN)() if path.name == "g1-files" else real(path)

        monkeypatch.setattr(Path, "is_dir", is_dir)
        with pytest.raises(runstore.Error, match="not connected"):
            run.finish()

    def test_a_close_that_fails_is_not_reported_as_saved(self, run, monkeypatch):
        def close(fd):
            os.close(fd)
            if fd == segment_fd:
                failing(errno.EIO)()

        segment_fd = run._recorder._writer.segment.fd
        monkeypatch.setattr(fs, "close", close)
        with pytest.raises(RuntimeError, match="the mount has failed to store"):
            run.checkpoint()


def test_ids_that_differ_by_case_or_a_last_dot_are_apart_on_this_disk(init, store):
    ids = ["ResNet", "rESnET", "resnet", "resnet."]
    for run_id in ids:
        init(id=run_id, resume="never").finish()
    store.delete("ResNet")
    assert sorted(store.runs()["run_id"]) == ids[1:]


def test_checking_an_id_lists_no_runs_on_this_disk(init, root, monkeypatch):
    init(id="resnet").finish()
    monkeypatch.setattr(os, "listdir", failing(errno.EIO))
    assert [layout.other_spelling(root, i) for i in ("resnet", "ResNet")] == [None, None]


def test_an_id_with_a_last_dot_is_refused_where_the_disk_drops_it(init, store, monkeypatch):
    init(id="a").finish()
    monkeypatch.setattr(layout, "run_folder", lambda root, i: Path(root, "runs", i.rstrip(".")))
    for call in (lambda: init(id="a.", resume="overwrite"), lambda: store.delete("a.")):
        with pytest.raises(runstore.Error, match="does not tell it from 'a'"):
            call()
    assert store.run("a").status == "finished"


class TestASuspendedJob:
    @pytest.fixture
    def job(self, spawn, monkeypatch):
        """It is on another host, and looks at the disk only when it is called."""
        monkeypatch.setattr(lease, "LEASE", 0)
        job = spawn()
        job("""
            from runstore.storage.log import lease
            from runstore.storage.log import background_sync
            from runstore.storage import fs
            from runstore.storage import host
            from runstore.storage.log import wal
            host.name = host.scope = lambda: "elsewhere"
            background_sync.SYNC_INTERVAL = 1e6
            run = runstore.init(id="r", store=root, quiet=True, capture=False)
            run.log({"x": 0})
        """)
        return job

    def test_is_stopped_when_its_run_was_deleted(self, job, store):
        store.delete("r")
        with pytest.raises(RuntimeError, match="was deleted"):
            job("run.checkpoint()")

    def test_is_stopped_when_a_copy_has_brought_its_deletion(self, job, store, tmp_path):
        store.push(tmp_path / "copy")
        (copy := runstore.open(tmp_path / "copy")).delete("r")
        copy.push(store.path)
        with pytest.raises(RuntimeError, match="was deleted"):
            job("run.checkpoint()")

    def test_is_not_displaced_if_it_wakes_and_goes_on_in_a_new_segment(
        self, job, init, monkeypatch
    ):
        def clock(folder, real=fs.clock):  # which is read as the wait for the lease begins
            job("writer = run._recorder._writer; writer._replace(writer.segment)")
            return real(folder)

        job("run.flush()")
        monkeypatch.setattr(fs, "clock", clock)
        with pytest.raises(RuntimeError, match="is being written by"):
            init()
        job("run.finish()")

    @pytest.mark.parametrize("primitive", ["sync", "create"])
    def test_is_stopped_though_it_slept_within_a_flush(self, job, init, root, primitive):
        """Before its fsync, or before it publishes a new segment after a write has failed."""
        job.start(
            """
            from tests.support import wait_until
            def sleeping(argument, real=getattr(fs, primitive)):
                setattr(fs, primitive, real)
                (root / "asleep").touch()
                wait_until((root / "wake").exists)
                return real(argument)
            if primitive == "create":
                run._recorder._writer.segment.error = OSError("a fault")
            setattr(fs, primitive, sleeping)
            run.flush()
            """,
            primitive=primitive,
        )
        wait_until((root / "asleep").exists)
        init().finish()
        assert not list(root.glob("runs/r/*.fenced"))
        (root / "wake").touch()
        with pytest.raises(RuntimeError, match="taken over"):
            job.result()


@pytest.mark.parametrize("verifier", [1_049_755_647, 2_147_455_460])
def test_a_file_that_another_host_is_creating_on_nfs_is_new(init, store, root, verifier):
    init().finish()
    folder = root / "runs" / "r"
    paths = [layout.temp_file_in(folder), run_files.new_copy_pin(folder, "state")]
    for path in paths:
        path.touch()
        os.utime(path, (verifier, verifier))  # as real servers of NFS 3 and 4.2 have shown
    store.gc()
    assert all(path.exists() and abs(fs.age_of(path)) < 600 for path in paths)


@pytest.mark.parametrize("control_only", [False, True])
def test_a_run_is_alive_while_another_host_creates_its_next_segment_on_nfs(root, control_only):
    files, log = run_files.RunFiles(layout.run_folder(root, "r"), 1), run_files.Log(0, 1)
    files.folder.mkdir(parents=True)
    files.segment(log, 0).write_bytes(frames.frame(files.salt(log), 0, forge.body(forge.STARTED)))
    (path := files.segment(log, 1)).touch()
    os.utime(path, (1_049_755_647, 1_049_755_647))
    assert RunReader(root, "r", control_only=control_only).read().status == "running"
