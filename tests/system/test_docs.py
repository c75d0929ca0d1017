"""The pages whose code needs other tools, or an S3 server."""

# ruff: noqa: F811 - fixtures of other modules

import subprocess
import sys
from pathlib import Path

import nbformat
import optuna
import polars as pl
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import runstore
from tests.docs.conftest import model, trained  # noqa: F401
from tests.docs.pages import REPO, reading
from tests.docs.test_reading import runs_on_dashboard
from tests.interchange.imports.files import event_file, history, scalar, wandb_log, write
from tests.support import HANG, curve, wait_until
from tests.system.test_notebooks import execute  # noqa: F401
from tests.system.test_s3 import bucket, server  # noqa: F401
from tests.system.trainings.forking import Scripts

TRAIN = """
import os, sys, wandb

wandb.init(name=" ".join(sys.argv[1:]) or "rank " + os.environ["RANK"])
wandb.log({"loss": 0.5})
"""


@pytest.fixture(scope="module")
def script():
    yield (scripts := Scripts("from_the_docs"))
    scripts.close()


@pytest.fixture
def old_logs():
    event_file("runs/old", 0, [scalar(1, 0, 1.0)])
    wandb_log("wandb/run", [history(0, loss=2)])
    write("mlruns/0/m/meta.yaml", "run_uuid: m\nstart_time: 1700000000000\nstatus: 3\n")
    write("mlruns/0/m/metrics/loss", "1700000001000 3 0\n")
    write("results.csv", "step,loss\n0,4\n")


def in_tensorboard(folder):
    found = EventAccumulator(folder).Reload() if Path(folder).exists() else None
    return found.Tags()["scalars"] if found else []


def mirrors_a_new_run(page, init):
    with page.process():
        init(id="live").log({"loss": 1})
        wait_until(lambda: in_tensorboard("tb/live") == ["loss"])


def test_importing(old_logs, store):
    write("lightning_logs/version_0/metrics.csv", "step,loss\n0,5\n")
    with reading("docs/how-to/importing.md") as page:
        page.command()
        assert store.runs().is_empty()
        page.command()
        (run_id,) = page.python(store=store)["report"].runs
    assert sorted(store.metrics("loss")["value"]) == [1, 2, 3, 4, 5]
    assert store.runs(project="digits")["run_id"].item() == run_id


def test_exporting(trained, init):
    for run_id in "abc":
        trained(run_id)
    with reading("docs/how-to/exporting.md") as page:
        page.command()
        assert len(pl.read_csv("metrics.csv")) == 27
        page.command()
        assert len(pl.read_csv("loss.csv")) == 6
        page.command()
        assert "val/acc" in in_tensorboard("tb/c")
        mirrors_a_new_run(page, init)
        page.command()
        assert Path("folder/best.json").exists()


def test_switching_in_and_out(old_logs, init):
    with reading("docs/how-to/switching.md", "Bring your old runs", "Take runs out again") as page:
        page.command()
        page.command()
        assert sorted(pl.read_csv("metrics.csv")["value"]) == [1, 2, 3, 4]
        mirrors_a_new_run(page, init)


def test_a_script_runs_as_it_is(store, spawn, monkeypatch):
    write("train.py", TRAIN)
    monkeypatch.setenv("PET_RDZV_BACKEND", "c10d")  # torchrun's flags, for a free port on loopback
    monkeypatch.setenv("PET_RDZV_ENDPOINT", "127.0.0.1:0")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    with reading("docs/how-to/switching.md", "Run a script as it is") as page:
        for _ in range(2):
            with page.process() as process:
                assert process.wait(300) == 0
        job = spawn()  # install() is for good, so it gets a process of its own
        job("import os; os.chdir(root.parent); os.environ['RUNSTORE_DIR'] = str(root)")
        job(page.take("python").code)
        job("with SummaryWriter('one line') as writer: writer.add_scalar('loss', 0.5, 0)")
        assert job("__import__('wandb') is wandb and __import__('comet_ml') is comet_ml")
    names = store.sql("select name from runs join metrics using (run_id) order by name")["name"]
    assert names.to_list() == ["--lr 3e-4", "one line", *(f"rank {n}" for n in range(4))]


def test_jupysql(run, execute):
    run.log({"val/acc": 0.75})
    with reading("docs/how-to/analysis.md", "In a notebook") as page:
        # JupySQL fails to load beside a PySpark that lacks its extra "connect".
        cells = ["import runstore, sys\nsys.modules['pyspark'] = None", page.take("ipython").code]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    assert "0.75" in execute(notebook)[-1].data["text/plain"]


