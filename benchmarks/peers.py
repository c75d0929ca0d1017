"""runstore beside the other trackers, each in an environment of its own, offline."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import stores
from common import WORK, print_machine, print_table

# What it is called, what it installs, and the steps that take it a few seconds.
TRACKERS = {
    "bare": ("One `write(2)` of 256 bytes", [], 100_000),
    "runstore": ("runstore", [], 100_000),
    "jsonl": ("JSON lines, flushed", [], 100_000),
    "trackio": ("trackio 0.47", ["trackio==0.47.0"], 20_000),
    "wandb": ("wandb 0.32", ["wandb==0.32.0"], 10_000),
    "tensorboard": ("SummaryWriter, torch 2.13", ["torch==2.13.0", "tensorboard==2.22.0"], 3000),
    "aim": ("Aim 3.29", ["aim==3.29.1"], 2000),
    "mlflow": ("MLflow 3.18, SQLite", ["mlflow==3.18.2"], 500),
}
QUIET = {
    "DO_NOT_TRACK": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
REPEATS = 3
KEY = "val/metric1"


def python_of(name: str) -> Path:
    if not (needs := TRACKERS[name][1]):
        return Path(sys.executable)
    folder = WORK / "peers" / name
    if not (done := folder.with_suffix(".done")).exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *needs], check=True)
        done.touch()
    return folder / "bin/python"


def call(name: str, task: str, argument: object, folder: Path) -> Any:
    # From a copy, so that no tracker finds a repository to record.
    script = shutil.copy(Path(__file__).with_name("trackers.py"), folder)
    env = {**os.environ, **QUIET, "TRACKIO_DIR": str(folder / "data")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [python_of(name), script, name, task, str(argument)]
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if ran.returncode:
        sys.exit(f"{name} has failed:\n{ran.stderr}")
    return json.loads((folder / "result.json").read_text())


def writing() -> None:
    trials: dict[str, list[dict[str, float]]] = {name: [] for name in TRACKERS}
    for _ in range(REPEATS):  # interleaved, so that drift falls on all alike
        for name, (_, _, steps) in TRACKERS.items():
            with tempfile.TemporaryDirectory() as folder:
                trials[name].append(call(name, "write", steps, Path(folder)))
    found = {
        name: {figure: statistics.median(trial[figure] for trial in own) for figure in own[0]}
        for name, own in trials.items()
    }
    ours = found["runstore"]
    header = [
        "",
        "µs a step",
        "runstore ÷ it",
        "Import and open, ms",
        "Finish, ms",
        "Bytes a point",
    ]
    rows = [
        [TRACKERS[n][0], f["step"], ours["step"] / f["step"], f["open"], f["finish"], f["bytes"]]
        for n, f in found.items()
    ]
    print_table(header, rows)
    print(f"\nImport and open: {ours['open'] / found['trackio']['open']:.2f} of trackio's")


def filled(name: str) -> Path:
    """The data of the store "small"."""
    folder, size = WORK / "filled" / name, stores.SIZES["small"]
    if not (done := folder.with_suffix(".done")).exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if name == "runstore":
            (folder / "data").symlink_to(stores.get("small"))
        else:
            keys = stores.keys_of(size.keys)
            runs = [
                (
                    stores.config_of(n),
                    [dict(zip(keys, r, strict=True)) for r in stores.curves(n, size)],
                )
                for n in range(size.runs)
            ]
            (folder / "runs.json").write_text(json.dumps(runs))
            call(name, "fill", "runs.json", folder)
        done.touch()
    return folder


def reading() -> None:
    names = [name for name in TRACKERS if name not in ("bare", "wandb")]  # wandb needs its server
    folders = {name: filled(name) for name in names}
    found = {name: call(name, "best", KEY, folder) for name, folder in folders.items()}
    ours = found["runstore"]
    for name, theirs in found.items():
        if sorted(theirs["values"]) != sorted(ours["values"]):
            sys.exit(f"{name} gives other values than runstore")
    rows = [
        [TRACKERS[n][0], f["warm"], f["warm"] / ours["warm"], f["first"]] for n, f in found.items()
    ]
    print_table(["Best of each run, with its config", "Warm, ms", "÷ runstore", "First, ms"], rows)


if __name__ == "__main__":
    print_machine()
    for part in sys.argv[1:] or ["writing", "reading"]:
        {"writing": writing, "reading": reading}[part]()
