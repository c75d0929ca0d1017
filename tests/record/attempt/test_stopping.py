"""`Store.stop`, and the writers that answer it."""

import getpass
import signal
import threading

import pytest
from typer.testing import CliRunner

import runstore
from runstore.cli.commands import app
from runstore.history.maintenance import stopping
from runstore.storage.log import background_sync
from tests.support import HANG, wait_until

ENDINGS = "select status, exit_code from attempts order by attempt, rank"
TRAIN = """
    import time
    background_sync.SYNC_INTERVAL, stopping.PATIENCE = 0.01, patience
    run.register(state=(state := {}))
    try:
        for step in range(first, 10**9):
            state["step"] = step
            time.sleep(pause)
            run.exit_if_stopped(step, all_ranks=True)
            run.log({"x": 0}, step)
    except SystemExit as ended:
        code = ended.code
"""


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(background_sync, "SYNC_INTERVAL", 0.01)
    monkeypatch.setattr(stopping, "POLL", 0.01)
    monkeypatch.setattr(stopping, "PATIENCE", HANG)


def exit_code_of(call, *arguments, **options):
    with pytest.raises(SystemExit) as ended:
        call(*arguments, **options)
    return ended.value.code


def leftovers(root):
    return [p.name for p in root.glob("runs/r/*") if p.suffix not in (".commit", ".parquet")]


def test_a_run_saves_and_ends_and_its_history_says_who_asked(run, store, root):
    run.register(state=(state := {"n": 1}))
    run.exit_if_stopped(1)
    assert CliRunner().invoke(app, ["stop", "r"]).stdout == "Run r has agreed to stop.\n"
    state["n"] = 2
    assert exit_code_of(run.exit_if_stopped, 2) == 3
    assert store.sql(ENDINGS).rows() == [("interrupted", 3)]
    assert (
        store.sql("select error from attempts").item().startswith(f"stopped by {getpass.getuser()}")
    )
    assert store.run("r").checkpoint(2).load() == {"state": {"n": 2}}
    assert leftovers(root) == []


def test_a_stop_wins_over_a_preemption_so_that_the_job_is_not_requeued(run, store):
    run.catch_preemption()
    store.stop("r")
    signal.raise_signal(signal.SIGUSR1)
    assert exit_code_of(run.exit_if_preempted, 1) == 3


def test_under_a_torchrun_that_restarts_failures_the_code_is_0(run, store, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "2")
    run.exit_if_stopped()
    store.stop("r")
    assert exit_code_of(run.exit_if_stopped) == 0
    assert store.run("r").status == "interrupted"


@pytest.mark.parametrize("has_state", [True, False])
def test_meters_stop_and_save_only_if_there_is_something_to_resume(init, store, has_state, capsys):
    def train(stop_at=None):
        with init(quiet=False) as run:
            run.register(state={} if has_state else None)
            steps = []
            for step in run.meters(5):
                steps.append(step)
                if step == stop_at:
                    store.stop("r")
            return steps

    assert exit_code_of(train, 3) == 3
    assert ("no model is saved" in capsys.readouterr().err) != has_state
    assert train() == ([4, 5] if has_state else [1, 2, 3, 4, 5])


def test_a_save_of_the_scripts_own_may_put_the_stop_off(run, store):
    run.exit_if_stopped(1)
    store.stop("r")
    run.exit_if_stopped(2, save=lambda: False)
    assert exit_code_of(run.exit_if_stopped, 3, save=lambda: None) == 3
    assert store.sql("from checkpoints").is_empty()


def test_a_run_that_does_not_listen_is_said_not_to_and_stops_once_it_does(run, store):
    with pytest.raises(RuntimeError, match="run 'r' does not listen so far"):
        store.stop("r")
    assert exit_code_of(run.exit_if_stopped, 1) == 3


def test_a_writer_that_never_answers_is_reported(run, store, monkeypatch):
    run._recorder._writer.after_sync = lambda: None  # as in the first release
    monkeypatch.setattr(stopping, "PATIENCE", 0.05)
    with pytest.raises(RuntimeError, match=r"has not answered .* earlier version"):
        store.stop("r")


def test_a_run_that_is_not_running_is_refused(run, store, root):
    run.finish()
    with pytest.raises(RuntimeError, match="not running: its status is finished"):
        store.stop("r")
    with pytest.raises(KeyError, match="no run 'nope'"):
        store.stop("nope")
    assert leftovers(root) == []


@pytest.mark.slow
def test_a_request_never_stops_a_later_attempt(spawn, init, store, root):
    (killed := spawn(id="r"))("run.exit_if_stopped(1)")
    store.stop("r")
    killed.kill()
    with init() as run:
        run._recorder.stop_listener.look()
        run.exit_if_stopped(2)
    assert store.sql(ENDINGS).rows() == [("crashed", None), ("finished", 0)]
    assert leftovers(root) == []


def test_a_checkpoint_that_needs_an_absent_rank_refuses_until_that_is_there(init, store, root):
    first = init(rank=0, world_size=2)
    first.exit_if_stopped(1, all_ranks=True)
    with pytest.raises(RuntimeError, match="goes on: its checkpoint needs all 2 ranks"):
        store.stop("r")
    with pytest.warns(runstore.RunstoreWarning, match="it goes on: its checkpoint needs all"):
        first.exit_if_stopped(2, all_ranks=True)
    second = init(rank=1, world_size=2)
    second.exit_if_stopped(1, all_ranks=True)
    store.stop("r")
    second.exit_if_stopped(2, all_ranks=True)  # which the first has passed

    codes = []

    def end(run):
        codes.append((exit_code_of(run.exit_if_stopped, 3, all_ranks=True), leftovers(root)))

    (waiting := threading.Thread(target=end, args=[second])).start()
    wait_until(lambda: ("interrupted", 3) in store.sql(ENDINGS).rows())
    assert codes == []  # it does not exit before the other has saved
    end(first)
    waiting.join(HANG)
    assert codes == [(3, []), (3, [])]  # nor before the run is compacted
    assert store.sql("select step, ranks from checkpoints").rows() == [(3, 2)]


def test_no_rank_stops_if_one_does_not_listen(init, store, monkeypatch):
    first, second = (init(rank=rank, world_size=2) for rank in range(2))
    first.exit_if_stopped(1)
    with pytest.raises(RuntimeError, match="rank 1 of run 'r' does not listen"):
        store.stop("r")
    monkeypatch.setattr(stopping, "PATIENCE", 0.05)
    with pytest.warns(runstore.RunstoreWarning, match="it goes on: rank 1 does not listen"):
        first.exit_if_stopped(2)
    for step in (2, 3):
        second.exit_if_stopped(step)
        first.exit_if_stopped(step + 1)
    assert store.run("r").status == "running"


@pytest.mark.slow
def test_processes_that_are_steps_apart_stop_at_one_step(spawn, store, root):
    ranks = [spawn(id="r", rank=rank, world_size=3) for rank in range(3)]
    for process, first in zip(ranks, (1, 200, 40), strict=True):
        process("from runstore.storage.log import background_sync")
        process("from runstore.history.maintenance import stopping")
        process.start(TRAIN, first=first, pause=0.002, patience=HANG)
    wait_until(lambda: store.metrics()["rank"].n_unique() == 3)
    store.stop("r", wait=True)
    assert store.sql(ENDINGS).rows() == [("interrupted", 3)] * 3
    ((step, shards),) = store.sql("select step, ranks from checkpoints").rows()
    for process in ranks:
        process.result()
        assert (process("code"), process("step"), shards) == (3, step, 3)
    assert leftovers(root) == []
