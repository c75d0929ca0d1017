"""runstore beside the other trackers, each in an environment of its own, offline.

peers.py [PART...] [TRACKER...]    The parts are writing, killing and reading. The default is all of
                                   each, and runstore is always among the trackers.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil
import stores
from common import WORK, print_machine, print_table
from trackers import KEYS

# What it is called, what it installs, and the steps that take it a few seconds.
TRACKERS = {
    "bare": ("One `write(2)` of 256 bytes", [], 100_000),
    "runstore": ("runstore", [], 100_000),
    "expman": ("expman-rs 1.3", ["expman-rs==1.3.0"], 100_000),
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
FIRST_STEPS = 50_000  # at most
KILLED_AFTER = (433, 571, 719)  # steps, which no round interval of flushes divides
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


def launch(name: str, task: str, argument: object, folder: Path) -> psutil.Popen:
    # From a copy, so that no tracker finds a repository to record, unless `folder` is one.
    script = shutil.copy(Path(__file__).with_name("trackers.py"), folder)
    env = {**os.environ, **QUIET, "TRACKIO_DIR": str(folder / "data")}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    python = python_of("runstore" if (name, task) == ("wandb", "count") else name)
    command = [python, "-P", script, name, task, str(argument)]
    with (folder / "output.log").open("w") as output:
        return psutil.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)


def fail(name: str, folder: Path) -> NoReturn:
    sys.exit(f"{name} has failed:\n{(folder / 'output.log').read_text()}")


def call(name: str, task: str, argument: object, folder: Path) -> Any:
    if launch(name, task, argument, folder).wait():
        fail(name, folder)
    return json.loads((folder / "result.json").read_text())


def trial_of(name: str) -> dict[str, float]:
    """One run in an empty folder, and one from its first step in a clone of this repository."""
    steps = TRACKERS[name][2]
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as clone:
        figures = call(name, "write", steps, Path(empty))
        subprocess.run(["git", "clone", "--quiet", Path(__file__).parents[1], clone], check=True)
        first = call(name, "start", min(steps, FIRST_STEPS), Path(clone))
    return figures | {"first": first["step"]}


def writing(names: list[str]) -> None:
    trials: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for _ in range(REPEATS):  # interleaved, so that drift falls on all alike
        for name in names:
            trials[name].append(trial_of(name))
    found = {
        name: {figure: statistics.median(trial[figure] for trial in own) for figure in own[0]}
        for name, own in trials.items()
    }
    ours = found["runstore"]
    header = [
        "",
        *("µs a step", "runstore ÷ it"),
        *("From the first step, µs", "runstore ÷ it"),
        *("Import and open, ms", "Finish, ms", "Bytes a point"),
    ]
    rows = [
        [
            TRACKERS[name][0],
            *(f["step"], ours["step"] / f["step"]),
            *(f["first"], ours["first"] / f["first"]),
            *(f["open"], f["finish"], f["bytes"]),
        ]
        for name, f in found.items()
    ]
    print_table(header, rows)
    if "expman" in found:
        ratio = ours["first"] / found["expman"]["first"]
        print(f"\nFrom the first step: {ratio:.2f} of expman-rs's call. The target is 1.5 at most.")
    if "trackio" in found:
        print(f"\nImport and open: {ours['open'] / found['trackio']['open']:.2f} of trackio's")


def steps_lost(name: str, steps: int) -> int:
    """Kill a run and its helper processes, as a scheduler does, just after a step was logged."""
    with tempfile.TemporaryDirectory() as temporary:
        trainer = launch(name, "stop", steps, folder := Path(temporary))
        if not os.WIFSTOPPED(os.waitpid(trainer.pid, os.WUNTRACED)[1]):
            fail(name, folder)
        for process in [*trainer.children(recursive=True), trainer]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        trainer.wait()
        return steps - call(name, "count", KEYS[-1], folder)


def killing(names: list[str]) -> None:
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            call(name, "start", 20, Path(folder))
            if call(name, "count", KEYS[-1], Path(folder)) != 20:
                sys.exit(f"{name} seems to lose steps even of a run that finishes")
        rows.append([TRACKERS[name][0], *(steps_lost(name, steps) for steps in KILLED_AFTER)])
    print_table(["Steps lost to SIGKILL", *(f"Of {steps}" for steps in KILLED_AFTER)], rows)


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


def reading(names: list[str]) -> None:
    names = [name for name in names if name not in ("bare", "wandb")]  # wandb needs its server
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


def main(*asked: str) -> None:
    parts = {part.__name__: part for part in (writing, killing, reading)}
    if unknown := set(asked) - {*parts, *TRACKERS}:
        sys.exit(f"{', '.join(sorted(unknown))}: not among {', '.join([*parts, *TRACKERS])}")
    chosen = TRACKERS.keys() & asked or TRACKERS
    print_machine()
    for part in [name for name in parts if name in asked] or parts:
        parts[part]([name for name in TRACKERS if name in chosen or name == "runstore"])


if __name__ == "__main__":
    main(*sys.argv[1:])
