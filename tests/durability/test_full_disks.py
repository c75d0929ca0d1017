"""A disk that refuses: by a stand-in for each way to fail, and a real one that is full."""

import errno
import os
import re
import shutil
import subprocess
import sys
import textwrap
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import runstore
from runstore.record.checkpoints import saving
from runstore.storage import fs
from runstore.storage.log import background_sync, wal
from tests.durability.promises import Found, Promised, check, resume, state_at, values_at
from tests.support import curve, ours, wait_until

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*wait in memory"),
    pytest.mark.usefixtures("arrays_in_blobs"),
]

REFUSALS = {
    "a full disk": (errno.ENOSPC, ["write", "mkdir"]),
    "a quota that shows at fsync, as on NFS": (errno.EDQUOT, ["sync"]),
    "a quota of files": (errno.EDQUOT, ["create", "mkdir"]),
    "a failing disk": (errno.EIO, ["write", "sync", "sync_folder", "create", "rename", "unlink"]),
    "folders that cannot be synced": (errno.EIO, ["sync_folder"]),
}


@pytest.fixture
def refusing(monkeypatch):
    monkeypatch.setattr(saving, "RETRY_DELAYS", ())
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 0.01)

    @contextmanager
    def refusing(how):
        number, primitives = REFUSALS[how]

        def refuse(*arguments):
            raise OSError(number, os.strerror(number))

        with monkeypatch.context() as patch:
            for name in primitives:
                patch.setattr(fs, name, refuse)
            yield number

    return refusing


@pytest.mark.parametrize("how", REFUSALS)
def test_training_goes_on_and_all_is_written_when_the_disk_is_back(root, store, refusing, how):
    run, state, _ = resume(root, "r")
    with refusing(how) as number:
        with pytest.warns(runstore.RunstoreWarning, match=os.strerror(number)) as heard:  # noqa: PT031
            for step in range(1, 7):
                run.log(values_at(step), step)
            wait_until(lambda: ours(heard))
        for call in (run.flush, run.checkpoint, run.finish):
            with pytest.raises(OSError, match=r"\d+ events") as raised:
                call()
            assert isinstance(raised.value, runstore.Error)
            assert raised.value.errno == number
    wait_until(lambda: not run._recorder.unsaved())
    store.gc()
    check(Found.of(root, "r"), Promised(True, steps=6, at_most=6))
    state.update(state_at(6))
    run.checkpoint(6)
    run.finish()
    check(Found.of(root, "r"), Promised(True, 6, 6, last=6, status="finished"))


def test_numbers_do_not_wait_behind_an_array_and_the_array_is_as_it_was(run, store, refusing):
    array = np.zeros(4)
    with refusing("a quota of files"):
        run.log({"array": array, "x": 1})
        array += 1
        run.log({"x": 2})
        assert curve("x") == [(0, 1), (1, 2)]
        with pytest.raises(OSError, match="1 event is not saved"):
            run.last("array")
    assert not run.last("array").any()
    assert not store.run("r").load("array").any()