def test_lightning(script, store):
    with reading("docs/how-to/frameworks.md", "Lightning") as page:
        script("with_lightning", blocks=[page.take("python").code, page.take("python").code])
    assert store.run("lr3e-4").checkpoint("best").score == pytest.approx(0.2)
    assert len(curve("test_loss", "lr3e-4")) == 1


def test_the_hugging_face_trainer_starts_and_resumes(script):
    for steps in (2, 4):
        with reading("docs/how-to/frameworks.md", "Hugging Face Trainer") as page:
            script("with_trainer", block=page.take("python").code, steps=steps)
    assert [step for step, _ in curve("train/loss", "lr3e-4")] == [1, 2, 3, 4]


def test_accelerate_starts_and_resumes(script, store):
    for steps in (2, 4):
        with reading("docs/how-to/frameworks.md", "Accelerate") as page:
            script("with_accelerate", block=page.take("python").code, steps=steps)
    assert store.metrics("loss").select("step", "attempt").rows() == [
        (1, 1),
        (2, 1),
        (3, 2),
        (4, 2),
    ]
    assert (store.run("lr3e-4").status, store.run("lr3e-4").config) == ("finished", {"lr": 0.1})


def test_each_framework_takes_its_hook(script):
    with reading("docs/how-to/switching.md", "Use a framework's own hook") as page:
        script("with_all", block=page.take("python").code)


def test_push_pull_and_look(trained, bucket, tmp_path, monkeypatch):
    trained("lr3e-4")
    with reading(
        "docs/how-to/remote.md", "Other machines and object storage", bucket=bucket
    ) as page:
        page.command()
        monkeypatch.setenv("RUNSTORE_DIR", str(tmp_path / "laptop"))
        page.command()
        assert runstore.open().best("val/acc")["value"].item() == 0.8
        with pytest.raises(FileNotFoundError):
            runstore.open().run("lr3e-4").checkpoint().load()
        assert "lr3e-4" in runs_on_dashboard(page)


def test_a_synced_run_resumes_on_an_empty_disk_and_is_read_in_the_bucket(trained, model, bucket):
    trained("lr3e-4", store="old disk")
    runstore.open("old disk").push(bucket)
    with reading("docs/how-to/remote.md", "Syncing while training", bucket=bucket) as page:
        page.python(runstore=runstore, model=model, optimizer={}, steps=5)
    assert model["w"].tolist() == [3, 3]
    with reading("docs/how-to/remote.md", "Reading a bucket", bucket=bucket) as page:
        store = page.python(runstore=runstore, model=model)["store"]
    assert model["w"].tolist() == [2, 2]
    assert store.sql("select attempts, status from runs").rows() == [(2, "finished")]
    runstore.open().delete("lr3e-4")
    runstore.open().push(bucket)
    with reading("docs/how-to/remote.md", "Freeing space in a bucket", bucket=bucket) as page:
        assert "Would remove" in page.command()
        assert "Deleted or overwritten runs: lr3e-4" in page.command()


def run_python(words):
    assert words[0] == "python"
    command = [sys.executable, *words[1:]]
    result = subprocess.run(command, capture_output=True, text=True, timeout=HANG)
    assert (result.returncode, "RunstoreWarning" in result.stderr) == (0, False), result.stderr


def test_a_sweep_with_hydra(store, checking):
    with reading("docs/how-to/sweeps.md", "A sweep with Hydra") as page:
        write("config.yaml", page.take("yaml").code)
        write("train.py", page.take("python").code)
        run_python(page.take("sh").words)
        assert f"```text\n{page.command()}```" in (REPO / "docs/how-to/sweeps.md").read_text()
    assert store.runs()["run_group"].to_list() == ["sweeps/lr"] * 6


def test_a_sweep_with_optuna(store, checking):
    with reading("docs/how-to/sweeps.md", "A sweep with Optuna") as page:
        write("tune.py", page.take("python").code)
        run_python(page.take("sh").words)
        best, pruned = (page.command().splitlines()[2:] for _ in range(2))
    study = optuna.load_study(study_name="lr", storage="sqlite:///optuna.db")
    assert (len(best), best[0].split()[0]) == (3, study.best_trial.user_attrs["runstore_id"])
    assert sorted(line.split()[0] for line in pruned) == [
        f"lr-{trial.number}" for trial in study.trials if trial.state.name == "PRUNED"
    ]
    assert store.runs()["run_group"].to_list() == ["lr"] * 10
