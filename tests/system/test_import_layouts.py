"""What DVCLive, Sacred, mmengine, Stable-Baselines3, timm and fastai write is one run each."""

import csv
import os
import subprocess
import sys
from pathlib import Path

from tests.interchange.imports.logs import shape
from tests.system.offline import FORBID_NETWORK

TOOLS = Path(sys.prefix, "loggers")  # where make installs those of loggers.txt
SCRIPTS = Path(__file__).parent / "scripts/loggers"


def imported(store, tool):
    """Let a tool write into `logs`, and import that twice. Returns the first report."""
    assert TOOLS.is_dir(), "run make .venv/loggers"
    code = f"{FORBID_NETWORK}import runpy; runpy.run_path(sys.argv[1], None, '__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, SCRIPTS / f"{tool}_log.py"],
        env=os.environ | {"PYTHONPATH": str(TOOLS), "DVC_NO_ANALYTICS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = store.import_("logs")
    assert (report.failures, store.import_("logs").unchanged) == ([], sorted(report.runs))
    return report


def rows_of(path):
    lines = [line for line in Path(path).read_text().splitlines() if not line.startswith("#")]
    return list(csv.DictReader(lines))


def test_dvclive(store):
    (run,) = imported(store, "dvclive").runs
    assert shape(store)["dvclive"] == {
        "train/loss": [(0, 1), (1, 0.5), (2, 0.333333)],
        "eval/loss": [(0, 2), (1, 1), (2, 0.666667)],
        "epoch": [(0, 0), (1, 1), (2, 2)],
        "test/acc": [(2, 0.75)],
    }
    assert store.run(run).config == {"batch": 4, "optimizer": {"lr": 0.1}}
    assert store.sql("select path from files").item() == "plots/custom/rates.json"


def test_sacred(store):
    report = imported(store, "sacred")
    curves = {"train.loss": [(10, 1.25), (20, 2.5), (30, 3.75)], "acc": [(0, 0.5)]}
    assert shape(store) == {"1": curves | {"result": [(30, 0.75)]}, "2": {}, "3": curves}
    assert store.sql("select status, run_group, notes from runs order by name").rows() == [
        (status, "digits", "A try") for status in ("finished", "failed", "interrupted")
    ]
    assert store.run(report.runs[0]).config["betas"] == [0.9, 0.99]
    assert "history.csv" in store.sql("select path from files")["path"]


def test_mmengine_with_and_without_its_event_files(store):
    def check():
        (run,) = store.import_("logs").unchanged
        assert store.metrics("loss")["value"].to_list() == [1, 0.25, 0.0625, 0.015625]
        assert store.run(run).config["optim_wrapper"]["optimizer"] == {"lr": 0.25, "type": "SGD"}

    (run,) = imported(store, "mmengine").runs
    check()
    store.delete(run)
    next(Path("logs").rglob("*tfevents*")).unlink()
    assert store.import_("logs").notes == []
    check()


def test_stable_baselines3(store):
    imported(store, "sb3")
    (curves,) = shape(store).values()
    rewards = [float(row["rollout/ep_rew_mean"]) for row in rows_of("logs/progress.csv")]
    expected = [(40 * n, round(reward, 6)) for n, reward in enumerate(rewards, start=1)]
    assert curves["rollout/ep_rew_mean"] == expected
    lengths = [int(row["l"]) for n in (0, 1) for row in rows_of(f"logs/{n}.monitor.csv")]
    assert (len(curves["monitor/r"]), curves["monitor/r"][-1][0]) == (len(lengths), sum(lengths))


def test_timm(store):
    (run,) = imported(store, "timm").runs
    assert shape(store)["20240501-090000-resnet18-224"]["eval_top1"] == [(0, 0), (1, 10), (2, 20)]
    assert store.run(run).config == {"model": "resnet18"}


def test_fastai(store):
    imported(store, "fastai")
    rows = [row for row in rows_of("logs/history.csv") if row["epoch"] != "epoch"]
    losses = [round(float(row["valid_loss"]), 6) for row in rows]
    assert shape(store)["logs"]["valid_loss"] == list(zip(range(3), losses, strict=True))
    assert len(shape(store)["logs"]["time"]) == 3
