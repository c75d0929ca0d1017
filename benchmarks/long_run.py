"""What a run costs over time: memory, the slowest calls, the training's pace, and compaction."""

import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
import stores
from common import print_machine, print_table

import runstore
from runstore.storage.log import background_sync

KEYS = stores.keys_of(10)
ROWS = [dict(zip(KEYS, row, strict=True)) for row in stores.curves(0, stores.Size(1, 10, 100_000))]

Figures = list[tuple[str, object]]


def ten_million(steps: int = 10_000_000) -> Figures:
    process, clock = psutil.Process(), time.perf_counter_ns
    took = array("I", bytes(4 * steps))
    with tempfile.TemporaryDirectory() as folder:
        run = runstore.init(id="r", store=folder, quiet=True)
        start = process.memory_info().rss
        peak = waiting = child = 0
        for step, row in zip(range(steps), itertools.cycle(ROWS)):
            before = clock()
            run.log(row, step=step)
            took[step] = min(clock() - before, 2**32 - 1)
            if step % 20_000 == 0:
                peak = max(peak, process.memory_info().rss)
                waiting = max(waiting, len(list(Path(folder).glob("runs/r/*.wal"))))
                child = max([child, *map(_memory_of, process.children())])
        run.finish()
        runstore.open(folder).compact()
        counted = runstore.open(folder).sql("select count(*) from metrics").item()
        files = list(Path(folder).glob("runs/r/*"))
    if counted != steps * len(KEYS):
        sys.exit(f"{counted} points were stored")
    times = np.frombuffer(took, np.uint32) / 1e3
    return [
        ("Ten million steps: growth of memory, MB", (peak - start) / 1e6),
        ("Median of `log()`, µs", float(np.median(times))),
        ("99.9th percentile, µs", float(np.percentile(times, 99.9))),
        ("Slowest, ms", float(times.max()) / 1e3),
        ("Most segments at one time", waiting),
        ("Peak memory of the compacting process, MB", child / 1e6),
        ("Files at the end", len(files)),
    ]


def _memory_of(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.Error:
        return 0


def pace(rounds: int = 3, steps: int = 3200) -> Figures:
    """Each step is about 5 ms of Python, which holds the GIL. A round outlasts a system sample.

    The machine's speed drifts by more than is to be measured. So a loop's time on the clock is
    taken against the CPU time that its own steps used.
    """

    def work(count: int) -> float:
        start, total = time.thread_time(), 0
        for number in range(count):
            total += number & 3
        return time.thread_time() - start

    def loop(log: Callable[..., object], steps: int) -> float:
        start, used = time.perf_counter(), 0.0
        for step in range(steps):
            used += work(count)
            log(ROWS[step])
        return 100 * ((time.perf_counter() - start) / used - 1)

    count = round(100_000 * 0.005 / statistics.median(work(100_000) for _ in range(50)))
    at_first, with_run, with_write, without = [], [], [], []
    for _ in range(rounds):
        without.append(loop(len, steps // 8))
        with tempfile.TemporaryDirectory() as folder, open(f"{folder}/bare", "ab", 0) as file:
            with_write.append(loop(lambda _: file.write(bytes(256)), steps // 2))
            with runstore.init(store=f"{folder}/store", quiet=True) as run:
                at_first.append(loop(run.log, steps // 4))
                while not runstore.open(run.store_path).run(run.id).provenance().get("packages"):
                    time.sleep(0.5)
                with_run.append(loop(run.log, steps))
    return [
        ("A loop of 5 ms steps: slower with a run, %", statistics.median(with_run)),
        ("At its start, while provenance is taken", statistics.median(at_first)),
        ("With one `write(2)` a step instead", statistics.median(with_write)),
        ("With neither", statistics.median(without)),
    ]


def compaction(steps: int = 2_000_000) -> Figures:
    script = """if True:
        import pathlib, sys, time
        from runstore.history.maintenance.compaction import compact
        start = time.perf_counter()
        compact(pathlib.Path(sys.argv[1]), "r")
        took = time.perf_counter() - start
        print(took, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    with tempfile.TemporaryDirectory() as folder:
        run = runstore.init(id="r", store=folder, quiet=True)
        run._recorder._writer._on_full = lambda: None  # so that all of it is left for us
        for step, row in zip(range(steps), itertools.cycle(ROWS)):
            run.log(row, step=step)
            if step % 10_000 == 0:
                time.sleep(background_sync.SYNC_INTERVAL / 10)  # segments end at a sync
        run.flush()
        ran = subprocess.run(
            [sys.executable, "-c", script, folder], capture_output=True, check=True
        )
        run.finish()
    seconds, peak = map(float, ran.stdout.split())
    return [
        ("Compaction of 20 M points, M points a second", steps * len(KEYS) / seconds / 1e6),
        ("Its peak memory, MB", peak / 1e3),
    ]


def size() -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        with runstore.init(id="r", store=folder, quiet=True) as run:
            for step, row in enumerate(ROWS):
                run.log(row, step=step)
        own = list(Path(folder).glob("runs/r/*"))
        shared = list(Path(folder).glob("blobs/*/*/*"))
        each = sum(path.stat().st_size for path in own) / len(ROWS) / len(KEYS)
    return [
        ("A finished run of float32 curves, bytes a point", each),
        ("Its files, and the blobs of its provenance", f"{len(own)} and {len(shared)}"),
    ]


def opening(repeats: int = 15) -> Figures:
    script = """if True:
        import os, sys, time, runstore
        start = time.perf_counter()
        run = runstore.init(store=sys.argv[1], capture=sys.argv[2] == "True", quiet=True)
        print(time.perf_counter() - start, run.id, flush=True)
        os._exit(0)
    """
    with tempfile.TemporaryDirectory() as folder:
        runstore.init(store=folder, quiet=True).finish()
        cases = {
            "`init()` in a store of one run, ms": (folder, True),
            "In a store of 10,000 runs": (stores.get("many"), True),
            "With `capture=False`": (folder, False),
        }
        times: dict[str, list[float]] = {label: [] for label in cases}
        for _, (label, (store, capture)) in itertools.product(range(repeats), cases.items()):
            command = [sys.executable, "-c", script, str(store), str(capture)]
            took, run_id = subprocess.check_output(command, text=True).split()
            times[label].append(float(took) * 1e3)
            shutil.rmtree(Path(store, "runs", run_id))
    return [(label, statistics.median(own)) for label, own in times.items()]


if __name__ == "__main__":
    print_machine()
    parts = [globals()[name] for name in sys.argv[1:]]
    parts = parts or [ten_million, pace, compaction, size, opening]
    print_table(["", "Measured"], [figure for part in parts for figure in part()])
