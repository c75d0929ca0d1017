"""The stores that are queried. They are made by init() and log(), once, and kept.

Every tenth run is killed with SIGKILL after a checkpoint, and resumed.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import WORK

import runstore


class Size(NamedTuple):
    runs: int
    keys: int
    steps: int

    def __str__(self) -> str:
        return f"{self.runs:,} runs x {self.keys:,} keys x {self.steps:,} steps"


SIZES = {
    "small": Size(100, 10, 1000),
    "long": Size(100, 10, 100_000),
    "many": Size(10_000, 10, 100),
    "many-x10": Size(100_000, 10, 100),
    "large": Size(1000, 10, 10_000),
    "wide": Size(1, 10_000, 1000),
    "large-x10": Size(10_000, 10, 10_000),
}


def keys_of(count: int) -> list[str]:
    return [f"{'val' if n % 2 else 'train'}/metric{n}" for n in range(count)]


def config_of(number: int) -> dict[str, object]:
    optimizer = {"name": ("adam", "sgd")[number % 2], "decay": 0.01 * (number % 3)}
    return {"lr": 10.0 ** -(2 + number % 4), "seed": number, "batch": 64, "opt": optimizer}


def curves(number: int, size: Size) -> list[list[float]]:
    """Noisy float32 curves that fall, as losses do: a row for each step."""
    draw = np.random.default_rng(number)
    trend = 2 / np.sqrt(1 + np.arange(size.steps) / 20)[:, None] + draw.random(size.keys) / 5
    noisy = trend * (1 + draw.standard_normal((size.steps, size.keys)) / 20)
    rows: list[list[float]] = noisy.astype(np.float32).tolist()
    return rows


def get(name: str) -> Path:
    folder, size = WORK / "stores" / name, SIZES[name]
    if not (done := folder.with_suffix(".done")).exists():
        print(f"Making the store of {size}.", file=sys.stderr)
        made = set(os.listdir(folder / "runs")) if (folder / "runs").exists() else set()
        for number in range(max(len(made) - 1, 0), size.runs):
            if number % 10 == 0:
                if not (child := os.fork()):
                    train(folder, number, size, die_at=size.steps * 6 // 10)
                os.waitpid(child, 0)
            train(folder, number, size)
        runstore.open(folder).compact()
        done.touch()
    return folder


def train(folder: Path, number: int, size: Size, die_at: int | None = None) -> None:
    keys, rows, config = keys_of(size.keys), curves(number, size), config_of(number)
    with runstore.init(
        "bench", config=config, id=f"run{number}", store=folder, capture=False, quiet=True
    ) as run:
        for step in range(run.restore() + 1, size.steps + 1):
            run.log(dict(zip(keys, rows[step - 1], strict=True)), step=step)
            if die_at and step == size.steps // 2:
                run.checkpoint(step)
            if step == die_at:
                os.kill(os.getpid(), signal.SIGKILL)
        if die_at:  # an interrupted build had got further
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        get(wanted)
