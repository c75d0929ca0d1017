"""The cost of log() beside a bare write(2) and flushed JSON lines, all in one run."""

import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from common import print_machine, print_table

import runstore

STEPS = 100_000
REPEATS = 5

Rows = list[dict[str, object]]


def flat(keys: int, convert: Callable[[float], object] = float) -> Rows:
    draw = random.Random(0).random
    names = [f"train/metric{i}" for i in range(keys)]
    count = STEPS // 10 if keys > 10 or convert is torch.tensor else STEPS
    return [{name: convert(draw()) for name in names} for _ in range(count)]


def nested() -> Rows:
    return [{"train": {key[6:]: value for key, value in row.items()}} for row in flat(10)]


def bare_write(folder: Path, rows: Rows) -> float:
    line = bytes(256)
    with (folder / "bare").open("ab", buffering=0) as file:
        fd, start = file.fileno(), time.perf_counter()
        for _ in rows:
            os.write(fd, line)
        return time.perf_counter() - start


def json_lines(folder: Path, rows: Rows) -> float:
    with (folder / "log.jsonl").open("a") as file:
        start = time.perf_counter()
        for step, row in enumerate(rows):
            file.write(json.dumps({"step": step, "time": time.time(), **row}) + "\n")
            file.flush()
        return time.perf_counter() - start


def log(folder: Path, rows: Rows) -> float:
    with runstore.init(store=folder, quiet=True) as run:
        start = time.perf_counter()
        for step, row in enumerate(rows):
            run.log(row, step=step)
        return time.perf_counter() - start


def main() -> None:
    ten = flat(10)
    cases = {
        "one write(2) of 256 bytes": (bare_write, ten),
        "JSON lines, flushed, 10 floats": (json_lines, ten),
        "log(), 10 floats": (log, ten),
        "log(), 1 float": (log, flat(1)),
        "log(), 100 floats": (log, flat(100)),
        "log(), 10 floats in a nested dict": (log, nested()),
        "log(), 10 0-d tensors": (log, flat(10, torch.tensor)),
    }
    timings: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(REPEATS):  # interleaved, so that drift falls on all alike
        for name, (write, rows) in cases.items():
            with tempfile.TemporaryDirectory() as folder:
                timings[name].append(write(Path(folder), rows) / len(rows) * 1e6)

    medians = {name: statistics.median(times) for name, times in timings.items()}
    bare, lines = list(medians.values())[:2]
    print_machine("torch")
    rows = [(name, median, median / bare, median / lines) for name, median in medians.items()]
    print_table(["", "µs a step", "÷ `write(2)`", "÷ JSON lines"], rows)


if __name__ == "__main__":
    main()
