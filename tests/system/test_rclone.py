"""A store on a real rclone mount, which has no hard links and uploads a file after its close."""

import pytest

import runstore
from runstore.storage.log import wal
from tests.system.mounts import Rclone

TRAIN = """
    state = {"n": 0}
    run.register(state=state)
    for step in range(run.restore() + 1, last + 1):
        state["n"] = step
        run.log({"x": step}, step)
        assert run.checkpoint(step)
"""


@pytest.fixture
def mount(tmp_path):
    mount = Rclone(tmp_path)
    yield mount
    mount.kill()


@pytest.fixture
def root(root, mount):
    return mount.path / "store"


@pytest.fixture
def spawn(spawn, mount):
    yield spawn
    mount.kill()  # first, since a process that waits for a hung mount cannot be killed


def crash(mount, job):
    """As when the machine goes away: the mount first, so that it never sees the job's close."""
    mount.kill()
    job.kill()
    mount.start()


def restored(root):
    state = {"n": 0}
    with runstore.init(id="r", store=root, capture=False, quiet=True) as run:
        run.register(state=state)
        return run.restore(), state["n"]


@pytest.mark.parametrize("cache_mode", ["minimal", "writes", "full"])
def test_a_saved_checkpoint_is_restored_after_the_mount_is_killed(mount, root, spawn, cache_mode):
    mount.start(cache_mode)
    job = spawn(id="r")
    job(TRAIN, last=3)
    mount.wait_for_uploads()
    crash(mount, job)
    with pytest.warns(runstore.RunstoreWarning, match="log that breaks off"):
        assert restored(root) == (3, 3)
    store = runstore.open(root)
    assert store.metrics()["value"].to_list() == [1, 2, 3]
    assert store.verify() == []


def test_metrics_arrive_without_a_flush(mount, root, spawn):
    mount.start()
    job = spawn()
    job("from runstore.storage.log import wal; wal.UPLOAD_INTERVAL = 0.1")
    job.init(id="r", store=root)("run.log({'x': 7})")
    job("from tests.support import wait_until; writer = run._recorder._writer")
    job("wait_until(lambda: writer.segment.first_seq == writer.next_seq)")
    job("wait_until(lambda: writer._closed_bytes == writer._durable_bytes)")
    mount.wait_for_uploads()
    crash(mount, job)
    assert runstore.open(root).metrics()["value"].to_list() == [7]


def test_a_compaction_that_is_never_uploaded_takes_nothing_with_it(mount, root, spawn):
    mount.start()
    for last in (1, 2):
        job = spawn(id="r")
        job(TRAIN, last=last)
        job("run.finish()")
    mount.wait_for_uploads()
    mount.kill()
    mount.start(upload_delay="1h")
    job = spawn(id="r")
    job("run.log({'x': 3}); run.finish()")
    crash(mount, job)
    assert restored(root) == (2, 2)
    assert runstore.open(root).metrics()["value"].to_list() == [1, 2]


def test_a_run_of_which_nothing_was_uploaded_does_not_start_again_in_silence(mount, root, spawn):
    mount.start()
    spawn(id="other")("run.finish()")
    mount.wait_for_uploads()
    mount.kill()
    mount.start(upload_delay="1h")
    job = spawn(id="r")
    job(TRAIN, last=1)
    crash(mount, job)
    with pytest.warns(runstore.RunstoreWarning, match="a folder and no log"):
        assert restored(root) == (0, 0)


def test_runs_are_compacted_deleted_and_collected(mount, root, init, monkeypatch):
    mount.start()
    monkeypatch.setattr(wal, "UPLOAD_DELAY", -1)
    for run_id in ("kept", "deleted"):
        with init(id=run_id, store=root, keep=runstore.Keep(last=1)) as run:
            run.register(state=(state := {}))
            for step in range(3):
                state["n"] = f"{run_id} {step}"
                run.checkpoint(step)
    store = runstore.open(root)
    store.delete("deleted")
    assert store.gc().runs == ("deleted",)
    assert store.run("kept").checkpoint().load() == {"state": {"n": "kept 2"}}
    assert (store.verify(), list(root.rglob("*.wal"))) == ([], [])


def test_a_mount_that_cannot_append_is_refused_with_the_cure(mount, root, init):
    mount.start("off")
    with pytest.raises(runstore.Error, match="--vfs-cache-mode writes"):
        init(store=root)
    assert list(root.iterdir()) == []
