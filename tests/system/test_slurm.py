"""Jobs under a real SLURM. It looks at time limits every 30 seconds, so one test has all jobs."""

import shutil
from pathlib import Path

import pytest

from tests.docs.pages import REPO, pieces, reading
from tests.support import HANG, wait_until
from tests.system.slurm import Slurm

ENDLESS = """
import hydra, runstore, time

@hydra.main()
def main(cfg):
    with runstore.init(name=cfg.name, capture=["provenance"]) as run:
        run.register(state=(state := {"sum": 0}))
        run.catch_preemption()
        start = run.restore()
        for step in range(start + 1, start + 4 if start else 10**9):
            time.sleep(0.1)
            state["sum"] += 1
            run.log(state, step)
            run.exit_if_preempted(step)

main()
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    yield (cluster := Slurm(tmp_path_factory.mktemp("slurm")))
    cluster.close()


def test_the_manuals_sweep_runs_as_an_array(slurm, store, checking):
    config, script, *_ = pieces("docs/how-to/sweeps.md")
    Path("config.yaml").write_text(config.code)
    Path("train.py").write_text(script.code)
    with reading("docs/how-to/sweeps.md", "Hydra on SLURM") as page:
        slurm(*page.take("sh").words)
    runs = store.runs().sort("lr")
    assert runs.select("lr", "status").rows() == [(0.01, "finished"), (0.1, "finished")]
    assert runs["run_group"].n_unique() == 1


def test_jobs_are_warned_requeued_and_resumed_or_hit_their_time_limit(slurm, store, checking):
    def example(port, *flags):
        command = ["sbatch", "--parsable", *flags, "job.sbatch", f"--steps={10**9}"]
        return slurm(*command, MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

    def sweep(name, requeues):
        settings = {"name": name, "timeout_min": 10, "max_num_timeout": requeues}
        overrides = [f"hydra.launcher.{key}={value}" for key, value in settings.items()]
        overrides += ["hydra/launcher=submitit_slurm", f"hydra.sweep.dir={name}", f"+name={name}"]
        return slurm.start("python", "endless.py", "--multirun", *overrides)

    def logging(attempt):
        query = "select distinct name from runs join metrics using (run_id) where attempt = ?"
        return set(store.sql(query, [attempt])["name"])

    def ends(name):
        query = """
            select attempt, a.status, a.exit_code from attempts a join runs using (run_id)
            where name = ? order by attempt, rank
        """
        return store.sql(query, [name]).rows()

    shutil.copytree(REPO / "examples/preemption", ".", dirs_exist_ok=True)
    Path("endless.py").write_text(ENDLESS)
    warned, unwarned = example("29500"), example("29501", "--ntasks=1", "--signal=CONT")
    requeued, given_up = sweep("requeued", 1), sweep("given_up", 0)
    wait_until(lambda: len(logging(1)) == 4)
    jobs = dict(map(str.split, slurm("squeue", "--noheader", "--format=%j %i").splitlines()))

    slurm.update(unwarned, "EndTime=now+10")
    for job in (warned, jobs["requeued"], jobs["given_up"]):
        slurm.update(job, "EndTime=now+110")
    for job in (warned, jobs["requeued"]):
        wait_until(lambda: slurm.state(job) == "PENDING")  # noqa: B023
        slurm.update(job, "TimeLimit=60")
        # In place of two minutes from now. At once, its new credential might count as revoked.
        slurm.update(job, "StartTime=now+5")
    wait_until(lambda: f"job-{warned}" in logging(2))
    slurm("scancel", warned)
    wait_until(lambda: (slurm.state(warned), slurm.state(unwarned)) == ("CANCELLED", "TIMEOUT"))

    assert ends(f"job-{warned}") == [(1, "interrupted", 138)] * 2 + [(2, "interrupted", 143)] * 2
    assert ends(f"job-{unwarned}") == [(1, "interrupted", 143)]
    output = requeued.communicate(timeout=HANG)[0]
    assert requeued.returncode == 0, output
    assert ends("requeued") == [(1, "interrupted", 140), (2, "finished", 0)]
    assert "timed-out too many times" in given_up.communicate(timeout=HANG)[0]
    assert ends("given_up") == [(1, "interrupted", 140)]

    # No step was lost or done twice, and each run that was cut short has saved its last one.
    steps = store.sql("select list(step order by step) from all_metrics group by run_id, rank")
    assert [each == list(range(1, len(each) + 1)) for (each,) in steps.rows()] == [True] * 5
    assert (store.metrics("sum")["value"] == store.metrics("sum")["step"]).all()
    for run_id, step in store.runs(status="interrupted").select("run_id", "step").rows():
        assert store.run(run_id).checkpoint().step == step
