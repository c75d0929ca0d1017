"""Real launches: torchrun over loopback, and the environments that launchers set."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import uuid
import warnings
from pathlib import Path

import psutil
import pytest
import torch

import runstore
from runstore.record.attempt import elastic
from tests.support import HANG, kill_with_children, wait_until

EXAMPLE = Path(__file__).parents[3] / "examples" / "preemption"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture
def torchrun():
    started = []

    def start(*arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        started.append(psutil.Popen([*command, *map(str, arguments)], env=os.environ | LOOPBACK))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            kill_with_children(process)


def reached(store, step):
    return len(store.sql("from runs where run_id = 'r' and step >= ?", [step]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [[], pytest.param(["--fsdp"], marks=pytest.mark.slow)], ids=["ddp", "fsdp"]
)
def test_a_job_that_is_killed_and_preempted_ends_as_an_unbroken_one(torchrun, store, options):
    script = [EXAMPLE / "train.py", *options]
    job = torchrun(*script, "--id=r", "--steps=1000000")
    wait_until(lambda: reached(store, 50) and len(store.sql("from checkpoints")))
    kill_with_children(job)
    wait_until(lambda: store.run("r").status == "crashed")
    killed_at = store.runs()["step"].item()

    job = torchrun(*script, "--id=r", "--steps=1000000")
    wait_until(lambda: reached(store, killed_at + 5))
    os.kill(
        store.sql("select pid from attempts where rank = 1 and attempt = 2").item(), signal.SIGUSR1
    )
    job.wait(HANG)
    stopped_at = store.runs()["step"].item()
    assert (store.run("r").status, store.run("r").checkpoint().step) == ("interrupted", stopped_at)

    steps = f"--steps={(stopped_at // 20 + 2) * 20}"
    assert torchrun(*script, "--id=r", steps).wait(HANG) == torchrun(*script, steps).wait(HANG) == 0
    (twin,) = set(store.runs()["run_id"]) - {"r"}  # its ranks have found one run without an id
    curves = [store.metrics("loss", run).select("rank", "step", "value") for run in ("r", twin)]
    assert curves[0].equals(curves[1])
    assert curves[0]["rank"].n_unique() == 2
    states = [store.run(run).checkpoint().load() for run in ("r", twin)]
    for pick in (lambda s: s["model"], lambda s: s["optimizer"]["state"]):
        torch.testing.assert_close(pick(states[0]), pick(states[1]), rtol=0, atol=0)

    plain = torch.nn.Sequential(torch.nn.Linear(16, 33), torch.nn.ReLU(), torch.nn.Identity())
    plain.append(torch.nn.Linear(33, 1))
    store.run("r").checkpoint().load_into(model=plain)
    x = torch.randn(450, 16, generator=torch.Generator().manual_seed(0))
    assert (plain(x) - x.sin().sum(1, keepdim=True)).square().mean() < 2  # untrained, about 7


METERS = """
import time, torch, runstore
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
torch.distributed.all_reduce = torch.distributed.barrier = None  # the script asks for neither


class Slow:
    def state_dict(self):
        time.sleep(2 * (torch.distributed.get_rank() == 0))  # so that rank 1 has saved first
        return {}

    def load_state_dict(self, state): ...


with runstore.init(id="r", capture=False) as run:
    run.register(model=model, slow=Slow())
    for step in (meters := run.meters(log_every=1, all_ranks=True)):
        (loss := model(torch.ones(2)).sum()).backward()
        meters.add({"loss": loss})
