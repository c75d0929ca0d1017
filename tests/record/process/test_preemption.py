import multiprocessing
import signal
import time

import pytest

import runstore
from tests.support import python


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_at_the_end_of_the_step_and_the_users_handler_runs(store, number):
    script = """
        import signal, sys, runstore
        signal.signal(signal.SIGUSR1, lambda *_: print("mine"))
        with runstore.init(id="r", quiet=True) as run:
            run.register(state=(state := {}))
            run.catch_preemption()
            for step in range(run.restore() + 1, 6):
                if step == 3:
                    signal.raise_signal(int(sys.argv[1]))
                state["step"] = step
                run.log({"x": step}, step)
                run.exit_if_preempted(step)
    """
    result = python(script, int(number))
    said = "mine\n" * (number == signal.SIGUSR1)
    assert (result.returncode, result.stdout, result.stderr) == (128 + number, said, "")
    assert store.runs().select("status", "exit_code").row(0) == ("interrupted", 128 + number)
    assert store.run("r").checkpoint().load() == {"state": {"step": 3}}
    assert python(script, int(number)).returncode == 0
    assert store.metrics()["step"].to_list() == [1, 2, 3, 4, 5]


def test_handlers_are_as_they_were_without_it_and_after_it(run):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(RuntimeError, match="call catch_preemption"):
        run.exit_if_preempted()
    run.catch_preemption()
    run.catch_preemption()
    assert signal.getsignal(signal.SIGTERM) != before
    run.finish()
    assert signal.getsignal(signal.SIGTERM) == before


def test_runs_that_finish_out_of_order_leave_the_signal_deadly():
    result = python("""
        import signal, runstore
        runs = [runstore.init(quiet=True) for _ in range(2)]
        for run in runs:
            run.catch_preemption()
        for run in runs:
            run.finish()
        signal.raise_signal(signal.SIGTERM)
    """)
    assert result.returncode == -signal.SIGTERM


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_can_still_be_terminated(run):
    run.catch_preemption()
    fork = multiprocessing.get_context("fork")
    started = fork.Event()
    worker = fork.Process(target=lambda: (started.set(), time.sleep(30)))
    worker.start()
    assert started.wait(30)
    worker.terminate()
    worker.join()
    run.finish()
    assert worker.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("number", [signal.SIGKILL, "SIGTERM", 999])
def test_what_is_no_catchable_signal_is_refused(run, number):
    with pytest.raises(ValueError, match="cannot catch the signal"):
        run.catch_preemption(number)


def test_processes_that_a_cycle_starts_outlive_the_warning(run):
    class Loader:
        def __iter__(self):
            return iter([python("import signal; signal.raise_signal(signal.SIGUSR1)").returncode])

    run.catch_preemption([signal.SIGUSR1])
    assert next(runstore.cycle(Loader())) == 0
    run.finish()
    assert next(runstore.cycle(Loader())) == -signal.SIGUSR1


def test_a_sigusr2_of_the_scripts_own_stops_it_only_if_asked_to(run):
    calls = []
    before = signal.signal(signal.SIGUSR2, lambda number, frame: calls.append(number))
    try:
        run.catch_preemption()
        signal.raise_signal(signal.SIGUSR2)
        run.exit_if_preempted()
        run.catch_preemption(signal.SIGUSR2)
        signal.raise_signal(signal.SIGUSR2)
        with pytest.raises(SystemExit, match="140"):
            run.exit_if_preempted()
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert calls == [signal.SIGUSR2] * 2
