import os
import random
import signal
import time

import pytest

from tests.support import curve, python, wait_until


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "in_a_with_block", "at_exit"),
    [
        ("pass", ("finished", 0), ("finished", None)),
        ("sys.exit()", ("finished", 0), ("finished", 0)),
        ("sys.exit(3)", ("failed", 3), ("failed", 3)),
        ("run.finish(2)", ("failed", 2), ("failed", 2)),
        ("1 / 0", ("failed", 1), ("failed", 1)),
        ("signal.raise_signal(signal.SIGINT)", ("interrupted", 130), ("interrupted", 130)),
        ("signal.raise_signal(signal.SIGTERM)", ("crashed", None), ("crashed", None)),
    ],
)
def test_the_status_is_true(store, root, ending, in_a_with_block, at_exit):
    start = "import runstore, signal, sys; signal.signal(2, signal.default_int_handler)\n"
    python(f"{start}with runstore.init(id='a') as run: {ending}")
    python(f"{start}run = runstore.init(id='b'); {ending}")
    found = store.sql("select status, exit_code from runs order by run_id")
    assert found.rows() == [in_a_with_block, at_exit]
    assert len(list(root.rglob("*.wal"))) == 2 * (at_exit[0] == "crashed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "code", "ending"),
    [
        ("sys.exit(main() or 2)", 2, ("failed", 2, None)),
        ("main(); exit(4)", 4, ("failed", 4, None)),
        ("main(); sys.exit('no data')", 1, ("failed", 1, "SystemExit: no data")),
        (
            "main()\ntry: {}['lr']\nexcept KeyError: sys.exit(1)",
            1,
            ("failed", 1, "KeyError: 'lr'"),
        ),
        ("main()\ntry: sys.exit(3)\nfinally: print()", 3, ("failed", 3, None)),
        ("main()\ntry: sys.exit(3)\nexcept SystemExit: pass", 0, ("finished", None, None)),
        (
            "main()\ntry: sys.exit(3)\nexcept SystemExit as e: kept = e, pickle.dumps(e)",
            0,
            ("finished", None, None),
        ),
        ("main()\ntry: sys.exit(3)\nexcept SystemExit: sys.exit(0)", 0, ("finished", 0, None)),
        ("main(); Thread(target=sys.exit, args=[3]).start()", 0, ("finished", None, None)),
    ],
)
def test_only_an_exit_that_ends_the_process_counts(store, script, code, ending):
    start = "import pickle, runstore, sys; from threading import Thread\n"
    result = python(f"{start}def main(): runstore.init(quiet=True, capture=False)\n{script}")
    assert (result.returncode, result.stderr.removeprefix("no data\n")) == (code, "")
    assert store.sql("select status, exit_code, error from attempts").rows() == [ending]


def test_a_run_that_is_finished_at_exit_is_compacted_without_a_word(root):
    result = python("import runstore; runstore.init(id='r', quiet=True).log({'x': 1})")
    assert (result.stderr, list(root.rglob("*.wal")), curve("x")) == ("", [], [(0, 1)])


def test_the_exception_is_recorded_and_goes_on_its_way(init, store):
    with pytest.raises(ValueError, match="diverged"), init():
        raise ValueError("diverged")
    assert store.sql("select error from attempts").item() == "ValueError: diverged"


def test_a_finished_run_takes_nothing_more_and_may_be_finished_again(run, store):
    run.log({"x": 1})
    run.finish()
    run.finish(1)
    for call in (lambda: run.log({"x": 2}), run.checkpoint, lambda: run.config.update(a=1)):
        with pytest.raises(RuntimeError, match="is finished"):
            call()
    assert (run.last("x"), run.config, store.run("r").status) == (1, {}, "finished")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_kill_at_a_random_moment_loses_no_step_that_log_had_returned_from(
    spawn, store, tmp_path, seed
):
    receipts = tmp_path / "receipts"
    receipts.touch()
    child = spawn(id="r")
    child.start(
        """
        with open(receipts, "ab", buffering=0) as file:
            for step in range(10**9):
                run.log({"x": step, "y": -step}, step=step)
                file.write(b".")
        """,
        receipts=receipts,
    )
    wait_until(lambda: receipts.stat().st_size)
    assert store.run("r").status == "running"
    time.sleep(random.Random(seed).uniform(0, 0.3))
    child.kill()

    assert store.run("r").status == "crashed"
    returned = receipts.stat().st_size
    for _ in ("in the log", "compacted"):
        points = curve("x")
        assert len(points) in (returned, returned + 1)
        assert points == [(step, step) for step in range(len(points))]
        store.compact()
    assert store.runs().select("status", "step").row(0) == ("crashed", len(points) - 1)


def test_a_killed_writer_is_crashed_though_its_forked_worker_lives_on(spawn, store, init):
    parent = spawn(id="r")
    worker = parent("__import__('os').fork() or __import__('time').sleep(600)")
    try:
        parent.kill()
        assert store.run("r").status == "crashed"
        assert init().resumed
    finally:
        os.kill(worker, signal.SIGKILL)


@pytest.mark.slow
def test_a_child_forked_during_a_flush_neither_hangs_nor_harms_the_run(store):
    result = python("""
        import gc, os, sys, threading, runstore
        run, done = runstore.init(id="r"), threading.Event()
        def churn():
            while not done.is_set():
                run.log({"churn": 1})
                run.flush()
        thread = threading.Thread(target=churn)
        thread.start()
        for _ in range(10):
            if not (child := os.fork()):
                try:
                    run.log({"child": 1})
                except RuntimeError as error:
                    print("belongs to the parent" in str(error))
                run.flush()
                run.finish()
                del run
                gc.collect()
                sys.exit()
            os.waitpid(child, 0)
        done.set()
        thread.join()
        print(runstore.open().run("r").status)
        run.log({"after": 1})
    """)
    assert result.stdout.split() == ["True"] * 10 + ["running"], result.stderr
    assert store.run("r").results() == {"after": 1, "churn": 1}


def test_runs_left_open_by_multiprocessing_workers_are_ended(store):
    python("""
        import multiprocessing, runstore
        def work(divisor):
            runstore.init(id=f"by-{divisor}").log({"x": 1 / divisor})
        for divisor in (0, 1):
            worker = multiprocessing.get_context("fork").Process(target=work, args=(divisor,))
            worker.start()
            worker.join()
    """)
    assert store.runs()["status"].to_list() == ["failed", "finished"]
