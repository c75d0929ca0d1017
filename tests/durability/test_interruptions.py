"""Ctrl-C and signal handlers at every point of a call, threads, and worker processes."""

import copy
import itertools
import os
import pickle
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import runstore
from runstore.history.checkpoints import results
from runstore.history.state.reader import RunReader
from runstore.storage import fs
from runstore.storage.log import lease
from tests.durability.promises import Found, Promised, check, resume, state_at, values_at
from tests.support import curve, python, wait_until

_PACKAGE = os.path.dirname(runstore.__file__)


def interrupted(call, point, handler):
    """Run `handler` as Python runs a signal's: as a function starts, or a built-in returns.

    `point` counts those in runstore's own code. Returns whether the call has that many.
    """
    points = itertools.count()

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(_PACKAGE):
            if not frame.f_code.co_flags & 0x20 and next(points) == point:  # not a generator's
                sys.setprofile(None)
                handler()

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(points) > point


def ctrl_c():
    raise KeyboardInterrupt


def steps_of(root, key):
    run = RunReader(root, "r").read()
    assert run.damage == []
    return [step for step, _ in results.history(run, key, rank=0)]


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    monkeypatch.setattr(fs, "sync", lambda fd: None)
    monkeypatch.setattr(fs, "sync_folder", lambda path: None)


@pytest.mark.parametrize("value", [0.5, "text", np.zeros(2)], ids=type)
def test_ctrl_c_anywhere_in_log_costs_at_most_that_call(run, root, value):
    run.log({"x": value}, step=-1)
    for point in itertools.count():
        if not interrupted(lambda: run.log({"x": value}, 2 * point), point, ctrl_c):  # noqa: B023
            break
        run.log({"x": value}, 2 * point + 1)
    steps = steps_of(root, "x")
    assert point > 10
    assert steps == sorted(set(steps))
    assert set(range(-1, 2 * point, 2)) <= set(steps)


@pytest.mark.parametrize("value", [0.5, np.zeros(2)], ids=type)
def test_a_handler_may_log_and_flush_anywhere_in_log(run, root, value):
    def handler():
        run.log({"handler": value}, point)
        run.flush()

    run.log({"x": value}, step=-1)
    for point in itertools.count():
        if not interrupted(lambda: run.log({"x": value}, point), point, handler):  # noqa: B023
            break
    assert point > 10
    assert steps_of(root, "x") == list(range(-1, point + 1))
    assert steps_of(root, "handler") == list(range(point))


@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_exception_in_mid_write_is_passed_on_and_tears_nothing(run, monkeypatch, share, error):
    def write(fd, data):
        monkeypatch.setattr(fs, "write", os.write)
        os.write(fd, data[: int(share * len(data))])
        raise error

    monkeypatch.setattr(fs, "write", write)
    with pytest.raises(error):
        run.log({"x": 0}, 0)
    run.log({"x": 1}, 1)
    assert curve("x") == [(0, 0), (1, 1)]