"""


@pytest.mark.slow
@pytest.mark.parametrize("collective", [True, False])
def test_a_stop_ends_both_ranks_of_torchrun_at_one_step(torchrun, store, collective):
    Path("meters.py").write_text(METERS)
    if collective:
        job, code = torchrun(EXAMPLE / "train.py", "--id=r", "--steps=1000000"), 3
    else:
        job, code = torchrun("--max-restarts=2", "meters.py"), 0
    wait_until(lambda: reached(store, 5))
    store.stop("r")
    assert bool(job.wait(HANG)) == bool(code)
    assert store.sql("select status, exit_code from attempts").rows() == [("interrupted", code)] * 2
    last = store.sql("select step, ranks from checkpoints where is_last").row(0)
    assert store.sql("select max(step), 2 from metrics group by rank").rows() == [last] * 2


@pytest.mark.slow
def test_only_rank_0_may_call_init_and_a_process_group_alone_is_a_rendezvous(
    spawn, store, tmp_path
):
    ranks = [spawn(), spawn()]
    for rank, process in enumerate(ranks):
        process.start(
            """
            import os, torch.distributed as dist
            os.environ.update(loopback)
            dist.init_process_group("gloo", init_method=url, rank=rank, world_size=2)
            """,
            loopback=LOOPBACK,
            rank=rank,
            url=f"file://{tmp_path}/rendezvous",
        )
    for process in ranks:
        process.result()
    ranks[0]("with runstore.init('alone', store=root) as run: run.checkpoint(1)")
    for process in reversed(ranks):
        process("with runstore.init('both', store=root) as run: run.log({'x': 1})")
    found = store.sql("select project, rank from runs join attempts using (run_id) order by all")
    assert found.rows() == [("alone", 0), ("both", 0), ("both", 1)]
    assert (len(store.runs()), len(store.sql("from checkpoints"))) == (2, 1)


PREEMPTED = """
import os, signal, time

if url:
    import torch.distributed as dist

    os.environ.update(loopback)
    dist.init_process_group("gloo", init_method=url, rank=rank, world_size=2)


class SignalHandler:  # submitit's, as far as runstore knows it
    def checkpoint_and_try_requeue(self, number, frame):
        at_requeue.extend(runstore.open(root).sql("select step, ranks from checkpoints").rows())


class Slow:
    delay = 0

    def state_dict(self):
        time.sleep(self.delay)
        return {}

    def load_state_dict(self, state): ...


at_requeue = []
signal.signal(signal.SIGUSR2, SignalHandler().checkpoint_and_try_requeue)
run = runstore.init(id="r", store=root, rank=rank, world_size=2, capture=False, quiet=True)
run.register(slow=(slow := Slow()))
run.catch_preemption()
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_group", [True, False])
def test_a_preempted_rank_requeues_only_once_the_others_have_saved(spawn, tmp_path, has_group):
    ranks, url = [spawn(), spawn()], has_group and f"file://{tmp_path}/rendezvous"
    for rank, process in enumerate(ranks):
        process.start(PREEMPTED, loopback=LOOPBACK, rank=rank, url=url)
    for process in ranks:
        process.result()
    for process in ranks:
        process.start("""
            slow.delay = 3 * rank
            signal.raise_signal(signal.SIGUSR2)
            try:
                run.exit_if_preempted(7, all_ranks=True)
            except SystemExit as error:
                code = error.code
        """)
    for process in ranks:
        process.result()
        assert process("code, at_requeue") == (140, [(7, 2)])


