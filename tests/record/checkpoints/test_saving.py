import errno
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import runstore
from runstore.record.checkpoints import saving
from runstore.storage import fs
from tests.support import HANG, blob_files, blob_of, curve, python, weights


def stored_bytes(root):
    return sum(path.stat().st_size for path in blob_files(root))


def steps(store):
    return store.sql("select step from checkpoints")["step"].to_list()


@pytest.fixture
def disk(monkeypatch):
    """Makes the writing of blobs wait for `go`, and then fail `failures` times."""
    disk = SimpleNamespace(go=threading.Event(), asked=threading.Event(), failures=0, spare=0)
    disk.go.set()

    def place(path, *arguments, real=fs.place, **options):
        if "blobs" in path.parts:
            disk.asked.set()
            assert disk.go.wait(HANG)
            disk.spare -= 1
            if disk.failures and disk.spare < 0:
                disk.failures -= 1
                raise OSError(errno.ENOSPC, "No space left on device")
        real(path, *arguments, **options)

    monkeypatch.setattr(fs, "place", place)
    monkeypatch.setattr(saving, "RETRY_DELAYS", (0.01,) * 3)
    yield disk
    disk.go.set()


def test_what_has_not_changed_is_stored_once_within_and_across_runs(init, root):
    base = weights(0)
    state = {"base": base, "tied": base, "copy": base.copy(), "head": np.zeros(9)}
    for run_id in "ab":
        with init(id=run_id) as run:
            run.register(state=state)
            for step in range(3):
                state["head"] += 1
                run.checkpoint(step)
    assert stored_bytes(root) < base.nbytes


def test_small_frozen_tensors_are_not_stored_again_for_one_that_trains(run, root):
    state = {f"frozen{n}": weights(n)[:50_000] for n in range(10)} | {"head": weights(10)[:9]}
    run.register(state=state)
    for step in range(10):
        state["head"] += 1
        run.checkpoint(step)
    assert stored_bytes(root) < 2 * 2_000_000


def test_loading_one_object_reads_no_other(run, store, root):
    model, optimizer = {"w": weights(0), "b": np.ones(3)}, {"m": weights(1), "v": np.ones(4)}
    run.register(model=model, optimizer=optimizer)
    run.checkpoint(1)
    blob_of(root, optimizer["m"]).unlink()
    blob_of(root, optimizer["v"]).unlink()
    store.run("r").checkpoint().load_into(model=(loaded := {}))
    assert (loaded["w"] == model["w"]).all()
    with pytest.raises(OSError, match="is missing"):
        store.run("r").checkpoint().load()


def test_a_background_save_holds_the_state_and_the_history_of_its_call(init, store, disk):
    run = init()
    state = {"a": weights(0), "t": torch.ones(2, 3).T, "list": [1], "empty": np.ones(0)}
    run.register(state=state)
    disk.go.clear()
    run.log({"epoch": 1}, 1)
    run.checkpoint(10, background=True)
    state["a"] += 1
    state["t"] += 1
    state["list"].append(2)
    run.log({"epoch": 2}, 2)
    run.log({"loss": 0}, 11)
    assert steps(store) == []
    disk.go.set()
    assert run.restore() == 10
    assert (state["a"] == weights(0)).all()
    assert (state["t"].sum(), state["list"]) == (6, [1])
    run.log({"epoch": 3}, 2)
    assert (curve("epoch"), curve("loss")) == ([(1, 1), (2, 3)], [])


def test_one_save_is_in_flight_at_most(run, store, disk):
    run.register(state=(state := {"a": weights(0)}))
    disk.go.clear()
    run.checkpoint(1, background=True)
    state["a"] = weights(1)
    second = threading.Thread(target=run.checkpoint, args=[2], kwargs={"background": True})
    second.start()
    second.join(0.3)
    assert second.is_alive()
    disk.go.set()
    second.join()
    run.flush()
    for step in (1, 2):
        assert (store.run("r").checkpoint(step).load()["state"]["a"] == weights(step - 1)).all()


@pytest.mark.parametrize("background", [False, True])
def test_a_passing_failure_is_retried(run, store, disk, background):
    disk.failures = 3
    run.checkpoint(1, background=background)
    run.flush()
    assert (steps(store), disk.failures) == ([1], 0)


@pytest.mark.parametrize("call", ["checkpoint", "flush", "finish"])
def test_a_background_failure_is_raised_once_by_the_next_call(run, store, disk, call):
    disk.failures = 4
    run.checkpoint(1, background=True)
    with pytest.raises(OSError, match=r"checkpoint at step 1 has failed.*No space") as raised:
        getattr(run, call)()
    assert isinstance(raised.value, runstore.Error)
    run.finish()
    assert steps(store) == []
    assert store.run("r").status == ("failed" if call == "finish" else "finished")