def every_few(points):
    """Of so many, a sample in the quick run and more in the slow one."""
    return pytest.mark.parametrize(
        "stride", [points // 12, pytest.param(points // 150 + 1, marks=pytest.mark.slow)]
    )


@every_few(300)
def test_after_ctrl_c_in_init_the_run_can_be_opened_again(init, root, monkeypatch, stride):
    monkeypatch.setattr(lease, "LEASE", 0)
    for point in itertools.count(0, stride):
        opened, run_id = [], str(point)
        if not interrupted(lambda: opened.append(init(id=run_id)), point, ctrl_c):  # noqa: B023
            break
        assert not opened
        run, _, _ = resume(root, run_id)
        run.log(values_at(1), 1)
        check(Found.of(root, run_id), Promised(True, 1, 1, status="running"))
        run._recorder._writer.close("it is checked")
    assert point > 100


def test_a_warning_that_is_raised_in_init_does_not_leave_the_run_open(init, store):
    init(config={"lr": 1}).finish()
    with pytest.raises(runstore.RunstoreWarning, match="config"):
        init(config={"lr": 2})
    assert store.run("r").status == "failed"
    init(config={"lr": 2}).finish()


@pytest.mark.slow
@every_few(1500)
def test_after_ctrl_c_in_checkpoint_the_run_ends_with_a_whole_one(root, stride):
    for point in itertools.count(0, stride):
        path = root / str(point)
        run, state, _ = resume(path, "r", keep=runstore.Keep(best=0))
        for step in (1, 2):
            state.update(state_at(step))
            run.log(values_at(step), step)
            more = interrupted(run.checkpoint, point if step == 2 else -1, ctrl_c)
        run.finish()
        check(Found.of(path, "r"), Promised(True, 2, 2, last=1, status="finished"))
        if not more:
            break
    assert point > 500


def test_threads_that_log_flush_and_save_keep_all_that_returned_before_finish(run, root, store):
    returned, failures = Counter(), []

    def repeat(name, call):
        try:
            for step in itertools.count():
                call(step)
                returned[name] += 1
        except Exception as error:
            failures.append(error)

    work = {
        "x": lambda step: run.log({"x": step}, step),
        "text": lambda step: run.log({"text": str(step)}, step),
        "one": lambda step: run.log({"one": np.full(1000, step)}, step),
        "same": lambda step: run.log({"same": np.full(1000, step)}, step),
        "flush": lambda step: (run.flush(), run.log({"flush": step}, step)),
        "save": lambda step: run.checkpoint(step, background=step % 2),
    }
    threads = [threading.Thread(target=repeat, args=item) for item in work.items()]
    for thread in threads:
        thread.start()
    wait_until(lambda: failures or min(returned[name] for name in work) > 3)
    try:
        run.finish()
    except OSError as error:  # a save had begun, and came too late
        assert "background checkpoint" in str(error)  # noqa: PT017
    for thread in threads:
        thread.join()
    assert all("is finished" in str(failure) for failure in failures), failures
    store.gc()
    for key in work.keys() - {"save"}:
        assert steps_of(root, key) == list(range(returned[key]))


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_attach_to_their_parents_run_and_leave_it_running(store, method):
    Path("train.py").write_text(f"""if True:
        import multiprocessing, runstore
        def work(number):
            run = runstore.init(id="r", resume="attach", capture=False)
            for step in range(100):
                run.log({{f"worker/{{number}}": step}}, step)
        if __name__ == "__main__":
            with runstore.init(id="r") as run:
                context = multiprocessing.get_context({method!r})
                workers = [context.Process(target=work, args=(n,)) for n in range(3)]
                for step, worker in enumerate(workers):
                    worker.start()
                    run.log({{"x": step}}, step)
                for worker in workers:
                    worker.join()
                run.log({{"x": 3}}, 3)
    """)
    result = python("import runpy; runpy.run_path('train.py', run_name='__main__')")
    assert result.returncode == 0, result.stderr
    counts = dict(store.sql("select key, count from summary").rows())
    assert counts == {"x": 4, "worker/0": 100, "worker/1": 100, "worker/2": 100}
    assert store.sql("select status from attempts")["status"].to_list() == ["finished"] * 4


def test_a_worker_forked_right_after_init_can_import_what_the_capture_imports():
    result = python("""
        import os, signal, sys, threading, runstore
        importing, forked = threading.Event(), threading.Event()
        class Slow:
            def find_spec(self, name, *_):
                if name == "psutil._common":  # inside psutil, whose lock is held
                    importing.set()
        def hold_up(frame, event, argument):
            if importing.is_set() and "psutil" in frame.f_code.co_filename:
                sys.setprofile(None)
                forked.wait(0.3)
        sys.meta_path.insert(0, Slow())
        threading.setprofile(hold_up)
        run = runstore.init(capture=["system"])
        assert importing.wait(60)
        if not (child := os.fork()):
            signal.alarm(30)
            import psutil
            os._exit(0)
        forked.set()
        os._exit(bool(os.waitpid(child, 0)[1]))
    """)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("send", [pickle.dumps, copy.deepcopy])
def test_a_run_that_is_sent_to_a_worker_says_what_to_do_instead(run, send):
    with pytest.raises(TypeError, match=r"init\('default', id='r', resume='attach'\)"):
        send(run)