@pytest.fixture
def launch(spawn):
    def start(rank, **variables):
        env = {"RANK": rank, "WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}
        env = {name: str(value) for name, value in (env | variables).items() if value is not None}
        process = spawn()
        process("import os; os.environ.update(env)", env=env)
        return process

    return start


def ranks_by_run(store):
    query = "select list(rank order by rank) from attempts group by run_id order by min(started_at)"
    return store.sql(query).to_series().to_list()


def test_launches_that_look_alike_are_separate_runs_of_all_their_ranks(launch, store):
    for _ in range(2):
        ranks = [launch(rank) for rank in range(4)]
        for process in ranks:
            process.start("runstore.init(store=root).finish()")
        for process in ranks:
            process.result()
    assert ranks_by_run(store) == [[0, 1, 2, 3]] * 2


def test_a_rank_does_not_join_an_earlier_launch_that_crashed(launch, store):
    launch(0).init(store=store.path).kill()
    for rank in (1, 0):
        launch(rank).init(store=store.path)
    assert ranks_by_run(store) == [[0], [0, 1]]


def test_an_elastic_restart_resumes_the_run(launch, store):
    variables = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_MAX_RESTARTS": 3}
    for restarts in range(2):
        env = variables | {"TORCHELASTIC_RESTART_COUNT": restarts, "MASTER_PORT": 1000 + restarts}
        launch(0, **env).init(store=store.path).kill()
    assert store.runs()["attempts"].to_list() == [2]


@pytest.mark.parametrize("max_restarts", [0, 3])
def test_a_change_of_membership_resumes_the_run_or_warns(launch, store, tmp_path, max_restarts):
    """It leaves the restart count at 0, and makes the agent's folder for that count anew."""
    folder = tmp_path / "agent" / "attempt_0" / "0"
    env = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_MAX_RESTARTS": max_restarts}
    env |= {"TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_ERROR_FILE": folder / "error.json"}
    for world_size in (2, 3):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        worker = launch(0, WORLD_SIZE=world_size, **env)
        worker("import warnings; said = []; warnings.showwarning = lambda m, *_: said.append(m)")
        said = worker.init(store=store.path)("' '.join(map(str, said))")
        worker.kill()
    assert store.runs()["attempts"].to_list() == ([2] if max_restarts else [1, 1])
    assert ("pass --max-restarts" in said) == (not max_restarts)


class TestARestartedSweep:
    """Its first setting has finished. Each worker is a new process, and the agent is a folder."""

    @pytest.fixture
    def restart(self, monkeypatch, tmp_path):
        env = {"RANK": 0, "WORLD_SIZE": 1, "MASTER_ADDR": "a", "TORCHELASTIC_MAX_RESTARTS": 3}
        env |= {"TORCHELASTIC_RUN_ID": uuid.UUID(int=1), "TORCHELASTIC_RESTART_COUNT": 1}
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(elastic, "agent_start", lambda: 1.0)
        attempts = itertools.count()

        def restart(agent="agent"):
            (folder := tmp_path / agent / f"attempt_{next(attempts)}" / "0").mkdir(parents=True)
            monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(folder / "error.json"))

        restart()
        return restart

    @pytest.fixture
    def train(self, root):
        def train(exit_code=0, **arguments):
            with warnings.catch_warnings(action="ignore"):  # of the changed config
                run = runstore.init(store=root, capture=False, quiet=True, **arguments)
            run.finish(exit_code)
            return run.id

        return train

    @pytest.mark.parametrize("agent", ["agent", "replacement"])
    @pytest.mark.parametrize("started", [0, 1])
    @pytest.mark.parametrize("skips", [True, False])
    def test_each_setting_reopens_its_own_run(self, restart, train, agent, started, skips):
        ids = [train(lr - 1, config={"lr": lr, "started": 0}) for lr in (1, 2)]
        restart(agent)
        again = [train(config={"lr": lr, "started": started}) for lr in (1, 2, 3)[skips:]]
        assert again[:-1] == ids[skips:]
        assert again[-1] not in ids

    def test_a_setting_that_had_not_begun_gets_a_new_run(self, restart, train, store):
        train(name="first")
        restart()
        train(name="second")
        assert sorted(store.runs()["name"]) == ["first", "second"]

    def test_names_that_tell_nothing_are_refused(self, restart, train):
        train(name="12:00")
        train(1, name="13:00")
        restart()
        with pytest.raises(RuntimeError, match="give each run an id"):
            train(name="14:00")


def test_independent_slurm_tasks_are_separate_runs(launch, store):
    for task in range(3):
        env = {"SLURM_JOB_ID": 7, "SLURM_PROCID": task, "SLURM_NTASKS": 3, "MASTER_ADDR": None}
        launch(None, WORLD_SIZE=None, **env).init(store=store.path)
    assert ranks_by_run(store) == [[0]] * 3


def test_a_world_size_of_one_opts_out(launch, store):
    for rank in (0, 1):
        launch(rank).init(store=store.path, world_size=1)
    assert ranks_by_run(store) == [[0]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("is_stopped", [False, True])
def test_the_slurm_example_requeues_itself_when_it_is_warned(store, tmp_path, is_stopped):
    """With shell scripts in place of srun and scontrol."""
    tools = {
        "scontrol": 'case $1 in show) echo 127.0.0.1;; *) echo "$@" >> "$0.log";; esac',
        "srun": 'SLURM_PROCID=0 SLURM_NTASKS=1 exec "$@"',
        "python": f'exec {sys.executable} "$@"',
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "MASTER_PORT": "0"}
    command = ["bash", "job.sbatch", "--steps=1000000"]
    with subprocess.Popen(command, cwd=EXAMPLE, env=os.environ | LOOPBACK | env) as job:
        try:
            wait_until(lambda: len(store.metrics()) > 1)
            if is_stopped:
                store.stop("job-7")
                job.wait(HANG)
        finally:
            for task in psutil.Process(job.pid).children() if job.poll() is None else ():
                task.send_signal(signal.SIGUSR1)
    calls = [log.read_text() for log in tmp_path.glob("scontrol.log")]
    assert (job.returncode, calls) == ((3, []) if is_stopped else (138, ["requeue 7\n"]))
    assert runstore.open().run("job-7").status == "interrupted"
