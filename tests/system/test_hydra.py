"""Runs in the jobs of the real Hydra, with its own launcher and with submitit's local one."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import runstore
from tests.support import HANG, python

CONFIG = """
lr: 0.1
opt: {rate: '${lr}', home: '${oc.env:HOME}', data: '???'}
hub_token: abcdefgh
"""
AS_PLAIN_TEXT = "import warnings; warnings.formatwarning = lambda message, *_: str(message)"
SUBMITIT = "hydra/launcher=submitit_local"
RUNS = "select config.lr::double as lr, * from runs order by lr, started_at"


def launch(body, *arguments, code=0, before="", after="", **environment):
    """Run a script whose job is `body`."""
    Path("config.yaml").write_text(CONFIG)
    Path("train.py").write_text(
        f"import hydra, os, signal, subprocess, sys, runstore\n{before}\n"
        "@hydra.main(config_path='.', config_name='config')\n"
        f"def main(cfg):\n{textwrap.indent(textwrap.dedent(body), '    ')}\nmain()\n{after}"
    )
    command, env = [sys.executable, "train.py", *arguments], os.environ | environment
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG, env=env)
    assert result.returncode == code, result.stderr
    assert "RunstoreWarning" not in result.stderr
    return result


def runs(*columns):
    return runstore.open().sql(RUNS).select(columns).rows()


@pytest.mark.parametrize("launcher", ["hydra/launcher=basic", SUBMITIT])
def test_a_multirun_lands_in_one_store_with_each_jobs_own_config_and_status(launcher, monkeypatch):
    monkeypatch.delenv("RUNSTORE_DIR")
    body = """
        runstore.init().log({"loss": cfg.lr})
        if cfg.lr == 2:
            raise ValueError("diverged")
    """
    launch(body, "-m", launcher, "hydra.job.chdir=True", "lr=1,2,3", "hub_token=ijklmnop", code=1)
    assert list(Path().rglob("runstore.json")) == [Path("runstore-data/runstore.json")]
    (sweep,) = map(str, Path().glob("multirun/*/*"))
    assert runs("lr", "status", "run_group") == [
        (1, "finished", sweep),
        (2, "failed", sweep),
        (3, "finished", sweep),
    ]
    store, run_id = runstore.open(), runs("run_id")[1][0]
    assert store.sql("select overrides, error from attempts where run_id = ?", [run_id]).rows() == [
        (["lr=2", "hub_token=<hidden>"], "ValueError: diverged")
    ]
    assert store.run(run_id).config == {
        "lr": 2,
        "opt": {"rate": 2, "home": "${oc.env:HOME}", "data": "???"},
        "hub_token": "<hidden>",
    }
    assert "train.py" in store.run(run_id).source()


@pytest.mark.parametrize(
    ("mode", "ending", "code", "recorded"),
    [
        ("--run", "{}['lr']", 1, ("failed", 1, "KeyError: 'lr'")),
        ("--run", "sys.exit(3)", 3, ("failed", 3, None)),
        ("--multirun", "raise KeyboardInterrupt", -2, ("interrupted", 130, None)),
    ],
)
def test_a_run_that_is_left_open_has_the_status_of_its_job(store, mode, ending, code, recorded):
    launch(f"runstore.init(capture=False); {ending}", mode, code=code)
    assert store.sql("select status, exit_code, error from attempts").rows() == [recorded]
    assert (runs("run_group") == [(None,)]) == (mode == "--run")


def test_what_the_script_passes_wins_and_an_evaluator_changes_nothing(store):
    launch("runstore.init(id='r', config={'lr': 5}, group='mine')", "-m")
    launch("runstore.init(id='r'); runstore.init(id='r', resume='attach')", "-m", "lr=7")
    assert (store.run("r").config, store.run("r").group) == ({"lr": 5}, "mine")


def test_jobs_that_share_an_id_are_told_so():
    result = launch("runstore.init(id='a').finish()", "-m", "lr=1,2", before=AS_PLAIN_TEXT)
    assert "has changed: lr, opt.rate. If the jobs of a sweep share this id" in result.stderr


def test_a_run_in_a_global_variable_outlives_its_job(store):
    body = "global run; run = run or runstore.init(id='r'); run.log({'lr': cfg.lr})"
    launch(body, "-m", "lr=1,2", before="run = None", after="run.log({'lr': 3})")
    assert (store.metrics()["value"].to_list(), runs("status")) == ([1, 2, 3], [("finished",)])


def test_a_process_that_the_job_starts_finds_the_same_store(monkeypatch):
    monkeypatch.delenv("RUNSTORE_DIR")
    child = "import runstore; runstore.init(id='child')"
    launch(f"subprocess.run([sys.executable, '-c', {child!r}])", "hydra.job.chdir=True")
    assert runs("run_id") == [("child",)]


def test_a_script_for_wandb_gets_a_run_for_each_job(store):
    body = """
        wandb.init(config={"lr": cfg.lr}).log({"loss": cfg.lr}, commit=False)
        assert cfg.lr == 1
    """
    launch(body, "-m", "lr=1,2", before="from runstore.compat import wandb", code=1)
    assert runs("lr", "status", "attempts") == [(1, "finished", 1), (2, "failed", 1)]
    assert sorted(store.metrics("loss")["value"]) == [1, 2]


WARNED = """
    with runstore.init(capture=False) as run:
        run.register(state=(state := {"sum": 0}))
        run.catch_preemption()
        for step in range(run.restore() + 1, 6):
            if step == 3:
                signal.raise_signal(signal.SIGUSR2)
            state["sum"] += cfg.lr
            run.log(state, step)
            run.exit_if_preempted(step)