def test_what_waits_keeps_its_order_and_its_place_before_a_rewind(init, refusing, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    run = init()
    with refusing("a quota of files"):
        run.log({"array": np.full(2, 1)}, step=1)
        run.log({"array": np.full(2, 9)}, step=9)
    run.log({"array": np.full(2, 2)}, step=1)
    run.rewind(5)
    assert [(step, array[0]) for step, array in run.history("array")] == [(1, 1), (1, 2)]


def test_gc_spares_what_is_stored_of_a_value_that_waits(init, store, refusing, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    run = init()
    with refusing("folders that cannot be synced"):
        run.log({"array": np.arange(4)})
    store.gc()
    run.finish()
    assert store.run("r").load("array").tolist() == [0, 1, 2, 3]
    assert not list(store.path.rglob("*.pin"))


def test_the_values_that_wait_are_bounded(run, store, refusing, monkeypatch):
    monkeypatch.setattr(wal, "MAX_HELD_BYTES", 12_000)
    with refusing("a quota of files"):
        run.log({"array": np.full(1000, 0.0)})
        with pytest.raises(OSError, match=r"'array'.*1 event is not saved; no more can be held"):
            run.log({"array": np.full(1000, 1.0), "x": 1})
    run.finish()
    assert store.sql("select step from media").rows() == [(0,)]
    assert curve("x") == [(1, 1)]


def test_a_run_that_holds_all_it_can_is_finished_once_the_disk_is_back(init, refusing, monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 1000)
    monkeypatch.setattr(wal, "MAX_HELD_BYTES", 10)
    run = init()
    with refusing("a full disk"):
        run.log({"x": 1})
    run.finish()
    assert curve("x") == [(0, 1)]


@pytest.mark.parametrize("how", ["a full disk", "a quota of files"])
def test_the_warning_repeats_under_pythons_default_filter(run, refusing, monkeypatch, how):
    monkeypatch.setattr(wal, "WARNING_INTERVAL", 0.1)
    with refusing(how), warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        run.log({"array": np.zeros(4)})
        wait_until(lambda: len(ours(shown)) > 1)
    assert all("1 event is not saved" in message for message in ours(shown))


def test_a_folder_that_is_not_ours_is_not_waited_for(run, monkeypatch):
    def forbid(path):
        raise OSError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(fs, "mkdir", forbid)
    with pytest.raises(OSError, match="Permission denied"):
        run.log({"array": np.zeros(4)})
    run.finish()


def test_a_compaction_that_fails_halfway_without_hard_links_harms_nothing(run, store, monkeypatch):
    def no_link(source, target):
        monkeypatch.setattr(fs, "rename", no_room)
        raise OSError(errno.EPERM, "Operation not permitted")

    def no_room(source, target):
        raise OSError(errno.ENOSPC, "No space left on device")

    run.log({"x": 1})
    monkeypatch.setattr(fs, "link", no_link)
    with pytest.warns(runstore.RunstoreWarning, match="saved in its log"):
        run.finish()
    assert curve("x") == [(0, 1)]


def on_a_small_disk(script, options="size=3m"):
    """Run a script whose store is on a file system of its own. `fill()` fills that."""
    (disk := Path("disk").absolute()).mkdir()
    mount = f'mount -t tmpfs -o {options} tmpfs "$0" && exec "$@"'
    private = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, str(disk)]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("the tests may not mount a file system here")
    start = """
        import contextlib, itertools, os, shutil, subprocess, numpy as np, runstore
        from runstore.record.checkpoints import saving
        saving.RETRY_DELAYS = ()
        os.environ["RUNSTORE_DIR"] = "disk/store"
        def fill():
            os.makedirs("disk/ballast", exist_ok=True)
            with contextlib.suppress(OSError):
                for number in itertools.count():
                    with open(f"disk/ballast/{number}", "ab", buffering=0) as file:
                        file.write(bytes(4096))
        def refused(call):
            try:
                call()
            except runstore.Error as error:
                print(error)
    """
    command = [*private, sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    "options", ["size=3m", pytest.param("size=30m,nr_inodes=200", marks=pytest.mark.slow)]
)
def test_a_real_full_disk_loses_none_of_3000_steps(options):
    script = """
        run = runstore.init(id="r", capture=["console"])
        for step in range(3000):
            if step == 100:
                fill()
            run.log({"x": step, "array": np.full(1000, step) if step % 500 == 0 else None})
        for call in (run.flush, run.checkpoint, run.finish):
            refused(call)
        shutil.rmtree("disk/ballast")
        run.finish()
        shutil.copytree("disk/store", "store", dirs_exist_ok=True)
    """
    result = on_a_small_disk(script, options)
    assert (
        len(re.findall(r"No space left.*\d+ events|\d+ events.*No space left", result.stdout)) == 3
    )
    assert "wait in memory" in result.stderr
    assert curve("x") == [(step, step) for step in range(3000)]
    stored = runstore.open().run("r")
    assert all(stored.load("array", step)[0] == step for step in range(0, 3000, 500))


def test_a_script_that_ends_on_a_real_full_disk_says_how_much_is_lost():
    result = on_a_small_disk("""
        import atexit
        atexit.register(shutil.copytree, "disk/store", "store", dirs_exist_ok=True)
        run = runstore.init(id="r", capture=False)
        fill()
        for step in range(3000):
            run.log({"x": step})
    """)
    last_word = re.search(r"No space left on device\): (\d+) events are not saved$", result.stderr)
    assert runstore.open().run("r").status == "crashed"
    saved = curve("x")
    assert saved == [(step, step) for step in range(len(saved))]
    assert 3000 < len(saved) + int(last_word[1]) < 3100  # some were written, and not yet synced


@pytest.mark.slow
def test_a_real_full_disk_can_be_queried_and_cleared():
    result = on_a_small_disk("""
        rng = np.random.default_rng(0)
        for name in ("old", "older"):
            with runstore.init(id=name, capture=False) as run:
                run.register(state={"weights": rng.bytes(500_000)})
                run.log({"x": 1})
                run.checkpoint()
        with runstore.init(id="big", capture=False) as run:
            run.register(state={str(n): rng.random(1 << 17) for n in range(4)})
            free = shutil.disk_usage("disk").free
            refused(run.checkpoint)
            assert shutil.disk_usage("disk").free > free - 50_000
        store = runstore.open()
        store.delete("old")
        fill()
        assert store.metrics()["run_id"].to_list() == ["older"]
        refused(lambda: store.delete("older"))
        shutil.rmtree("disk/store/runs/older")
        fill()
        assert store.gc().runs == ("old",)
        assert shutil.disk_usage("disk").free > 1_000_000
    """)
    checkpoint, delete = result.stdout.splitlines()
    assert checkpoint.startswith("the checkpoint is not saved: ")
    assert "remove that folder yourself, and then run gc" in delete
