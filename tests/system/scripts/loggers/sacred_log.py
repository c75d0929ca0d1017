"""A run of Sacred that completes, one that fails at once, and one that is interrupted."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from sacred import Experiment
from sacred.observers import FileStorageObserver

experiment = Experiment("digits", save_git_info=False)
experiment.observers.append(FileStorageObserver("logs"))
experiment.add_config(lr=0.1, betas=(0.9, 0.99), end="well", seed=1)


@experiment.main
def train(end, _run):
    if end == "error":
        raise ValueError("no data")
    for step in (10, 20, 30):
        _run.log_scalar("train.loss", np.float32(step / 8), step)
    _run.log_scalar("acc", 0.5)
    if end == "ctrl-c":
        raise KeyboardInterrupt
    Path("history.csv").write_text("epoch,loss\n0,1\n")
    _run.add_artifact("history.csv")
    return np.float64(0.75)


for end in ("well", "error", "ctrl-c"):
    with suppress(ValueError, KeyboardInterrupt):
        experiment.run(config_updates={"end": end}, options={"--comment": "A try"})