"""


def test_submitit_requeues_after_the_checkpoint_and_each_job_resumes_its_run(store):
    launch(WARNED, "-m", SUBMITIT, "lr=1,10", "hydra.launcher.timeout_min=600")
    assert runs("lr", "status", "attempts") == [(1, "finished", 2), (10, "finished", 2)]
    for lr, run_id in runs("lr", "run_id"):
        points = store.metrics(runs=run_id).select("value", "attempt").rows()
        assert points == [(lr, 1), (2 * lr, 1), (3 * lr, 1), (4 * lr, 2), (5 * lr, 2)]
    first = store.sql("select distinct status, exit_code from attempts where attempt = 1")
    assert first.rows() == [("interrupted", 140)]


def test_a_job_that_submitit_will_not_requeue_has_saved_all_the_same(store):
    script = "import runstore, signal, submitit, types\n"
    script += f"def train(cfg):{WARNED}\n"
    script += "submitit.LocalExecutor('logs').submit(train, types.SimpleNamespace(lr=1)).result()"
    assert "timed-out and not checkpointable" in python(script).stderr
    assert runs("status") == [("interrupted",)]
    assert store.sql("select step from checkpoints").item() == 3


def test_a_run_that_ends_before_it_heeds_the_signal_still_has_its_job_requeued(store):
    body = """
        with runstore.init(id="outer") as outer, runstore.init(id="inner") as inner:
            outer.catch_preemption()
            inner.catch_preemption()
            if not outer.resumed:
                signal.raise_signal(signal.SIGUSR2)
                inner.exit_if_preempted()
    """
    launch(body, "-m", SUBMITIT, "hydra.launcher.timeout_min=600")
    assert runs("status", "attempts") == [("finished", 2)] * 2


def test_a_job_that_is_stopped_on_request_is_not_requeued(store):
    body = """
        with runstore.init(id="r", capture=False) as run:
            run.catch_preemption()
            assert not run.resumed
            signal.raise_signal(signal.SIGUSR2)
            threading.Thread(target=runstore.open().stop, args=["r"], daemon=True).start()
            while True:
                run.exit_if_stopped()
                time.sleep(0.01)
    """
    script = f"import runstore, signal, submitit, threading, time\ndef train():{body}\n"
    script += "executor = submitit.LocalExecutor('logs')\n"
    script += "executor.update_parameters(timeout_min=600)\n"
    script += "executor.submit(train)._process.wait()"
    assert python(script).returncode == 0
    assert runs("status", "exit_code", "attempts") == [("interrupted", 3, 1)]


def test_the_ranks_of_a_submitit_job_share_a_run(store):
    body = """
        os.environ.update(RANK=os.environ["SUBMITIT_LOCAL_GLOBALID"], WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1")
        runstore.init(capture=False).log({"lr": cfg.lr})
    """
    launch(body, "-m", SUBMITIT, "hydra.launcher.tasks_per_node=2", "lr=1,2")
    ranks = store.sql("select list(rank order by rank) from metrics group by run_id, value")
    assert (ranks.rows(), len(store.runs())) == ([([0, 1],)] * 2, 2)


def test_only_a_requeued_job_goes_on_with_a_run_and_only_from_a_checkpoint(store):
    body = """
        for name in ("saves", "does not save"):
            run = runstore.init(name=name, capture=False)
            run.log({"x": 1})
            if name == "saves":
                run.checkpoint()
    """
    counts = "select name, attempts from runs order by all"
    launch(body, SLURM_JOB_ID="7")
    assert "no checkpoint" in launch(body, SLURM_JOB_ID="7", SLURM_RESTART_COUNT="1").stderr
    assert store.sql(counts).rows() == [("does not save", 1)] * 2 + [("saves", 2)]
    launch(body, SLURM_JOB_ID="7")  # a cluster gives its ids out again
    assert store.sql(counts).rows() == [("does not save", 1)] * 3 + [("saves", 1), ("saves", 2)]
