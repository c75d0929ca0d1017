import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
import yaml
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    assert "exact" not in result.stderr
    return result.stdout


@pytest.fixture
def example(checking):
    """A copy in a project of its own."""
    Path("project").mkdir()
    return lambda name: Path(shutil.copy(EXAMPLES / name, "project"))


@pytest.mark.slow
def test_the_cluster_job_runs_the_code_as_it_was_submitted(example, store):
    script = example("cluster_job.py")
    run_id = run(script, "submit").strip()
    stored = store.run(run_id)
    assert (stored.status, stored.config.lr) == ("queued", 0.3)
    script.write_text("raise SystemExit('edited since')")
    run("-m", "runstore", "source", run_id, "code")
    run("code/cluster_job.py", "job", run_id)
    assert store.runs().select("status", "attempts", "tags").row(0) == ("finished", 1, ["done"])
    assert set(stored.outputs("best")) == {"error_val", *(f"inference/guess{n}" for n in range(4))}
    said = store.sql("select text from console where level = 'INFO'")["text"]
    assert said.to_list() == [f"saving step {step}" for step in (5, 10, 15, 20)]
    assert store.sql("select count(distinct payload -> 'source') from events").item() == 1


@pytest.mark.slow
def test_the_step_meter(example, store):
    lines = run(example("step_meter.py")).splitlines()
    assert lines[0] == "steps  250"
    assert [line.split(" | ")[0] for line in lines[1:]] == [
        f"step {n}/250" for n in (100, 200, 250)
    ]
    assert store.run("meter").results()["train/acc"] > 0.9
    saved = store.sql("select step, name from checkpoints").rows()
    assert saved == [(0, "start"), (75, None), (150, None), (225, None), (250, "final")]


@pytest.mark.slow
def test_the_jax_experiment_needs_no_torch(example, store):
    Path("blocked").mkdir()
    Path("blocked/torch.py").write_text("raise ImportError('torch is not installed')")
    script, env = example("jax_experiment.py"), os.environ | {"PYTHONPATH": "blocked"}
    assert run(script, "--lr=0.2", "--steps=20", env=env).startswith("step 1 | loss ")
    run(script, "--lr=0.2", env=env)
    stored = store.run("jax")
    assert stored.config == {"lr": 0.1, "steps": 30}
    assert store.runs()["name"].item().startswith("fit-20")
    stored.export_value("params", "params.npz")
    assert np.load("params.npz")["w"] == pytest.approx([1] * 4, abs=0.01)
    stored.export_file("tables/losses.txt", "losses.txt")
    assert np.loadtxt("losses.txt").shape == (30, 2)
    stored.export_file("config.yaml", "config.yaml")
    assert yaml.safe_load(Path("config.yaml").read_text()) == stored.config
    assert len(store.sql("from system where tag = 'after training'"))


@pytest.mark.slow
def test_last_and_best_and_their_export(example, store):
    script = example("last_and_best.py")
    said = run(script)
    best = store.best("val/loss", "min").row(0, named=True)
    assert said.startswith(f"best at epoch {best['step']},")
    assert best["step"] == store.run("autoencoder").checkpoint().step < 12
    run("-m", "runstore", "export", "autoencoder", "out")
    found = {
        n: json.loads(Path(f"out/{n}.json").read_text()) for n in ("best", "last", "logs", "run")
    }
    assert (found["best"]["step"], found["best"]["score"]) == (best["step"], best["value"])
    assert found["last"]["values"]["val/note"] == "epoch 12"
    assert [entry["step"] for entry in found["logs"]] == list(range(1, 13))
    files = {
        key: Path("out", v["file"])
        for key, v in found["best"]["values"].items()
        if "file" in str(v)
    }
    assert (Image.open(files["val/samples"]).size, Image.open(files["walk"]).size) == (
        (28, 18),
        (8, 8),
    )
    assert np.load(files["val/codes"]).shape == (5, 8)
    assert (found["run"]["exit_code"], Path("out/source", script.name).read_text()) == (
        0,
        script.read_text(),
    )


@pytest.mark.slow
def test_the_3d_logger(example, store):
    run(example("vision_3d.py"))
    kinds = dict(store.sql("select kind, count(*) from media where step = 40 group by all").rows())
    assert kinds == {
        "array": 1,
        "audio": 1,
        "histogram": 8,
        "image": 3,
        "mesh": 1,
        "points": 1,
        "table": 1,
    }
    store.run("sphere").export_value("mesh", "sphere.glb")
    radii = np.linalg.norm(trimesh.load_mesh("sphere.glb").vertices, axis=1)
    mean = store.sql("select avg(data.radius::double) from table_rows where step = 40").item()
    assert radii.mean() == pytest.approx(mean) == pytest.approx(1, abs=0.1)
    assert store.run("sphere").results()["stats/vertices/non_finite"] == 0
