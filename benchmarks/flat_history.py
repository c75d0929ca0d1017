"""Whether a save, a resume and a config update cost the same late in a run as early.

Times are CPU time of all threads, as the median of the last calls before each count.
"""

import argparse
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from common import WORK, print_machine, print_table

import runstore
from runstore.history.format import commit

STORE = WORK / "flat-history"
EARLY, WINDOW, ANEW = 30, 15, 3
KEEP = runstore.Keep(last=2, best=1)
CONFIG = {f"setting_{n}": n / 7 for n in range(40)}

Figures = dict[str, float]


def cpu_ms(work: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    work(*arguments)
    return (time.process_time() - start) * 1e3


def size_of(pattern: str) -> int:
    return sum(path.stat().st_size for path in STORE.glob(f"runs/*/{pattern}"))


def opened(state: dict[str, object]) -> runstore.Run:
    run = runstore.init(
        id="r", store=STORE, config=CONFIG, minimize="loss", keep=KEEP, capture=False, quiet=True
    )
    run.register(state=state)
    return run


def train(run: runstore.Run, state: dict[str, object], step: int) -> None:
    state["w"] = np.full(4, step)
    run.log({"loss": 1 + np.sin(step * step)}, step=step)


def state_files() -> int:
    return sum(len(names) for _, _, names in os.walk(STORE / "blobs" / "state"))


def saves(counts: list[int]) -> Iterator[Figures]:
    times, files = [], []
    with opened(state := {}) as run:
        for step in range(1, counts[-1] + 1):
            train(run, state, step)
            times.append(cpu_ms(run.checkpoint, step))
            if step % 10 == 1:
                files.append(state_files())
            if step in counts:
                yield {
                    "a checkpoint, ms": statistics.median(times[-WINDOW:]),
                    "checkpoints on disk at most (Keep says 3)": max(files) / files[0],
                }


def resume() -> float:
    """Resume the run and train a little. Returns the ms of init, restore and finish."""
    start = time.process_time()
    run = opened(state := {"w": np.zeros(4, int)})
    first = run.restore() + 1
    spent = (time.process_time() - start) * 1e3
    for step in range(first, first + 12):  # the last two are logged again after the resume
        train(run, state, step)
        if step == first + 9:
            run.checkpoint(step)
    return spent + cpu_ms(run.finish)


def resume_in_new_process() -> float:
    """As a requeued job does, so it includes what those calls import."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(resume).result()


def resumes(counts: list[int]) -> Iterator[Figures]:
    done = 0
    for count in counts:
        times = [resume() for _ in range(count - done - ANEW)]
        anew, done = [resume_in_new_process() for _ in range(ANEW)], count
        yield {
            "init, restore and finish in a new process, ms": statistics.median(anew),
            "the same in a process that has done it before, ms": statistics.median(times[-7:]),
            "disk for each resume, kB": size_of("*") / count / 1e3,
        }


def updates(counts: list[int]) -> Iterator[Figures]:
    for count in counts:
        shutil.rmtree(STORE, ignore_errors=True)
        with opened(state := {}) as run:
            sets, checkpoints = [], []
            for step in range(1, count + 1):
                before = size_of("*.wal") if step == count else 0
                sets.append(cpu_ms(run.config.__setitem__, "epoch", step))
                logged = size_of("*.wal") - before if step == count else 0
                if step > count - WINDOW:
                    train(run, state, step)
                    checkpoints.append(cpu_ms(run.checkpoint, step))
        (path,) = STORE.glob("runs/r/*.commit")
        yield {
            "the last update, µs": statistics.median(sets[-WINDOW:]) * 1e3,
            "its bytes of log": logged,
            "a checkpoint after it, ms": statistics.median(checkpoints),
            "control events in the commit": len(commit.read(path).control_events),
            "the commit, kB": path.stat().st_size / 1e3,
        }


def main() -> None:
    usual = {"saves": (saves, 3000), "resumes": (resumes, 300), "updates": (updates, 2000)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(usual), help=", ".join(usual))
    parser.add_argument("--times", type=int, default=10, help="the larger size, as a multiple")
    arguments = parser.parse_args()
    print_machine()
    for shape in arguments.shapes:
        measure, count = usual[shape]
        counts = sorted({EARLY, count, count * arguments.times})
        shutil.rmtree(STORE, ignore_errors=True)
        columns = list(measure(counts))
        rows = [[name, *(figures[name] for figures in columns)] for name in columns[0]]
        print_table([f"{shape} (target: at most twice the first column)", *map(str, counts)], rows)
    shutil.rmtree(STORE)


if __name__ == "__main__":
    main()