def test_a_failed_save_gives_its_disk_back_and_harms_no_other(run, store, root, disk):
    run.register(state=(state := {"a": weights(0)}))
    run.checkpoint(1)
    before = blob_files(root)
    state.update({name: weights(name) for name in range(1, 9)})
    disk.spare, disk.failures = 3, 1000
    with pytest.raises(OSError, match="No space"):
        run.checkpoint(2)
    run.finish()
    assert (blob_files(root), steps(store)) == (before, [1])


def test_what_cannot_be_stored_is_refused_by_the_call_itself(run):
    run.register(state=(state := {}))
    state["f"] = len
    with pytest.raises(TypeError, match=r"state\['f'\]"):
        run.checkpoint(1, background=True)


@pytest.mark.slow
def test_a_script_that_ends_in_mid_save_completes_it(store):
    result = python("""
        import numpy as np, runstore
        run = runstore.init(id="r", keep=runstore.Keep(), maximize="x", quiet=True)
        run.register(state=(state := {}))
        for step in (1, 2):
            state["a"] = np.random.rand(5_000_000)
            run.log({"x": step}, step)
            run.checkpoint(step, background=True)
    """)
    assert (result.stderr, steps(store), store.run("r").status) == ("", [2], "finished")
    assert store.gc().files == 0


@pytest.mark.parametrize("call", ["finish", "flush", "checkpoint"])
def test_a_signal_handler_can_wait_for_a_background_save(store, call):
    script = """
        import os, signal, sys, numpy as np, runstore
        run = runstore.init(id="r")
        run.register(state={"w": np.random.rand(3_000_000)})
        signal.signal(signal.SIGUSR1, lambda *_: (getattr(run, sys.argv[1])(), os._exit(0)))
        run.checkpoint(0, background=True)
        with run._recorder.lock:  # as in the middle of log()
            signal.raise_signal(signal.SIGUSR1)
    """
    assert (python(script, call).returncode, steps(store)) == (0, [0])


@pytest.mark.parametrize("started", [False, True])
def test_ctrl_c_as_the_save_starts_stores_nothing_wrong(run, store, disk, monkeypatch, started):
    def start(thread, real=threading.Thread.start):
        monkeypatch.setattr(threading.Thread, "start", real)
        if started:
            real(thread)
            assert disk.asked.wait(HANG)
        raise KeyboardInterrupt

    run.register(state=(state := {"a": np.zeros(9)}))
    disk.go.clear()
    threading.Timer(0.2, disk.go.set).start()
    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(KeyboardInterrupt):
        run.checkpoint(0, background=True)
    state["a"] += 1
    run.checkpoint(1, background=True)
    run.flush()
    assert steps(store) == [0, 1][not started :]
    for step in steps(store):
        assert store.run("r").checkpoint(step).load()["state"]["a"][0] == step


def test_what_a_killed_save_left_is_freed_before_the_next_needs_the_room(
    spawn, init, store, root, disk
):
    process = spawn(id="r")
    process("run._recorder.blob_writer('state').put(b'half a checkpoint')")
    process.kill()
    store.compact()
    disk.failures = 1000
    with pytest.raises(OSError, match="No space"):
        init().checkpoint(1)
    assert not blob_files(root)
    assert not list(root.glob("runs/r/*.pin"))


def test_saving_below_an_old_checkpoint_without_a_restore_warns(init):
    with init() as run:
        run.checkpoint(10)
    with pytest.warns(runstore.RunstoreWarning, match="step 10 from before, which stays its last"):
        init().checkpoint(1)


def test_only_a_new_best_is_saved_if_that_is_asked(init, store):
    scores = [float("nan"), 0.5, 0.7, 0.5, 0.4]
    with init(minimize="loss") as run:
        for step, loss in enumerate(scores):
            run.log({"loss": loss}, step)
            assert run.checkpoint(if_best=True) == (step in (1, 4))
        run.log({"other": 1})
        with pytest.raises(ValueError, match="needs a score"):
            run.checkpoint(if_best=True)
    assert not init().checkpoint(9, score=0.45, if_best=True)
    assert steps(store) == [1, 4]


@pytest.mark.parametrize("if_best", [False, True])
def test_if_best_goes_by_the_score_that_a_plain_save_would_get(init, store, if_best):
    run = init(maximize="acc")
    run.checkpoint(1, score=0.5)
    run.log({"acc": 0.9}, 10)
    run.log({"acc": 0.1}, 7)
    assert run.checkpoint(10, if_best=if_best)
    best = store.run("r").checkpoint("best")
    assert (best.step, best.score) == (10, 0.9)
